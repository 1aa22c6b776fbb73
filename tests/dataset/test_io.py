import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from helpers import ORIENTATIONS, blobs, save, turned
from voxmix.errors import VoxmixError
from voxmix.image.io import read_image, read_mask, read_volume, write_volume
from voxmix.image.volume import Volume


def oblique(random):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec(random.uniform(-0.3, 0.3, 3)).as_matrix() * random.uniform(0.5, 4, 3)
    affine[:3, 3] = random.uniform(-300, 300, 3)
    return affine


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".NII"])
def test_every_format_gives_the_same_volume(tmp_path, suffix, seed):
    source = save(tmp_path / "a.nii.gz", blobs(seed)[0], oblique(np.random.default_rng(seed)))
    sitk.WriteImage(sitk.ReadImage(source), tmp_path / f"b{suffix.lower()}", useCompression=True)
    (tmp_path / f"b{suffix.lower()}").rename(tmp_path / f"b{suffix}")
    nifti, other = read_image([source]), read_image([tmp_path / f"b{suffix}"])
    np.testing.assert_array_equal(other.array, nifti.array)
    assert other.corner_offset_mm(nifti) < 1e-3


@pytest.mark.parametrize("form", ["4d.nii.gz", "vector.nrrd", "4d.mha"])
def test_channels_in_one_file(tmp_path, form):
    channels = np.stack([blobs(0)[0], blobs(1)[0]])
    if form.endswith(".gz"):
        save(tmp_path / form, np.moveaxis(channels, 0, -1))
    else:
        parts = [sitk.GetImageFromArray(channel.T) for channel in channels]
        sitk.WriteImage(sitk.Compose(parts) if "vector" in form else sitk.JoinSeries(parts), tmp_path / form)
    np.testing.assert_array_equal(read_image([tmp_path / form]).array, channels)


def test_orienting_agrees_with_nibabel_and_keeps_the_hash():
    random = np.random.default_rng(0)
    image = nib.Nifti1Image(random.normal(size=(3, 4, 5)).astype(np.float32), oblique(random))
    hashes = set()
    for source in ORIENTATIONS:
        stored, target = turned(image, source), random.choice(ORIENTATIONS)
        volume, expected = Volume(stored.get_fdata()[None], stored.affine), turned(image, target)
        np.testing.assert_array_equal(volume.oriented(target).array[0], expected.get_fdata())
        np.testing.assert_allclose(volume.oriented(target).affine, expected.affine, atol=1e-9)
        hashes.add(volume.content_hash())
    assert len(hashes) == 1


def test_metres_become_millimetres_and_are_written_back_as_metres(tmp_path):
    image = nib.Nifti1Image(blobs(0)[1], np.diag([0.001, 0.001, 0.003, 1]))
    image.header.set_xyzt_units("meter")
    image.header["descrip"] = "Smith^John"
    nib.save(image, tmp_path / "a.nii")
    mask = read_mask(tmp_path / "a.nii")
    assert mask.spacing == pytest.approx((1, 1, 3))
    write_volume(tmp_path / "b.nii", mask)
    np.testing.assert_array_equal(nib.load(tmp_path / "b.nii").affine, nib.load(tmp_path / "a.nii").affine)
    assert b"Smith" not in (tmp_path / "b.nii").read_bytes()


@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.97])
@pytest.mark.parametrize(
    ("suffix", "compress"), [(".nii", 0), (".nii.gz", 1), (".nrrd", 0), (".nrrd", 1), (".mha", 0), (".mha", 1)]
)
def test_a_truncated_file_is_named(tmp_path, suffix, compress, kept):
    path = tmp_path / f"cut{suffix}"
    sitk.WriteImage(sitk.GetImageFromArray(blobs(0)[0]), path, useCompression=bool(compress))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(VoxmixError, match=rf"cut{suffix}: truncated"):
        read_volume(path)


def test_a_flipped_bit_is_noticed(tmp_path):
    packed = bytearray(gzip.compress(save(tmp_path / "a.nii", blobs(0)[0]).read_bytes(), compresslevel=0))
    packed[5000] ^= 1
    (tmp_path / "b.nii.gz").write_bytes(packed)
    with pytest.raises(VoxmixError, match="damaged"):
        read_volume(tmp_path / "b.nii.gz")


def test_an_absurd_header_is_refused_before_reading(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(VoxmixError, match="past the limit"):
        read_volume(tmp_path / "huge.nii")
