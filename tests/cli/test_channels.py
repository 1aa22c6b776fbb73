"""Several series or files as one case, from the import to the contours."""

import json
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from scipy.spatial.transform import Rotation

import voxmix
from exports import SECRETS, itk_series, same_examination, store, write_pet, write_scan
from helpers import load, make_plan, predict, record, save, stopped_at_first_checkpoint, train
from voxmix.bundle.fingerprint import OUR_CODE
from voxmix.bundle.launch import open_config, run_bundle
from voxmix.cli import main
from voxmix.dataset.channels import read_channels
from voxmix.dataset.layouts import find_scans
from voxmix.dicom.files import case_name
from voxmix.errors import VoxmixError
from voxmix.image.io import read_image
from voxmix.image.volume import Volume
from voxmix.inference.preprocess import LoadImageAsScand
from voxmix.planning.recipe import resolve
from voxmix.planning.request import read_request
from voxmix.review.plausibility import scan_warnings
from voxmix.transforms.prepare import prepare_image
from voxmix.util.names import are_reordered

LESION = np.s_[3:7, 4:8, 5:8]  # 48 voxels
SUV = np.ones((12, 12, 12))
SUV[LESION] = 8
SUV_WINDOW = {"low": 1, "high": 20, "mean": 6, "std": 4}


def code(scan):
    return case_name(scan.slices[0].SeriesInstanceUID)


def pet_ct(root, name="a", on="PET", **of_ct):
    """A PET of 6 mm pixels and a CT of 2 mm, whose first voxels share a centre. The lesion is drawn ``on`` those."""
    folder = root / "exports" / f"Müller {name}"
    pet = write_pet(folder / "pet", SUV, (6, 6, 3), PatientID=f"MRN4711{name}")
    hu = np.random.default_rng(ord(name)).integers(-1000, 200, (30, 34, 12))
    ct = write_scan(folder / "ct", hu, spacing=(2, 2, 3), **same_examination(pet) | of_ct)
    if "PET" in on:
        pet.draw({"GTV_PET": pet.box((3, 7), (4, 8), (5, 8))})
    if "CT" in on:
        ct.draw({"GTV_CT": ct.box((8, 17), (11, 23), (5, 8)), "bone": ct.box((2, 5), (2, 5), (1, 2))})
    return pet, ct


def run(root, *more, data="data", organs="tumour: [GTV*]"):
    (root / "organs.yaml").write_text(organs)
    return main(["import-dicom", str(root / "exports"), str(root / data), f"--organs={root / 'organs.yaml'}", *more])


def case_files(data, scan):
    return [load(path) for path in sorted(data.glob(f"*Tr/{code(scan)}*"))]


def test_channels_lie_on_the_first_ones_grid_as_itk_resamples_them(tmp_path):
    pet, ct = pet_ct(tmp_path)
    assert run(tmp_path, "--channels", "pet", "--channels", "Ct") == 0
    suv, hu, label = case_files(tmp_path / "data", pet)
    moving, fixed = sitk.Cast(itk_series(ct.folder), sitk.sitkFloat32), itk_series(pet.folder)
    expected = sitk.GetArrayFromImage(sitk.Resample(moving, fixed, defaultPixelValue=-1024)).T
    np.testing.assert_allclose(hu, expected, atol=0.1)
    np.testing.assert_allclose(suv, SUV, rtol=1e-5)
    np.testing.assert_array_equal(label, SUV == 8)
    assert json.loads((tmp_path / "data" / "dataset.json").read_text())["modality"] == {"0": "PET", "1": "CT"}
    assert main(["check", str(tmp_path / "data")]) == 0


def test_contours_of_any_series_in_the_frame_reach_the_named_grid(tmp_path, capsys):
    pet, ct = pet_ct(tmp_path, on="PET CT")
    assert run(tmp_path, "--channels", "PET,CT", organs="tumour: [GTV*]\nbone:") == 0
    assert "'GTV_CT' on the CT is not used" in capsys.readouterr().err
    label = case_files(tmp_path / "data", pet)[-1]
    assert np.array_equal(label == 1, SUV == 8) and np.argwhere(label == 2).tolist() == [[1, 1, 1]]

    assert run(tmp_path, "--channels", "PET,CT", "--grid", "ct", data="fine", organs="tumour: [GTV_PET]") == 0
    _, hu, label = case_files(tmp_path / "fine", ct)
    assert np.array_equal(hu, ct.array) and label[8:20, 11:23, 5:8].all() and label.sum() == 48 * 9

    assert run(tmp_path, "--channels", "PET", data="alone", organs="tumour: [GTV_CT]") == 0
    label = case_files(tmp_path / "alone", pet)[-1]
    assert label[3:6, 4:8, 5:8].all() and label.sum() == 36


