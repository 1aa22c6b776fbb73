"""The same overlapping structures give the same scores and doses, whichever format holds them."""

import itertools
import json

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

import voxmix
from exports import POSITIONS, write_dose, write_scan
from helpers import ORIENTATIONS, rows, turned
from layouts import save_segments
from voxmix.cli import main
from voxmix.metrics.dvh import STANDARD
from voxmix.util.names import plain

NAMES = ("Rectum", "PTV_high", "Spinal_Cord", "node")
FORMATS = ("masks", "slicer", "outlines", "rtstruct", "seg", "separate")
SHAPE = (14, 12, 7)


def command(*words):
    assert main(list(map(str, words))) == 0


def random_structures(random, overlapping):
    """Blobs with holes and islands. Each has voxels on every slice between its ends."""
    structures, taken = {}, np.zeros(SHAPE, bool)
    for name in NAMES:
        field = ndimage.gaussian_filter(random.normal(size=SHAPE), 1.2)
        structures[name] = (field > np.quantile(field, 0.8)) & (overlapping | ~taken)
        taken |= structures[name]
    return structures


def respelt(random, structures):
    names = random.permutation(list(structures))
    return {random.choice([name.upper(), name.lower(), name]): structures[name] for name in names}


def save_turned(random, path, array, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(turned(nib.Nifti1Image(array.astype(np.uint8), affine), random.choice(ORIENTATIONS)), path)


def write_formats(random, root, structures, overlapping):
    """A series with its dose, and the structures in each format. Only the last three are written by voxmix."""
    position = random.choice(list(POSITIONS))
    scan = write_scan(root / "ct", random.integers(-900, 900, SHAPE), position, spacing=(5, 4, 3))
    affine, first = np.diag([-1, -1, 1, 1]) @ scan.matrix, scan.slices[0]
    centre = scan.mm(np.divide(SHAPE, 2))
    write_dose(
        root / "RD.dcm",
        lambda at: 70 * np.exp(-((at - centre - 3) ** 2).sum(axis=-1) / 900),
        centre - 60,
        (31, 26),
        range(0, 124, 4),
        step=4,
        FrameOfReferenceUID=first.FrameOfReferenceUID,
    )
    for name, mask in respelt(random, structures).items():
        save_turned(random, root / "masks" / first.PatientID / f"{name}.nii.gz", mask * random.integers(1, 255), affine)
    axes = random.choice(ORIENTATIONS)
    layers = {name: turned(nib.Nifti1Image(mask * np.uint8(1), affine), axes) for name, mask in structures.items()}
    arrays = respelt(random, {name: np.asarray(layer.dataobj) for name, layer in layers.items()})
    path = root / "slicer" / f"{first.PatientID}.seg.nrrd"
    save_segments(path, arrays, layers[NAMES[0]].affine, layered=overlapping, crop=True)
    squares = {
        name: [scan.box((x, x + 1), (y, y + 1), (z, z + 1))[0] for x, y, z in np.argwhere(mask)]
        for name, mask in respelt(random, structures).items()
    }
    (root / "outlines").mkdir()
    scan.draw(squares).rename(root / "outlines" / "RS.dcm")
    command("convert", "slicer", "ct", "rtstruct", "--format", "rtstruct")
    command("convert", "masks", "ct", "seg", "--format", "seg")
    command("convert", "outlines", "ct", "separate", "--format", "nifti", "--separate")
    if overlapping:
        return FORMATS
    for folder in ("map", "other_map"):
        values = dict(zip(respelt(random, structures), random.permutation(9)[:4] + 1, strict=True))
        spelt = {name.lower(): mask for name, mask in structures.items()}
        label_map = sum(spelt[name.lower()] * value for name, value in values.items())
        save_turned(random, root / folder / f"{first.PatientID}.nii.gz", label_map, affine)
        (root / folder / "dataset.json").write_text(json.dumps({"labels": {k: int(v) for k, v in values.items()}}))
    return (*FORMATS, "map", "other_map")


@pytest.fixture(params=[(0, True), (1, False), (2, True)], ids=str)
def written(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("voxmix.image.dose.FEWEST_SAMPLES", 2000)
    monkeypatch.setattr("voxmix.scoring.output._examples", lambda *_: [])
    seed, overlapping = request.param
    random = np.random.default_rng(seed)
    structures = random_structures(random, overlapping)
    assert (sum(mask * 1 for mask in structures.values()).max() > 1) == overlapping
    return structures, write_formats(random, tmp_path, structures, overlapping)


def volumes(structures):
    return {plain(name): pytest.approx(mask.sum() * 0.06, 1e-4) for name, mask in structures.items()}


@pytest.mark.slow
def test_every_pair_of_formats_agrees_in_python(written):
    structures, formats = written
    for pair in itertools.product(formats, repeat=2):
        scores = voxmix.score(*pair, images="ct")
        assert {(row.dice, row.hd_mm) for row in scores} == {(1, 0)}, pair
        assert {plain(row.organ): row.reference_ml for row in scores} == volumes(structures), pair
    upper = {name.upper(): mask for name, mask in structures.items()}
    scores = voxmix.score(upper, structures, spacing=(5, 4, 3))
    assert {plain(row.organ): row.prediction_ml for row in scores if row.dice == 1} == volumes(structures)


@pytest.mark.slow
def test_every_pair_of_formats_agrees_in_the_commands(written, tmp_path):
    structures, formats = written
    doses = []
    for index, reference in enumerate(formats):
        out, sets = tmp_path / "out" / reference, [f"{name}={name}" for name in formats]
        command("compare", reference, out / "all", *sets, "--images", "ct", "--dose", "RD.dcm")
        command("score", formats[index - 1], reference, out / "one", "--images", "ct", "--dose", "RD.dcm")
        for folder, count in (("all", len(formats)), ("one", 1)):
            assert [row["dice"] for row in rows(out / folder / "cases.csv")] == ["1.0"] * len(NAMES) * count
            differences = rows(out / folder / "dose_differences.csv")
            assert len(differences) == len(NAMES) * count
            cells = [float(cell) for row in differences for key, cell in row.items() if key.startswith("delta_")]
            assert np.abs(cells).max() < 2e-3, reference  # NIfTI's affine is float32
        command("dvh", "RD.dcm", reference, out / "dvh", "--images", "ct")
        table = {plain(row["organ"]): row for row in rows(out / "dvh" / "dose.csv")}
        assert {name: float(row["volume_cc"]) for name, row in table.items()} == volumes(structures)
        doses.append([float(table[plain(name)][measure.key]) for name in NAMES for measure in STANDARD])
    assert np.ptp(doses, axis=0).max() < 2e-3
