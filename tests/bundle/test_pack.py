import functools
import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sysconfig
import threading
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from helpers import BUNDLES, NARROW, ROOT, TINY, flags, load, make_dataset, predict, python, same_weights, train
from voxmix import __version__
from voxmix.bundle.pack import pack
from voxmix.cli import main
from voxmix.errors import VoxmixError


@pytest.mark.slow
def test_a_zip_is_reproducible_and_holds_only_what_is_fit_to_share(trained, data, tmp_path):
    used = shutil.copytree(trained, tmp_path / "used", copy_function=shutil.copy)
    predict(used, data, used / "masks")
    for bundle, folder in ((trained, "a"), (used, "b")):
        assert main(["pack", str(bundle), str(tmp_path / folder / "blobs.zip")]) == 0
    content = (tmp_path / "a" / "blobs.zip").read_bytes()
    assert content == (tmp_path / "b" / "blobs.zip").read_bytes()
    assert (tmp_path / "a" / "blobs.zip.sha256").read_text() == f"{hashlib.sha256(content).hexdigest()}  blobs.zip\n"
    with zipfile.ZipFile(tmp_path / "a" / "blobs.zip") as archive:
        tops = {"/".join(name.split("/")[:2]) for name in archive.namelist()}
        everything = b"".join(map(archive.read, archive.namelist()))
        card = archive.read("blobs/docs/README.md").decode()
    assert tops == {f"blobs/{name}" for name in ("LICENSE", "configs", "docs", "models", "requirements.txt", "voxmix")}
    assert not [
        word
        for word in ("smith", str(data.parent), str(trained.parent), str(ROOT) + "/")
        if word.encode() in everything
    ]
    assert all(
        part in card for part in ("## Data", "| ball | 2 | 0.", "## Recipe", "## Limits", f"voxmix {__version__}")
    )


@pytest.mark.slow
def test_a_local_path_or_another_zip_stops_packing(trained, data, tmp_path):
    with pytest.raises(VoxmixError, match="holds the local path '/data/smith'"):
        pack(train("conv", data, tmp_path / "run", **{"loss#_desc_": "/data/smith"}), tmp_path / "a.zip")
    pack(BUNDLES / "conv", tmp_path / "a.zip")
    with pytest.raises(VoxmixError, match="exists with other content"):
        pack(trained, tmp_path / "a.zip")


@pytest.mark.slow
def test_release_assets_are_named_as_monai_expects(tmp_path):
    assert python(ROOT / "scripts" / "build_release.py", tmp_path).returncode == 0
    for folder in BUNDLES.iterdir():
        version = json.loads((folder / "configs" / "metadata.json").read_text())["version"]
        with zipfile.ZipFile(tmp_path / f"{folder.name}_v{version}.zip") as archive:
            assert {name.split("/")[0] for name in archive.namelist()} == {folder.name}


@pytest.mark.parametrize("later", [{"package#version": "9.0.0"}, {"package#config_format": 3}])
def test_a_bundle_of_a_later_voxmix_says_so(trained, data, tmp_path, later):
    with pytest.raises(VoxmixError, match=rf"needs voxmix .* but this process has voxmix {__version__} from"):
        predict(trained, data, tmp_path, **later)


