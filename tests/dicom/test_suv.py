"""Each test writes what a scanner would for a known SUV, and expects that SUV back."""

import copy
import json
import shutil

import numpy as np
import pytest
from pydicom import uid
from scipy import integrate

from exports import SECRETS, item, store, write_pet
from helpers import load
from voxmix.cli import main
from voxmix.errors import VoxmixError

SUV = np.ones((6, 5, 4))
SUV[2, 2, 1], SUV[3, 2, 2] = 4, 0.2
F18, HOUR = 6586.2, 3600


def activity(seconds, half_life=F18):
    """The Bq/ml that are an SUV of 1, so long after 350 MBq went into 70 kg."""
    return 350e6 * 2 ** (-seconds / half_life) / 70_000


def frame_mean(start, duration):
    return integrate.quad(activity, start, start + duration)[0] / duration


def write(folder, per_suv=None, tracer=(), private=(), implicit=False, **tags):
    """``per_suv`` is the rescaled value of an SUV of 1. A tuple has a value for each slice, and None removes a tag."""
    scan = write_pet(folder, SUV, SeriesDate="20250101", AcquisitionDate="20250101", AcquisitionTime="110000")
    for index, dataset in enumerate(scan.slices):
        dataset.RescaleSlope = f"{np.broadcast_to(per_suv or activity(HOUR), 4)[index] / 1000:.10g}"
        for target, changes in ((dataset, tags), (dataset.RadiopharmaceuticalInformationSequence[0], dict(tracer))):
            for name, value in changes.items():
                if value is None:
                    target.pop(name, None)
                else:
                    setattr(target, name, value[index] if isinstance(value, tuple) else value)
        for element in private:
            dataset.add_new(*element)
        store(dataset, scan.path(index), uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian)
    return scan


def lean(kind, sex, mass, size=1.75):
    return {"per_suv": mass / 70, "Units": "GML", "SUVType": kind, "PatientSex": sex, "PatientSize": size}


def injected(time=None, date_time=None, **more):
    return {"tracer": {"RadiopharmaceuticalStartTime": time, "RadiopharmaceuticalStartDateTime": date_time} | more}


