import functools
import json

import numpy as np
import pytest
from scipy import ndimage

from voxmix.dataset.description import read_case_table
from voxmix.dataset.phantoms import CLINICS, LABELS, make_phantom, write_phantoms
from voxmix.errors import VoxmixError
from voxmix.image.io import read_image, read_mask
from voxmix.image.volume import bounding_box

PROSTATE, BLADDER, RECTUM, VESICLES = LABELS
SEEDS = range(4)
PATIENTS = [(clinic, seed) for clinic in CLINICS for seed in SEEDS]
COARSE = {"spacing": (6, 6, 6)}

phantom = functools.cache(make_phantom)


def millilitres(label, organ):
    return np.count_nonzero(label.array == organ) * label.voxel_ml


def ras_mm(label, organ):
    return np.argwhere(label.array == organ) @ label.affine[:3, :3].T + label.affine[:3, 3]


def core(image, label, organ, depth=1):
    return image.array[ndimage.binary_erosion(label.array == organ, iterations=depth)]


def test_clinic_and_seed_fix_the_patient():
    image, label = make_phantom("A", 1, **COARSE)
    again = make_phantom("A", 1, **COARSE)
    assert np.array_equal(image.array, again[0].array) and np.array_equal(label.array, again[1].array)
    for other in (("A", 2), ("B", 1)):
        assert not np.array_equal(label.array == PROSTATE, make_phantom(*other, **COARSE)[1].array == PROSTATE)


@pytest.mark.slow
@pytest.mark.parametrize(("clinic", "seed"), PATIENTS)
def test_organs_are_whole_and_of_human_size(clinic, seed):
    _, label = phantom(clinic, seed)
    for organ, (low, high) in {PROSTATE: (15, 80), BLADDER: (45, 400), RECTUM: (30, 120), VESICLES: (4, 22)}.items():
        assert low < millilitres(label, organ) < high, LABELS[organ]
    for organ in (PROSTATE, BLADDER, RECTUM):
        assert ndimage.label(label.array == organ, np.ones((3, 3, 3)))[1] == 1, LABELS[organ]
    for span, side in zip(bounding_box(label.array > 0), label.shape, strict=True):
        assert span.start > 0 and span.stop < side


@pytest.mark.parametrize(("clinic", "seed"), PATIENTS)
def test_organs_lie_where_they_do_in_a_man(clinic, seed):
    _, label = phantom(clinic, seed)
    prostate, bladder, rectum, vesicles = (ras_mm(label, organ).mean(axis=0) for organ in LABELS)
    assert rectum[1] < vesicles[1] < prostate[1] < bladder[1]
    assert prostate[2] + 10 < vesicles[2] < bladder[2]
    sideways = ras_mm(label, VESICLES)[:, 0] - prostate[0]
    assert sideways.min() < -15 and sideways.max() > 15


@pytest.mark.parametrize("clinic", CLINICS)
def test_tissues_have_their_hounsfield_units(clinic):
    image, label = phantom(clinic, 0)
    assert core(image, label, PROSTATE).mean() == pytest.approx(40, abs=7)
    assert core(image, label, BLADDER, 2).mean() == pytest.approx(10, abs=9)
    assert image.array[:3, :3].mean() == pytest.approx(-1000, abs=5)
    body = image.array[image.array > -500]
    for low, high, share in ((-130, -70, 0.2), (20, 80, 0.2), (300, 1500, 0.02)):  # fat, muscle, bone
        assert np.mean((low < body) & (body < high)) > share


def test_some_rectums_hold_gas():
    gas = [image.array[label.array == RECTUM].min() < -500 for image, label in (phantom(*key) for key in PATIENTS)]
    assert any(gas) and not all(gas)


