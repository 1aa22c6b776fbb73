"""Hashes of the user's own source code that a config runs. voxmix's own code counts by ``NUMERICS``.

Imports are followed in the text, so the result does not depend on what a process happens to have imported.
"""

import ast
import functools
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..config.tree import walk
from ..util.files import digest, file_digest

#: A trained bundle records the versions of these.
_FRAMEWORKS = {"voxmix", "torch", "monai", "ignite", "numpy", "scipy", *sys.stdlib_module_names}


def code_hashes(config: object) -> dict[str, str]:
    """A hash for each module that ``config`` names or that those import. Comments and docstrings do not count.

    An installed package counts only if the config names it.
    """
    return {module: _source(module, path)[0] for module, path in _modules(config).items()}


def own_modules(config: object) -> dict[str, Path]:
    """The user's Python files that ``config`` runs and that no installed package holds, by their path in a bundle."""
    return {
        module.replace(".", "/") + ("/__init__.py" if path.stem == "__init__" else ".py"): path
        for module, path in _modules(config).items()
        if not (_is_installed(path) or module == "__main__") and path.suffix == ".py"
    }


def _modules(config: object) -> dict[str, Path]:
    wanted, paths = list(_named(config)), {}
    named = {name.partition(".")[0] for name in wanted}
    while wanted:
        name = wanted.pop()
        top = name.partition(".")[0]
        for module, path in () if top in _FRAMEWORKS else _files(name):
            if module not in paths and (top in named or not _is_installed(path)):
                paths[module] = path
                wanted += _source(module, path)[1]
    return dict(sorted(paths.items()))


def _named(config: object) -> Iterator[str]:
    for node in walk(config):
        if isinstance(node, dict) and "." in str(node.get("_target_")):
            yield node["_target_"]
        elif isinstance(node, str) and node.startswith("$") and "import" in node:
            with suppress(SyntaxError):  # an expression with references, which cannot be an import
                yield from _imports(ast.walk(ast.parse(node[1:].strip())), "")


def _files(name: str) -> list[tuple[str, Path]]:
    """Each package on the way to ``name``, and the module itself. Nothing is imported."""
    module, _, rest = name.partition(".")
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):  # such as a notebook's __main__
        spec = None
    files = [(module, Path(spec.origin))] if spec and spec.origin and Path(spec.origin).is_file() else []
    folders = list(map(Path, (spec and spec.submodule_search_locations) or ()))
    for part in rest.split(".") if rest else ():
        module += f".{part}"
        options = (path for folder in folders for path in (folder / part / "__init__.py", folder / f"{part}.py"))
        files += [(module, path) for path in options if path.is_file()][:1]
        folders = [folder / part for folder in folders]
    return files


def _is_installed(path: Path) -> bool:
    libraries = (sysconfig.get_path(name) for name in ("purelib", "platlib"))
    return "site-packages" in path.parts or any(map(path.is_relative_to, libraries))


def _source(module: str, path: Path) -> tuple[str, list[str]]:
    return _read(module, path, path.stat().st_mtime_ns, path.stat().st_size)


@functools.cache
def _read(module: str, path: Path, *version: int) -> tuple[str, list[str]]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # a compiled module, or argument whose import will say what is wrong
        return file_digest(path)[:12], []
    nodes = list(ast.walk(tree))
    for node in nodes:
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    return digest(ast.unparse(tree))[:12], list(_imports(nodes, package))


def _imports(nodes: Iterable[ast.AST], package: str) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names = (argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant))
            yield from (name for name in names if isinstance(name, str) and name[:1].isidentifier())