def test_other_frames_and_missing_series_are_refused_by_name(tmp_path, capsys):
    good, _ = pet_ct(tmp_path)
    mri = write_scan(tmp_path / "exports" / "mri", modality="MR", PatientID="MRN4711a")
    mri.draw({"GTV": mri.box((1, 4), (1, 4), (1, 2))})
    apart, blank = pet_ct(tmp_path, "b", FrameOfReferenceUID="1.2.3"), pet_ct(tmp_path, "c", FrameOfReferenceUID="")
    lone, lost = pet_ct(tmp_path, "d")
    shutil.rmtree(lost.folder)
    assert run(tmp_path, "--channels", "PET,CT") == 1
    said = "".join(capsys.readouterr())
    assert f"{code(apart[0])} and the CT series {code(apart[1])} lie in different frames" in said
    assert f"{code(blank[1])} have no frame of reference UID" in said
    assert f"{code(lone)}: its patient has no CT" in said and "3 series or file(s)" in said
    assert [path.name for path in (tmp_path / "data" / "labelsTr").iterdir()] == [f"{code(good)}.nii.gz"]
    assert not any(secret in said for secret in SECRETS)


def test_the_corrected_pet_is_taken_and_two_cts_need_a_pattern(tmp_path, capsys):
    pet, ct = pet_ct(tmp_path, on="PET", SeriesDescription="CT WB")
    write_pet(pet.folder.with_name("nac"), SUV / 2, (6, 6, 3), CorrectedImage="DECY", **same_examination(pet))
    write_scan(ct.folder.with_name("lung"), ct.array // 2, spacing=(2, 2, 3), **same_examination(pet))
    assert run(tmp_path, "--channels", "CT,PET") == 1
    assert "2 series fit the channel CT" in capsys.readouterr().err
    assert run(tmp_path, "--channels", "CT=*wb*,PET") == 0
    hu, suv, _ = case_files(tmp_path / "data", ct)
    assert np.array_equal(hu, ct.array) and suv.max() == pytest.approx(8)


def test_mr_sequences_go_by_description_and_a_later_import_remembers_them(tmp_path, capsys):
    def patient(name):
        first = write_scan(tmp_path / "exports" / name / "0", modality="MR", SeriesDescription="t2_tse", PatientID=name)
        first.draw({"GTV": first.box((1, 4), (1, 4), (1, 2))})
        options = same_examination(first) | {"modality": "MR"}
        return [
            write_scan(first.folder.with_name(text), first.array // number, SeriesDescription=text, **options)
            for number, text in ((2, "AX T1"), (3, "AX T1 post"))
        ]

    scans = [patient("a")]
    assert run(tmp_path, "--channels", "T1, T1ce=*t1*post*|*gd*") == 0
    scans.append(patient("b"))
    assert (run(tmp_path, "--channels", "T2,T1"), run(tmp_path, "--modality", "MR"), run(tmp_path)) == (1, 1, 0)
    assert "was imported with --channels T1=*T1*,T1ce=*t1*post*|*gd*" in capsys.readouterr().err
    for plain, enhanced in scans:
        first, second, label = case_files(tmp_path / "data", plain)
        assert np.array_equal(first, plain.array) and np.array_equal(second, enhanced.array) and label.sum() == 9


@pytest.mark.parametrize("text", ["PET,CT", "pt; ct", "pet ct", "PET+CT", "PET/CT", "['PET', 'CT']", ("Pet", "CT,")])
def test_channels_may_be_typed_in_many_ways(text):
    assert read_channels(text) == ["PET", "CT"]


def test_reading_channels_again_changes_nothing():
    random, read = np.random.default_rng(0), 0
    for _ in range(2000):
        text = "".join(random.choice([*"*?=:|,; +/[]'", "CT", "pet", "t2", "é"], random.integers(1, 8)))
        try:
            channels = read_channels(text)
        except ValueError:
            continue
        read += 1
        assert read_channels(channels) == channels, text
    assert read > 200


@pytest.mark.parametrize("words", ["--modality PET --modality CT", "--modality pet,ct"])
def test_two_modalities_are_refused_in_favour_of_channels(tmp_path, capsys, words):
    pet_ct(tmp_path, on="PET CT")
    assert run(tmp_path, *words.split()) == 1
    assert "--channels PET,CT" in capsys.readouterr().err and not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    "line",
    [
        "import-dicom a b --phase 0 --phase 50",
        "convert a b c --format seg --format rtstruct",
        "predict a b c --format seg --format=nifti",
        "score a b c --labels x --labels y",
        "import-nnunet a b --axes LPS --axes RAS",
    ],
)
def test_no_flag_silently_keeps_the_last_of_two_values(line, capsys):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    assert stop.value.code == 2 and f"{line.split()[-4 + ('=' in line)]} is given twice" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(5))
def test_nifti_channels_are_resampled_by_position_if_asked(tmp_path, seed):
    random = np.random.default_rng(seed)
    slope, files, ramps = random.normal(size=3), [], []
    for name, side, count in (("first", 3, 6), ("second", 2, 24)):
        affine = np.eye(4)
        affine[:3, :3] = Rotation.random(random_state=random).as_matrix() * side * random.choice([-1, 1], 3)
        affine[:3, 3] = -affine[:3, :3].sum(axis=1) * (count - 1) / 2
        ramps.append(nib.affines.apply_affine(affine, np.moveaxis(np.indices([count] * 3), 0, -1)) @ slope)
        files.append(save(tmp_path / f"{name}.nii", ramps[-1], affine))
    with pytest.raises(VoxmixError, match="--repair resample"):
        read_image(files)
    scan = read_image(files, "resample")
    np.testing.assert_allclose(scan.array, [ramps[0]] * 2, atol=1e-3)
    assert not scan.notes and "covers only" in read_image(files[::-1], "resample").notes[0]


