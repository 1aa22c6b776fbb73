"""Imported models against the masks of nnUNetv2_predict, and their steps against SciPy and plain sums."""

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage

import voxmix
from helpers import ORIENTATIONS, load, make_plan, predict, record, turned
from voxmix.cli import main
from voxmix.errors import VoxmixError
from voxmix.image.volume import Volume
from voxmix.inference.logits import as_probabilities_, by_class, logits_in, mixed, restore_from_logits
from voxmix.inference.windows import SlidingWindows
from voxmix.nnunet.importing import import_nnunet
from voxmix.transforms.prepare import prepare_image

PLAIN, REGIONS, SLICES = "Dataset011_Plain", "Dataset012_ResEnc", "Dataset013_Slices"
RULES = {"masked": [False], "order": 3, "order_z": 0, "separate_z": None}
WHOLE = (slice(None),) * 3


def least_dice(ours, theirs):
    assert ours.shape == theirs.shape and {1, 2} <= {*np.unique(theirs)}
    return min(2 * np.sum((ours == k) & (theirs == k)) / (np.sum(ours == k) + np.sum(theirs == k)) for k in (1, 2))


def predicted(model, stored, name, number, axes, **options):
    images = [turned(nib.load(path), axes) for path in sorted(stored.glob(f"scans/{name}/test{number}_*"))]
    return model.predict(np.stack([image.get_fdata() for image in images]), images[0].affine, **options)


@pytest.mark.parametrize(("name", "axes"), [(PLAIN, "LPS"), (REGIONS, "RIA"), (SLICES, "RAS")])
def test_masks_are_nnunets_whichever_way_the_scan_is_stored(stored, tmp_path, name, axes):
    import_nnunet(stored / "exported.zip" if name == PLAIN else stored / "results" / name, tmp_path, axes=axes)
    model, random = voxmix.load(tmp_path, largest_component=False), np.random.default_rng(len(name))
    for number, order in enumerate(random.choice(ORIENTATIONS, 3)):
        theirs = np.asarray(turned(nib.load(stored / "theirs" / name / f"test{number}.nii.gz"), order).dataobj)
        result = predicted(model, stored, name, number, order, probabilities=True)
        assert least_dice(result.mask, theirs) >= 0.995
        np.testing.assert_allclose(result.probabilities.sum(axis=0), 1, atol=1e-5)
        assert np.mean(result.probabilities.argmax(axis=0) == theirs) > 0.998


def test_the_stored_post_processing_is_nnunets(stored, imported, tmp_path, capsys):
    predict(imported, stored / "scans" / PLAIN, tmp_path)
    changed = 0
    for path in stored.glob(f"cleaned/{PLAIN}/*"):
        removed = load(stored / "theirs" / PLAIN / path.name) != load(path)
        changed += removed.sum()
        assert least_dice(ours := load(tmp_path / path.name), load(path)) >= 0.995 and not ours[removed].any()
    assert changed and "the clean-up removed" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "axes"), [(REGIONS, "RIA"), (SLICES, "LSP")])
def test_an_older_import_without_its_axis_order_writes_no_mask_until_that_is_added(stored, tmp_path, name, axes):
    """voxmix 0.4 stored the plan of RAS files, and nnU-Net's transposition with it."""
    expected = import_nnunet(stored / "results" / name, tmp_path / "new", axes=axes).plan
    plan = import_nnunet(stored / "results" / name, old := tmp_path / "old", axes="RAS").plan
    transpose = ["SAR".index(axis) for axis in plan["axes"]]
    for path in old.rglob("*.json"):
        path.write_text(path.read_text().replace('"separate_z"', f'"transpose": {transpose}, "separate_z"'))
    with pytest.raises(VoxmixError, match=r"left and right.*voxmix upgrade \S+old --training_scans"):
        predict(old, stored / "scans" / name, tmp_path / "masks")
    assert not (tmp_path / "masks").exists()

    assert main(["upgrade", str(old), "--axes", axes.lower()]) == 0
    assert record(old)["plan"] == expected
    masks = [predicted(voxmix.load(bundle), stored, name, 1, "PSR").mask for bundle in (old, tmp_path / "new")]
    np.testing.assert_array_equal(*masks)
    assert main(["upgrade", str(old), "--axes", "LPS"]) == 1


