"""What the help and the manual of voxmix 0.4.0 promise, as ``write_fixtures.py`` listed it, and the old configs."""

import ast
import inspect
import json
import pydoc
import re
import shlex
import tarfile
from pathlib import Path

import pytest
from monai.bundle import ConfigParser

from helpers import BUNDLES, FIRST_HIPPOCAMPUS
from voxmix import cli
from voxmix.bundle.catalog import read_config
from voxmix.bundle.launch import open_config
from voxmix.cli.overrides import parse_overrides
from voxmix.config.checks import FROM_MONAI, find_target
from voxmix.config.settings import SETTINGS
from voxmix.config.tree import is_dynamic, target, walk
from voxmix.migrate.configs import respelt

PROMISED = json.loads(Path(__file__).with_name("interfaces.json").read_text())
STEMS = ("train", "inference", "evaluate", "multi_gpu_train")
RELEASES = ("0_3", "0_4")
#: These only wired a run together. Migration replaces the ids that held them, so they have no successor.
WIRING = {"voxmix.data.cache.Cache", "voxmix.bundle.encoders.fit_encoder"}


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """The folders of the bundles that each release shipped, with their configs alone."""
    root = tmp_path_factory.mktemp("shipped")
    with tarfile.open(Path(__file__).with_name("stored_0_4.tar.xz")) as archive:
        archive.extractall(root, [file for file in archive if file.name.startswith("shipped_")], filter="data")
    folders = {release: sorted((root / f"shipped_{release}").iterdir()) for release in RELEASES}
    assert [len(bundles) for bundles in folders.values()] == [24, 27]
    return folders


def todays(bundle):
    return FIRST_HIPPOCAMPUS if bundle.name == "hippocampus" else BUNDLES / bundle.name


def as_stored(bundle, stem):
    return json.loads((bundle / "configs" / f"{stem}.json").read_text())


def targets(tree):
    return {name for name in map(target, walk(tree)) if name and not is_dynamic(name)}


@pytest.mark.parametrize("command", PROMISED["flags"])
def test_a_command_keeps_its_flags_and_their_choices(command, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main([*command.split(), "--help"])
    assert stop.value.code == 0
    options = capsys.readouterr().out.partition("\noptions:\n")[2]  # the description and examples name flags too
    choices = dict(re.findall(r"(?m)(?:^  |, )(--?[\w-]+)(?: \{(.*?)\})?", options))
    for promised in PROMISED["flags"][command]:
        flag, _, listed = promised.partition(" ")
        assert flag in choices
        assert not choices[flag] or set(re.findall(r"[^{},]+", listed)) <= set(choices[flag].split(",")), flag


def test_every_command_line_of_the_manual_is_understood():
    for line in PROMISED["command_lines"]:
        arguments = cli._parse(shlex.split(line))
        settings = parse_overrides(getattr(arguments, "overrides", ()))
        assert settings.keys() <= {*SETTINGS, *PROMISED["ids"], *FROM_MONAI}, line


def test_every_config_keeps_the_ids_that_the_manual_shows(shipped):
    lost = []
    for bundle in shipped["0_4"]:
        for stem in STEMS:
            then, now = (ConfigParser(as_stored(folder, stem)) for folder in (bundle, todays(bundle)))
            lost += [(bundle.name, stem, name) for name in PROMISED["ids"] if name in then and name not in now]
    assert [place for place in lost if place[1:] != ("inference", "ablate")] == []  # the manual ablates in training


def test_a_config_reads_the_settings_and_the_plan_as_the_manual_shows():
    mine = {"_mine": ["$@settings.learning_rate", "$@plan.out_channels"], "preset": "cpu", "learning_rate": 0.5}
    assert open_config("conv", "training", mine).start().get("_mine") == [0.5, 5]


@pytest.mark.parametrize("name", PROMISED["names"])
def test_a_python_name_of_the_manual_is_there(name):
    assert callable(pydoc.locate(name))


@pytest.mark.parametrize("call", PROMISED["calls"])
def test_a_function_takes_the_arguments_that_the_manual_shows(call):
    node, name = ast.parse(call, mode="eval").body, call.partition("(")[0]
    by_place = [None] * (len(node.args) + name.startswith("voxmix.Model."))  # a method also takes its object
    by_name = {keyword.arg: None for keyword in node.keywords if keyword.arg}
    inspect.signature(pydoc.locate(name)).bind(*by_place, **by_name)


@pytest.mark.parametrize("release", RELEASES)
def test_every_old_target_migrates_to_an_importable_target(shipped, release):
    configs = [(bundle, stem) for bundle in shipped[release] for stem in STEMS]
    old = {name for config in configs for name in targets(as_stored(*config))}
    migrated = {name for config in configs for name in targets(read_config(*config))}
    in_overlays = {target(respelt({"_target_": name})) for name in old - WIRING} - old
    assert in_overlays
    for name in sorted(migrated | in_overlays):
        assert callable(find_target(name, ""))


def comparable(tree, stem):
    tree = {name: node for name, node in tree.items() if not name.endswith("checksums")}
    if stem == "inference":  # old configs repeat the patch size where today's refer to the plan's
        network = json.dumps(tree["network_def"]).replace('"@plan#patch_size"', str(tree["plan"]["patch_size"]))
        tree["network_def"] = json.loads(network)
    return tree


@pytest.mark.parametrize("stem", STEMS)
@pytest.mark.parametrize("release", RELEASES)
def test_an_old_shipped_config_becomes_todays(shipped, release, stem):
    differences = {}
    for bundle in shipped[release]:
        migrated = comparable(read_config(bundle, stem), stem)
        today = comparable(as_stored(todays(bundle), stem), stem)
        if names := [name for name in migrated | today if migrated.get(name, ...) != today.get(name, ...)]:
            differences[bundle.name] = names
    assert differences == {}


def changed_parts(bundle, kind):
    config = open_config(bundle, kind)
    return config.parts.keys() & config.changed


@pytest.mark.parametrize("release", RELEASES)
def test_an_old_shipped_config_has_no_changed_part_in_training(shipped, release):
    assert [bundle.name for bundle in shipped[release] if open_config(bundle, "training").has_changed_parts] == []


@pytest.mark.parametrize("kind", ["inference", "evaluation"])
@pytest.mark.parametrize("release", RELEASES)
def test_an_old_shipped_config_has_no_more_changed_parts_than_todays(shipped, release, kind):
    """Today too, what ``evaluate.json`` replaces and what training writes into ``inference.json`` is changed."""
    for bundle in shipped[release]:
        expected = changed_parts(todays(bundle), kind)
        if kind == "inference" and "@plan#patch_size" in str(as_stored(todays(bundle), kind)["network_def"]):
            expected.add("network_def")  # for its literal patch size
        assert changed_parts(bundle, kind) <= expected, bundle.name
