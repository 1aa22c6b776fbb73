"""The study file: what it means, and what is refused before any training."""

import json
import random

import pytest
import yaml

from voxmix.errors import VoxmixError
from voxmix.study.spec import read_study, shipped_studies

SHORTEST = """\
dataset: data
test: 0.25
scales: [10, 40, all]
arms: [transformer, conv_matched, pool_max]
baseline: transformer
seeds: [0, 1, 2]
train: {preset: cpu, max_steps: 600}
"""


def read(folder, text, name="study.yaml", **arguments):
    (folder / name).write_text(text, encoding="utf-8", newline="")
    return read_study(folder / name, **arguments)


def meaning(study):
    arms = [(arm.name, arm.bundle, arm.changes, arm.match) for arm in study.arms.values()]
    return study.dataset, arms, list(study.scales), study.seeds, study.train, study.analysis


def test_the_shortest_file(tmp_path):
    study = read(tmp_path, SHORTEST)
    assert (study.dataset, list(study.scales), study.seeds) == (tmp_path / "data", ["10", "40", "all"], [0, 1, 2])
    assert study.train == {"preset": "cpu", "max_steps": 600}
    assert study.analysis.pairs == [("conv_matched", "transformer"), ("pool_max", "transformer")]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_file_as_people_type_it_means_the_same(tmp_path, seed):
    choose = random.Random(seed).choice
    lines = []
    for key, value in yaml.safe_load(SHORTEST).items():
        if isinstance(value, list):
            words = [choose([str.lower, str.upper])(str(item)) for item in value]
            value = choose([", ".join(words), "; ".join(words), f"[{','.join(words)}]", "\n  - ".join(["", *words])])
        elif isinstance(value, dict):
            value = choose(["{Preset: CPU, max-steps: '600'}", "\n    preset: cpu\n    MAX_STEPS: 6e2"])
        lines += [f"{choose([key, key.title(), key.upper()])}: {value}", *choose([[], [""], ["# a remark"]])]
    text = choose(["", "\ufeff", "---\n"]) + "\n".join(lines).replace("\n", choose(["\n", "\r\n"]))
    assert meaning(read(tmp_path, text)) == meaning(read(tmp_path, SHORTEST))


def test_json_with_tabs_means_the_same(tmp_path):
    text = json.dumps(yaml.safe_load(SHORTEST), indent="\t")
    assert meaning(read(tmp_path, text, "study.json")) == meaning(read(tmp_path, SHORTEST))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds:", "seads:", r"line 6: unknown key 'seads'. Did you mean 'seeds'\? Choose from: dataset, test"),
        ("pool_max", "pool_mux", r"line 4: unknown arm 'pool_mux'. Did you mean 'pool_max'\? Choose from: conv, "),
        ("max_steps", "max_stpes", r"line 7: unknown setting 'max_stpes'. Did you mean 'max_steps'"),
        ("baseline: transformer", "baseline: conv", "line 5: .*Choose from: transformer, conv_matched, pool_max"),
        ("max_steps: 600", "max_minutes: 5", "line 7: .*faster arms more steps. Use max_steps"),
        ("max_steps: 600", "keep: best", "line 7: .*choose weights on the test patients"),
        ("max_steps: 600", "max_steps: many", "line 7: max_steps is 'many'"),
        ("pool_max", "pool_max: {max_steps: 900}", "line 4: max_steps must be the same in every arm"),
        ("pool_max", "Transformer", "line 4: two arms are called 'transformer'"),
        ("[0, 1, 2]", "3", "line 6: .*a seed or a count"),
        ("[0, 1, 2]", "[0, 0]", "line 6: a seed is given twice"),
        ("seeds:", "Test: C\nseeds:", "line 6: 'Test' is given twice"),
        ("seeds:", "compare: [transformer, pool_max]\nseeds:", "line 6: each comparison needs two different arms"),
        ("seeds:", "margins: {dice: 1}\nseeds:", "line 6: the margin of dice is 1"),
        ("seeds:", "format: 2\nseeds:", "line 6: .*Upgrade voxmix"),
        ("test: 0.25\n", "", "does not say who is tested on"),
        ("all]", "all", "line 4: cannot be read"),
        ("seeds:", "title: &a [*a]\nseeds:", "limit of 20,000 values"),
        ("seeds:", f"# {'x' * 100_000}\nseeds:", "limit of 100,000 characters"),
        ("600", "!!python/object/apply:os.getpid []", "line 7: is not a plain value"),
    ],
    ids=range(20),
)
def test_refusals_give_the_line_and_the_choices(tmp_path, old, new, message):
    with pytest.raises(VoxmixError, match=message):
        read(tmp_path, SHORTEST.replace(old, new))