def test_clinics_differ_in_spacing_noise_and_bladder_filling():
    filling = {}
    for name, clinic in CLINICS.items():
        image, label = phantom(name, 0)
        assert (image.array.dtype, label.array.dtype, image.axes) == (np.int16, np.uint8, "LPS")
        assert image.same_grid(label) and image.spacing == pytest.approx(clinic.spacing)
        assert core(image, label, BLADDER, 3).std() == pytest.approx(clinic.noise_hu, rel=0.15)
        filling[name] = np.mean([millilitres(phantom(name, seed)[1], BLADDER) for seed in SEEDS])
    assert filling["C"] + 40 < filling["A"] < filling["B"] - 40
    assert len({clinic.spacing for clinic in CLINICS.values()}) == len(CLINICS)


@pytest.mark.slow
def test_another_grid_shows_the_same_patient():
    _, usual = phantom("A", 0)
    _, fine = make_phantom("A", 0, shape=(130, 170, 100), spacing=(1, 1, 1.5))  # more than one slab
    for organ in LABELS:
        assert millilitres(fine, organ) == pytest.approx(millilitres(usual, organ), rel=0.08)
        assert ras_mm(fine, organ).mean(axis=0) == pytest.approx(ras_mm(usual, organ).mean(axis=0), abs=1)


def test_offset_moves_the_patient_and_may_cut_him_off():
    _, label = make_phantom(**COARSE)
    _, moved = make_phantom(**COARSE, offset_mm=(12, -18, 60))
    assert np.array_equal(moved.array[2:, :-3, 10:], label.array[:-2, 3:, :-10])
    assert millilitres(moved, BLADDER) < millilitres(label, BLADDER) / 2
    assert not make_phantom(**COARSE, offset_mm=(900, 0, 0))[1].array.any()


def test_a_long_scan_has_a_trunk_above_and_two_legs_below():
    image, _ = make_phantom(shape=(85, 85, 82), **COARSE)
    assert [ndimage.label(image.array[..., end] > -500)[1] for end in (0, -1)] == [2, 1]


@pytest.mark.slow
def test_the_data_set_reads_back(tmp_path):
    write_phantoms(tmp_path, {"A": 2, "C": 1})
    description = json.loads((tmp_path / "dataset.json").read_text())
    assert description["modality"] == {"0": "CT"} and "synthetic" in description["description"]
    assert description["labels"]["4"] == "seminal_vesicles"
    assert read_case_table(tmp_path / "cases.csv") == {
        case.lower(): {"patient": case, "site": case[0]} for case in ("A_001", "A_002", "C_001")
    }
    hashes = set()
    for files in description["training"]:
        image, label = read_image([tmp_path / files["image"]]), read_mask(tmp_path / files["label"])
        assert image.same_grid(label) and set(np.unique(label.array)) == {0, *LABELS}
        hashes.add(image.content_hash())
    assert len(hashes) == 3

    write_phantoms(tmp_path / "other", {"C": 1}, seed=1)
    assert read_image([tmp_path / "other/imagesTr/C_001.nii.gz"]).content_hash() not in hashes
    with pytest.raises(VoxmixError, match=r"other cases \(A_002, C_001"):
        write_phantoms(tmp_path, {"A": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clinic": "D"}, "unknown clinic 'D'"),
        ({"seed": -1}, "seed is -1"),
        ({"shape": (64, 64)}, "shape is"),
        ({"spacing": (1, 0, 1)}, "spacing is"),
        ({"spacing": (0.01, 0.01, 0.01)}, "past the limit"),
        ({"offset_mm": (0, np.nan, 0)}, "offset_mm is"),
    ],
)
def test_impossible_phantoms_are_refused(options, message):
    with pytest.raises(VoxmixError, match=message):
        make_phantom(**options)


@pytest.mark.parametrize("counts", [{"A": 1, "D": 1}, {}, {"A": 1, "B": -1}])
def test_bad_counts_write_nothing(tmp_path, counts):
    with pytest.raises(VoxmixError):
        write_phantoms(tmp_path, counts)
    assert not any(tmp_path.iterdir())
