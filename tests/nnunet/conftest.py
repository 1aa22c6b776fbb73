import tarfile
from pathlib import Path

import pytest

from voxmix.nnunet.importing import import_nnunet


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """Tiny models that nnU-Net trained on synthetic scans, with its masks. scripts/nnunet/agreement.py makes them."""
    with tarfile.open(Path(__file__).with_name("stored.tar.xz")) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("nnunet"), filter="data")
    return folder


@pytest.fixture(scope="session")
def imported(stored):
    """Two folds of a plain U-Net for CT, with post-processing, from nnU-Net's zip. Do not change it."""
    import_nnunet(stored / "exported.zip", stored / "plain", training_scans=stored / "raw" / "Dataset011_Plain")
    return stored / "plain"
