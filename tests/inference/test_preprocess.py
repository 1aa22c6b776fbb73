from helpers import blobs, save
from voxmix.inference.preprocess import LoadImageAsScand


def test_a_data_list_s_note_called_series_is_not_taken_for_dicom(tmp_path):
    image = blobs(0)[0]
    item = LoadImageAsScand()({"image": save(tmp_path / "a.nii", image), "series": "T2 axial"})
    assert item["image"].shape == (1, *image.shape) and "series" not in item
