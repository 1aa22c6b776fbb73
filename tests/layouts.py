"""One small data set, written in each layout and format that people have."""

import json

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from helpers import blobs, save

ORGANS = {1: "ball", 2: "cube"}
AFFINE = nib.affines.from_matvec(Rotation.from_euler("z", 10, degrees=True).as_matrix() * [-1.5, 1.5, 2], [30, -8, 5])


def itk_image(array, affine=AFFINE):
    """An (x, y, z) or (x, y, z, layer) array as an ITK image."""
    image = sitk.GetImageFromArray(array.swapaxes(0, 2), isVector=array.ndim == 4)
    lps, spacing = np.diag([-1, -1, 1, 1]) @ affine, nib.affines.voxel_sizes(affine)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    return image


def save_itk(path, array, affine=AFFINE, compressed=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(itk_image(array, affine), path, compressed)
    return path


def cropped(array, affine=AFFINE):
    (box,) = ndimage.find_objects(array.reshape(*array.shape[:3], -1).any(axis=3).view(np.uint8))
    return array[box], affine @ nib.affines.from_matvec(np.eye(3), [side.start for side in box])


def save_segments(path, masks, affine=AFFINE, *, layered=False, crop=False):
    """As 3D Slicer saves ``masks``, by name: numbered in their order, or each as 1 in a layer of its own."""
    stack = np.stack(list(masks.values()), axis=-1).astype(np.uint8)
    array = stack if layered else (stack * np.arange(1, len(masks) + 1, dtype=np.uint8)).max(axis=-1)
    image = itk_image(*(cropped(array, affine) if crop else (array, affine)))
    for index, name in enumerate(masks):
        image.SetMetaData(f"Segment{index}_Name", name)
        image.SetMetaData(f"Segment{index}_LabelValue", str(1 if layered else index + 1))
        image.SetMetaData(f"Segment{index}_Layer", str(index if layered else 0))
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path, True)
    return path


def by_name(label, backwards=False):
    return {name: label == value for value, name in sorted(ORGANS.items(), reverse=backwards)}


def channels(image):
    return {"flair": image + 1000, "t1": 2000 - image, "t1ce": np.abs(image), "t2": image**2 / 100}


def write_layout(root, layout, count=3):
    """The cases ``p0``, ``p1`` and so on. Layouts that name their organs themselves get no dataset.json."""
    for index in range(count):
        case, (image, label) = f"p{index}", blobs(index)
        if layout in (".mhd", ".nhdr", ".hdr"):
            save_itk(root / "images" / f"{case}{layout}", image, compressed=index == 1 and layout != ".hdr")
            save_itk(root / "labels" / f"{case}{layout}", label)
        elif layout in ("brats", "brats_2023", "brats_graded", "clean_channels"):
            folder = root / ("HGG" if index else "LGG") / case if layout == "brats_graded" else root / case
            newer = {"flair": "t2f", "t1": "t1n", "t1ce": "t1c", "t2": "t2w", "seg": "seg"}
            for number, (name, array) in enumerate((channels(image) | {"seg": label}).items()):
                path = folder / (f"{case}-{newer[name]}.nii.gz" if layout == "brats_2023" else f"{case}_{name}.nii.gz")
                if layout == "clean_channels":
                    path = root / (f"labels/{case}.nii.gz" if name == "seg" else f"images/{case}_{number:04}.nii.gz")
                save(path, array, AFFINE)
        else:
            scan = root / case / "ct.nii.gz" if layout == "totalsegmentator" else root / "images" / f"{case}.nii.gz"
            save(scan, image, AFFINE)
            _write_label(root, layout, case, label, backwards=index == 1)
    if layout not in ("totalsegmentator", "mask_folders", "slicer_cropped", "slicer_layers"):
        names = {"channel_names": dict(enumerate(channels(image)))} if layout == "clean_channels" else {}
        (root / "dataset.json").write_text(json.dumps({"labels": ORGANS} | names))
    return root


def _write_label(root, layout, case, label, backwards):
    if layout in ("totalsegmentator", "mask_folders"):
        folder = root / case / "segmentations" if layout == "totalsegmentator" else root / "labels" / case
        for name, mask in by_name(label).items():
            save(folder / f"{name}.nii.gz", mask.astype(np.uint8) * np.uint8(255 if backwards else 1), AFFINE)
    elif layout.startswith("slicer"):
        masks = by_name(label, backwards and layout != "slicer_cropped")
        save_segments(root / "labels" / f"{case}.seg.nrrd", masks, layered=layout == "slicer_layers", crop=True)
    else:
        save(root / "labels" / f"{case}.nii.gz", label, AFFINE)


#: Each layout, and the clean one whose results it must give.
LAYOUTS = {
    **dict.fromkeys((".mhd", ".nhdr", ".hdr", "totalsegmentator", "mask_folders"), "clean"),
    **dict.fromkeys(("slicer_cropped", "slicer_layers", "slicer_renumbered"), "clean"),
    **dict.fromkeys(("brats", "brats_2023", "brats_graded"), "clean_channels"),
}