def test_the_forms_of_an_arm(tmp_path):
    listed = """
  - conv
  - wide: {bundle: conv, width: 48}
  - {name: own, mixer: {_target_: mine.Mixer}}
  - pool_max: {match_parameters: yes}"""
    mapped = """
  conv:
  wide: {bundle: conv, overrides: {width: 48}}
  own: {mixer: {_target_: mine.Mixer}}
  pool_max: {match_parameters: true}"""
    one, other = (meaning(read(tmp_path, f"dataset: d\ntest: C\narms:{arms}"))[1] for arms in (listed, mapped))
    assert one == other
    assert one == [
        ("conv", "conv", {}, False),
        ("wide", "conv", {"width": 48}, False),
        ("own", "transformer", {"mixer": {"_target_": "mine.Mixer", "_mode_": "callable"}, "position": "none"}, False),
        ("pool_max", "pool_max", {}, True),
    ]


def test_flags_replace_the_length_of_pretraining_too(tmp_path):
    text = f"{SHORTEST}pretraining: {{B: {{train: {{max_epochs: 9}}, arms: [transformer, pool_max]}}}}"
    study = read(tmp_path, text, seeds="4,5", train={"max_steps": 7})
    assert (study.seeds, study.train["max_steps"], study.pretrainings[0].train) == ([4, 5], 7, {"max_steps": 7})
    assert study.analysis.pairs[2:] == [
        ("pool_max from B", "transformer from B"),
        ("transformer from B", "transformer"),
        ("pool_max from B", "pool_max"),
    ]


def test_the_thesis_files_hold_every_variant_that_it_ran(tmp_path):
    studies = [read_study(name, tmp_path) for name in shipped_studies() if name.startswith("thesis")]
    assert {arm for study in studies for arm in study.arms} == {
        *("transformer", "transformer_s", "transformer_l", "transformer_no_ln", "conv", "conv_s", "unet"),
        *("pool_max", "pool_avg", "posenc_none", "posenc_learned", "posenc_sinusoid"),
    }
    assert list(studies[0].scales) == ["A2", "A1", "A", "A2+B", "A1+B", "A+B"]
    assert studies[0].pretrainings[0].scales == ["A2", "A1", "A"]


def test_the_ablation_file_pairs_each_of_eight_networks_with_itself(tmp_path):
    study = read_study("transformer_ablation", tmp_path)
    eight = ["unetr", "swin_unetr_small", "transbts", "cotr", "nnformer", "transunet", "transfuse", "utnet"]
    assert study.analysis.ablations == [(f"{name} ablated", name) for name in eight]
    assert set(study.analysis.ablations) < set(study.analysis.pairs)
    assert (study.analysis.baseline, study.analysis.tolerance_mm, study.entries["folds"].value()) == ("unet", 1, 5)


def test_only_arms_that_differ_in_nothing_else_are_an_ablation(tmp_path):
    arms = "{cut: {bundle: cotr, ablate: Yes}, cotr: {ablate: 'false'}, thin: {bundle: cotr, ablate: true, width: 6}}"
    analysis = read(tmp_path, f"dataset: d\ntest: 0.2\narms: {arms}\n").analysis
    assert analysis.ablations == [("cut", "cotr")]
    assert sorted(analysis.pairs) == [("cut", "cotr"), ("thin", "cut")]
    assert read(tmp_path, f"dataset: d\ntest: 0.2\narms: {arms}\nmatch_parameters: true\n").analysis.ablations == []
