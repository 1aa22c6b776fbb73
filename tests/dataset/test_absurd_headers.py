import gzip
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from voxmix.errors import VoxmixError
from voxmix.image.io import read_volume, write_volume
from voxmix.image.volume import Volume


def header(suffix, side):
    sizes = f"{side} {side} {side}"
    if suffix == ".nrrd":
        return f"NRRD0004\ntype: double\ndimension: 3\nsizes: {sizes}\nendian: little\nencoding: raw\n\n".encode()
    if suffix == ".mha":
        return f"NDims = 3\nDimSize = {sizes}\nElementType = MET_DOUBLE\nElementDataFile = LOCAL\n".encode()
    nifti = nib.Nifti1Header()
    nifti.set_data_shape([side] * 3)
    nifti["vox_offset"] = 352
    content = nifti.binaryblock + bytes(100)
    return gzip.compress(content) if suffix == ".nii.gz" else content


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize(("side", "message"), [(30000, "past the limit"), (1000, "more than the file can hold")])
def test_it_is_refused_before_any_allocation(tmp_path, monkeypatch, suffix, side, message):
    (path := tmp_path / f"scan{suffix}").write_bytes(header(suffix, side))
    monkeypatch.setattr(sitk.ImageFileReader, "Execute", lambda _: pytest.fail("ITK allocates here, untraced"))
    tracemalloc.start()
    with pytest.raises(VoxmixError, match=message):
        read_volume(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


def test_an_empty_mask_at_the_best_compression_still_opens(tmp_path):
    write_volume(tmp_path / "a.nii", Volume(np.zeros((256, 256, 256), np.uint8), np.eye(4)))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress((tmp_path / "a.nii").read_bytes(), 9))
    assert read_volume(tmp_path / "a.nii.gz").shape == (256, 256, 256)