UNDATED = {"AcquisitionDate": None, "ActualFrameDuration": 1000, "FrameReferenceTime": 500}
BEDS = {"AcquisitionTime": ("110000", "110000", "111000", "111000"), "ActualFrameDuration": 600_000}
# The masses and the surface are worked out by hand, for 70 kg and 175 cm.
FORMS = {
    "Bq/ml": {},
    "a date of injection padded with zeros": injected("100000", "20250101000000"),
    "made the next day": {"SeriesDate": "20250102", "SeriesTime": "103000", "StudyDate": "20250101"} | UNDATED,
    "made that night": {"SeriesDate": None, "SeriesTime": "233000"} | UNDATED,
    "grams and MBq": {"PatientWeight": 70_000, "tracer": {"RadionuclideTotalDose": 350}},
    "SUV": {"per_suv": 1, "Units": "GML", "PatientWeight": None, "RadiopharmaceuticalInformationSequence": None},
    "James, male": lean("LBM", "M", 57.8),
    "James, female": lean("LBM", "F", 51.22),
    "James with 128, in cm": lean("LBMJAMES128", "M", 56.52, size=175),
    "James with 128, female": lean("LBMJAMES128", "F", 51.22),
    "Janmahasatian, male": lean("LBMJANMA", "M", 55.857),
    "Janmahasatian, female": lean("LBMJANMA", "F", 45.197),
    "ideal weight, other sex": lean("IBW", "O", (72.38 + 66.43) / 2),
    "surface": {"per_suv": 18_481 / 70_000, "Units": "CM2ML", "SUVType": "BSA", "PatientSize": 1.75},
    "Philips, SUV": {"per_suv": 2000, "Units": "CNTS", "private": [(0x70531000, "DS", "0.0005")], "implicit": True},
    "Philips, Bq/ml": {
        "per_suv": activity(HOUR) * 2,
        "Units": "CNTS",
        "private": [(0x70530010, "LO", "Philips PET Private Group"), (0x70531000, "DS", 0), (0x70531009, "DS", 0.5)],
    },
    "corrected to the injection": {"per_suv": activity(0), "DecayCorrection": "ADMIN", **injected()},
    "GE's start": {"SeriesTime": "103000", "private": [(0x0009100D, "DT", "20250101110000.00")], "implicit": True},
    "post-processed": {
        **BEDS,
        "SeriesTime": "110500",  # between the beds
        "FrameReferenceTime": (298_421, 298_421, 898_421, 898_421),
    },
    "post-processed next morning": {
        "SeriesDate": "20250102",
        "SeriesTime": "080000",
        "ActualFrameDuration": 600_000,
        "FrameReferenceTime": 298_421,
    },
    "uncorrected": {
        **BEDS,
        "DecayCorrection": "NONE",
        "per_suv": [frame_mean(start, 600) for start in (HOUR, HOUR, HOUR + 600, HOUR + 600)],
    },
    "a date and time": injected(None, "20250101100000.000000"),
    "another zone": {"TimezoneOffsetFromUTC": "+0100", **injected(None, "20250101090000+0000")},
    "before midnight": {"SeriesTime": "003000", "AcquisitionTime": "003000", **injected("233000")},
    "beds across midnight, undated": {
        **{"SeriesDate": "", "AcquisitionDate": None, "SeriesTime": "235500"},
        "AcquisitionTime": ("235500", "235500", "000500", "000500"),
        **injected("2255"),
    },
    "a dynamic scan": {"per_suv": activity(-20), **injected("110020")},
    "gallium": {"per_suv": activity(HOUR, 4057.7), "tracer": {"RadionuclideHalfLife": 4057.7}},
    "zirconium, after four days": {
        "per_suv": activity(97 * HOUR, 282_276),
        **injected("100000", "20241228100000", RadionuclideHalfLife=282_276),
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_unit_and_timing_gives_body_weight_suv(tmp_path, form):
    volume = write(tmp_path, **FORMS[form]).series().read(suv=True)
    np.testing.assert_allclose(volume.array, SUV, rtol=1e-4)
    assert not volume.notes


@pytest.mark.parametrize("day", ["20250102", "20241231", "19000101"])
def test_a_shifted_date_of_injection_is_passed_over_with_a_warning(tmp_path, day):
    volume = write(tmp_path, **injected(None, f"{day}100000")).series().read(suv=True)
    np.testing.assert_allclose(volume.array, SUV, rtol=1e-4)
    assert len(volume.notes) == 1 and "date of injection" in volume.notes[0]


@pytest.mark.parametrize(
    ("changes", "tag"),
    [
        ({"Units": None}, "Units"),
        ({"RescaleSlope": None}, "RescaleSlope"),
        (injected("000000"), "is 000000, hours before the scan"),
        ({"Units": "PROPCNTS"}, "Units is PROPCNTS"),
        ({"Units": "CNTS"}, r"\(7053,1000\)"),
        ({"PatientWeight": ""}, "PatientWeight"),
        ({"PatientWeight": (70, 70, 0, 70)}, "PatientWeight"),
        ({"DecayCorrection": None}, "DecayCorrection"),
        ({"DecayCorrection": "NONE"}, "ActualFrameDuration"),
        ({"SeriesTime": "120000", "ActualFrameDuration": 1000}, "FrameReferenceTime"),
        ({"RadiopharmaceuticalInformationSequence": None}, "RadionuclideTotalDose"),
        ({"tracer": {"RadionuclideHalfLife": None}}, "RadionuclideHalfLife"),
        (injected(), "RadiopharmaceuticalStartTime"),
        (injected("120000"), "after the scan"),
        (lean("LBM", "", 50), "PatientSex"),
        (lean("IBW", "M", 50, size=None), "PatientSize"),
        (lean("IBW", "M", 50, size=0.9), "no IBW mass"),
        (lean("BSA", "M", 50), "SUVType is BSA"),
    ],
)
def test_a_series_that_cannot_be_converted_names_the_tag_and_the_way_on(tmp_path, changes, tag):
    series = write(tmp_path, **changes).series()
    with pytest.raises(VoxmixError, match=f"{tag}.*--pet_units stored") as caught:
        series.read(suv=True)
    assert not any(secret in str(caught.value) for secret in SECRETS)
    assert series.read().array.shape == SUV.shape


def test_frames_of_a_converted_multi_frame_file_have_their_own_times(tmp_path):
    scan = write(tmp_path, **FORMS["uncorrected"])
    dataset = copy.deepcopy(scan.slices[0])
    dataset.SOPClassUID = uid.LegacyConvertedEnhancedPETImageStorage
    shared = item(Units=dataset.pop("Units").value)
    dataset.SharedFunctionalGroupsSequence = [item(UnassignedSharedConvertedAttributesSequence=[shared])]
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=frame.ImagePositionPatient)],
            PixelValueTransformationSequence=[item(RescaleSlope=frame.RescaleSlope, RescaleIntercept=0)],
            UnassignedPerFrameConvertedAttributesSequence=[item(AcquisitionTime=frame.AcquisitionTime)],
        )
        for frame in scan.slices
    ]
    del dataset.RescaleSlope, dataset.RescaleIntercept
    frames = np.stack([frame.pixel_array for frame in scan.slices])
    dataset.set_pixel_data(frames, "MONOCHROME2", 16, generate_instance_uid=False)
    shutil.rmtree(tmp_path)
    store(dataset, scan.path(0))
    np.testing.assert_allclose(scan.series().read(suv=True).array, SUV, rtol=1e-4)


