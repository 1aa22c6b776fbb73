import pytest

from helpers import make_dataset


@pytest.fixture(autouse=True)
def one_job(monkeypatch):
    """Each further worker would import torch again."""
    monkeypatch.setenv("VOXMIX_CORES", "1")


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    data = make_dataset(tmp_path_factory.mktemp("sites"), 7)
    (data / "cases.csv").write_text("case,site\n" + "".join(f"smith{n},{site}\n" for n, site in enumerate("AAABBCC")))
    return data