def test_channels_of_one_name_go_by_their_numbers(tmp_path):
    files = [save(tmp_path / "p1" / f"{name}.nii.gz", SUV) for name in ("pet", "ct", "seg")]
    with pytest.raises(VoxmixError, match="p1_0000, p1_0001"):
        find_scans(tmp_path, 2, names=["CT", "CT"])
    renamed = [path.rename(path.with_name(f"p1_000{number}.nii.gz")) for number, path in enumerate(files[:2])]
    assert find_scans(tmp_path, 2, names=["CT", "CT"]) == {"p1": tuple(renamed)}


@pytest.mark.parametrize(
    ("changes", "converted"),
    [
        ({"channels": ["SUV"], "intensity": [SUV_WINDOW]}, True),  # as nnU-Net plans it
        ({"channels": ["CT"], "intensity": [SUV_WINDOW]}, True),
        ({"channels": ["PET"], "intensity": [{}], "units": ["SUV"]}, True),
        ({"channels": ["PET"], "intensity": [{}], "units": ["stored"]}, False),
        ({"channels": ["PET"], "intensity": [{}]}, False),  # as voxmix 0.4 trained it
        ({"channels": ["PET"], "intensity": [SUV_WINDOW | {"low": 900, "high": 60_000}]}, False),
    ],
)
def test_a_model_gets_pet_in_the_unit_that_it_was_trained_on(tmp_path, changes, converted):
    write_pet(tmp_path, SUV)
    image = LoadImageAsScand(make_plan(**changes))({"image": tmp_path})["image"]
    assert int((image > 4).sum()) == (48 if converted else SUV.size)


def test_a_model_of_suv_takes_only_the_pet_of_a_study(tmp_path):
    pet, _ = pet_ct(tmp_path)
    load_image = LoadImageAsScand(make_plan(channels=["PET"], intensity=[{}], units=["SUV"]))
    assert load_image({"image": pet.folder.parent})["case"] == code(pet)


@pytest.mark.parametrize(
    ("values", "changes", "said"),
    [
        (SUV * 3000, {"intensity": [SUV_WINDOW]}, "wholly outside the model's range of 1 to 20"),
        (SUV, {"intensity": [SUV_WINDOW | {"low": 900, "high": 60_000}]}, "wholly outside"),
        (np.pad(SUV * 3000, 4), {"intensity": [SUV_WINDOW]}, "far outside the model's range, which is in SUV"),
        (np.pad(SUV * 3000, 4), {"intensity": [{}], "units": ["SUV"]}, "which is in SUV"),
    ],
)
def test_a_scan_outside_a_models_range_is_told_as_such(values, changes, said):
    (warning,) = scan_warnings(Volume(values[None], np.eye(4)), make_plan(channels=["PET"], **changes), {})
    assert said in warning
    assert not scan_warnings(Volume(SUV[None], np.eye(4)), make_plan(channels=["PET"], intensity=[SUV_WINDOW]), {})