def run(root, *more, data="data"):
    (root / "organs.yaml").write_text("region: [region*]\n")
    return main(["import-dicom", str(root / "exports"), str(root / data), f"--organs={root / 'organs.yaml'}", *more])


def drawn(root, name, **changes):
    scan = write(root / "exports" / name, **changes)
    scan.draw({"region_1": scan.box((1, 5), (1, 4), (1, 3))})
    return scan


def in_regions(data):
    """Each case's minimum, median and maximum."""
    values = (load(path)[load(data / "labelsTr" / path.name) > 0] for path in (data / "imagesTr").iterdir())
    return np.array([np.percentile(inside, [0, 50, 100]) for inside in values])


def units(data):
    return json.loads((data / "dataset.json").read_text()).get("channel_units")


def test_an_import_stores_suv_and_says_so(tmp_path, capsys):
    for number, form in enumerate(("Bq/ml", "Philips, SUV", "James, female")):
        drawn(tmp_path, str(number), **FORMS[form])
    drawn(tmp_path, "no weight", PatientWeight=None)
    assert run(tmp_path) == 1
    np.testing.assert_allclose(in_regions(tmp_path / "data"), [[0.2, 1, 4]] * 3, rtol=1e-4)
    assert units(tmp_path / "data") == {"0": "SUV"}
    assert run(tmp_path, "--pet_units", "stored") == 1
    assert "holds PET in SUV" in capsys.readouterr().err

    assert run(tmp_path, "--pet-units", "Stored", data="raw") == 0
    medians = sorted(in_regions(tmp_path / "raw")[:, 1])
    np.testing.assert_allclose(medians, [51.22 / 70, 2000, activity(HOUR), activity(HOUR)], rtol=1e-4)
    assert units(tmp_path / "raw") == {"0": "stored"}


def test_a_data_set_from_before_suv_never_gets_two_units(tmp_path):
    drawn(tmp_path, "first")
    assert run(tmp_path, "--pet_units", "stored") == 0
    for name, later in (("import.json", ("channels", "grid", "pet_units")), ("dataset.json", ("channel_units",))):
        content = json.loads((path := tmp_path / "data" / name).read_text()) | {"format": 1}
        path.write_text(json.dumps({key: value for key, value in content.items() if key not in later}))
    drawn(tmp_path, "second")
    assert (run(tmp_path, "--pet_units", "suv"), run(tmp_path)) == (1, 0)
    np.testing.assert_allclose(in_regions(tmp_path / "data")[:, 1], [activity(HOUR)] * 2, rtol=1e-4)
    assert units(tmp_path / "data") is None


def test_the_reference_objects_of_vacha_et_al(shared, tmp_path):
    shutil.unpack_archive(shared / "data" / "pet_suv" / "objects.tar.xz", tmp_path / "exports", filter="data")
    assert run(tmp_path) == 0
    errors = np.sort(np.abs(in_regions(tmp_path / "data") - [0.2, 1, 4]).max(axis=1))
    assert len(errors) == 12 and errors[-2] < 0.002 and errors[-1] < 0.025  # one is stored in steps of 0.04


def test_a_slope_of_zero_is_a_slice_without_counts(tmp_path):
    scan = write(tmp_path, Units="GML", RescaleSlope=(0.001, 0.001, 0.001, 0))
    assert scan.series().read(suv=True).array.max(axis=(0, 1)) == pytest.approx([1, 4, 1, 0])
