import numpy as np
import pytest

from voxmix.errors import VoxmixError
from voxmix.metrics.dvh import STANDARD, dose_measure
from voxmix.metrics.pass_levels import GOALS, MARGINS, PassLevels, check_levels, contour_results
from voxmix.util.standard_names import is_serial


def read(tmp_path, text, *kind):
    (tmp_path / "levels.yaml").write_text(text, encoding="utf-8")
    return PassLevels.read(tmp_path / "levels.yaml", *kind)


@pytest.mark.parametrize("seed", range(8))
def test_spelling_and_layout_change_nothing(tmp_path, seed):
    random = np.random.default_rng(seed)
    forms = [
        ("Spinal Cord", "spinal_cord", "SPINAL-CORD"),
        ("dice: 0.8", "Dice: .80", "DICE: '0.8'"),
        ("hd95_mm: 5", "HD95 mm: 5 mm", "HD95_mm: 5.0mm"),
        ("delta_d0.03cc_gy: 2", "Delta D0.03cc: ±2 Gy", "delta_D.03ml: 2"),
    ]
    organ, *entries = (random.choice(own) for own in forms)
    text = f"{organ}: {{{', '.join(entries)}}}" if seed % 2 else "\r\n  ".join([f"\ufeff# ours\r\n{organ}:", *entries])
    levels, notes = read(tmp_path, text).for_organs(["spinal_cord"])
    assert [one.text for one in levels["spinal_cord"]] == ["Dice ≥ 0.8", "HD95 ≤ 5 mm", "ΔD0.03cc within ±2 Gy"]
    assert not notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no pass levels"),
        ("organ,dice\nrectum,0.8", "holds no pass levels"),
        ("rectum: 0.8", "not followed by measures"),
        ("rectum: {dice: 80}", "from 0 to 1"),
        ("rectum: {dice: 0,8}", "decimal point"),
        ("rectum: {hd95_mm: 1 cm}", "0 mm or more"),
        ("rectum: {hd95_mm: nan}", "0 mm or more"),
        ("rectum: {hd95: 5}", "Did you mean 'hd95_mm'"),
        ("rectum: {Dmean: 26}", "Write it as delta_dmean_gy"),
        ("rectum: {dice: 0.8, dice: 0.9}", "'dice' is given twice"),
        ("rectum: {dice: 0.8}\nRectum: {dice: 0.9}", "given twice"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, text, message):
    with pytest.raises(VoxmixError, match=f"levels.yaml.*{message}"):
        read(tmp_path, text)


def test_goals_have_a_direction_and_a_pass_level_is_no_margin(tmp_path):
    text = "Spinal Cord: {Dmax: 45 Gy, V20Gy: < 30%}\nPTV: {D95%: ≥60, D98: '>= 57', dmax_gy: at most 66}"
    goals, _ = read(tmp_path, text, GOALS).for_organs(["spinal_cord", "ptv"])
    texts = ["Dmax ≤ 45 Gy", "V20Gy ≤ 30 %", "D95% ≥ 60 Gy", "D98% ≥ 57 Gy", "Dmax ≤ 66 Gy"]
    assert [goal.text for of_organ in goals.values() for goal in of_organ] == texts
    for text, kind, message in (
        ("prostate: {D95: 60}", GOALS, "lower or an upper limit"),
        ("CTV_high: {V57Gy: 98}", GOALS, "lower or an upper limit"),
        ("HR-CTV: {V7Gy: 90}", GOALS, "lower or an upper limit"),
        ("ITV: {V60Gy: 95}", GOALS, "lower or an upper limit"),
        ("tumour: {dmean_gy: 60}", GOALS, "lower or an upper limit"),
        ("cord: {dmax_gy: 4500 cGy}", GOALS, "0 Gy or more"),
        ("cord: {dice: 0.8}", GOALS, "not a dose measure"),
        ("all: {dice: 0.8}", MARGINS, "the loss that you would accept"),
    ):
        with pytest.raises(VoxmixError, match=message):
            read(tmp_path, text, kind)


def test_an_organ_s_own_levels_replace_the_common_ones(tmp_path):
    text = "all: {dice: 0.8, hd95_mm: 5}\nrectum: {hd95_mm: none, caudal_error_mm: 3, delta_dmean: 1}"
    levels, notes = read(tmp_path, text).for_organs(["rectum"])
    assert not notes
    good = {"reference_ml": 1, "prediction_ml": 1, "dice": 0.8, "hd95_mm": 9, "caudal_error_mm": -3.0000001}
    cases = {
        "good": good | {"delta_dmean_gy": -1},
        "short": good | {"caudal_error_mm": -4},
        "no dose": good,
        "missed": good | {"prediction_ml": 0},
    }
    checks = check_levels("a", {(case, "rectum"): values for case, values in cases.items()}, levels)
    assert list(contour_results(checks).values()) == [True, False, None, False]


def test_a_dose_measure_is_read_back_from_its_column_and_nothing_vague_is_read():
    assert [dose_measure(one.key) for one in STANDARD] == STANDARD
    for word in ("V95%", "V20", "D0", "D101", "D0cc", "D1,5cc", "mean"):
        with pytest.raises(VoxmixError, match="not a dose measure"):
            dose_measure(word)


def test_a_bare_goal_for_all_organs_does_not_reach_a_target(tmp_path):
    goals = read(tmp_path, "all: {dmean_gy: 26}", GOALS)
    assert [goal.text for goal in goals.for_organs(["left_ventricle"])[0]["left_ventricle"]] == ["Dmean ≤ 26 Gy"]
    with pytest.raises(VoxmixError, match="for PTV70, dmean_gy could be a lower or an upper limit"):
        goals.for_organs(["parotid", "PTV70"])


def test_a_serial_organ_is_one_under_a_longer_name_too():
    assert all(map(is_serial, ["SpinalCord_PRV05", "Brainstem_PRV", "Cord", "SpinalCord_AI", "OpticNrv_L", "Chiasm"]))
    assert not any(map(is_serial, ["Brain", "Parotid_L", "Caudate_R", "PTV-Cord"]))