def pet_dataset(root, name, factor=1):
    for index in range(3):
        save(root / "imagesTr" / f"{index}.nii.gz", (SUV + index) * factor)
        save(root / "labelsTr" / f"{index}.nii.gz", (SUV == 8).astype(np.uint8))
    (root / "dataset.json").write_text(json.dumps({"modality": {"0": name}, "labels": {"1": "lesion"}}))
    return root


@pytest.mark.parametrize(
    ("name", "factor", "keeps_scale", "shaded"),
    [("PET", 1, True, False), ("suv", 1, True, False), ("FDG-PET", 3000, False, False), ("PETRA", 1, False, True)],
)
@pytest.mark.parametrize("bundle", ["unet", "conv"])
def test_auto_keeps_the_scale_of_suv_and_gives_pet_no_coil(tmp_path, bundle, name, factor, keeps_scale, shaded):
    settings = {"preset": "auto", "dataset_dir": pet_dataset(tmp_path, name, factor), "fold": "all"}
    recipe = resolve(read_request(open_config(bundle, "training", settings)))
    steps = recipe.start().get("train#preprocessing").transforms
    assert any(type(step).__name__ == "RandShadingd" for step in steps) == shaded
    single, double = (prepare_image(Volume(SUV[None] * times, np.eye(4)), recipe.plan)[0] for times in (1, 2))
    assert (double > single + 0.1).all() if keeps_scale else np.allclose(single, double, atol=1e-4)
    assert recipe.plan.takes_suv == [keeps_scale]


@pytest.mark.slow
def test_a_run_on_pet_goes_on_as_an_earlier_release_planned_it(tmp_path):
    settings = {"preset": "auto", "fold": "all", "max_steps": 2, "checkpoint_minutes": 0, "locator_steps": 0}
    data, out = pet_dataset(tmp_path / "data", "PET"), tmp_path / "run"
    with stopped_at_first_checkpoint():
        run_bundle("training", "unet", data, out, **settings, shading=0.6, suv_scale=False)
    state = torch.load(path := out / "checkpoints" / "last.pt", weights_only=True)
    with pytest.raises(VoxmixError, match="suv_scale"):
        run_bundle("training", "unet", data, out, **settings, suv_scale=True)
    del state["identity"]["suv_scale"], state["identity"][OUR_CODE]
    torch.save(state, path)
    for _ in range(2):  # the second time, the record is this release's
        run_bundle("training", "unet", data, out, **settings)
    assert record(out)["identity"]["shading"] == 0.6 and "scaling" not in record(out)["plan"]


def test_pretraining_reads_dicom_pet_as_an_import_does(tmp_path):
    write_pet(tmp_path / "scans" / "a", SUV)
    write_pet(tmp_path / "scans" / "no weight", SUV, PatientWeight="")
    settings = {"preset": "auto", "encoder": "conv", "dataset_dir": tmp_path / "scans", "fold": "all"}
    recipe = resolve(read_request(open_config("swin_unetr_pretrain", "training", settings)))
    (case,) = recipe.dataset.cases
    np.testing.assert_allclose(recipe.cases.surveyor.read(case)[0].array[0], SUV, rtol=1e-5)
    assert list(recipe.plan.scaling) == ["SUV"]


def referenced_series(path):
    (frame,) = pydicom.dcmread(path).ReferencedFrameOfReferenceSequence
    return frame.RTReferencedStudySequence[0].RTReferencedSeriesSequence[0].SeriesInstanceUID


@pytest.mark.slow
def test_a_bundle_goes_from_a_study_to_contours_on_the_series_of_its_grid(tmp_path, capsys):
    pet, ct = pet_ct(tmp_path)
    assert run(tmp_path, "--channels", "PET,CT") == 0
    bundle = train("conv", tmp_path / "data", tmp_path / "run", fold="all", max_steps=100, suv_scale=True)
    assert record(bundle)["plan"]["units"] == ["SUV", ""]

    def predict(out, *more, scans="exports"):
        return main(["predict", str(bundle), str(tmp_path / scans), str(tmp_path / out), *more])

    assert predict("from_files", scans="data") == 0
    expected = load(tmp_path / "from_files" / f"{code(pet)}.nii.gz")
    assert 2 * expected[LESION].sum() / (expected.sum() + 48) > 0.8
    np.testing.assert_array_equal(voxmix.load(bundle).predict(pet.folder.parent).mask, expected)
    for out, more, scan in (("on_pet", [], pet), ("on_ct", ["--grid", "CT"], ct)):
        assert predict(out, "--format", "rtstruct", *more) == 0
        assert list(map(referenced_series, (tmp_path / out).glob("*.dcm"))) == [scan.slices[0].SeriesInstanceUID]
    assert "training range of 3×" not in capsys.readouterr().err

    for number, scan in enumerate((pet, ct)):
        array = SUV if scan is pet else scan.array.astype(np.float32)
        save(tmp_path / "apart" / f"a_000{number}.nii", array, np.diag([-1, -1, 1, 1]) @ scan.matrix)
    assert (predict("b", scans="apart"), predict("b", "--repair", "resample", scans="apart")) == (1, 0)
    np.testing.assert_array_equal(load(tmp_path / "b" / "a.nii.gz"), expected)

    assert predict("swapped", "--channels", "CT,PET") == 1
    other, _ = pet_ct(tmp_path, "b", FrameOfReferenceUID="1.2.3")
    assert predict("on_pet", "--format", "rtstruct") == 1
    assert f"{code(other)}: the PET series" in capsys.readouterr().err
    assert len(list((tmp_path / "on_pet").glob("*.dcm"))) == 1


