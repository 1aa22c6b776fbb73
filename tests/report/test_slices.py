import base64
import io

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from helpers import ORIENTATIONS, turned
from voxmix.image.volume import Volume
from voxmix.report.slices import SlicePictures


@pytest.mark.parametrize("across", "RAS")
def test_a_picture_is_the_same_in_every_axis_order_and_its_parts_line_up(across):
    """One bright voxel of an organ, and a doubtful one to its left, behind it or below it. Indices grow to RAS."""
    mask, doubt = np.zeros((7, 8, 9), np.uint8), np.zeros((7, 8, 9), np.float32)
    mask[5, 6, 7] = 1
    doubt[4, 6, 7] = doubt[5, 5, 7] = doubt[5, 6, 6] = 0.5
    row, column = 1, 1  # the right, the front and the top come first
    for axes in ORIENTATIONS:
        image = turned(nib.Nifti1Image(mask, np.diag([1, 2, 3, 1])), axes)
        stored = Volume(np.asarray(image.dataobj), image.affine)
        axis = next(at for at, to in enumerate(axes) if "RASLPI".index(to) % 3 == "RAS".index(across))
        pictures = SlicePictures(stored, stored, axis, {1: [1]}, doubt.__getitem__, "RAS")
        picture = pictures.draw(int(np.nonzero(stored.array)[axis][0]), 1)
        pixels = np.array(Image.open(io.BytesIO(base64.b64decode(picture["image"].partition(",")[2]))), int)
        assert np.argwhere(pixels[..., 1] == 255).tolist() == [[row, column]]
        assert np.argwhere(pixels[..., 0] > pixels[..., 1]).tolist() == [[row, column + 1], [row + 1, column]]
        corners = np.array(picture["contours"][0][1].strip("MZ").split(), int).reshape(-1, 2) / 2
        assert corners.mean(axis=0).tolist() == [column + 0.5, row + 0.5]
        assert picture["mm"] == {"S": [7, 16], "A": [7, 27], "R": [16, 27]}[across]
        assert picture["sides"] == {"S": "RLA", "A": "RLS", "R": "APS"}[across]