def test_mirroring_keeps_the_anatomical_axes_of_training(stored, tmp_path):
    import_nnunet(stored / "results" / SLICES, tmp_path, axes="LSP")
    plan = record(tmp_path)["plan"]
    assert (plan["axes"], plan["mirror_axes"]) == ("PSL", ["left-right", "superior-inferior"])


@pytest.mark.parametrize("seed", range(12))
def test_a_scan_is_normalised_and_then_zoomed_within_its_range(seed):
    random, thick, masked = np.random.default_rng(seed), seed % 4, seed % 2 == 0
    spacing = random.choice([0.75, 1, 1.25, 1.5], 3) * np.where(np.arange(3) == thick, 8, 1)
    values = random.choice([0, 50, 400], random.integers(5, 12, 3), p=[0.1, 0.7, 0.2]).astype(np.float32)
    target = [float(side) for side in spacing * random.uniform(0.85, 1.15, 3)]
    plan = make_plan(axes="RAS", spacing=target, intensity=[{}], nnunet=RULES | {"masked": [masked]})
    image, _ = prepare_image(Volume(np.pad(values, 2)[None], np.diag([*spacing, 1])), plan)

    inside = ndimage.binary_fill_holes(values != 0) | (not masked)
    values = (values - values[inside].mean()) / values[inside].std() * inside
    shape = np.rint(values.shape * spacing / target).astype(int)

    def zoom(array, shape):
        return ndimage.zoom(array, shape / array.shape, mode="nearest", grid_mode=True).clip(array.min(), array.max())

    if thick < 3:
        nearest = (np.arange(shape[thick]) + 0.5) * values.shape[thick] // shape[thick]
        expected = np.stack([zoom(values.take(int(at), thick), np.delete(shape, thick)) for at in nearest], thick)
    else:
        expected = zoom(values, shape)
    np.testing.assert_allclose(image[0], expected, atol=2e-4)


def test_regions_are_painted_in_turn_even_where_they_contradict():
    logits = torch.randn(2, 3, 5, 6, 7, generator=torch.Generator().manual_seed(0)) * 6
    regions, order = {"whole": [1, 2, 3, 4], "core": [1, 3], "inner": [3]}, [2, 1, 3]
    labels = {"label_values": [1, 2, 3, 4], "label_names": [*"abcd"], "regions": regions, "region_order": order}
    plan = make_plan(**labels, axes="RAS", spacing=[2, 2, 2], nnunet=RULES, logits=True)
    trace = prepare_image(Volume(np.ones((1, 10, 12, 14), np.float32), np.eye(4)), plan)[1]
    first, second = as_probabilities_(by_class(logits, order, 5), order).numpy()
    np.testing.assert_allclose(logits_in(first, WHOLE, order)[order], logits[0], atol=1e-4)

    expected = np.zeros(trace.shape, int)
    for value, region in zip(order, logits.mean(0).numpy(), strict=True):
        expected[ndimage.zoom(region, 2, order=1, mode="nearest", grid_mode=True) > 0] = value
    mask = restore_from_logits(mixed(first, 1, second, WHOLE, order), trace, plan)[0]
    np.testing.assert_array_equal(mask.array, expected)


def test_the_top_classes_give_the_mask_of_all_logits():
    """Forty organs as slabs, from a network whose logits depend on the window."""
    plan = make_plan(label_values=[*range(1, 40)], label_names=[*map(str, range(39))], nnunet=RULES, logits=True)
    ramp = np.indices((1, 33, 30, 28)).sum(axis=0, dtype=np.float32) / 2.3 + 0.1
    image, trace = prepare_image(Volume(ramp, np.diag([1.2, 1.2, 1.7, 1])), plan)

    def network(window):
        return -4 * (window + 0.02 * window.mean() - torch.arange(40.0).view(1, -1, 1, 1, 1)).abs()

    windows, image = SlidingWindows([12, 12, 12], painted=[], batch_voxels=1), torch.from_numpy(image)[None]
    full, top_k = windows(image, network)[0].numpy(), windows.predict(image, network, top_k=True)[0][0]
    pairs = [(full, top_k), (mixed(full, 1, full, WHOLE, []), mixed(top_k, 1, top_k, WHOLE, []))]
    for pair in pairs:
        first, second = (restore_from_logits(scores, trace, plan)[0].array for scores in pair)
        assert len(np.unique(first)) > 35 and np.mean(first == second) > 0.999
