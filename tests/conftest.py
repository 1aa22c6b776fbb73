import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of real scans and parity files."""
    if not os.environ.get("VOXMIX_SHARED"):
        pytest.skip("set VOXMIX_SHARED to the folder that holds data/ and reference/")
    return Path(os.environ["VOXMIX_SHARED"])