@pytest.fixture(scope="module")
def bare_monai(tmp_path_factory):
    """Run ``monai.bundle`` in an environment that links in MONAI, the listed packages and their dependencies alone."""
    root = tmp_path_factory.mktemp("bare")
    venv.create(root, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": root}))
    listed = json.loads((BUNDLES / "conv" / "configs" / "metadata.json").read_text())["required_packages_version"]
    wanted, seen = ["monai", *listed], set()
    while wanted:
        if (package := metadata.distribution(wanted.pop())).name not in seen:
            seen.add(package.name)
            needs = map(Requirement, package.requires or [])
            wanted += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(package.locate_file(top))
    options = {"capture_output": True, "text": True, "cwd": root, "env": os.environ | {"PYTHONPATH": ""}}
    assert "No module named 'voxmix'" in subprocess.run([root / "bin/python", "-c", "import voxmix"], **options).stderr

    def run(*words, **settings):
        result = subprocess.run([root / "bin/python", "-m", "monai.bundle", *words, *flags(**settings)], **options)
        assert result.returncode == 0, result.stderr

    return run


@pytest.fixture
def download(bare_monai, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def fetch(bundle, name):
            pack(bundle, tmp_path / f"{name}.zip")
            url = f"http://127.0.0.1:{server.server_port}/{name}.zip"
            bare_monai("download", name=name, url=url, bundle_dir=tmp_path / "zoo")
            return tmp_path / "zoo" / name

        yield fetch
        server.shutdown()


@pytest.mark.slow
def test_a_downloaded_bundle_predicts_without_voxmix(trained, data, tmp_path, download, bare_monai):
    root = download(trained, "blobs")
    config = root / "configs" / "inference.json"
    bare_monai(
        "run", "inference", config_file=config, bundle_root=root, dataset_dir=data, output_dir=tmp_path / "theirs"
    )
    for path in predict(trained, data, tmp_path / "ours").glob("*.nii.gz"):
        np.testing.assert_array_equal(load(tmp_path / "theirs" / path.name), load(path))


@pytest.mark.slow
def test_a_downloaded_untrained_bundle_trains_and_predicts_without_voxmix(data, tmp_path, download, bare_monai):
    root, run = download(BUNDLES / "conv", "conv"), tmp_path / "run"
    bare_monai(
        "run",
        "training",
        config_file=root / "configs/train.json",
        dataset_dir=data,
        output_dir=run,
        max_steps=3,
        **TINY,
    )
    shutil.rmtree(root)
    bare_monai("run", config_file=run / "configs" / "inference.json", dataset_dir=data, output_dir=tmp_path / "out")
    assert same_weights(run, train("conv", data, tmp_path / "ours"))
    assert len(list((tmp_path / "out").glob("*.nii.gz"))) == 10


@pytest.mark.slow
def test_folds_are_trained_and_their_zip_predicts_without_voxmix(tmp_path, download, bare_monai):
    data, run = make_dataset(tmp_path / "data", 2), tmp_path / "run"
    config = download(BUNDLES / "conv", "conv") / "configs/train.json"
    settings = TINY | NARROW | {"max_steps": 1, "fold": "each", "background_logit": 0, "largest_component": False}
    bare_monai("run", "training", config_file=config, dataset_dir=data, output_dir=run, **settings)
    config = download(run, "folds") / "configs/inference.json"
    bare_monai("run", config_file=config, bundle_root=config.parents[1], dataset_dir=data, output_dir=tmp_path / "out")
    both = predict(run / "fold_0", data, tmp_path / "both", ensemble=[run / "fold_1"]) / "smith0.nii.gz"
    np.testing.assert_array_equal(load(tmp_path / "out" / "smith0.nii.gz"), load(both))
    assert (load(both) != load(predict(run / "fold_0", data, tmp_path / "one") / "smith0.nii.gz")).any()


@pytest.mark.parametrize(
    "entry",
    [
        {"tracking_uri": "https://mlflow.hospital.example"},
        {"_server": "postgresql://ada:secret@db.example/runs"},
        {"_store": "$str('sqlite:////home/ada/runs.db')"},
    ],
)
def test_a_tracking_uri_stops_the_packing_and_is_not_repeated(trained, tmp_path, entry):
    config = shutil.copytree(trained, tmp_path / "run") / "configs" / "train.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | entry))
    with pytest.raises(VoxmixError, match=r"train\.json: holds a tracking URI") as caught:
        pack(tmp_path / "run", tmp_path / "run.zip")
    assert "secret" not in str(caught.value)
    assert not (tmp_path / "run.zip").exists()