def test_real_sarcomas_give_ibsis_mask_on_the_cts_grid(shared, tmp_path):
    for folder in ("pet_ct", "rtstruct"):
        shutil.copytree(shared / "data" / folder / "STS_002", tmp_path / "exports" / folder)
    assert run(tmp_path, "--channels", "CT,PET") == 0
    (label,), (suv,) = (map(nib.load, tmp_path.glob(f"data/{name}.nii.gz")) for name in ("labelsTr/*", "*/*_0001"))
    reference = nib.load(shared / "data/rtstruct/STS_002/reference_mask.nii.gz")
    assert label.get_fdata().sum() == reference.get_fdata().sum()
    moving, fixed = (itk_series(tmp_path / "exports" / folder / "image") for folder in ("pet_ct", "rtstruct"))
    np.testing.assert_allclose(suv.get_fdata(), sitk.GetArrayFromImage(sitk.Resample(moving, fixed)).T, atol=0.01)


def test_an_import_follows_a_corrected_weight(tmp_path):
    pet, _ = pet_ct(tmp_path)
    for weight in (70, 95):
        for index, dataset in enumerate(pet.slices):
            dataset.PatientWeight = weight
            store(dataset, pet.path(index))
        assert run(tmp_path, "--channels", "PET,CT") == 0
        assert case_files(tmp_path / "data", pet)[0].max() == pytest.approx(8 * weight / 70, 1e-3)


def test_a_small_lesion_on_the_ct_keeps_a_voxel_on_the_pet(tmp_path):
    pet, ct = pet_ct(tmp_path, on="")
    ct.draw({"GTV": ct.box((8, 17), (11, 23), (5, 8)) + ct.box((25, 26), (4, 5), (1, 2))})
    assert run(tmp_path, "--channels", "PET,CT") == 0
    label = case_files(tmp_path / "data", pet)[-1]
    assert label[8, 1, 1] == 1 and label.sum() == 3 * 4 * 3 + 1


def test_a_pet_is_not_joined_with_the_ct_of_another_examination(tmp_path, capsys):
    pet, _ = pet_ct(tmp_path)
    same_frame = same_examination(pet) | {"StudyInstanceUID": "1.2.3"}
    later = write_pet(pet.folder.with_name("later"), SUV, (6, 6, 3), **same_frame)
    later.draw({"GTV": later.box((3, 7), (4, 8), (5, 8))})
    assert run(tmp_path, "--channels", "PET,CT") == 1
    assert f"{code(later)}: its patient has no CT" in capsys.readouterr().err
    assert case_files(tmp_path / "data", pet) and not case_files(tmp_path / "data", later)


def test_channels_in_another_order_are_told_by_their_modalities():
    assert are_reordered(["PET", "CT"], ["CT", "SUV"]) and are_reordered(["T2", "t1"], ["T1w", "T2w"])
    assert not are_reordered(["PET", "CT"], ["SUV", "CTres"]) and not are_reordered(["PET", "CT"], ["CT", "CT"])


@pytest.mark.slow
def test_a_ct_model_with_a_narrow_window_does_not_choose_the_pet(data, tmp_path):
    bundle = train("conv", data, tmp_path / "run", ct_window=[0, 200], max_steps=1)
    _, ct = pet_ct(tmp_path)
    with pytest.raises(VoxmixError, match="Choose with --modality"):
        predict(bundle, tmp_path / "exports", tmp_path / "out")
    predict(bundle, tmp_path / "exports", tmp_path / "out", modality="CT")
    assert [path.name for path in tmp_path.glob("out/*.nii.gz")] == [f"{code(ct)}.nii.gz"]
