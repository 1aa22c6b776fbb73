"""Hashes of the source code that a config runs: the user's own, and that part of voxmix which makes the numbers.

Imports are followed in the text, so the result does not depend on what a process happens to have imported.
"""

import ast
import functools
import importlib.util
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..bundle.catalog import PACKAGE
from ..bundle.config import walk
from ..util.files import digest, file_digest

#: The parts of voxmix that compute no number of a run. Any other module counts, also one that is added later.
_NO_NUMBERS = {"api", "cli", "console", "errors", "files", "generate", "moved", "report", "settings", "store", "study"}
_NO_NUMBERS |= {
    f"bundle.{name}" for name in ("cohort", "guard", "launch", "prediction", "resumable", "settings", "training")
}
_NO_NUMBERS |= {f"data.{name}" for name in ("cases", "check", "description", "findings", "scans", "table")}
_NO_NUMBERS |= {f"train.{name}" for name in ("attached", "events", "failures", "tracking")}
#: A trained bundle records the versions of these.
_FRAMEWORKS = {"torch", "monai", "ignite", "numpy", "scipy", *sys.stdlib_module_names}


def code_hashes(config: object, besides: Collection[str] = ()) -> dict[str, str]:
    """A hash for each module that ``config`` names or that those import. Comments and docstrings do not count.

    ``besides`` are more parts of voxmix to leave out. An installed package counts only if the config names it.
    """
    return {module: _source(module, path)[0] for module, path in _modules(config, besides).items()}


def own_modules(config: object) -> dict[str, Path]:
    """The user's Python files that ``config`` runs and that no installed package holds, by their path in a bundle."""
    return {
        module.replace(".", "/") + ("/__init__.py" if path.stem == "__init__" else ".py"): path
        for module, path in _modules(config, ()).items()
        if not (is_ours(module) or _is_installed(path) or module == "__main__") and path.suffix == ".py"
    }


def _modules(config: object, besides: Collection[str]) -> dict[str, Path]:
    wanted, found = list(_named(config)), {}
    named = {name.partition(".")[0] for name in wanted}
    while wanted:
        if (top := (name := wanted.pop()).partition(".")[0]) in _FRAMEWORKS:
            continue
        for module, path in _files(name)[-1:] if is_ours(name) else _files(name):
            inside = module.partition(".")[2]
            if is_ours(name) and {inside, inside.partition(".")[0]} & {*_NO_NUMBERS, *besides}:
                continue
            if module not in found and (top in named or not _is_installed(path)):
                found[module] = path
                wanted += _source(module, path)[1]
    return dict(sorted(found.items()))


def is_ours(module: str) -> bool:
    return module.partition(".")[0] == PACKAGE.name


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
    found, folders = [], [PACKAGE]
    if not is_ours(name):
        try:
            spec = importlib.util.find_spec(module)
        except (ImportError, ValueError):  # such as a notebook's __main__
            spec = None
        found = [(module, Path(spec.origin))] if spec and spec.origin and Path(spec.origin).is_file() else []
        folders = list(map(Path, (spec and spec.submodule_search_locations) or ()))
    for part in rest.split(".") if rest else ():
        module += f".{part}"
        options = (path for folder in folders for path in (folder / part / "__init__.py", folder / f"{part}.py"))
        found += [(module, path) for path in options if path.is_file()][:1]
        folders = [folder / part for folder in folders]
    return found


def _is_installed(path: Path) -> bool:
    libraries = (sysconfig.get_path(name) for name in ("purelib", "platlib"))
    return "site-packages" in path.parts or any(map(path.is_relative_to, libraries))


def _source(module: str, path: Path) -> tuple[str, list[str]]:
    return _read(module, path, path.stat().st_mtime_ns, path.stat().st_size)


@functools.cache
def _read(module: str, path: Path, *version: int) -> tuple[str, list[str]]:
    try:
        tree = ast.parse(text := path.read_bytes())
    except (SyntaxError, ValueError):  # a compiled module, or one whose import will say what is wrong
        return file_digest(path)[:12], []
    calls_import = b"import_module" in text or b"__import__" in text
    for node in (nodes := list(ast.walk(tree) if calls_import else _statements(tree))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    return digest(ast.unparse(tree))[:12], list(_imports(nodes, package))


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """As ``ast.walk`` without the expressions, which are nine nodes in ten."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _statements(child)


def _imports(nodes: Iterable[ast.AST], package: str) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names = (one.value for one in node.args[:1] if isinstance(one, ast.Constant))
            yield from (name for name in names if isinstance(name, str) and name[:1].isidentifier())
