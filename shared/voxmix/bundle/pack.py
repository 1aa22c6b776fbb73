"""Packing a bundle into a zip that runs without voxmix installed."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..bundle.catalog import CONFIGS, PACKAGE, WEIGHTS, read_config
from ..config.tree import config_text, is_dynamic, walk
from ..errors import VoxmixError, some
from ..util.console import say
from ..util.files import file_digest, read_json, read_text, write_text
from ..util.outputs import replacing
from ..zoo.metadata import REQUIRED_PACKAGES
from .record import RECORD, other_folds, read_record

OWN_CODE = "scripts/**/*.py"
#: Only these are packed. Logs, checkpoints, masks and exports may hold names or local paths.
_CONTENT = (
    *(
        "LICENSE",
        "docs/README.md",
        "docs/learning_curve.png",
        "models/model.pt",
        "models/locator.pt",
        "models/training.json",
    ),
    *CONFIGS,
    *("configs/logging.conf", OWN_CODE),
)
_LOCAL_PATH = re.compile(r"""(?:^|['"(])(?:~?/[\w.]|[A-Za-z]:[\\/]|\\\\\w)""")
_PRIVATE_URI = re.compile(r"\w:///|\bfile:/|://[^/\s]+@")


def shareable_files(bundle: Path) -> dict[str, Path]:
    """The files of ``bundle`` that are fit to share, by their path inside it."""
    own_code = read_record(bundle).data.get("own_code", ()) if (bundle / RECORD).is_file() else ()
    patterns = (*_CONTENT, *(name for name in own_code if re.fullmatch(r"\w+(/\w+)*\.py", name)))
    paths = (path for pattern in patterns for path in bundle.glob(pattern) if not path.name.startswith("."))
    return {path.relative_to(bundle).as_posix(): path for path in paths}


def package_files() -> dict[str, Path]:
    """This package's source, by its path inside a bundle."""
    paths = (path for pattern in ("*.py", "*.html", "*.css", "*.js") for path in PACKAGE.rglob(pattern))
    return {path.relative_to(PACKAGE.parent).as_posix(): path for path in paths}


def pack(bundle: Path, archive: Path, *, name: str | None = None, overwrite: bool = False) -> str:
    """Write ``archive`` and ``<archive>.sha256``, and return the checksum. The same bundle gives the same bytes.

    The zip's one top folder is ``name``, by default the file's stem.

    Raises:
        VoxmixError: if a config holds a local path or a private URI, or ``archive`` exists with other content.
    """
    if archive.suffix.lower() != ".zip":
        raise VoxmixError(f"{archive}: the name must end in .zip.")
    files = shareable_files(bundle) | package_files()
    _check(bundle)
    for fold in other_folds(bundle):
        _check(fold)
        files |= {f"{fold.name}/{inside}": path for inside, path in shareable_files(fold).items()}
    metadata = read_json(bundle / "configs" / "metadata.json")
    metadata["required_packages_version"] = REQUIRED_PACKAGES | metadata["required_packages_version"]
    # The zip gets this voxmix, so an older bundle's configs go into it in today's format.
    texts = {name: _config_text(files[name]) for name in files if name.endswith(CONFIGS[1:])}
    texts["requirements.txt"] = requirements(metadata)

    with replacing(archive.parent, "pack", overwrite=True, manifest=False) as staged:
        temporary = staged / archive.name
        with zipfile.ZipFile(temporary, "w") as target:
            for inside in sorted({*files, *texts}):
                entry = zipfile.ZipInfo(f"{name or archive.stem}/{inside}")  # dated 1980, whatever the file's time
                entry.create_system, entry.external_attr = 3, 0o100644 << 16
                content = texts[inside].encode() if inside in texts else files[inside].read_bytes()
                target.writestr(entry, content, zipfile.ZIP_STORED if inside.endswith(".pt") else zipfile.ZIP_DEFLATED)
        checksum = file_digest(temporary)
        if archive.exists() and not overwrite and file_digest(archive) != checksum:
            raise VoxmixError(f"{archive}: exists with other content. Choose another name, or pass --overwrite.")
        write_text(staged / f"{archive.name}.sha256", f"{checksum}  {archive.name}\n")
    return checksum


def requirements(metadata: Mapping[str, Any]) -> str:
    pins = {"monai": metadata["monai_version"], **metadata["required_packages_version"]}
    return "".join(f"{package}=={version}\n" for package, version in pins.items())


def _config_text(path: Path) -> str:
    tree = read_config(path.parents[1], path.stem)
    return read_text(path) if tree == read_json(path) else config_text(tree)


def _check(bundle: Path) -> None:
    configs = {Path(name).stem: read_json(bundle / name) for name in CONFIGS}
    for name, config in configs.items():
        if local := next(_local_paths(config), None):
            path = bundle / "configs" / f"{name}.json"
            raise VoxmixError(f"{path}: holds the local path {local!r}. Remove it, or refer to @bundle_root.")
        if any(map(_is_private_uri, walk(config))):  # the message must not repeat a password
            path = bundle / "configs" / f"{name}.json"
            raise VoxmixError(f"{path}: holds a tracking URI, or a URL with a path or a password. Remove it.")
    if not {"monai_version", "required_packages_version"} <= configs["metadata"].keys():
        raise VoxmixError(f"{bundle / CONFIGS[0]}: does not list the packages' versions. Restore the file.")
    if configs["inference"].get("trained"):
        read_record(bundle)
        if not zipfile.is_zipfile(bundle / WEIGHTS):
            raise VoxmixError(f"{bundle / WEIGHTS}: is missing or truncated. Restore it, or train again.")
    modules = set(re.findall(r'"_target_": "(\w+)\.', json.dumps(configs)))
    if foreign := sorted(modules - {"voxmix", "monai", "torch", "ignite", "scripts"}):
        say(f"warning: the zip will need {some(foreign)}, which is not in it. Your own code belongs under scripts/.")


def _is_private_uri(node: Any) -> bool:
    if isinstance(node, dict):
        return any(key.endswith("tracking_uri") and value and not is_dynamic(value) for key, value in node.items())
    return isinstance(node, str) and bool(_PRIVATE_URI.search(node))


def _local_paths(config: Any) -> Iterator[str]:
    texts = (node for node in walk(config) if isinstance(node, str))
    return (text for text in texts if _LOCAL_PATH.search(re.sub(r"@bundle_root\)?\s*\+\s*['\"]", "", text)))
