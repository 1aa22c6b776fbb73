"""What programs and configs written against 0.3.0 may use. ``interfaces.json`` is that release's own list."""

import functools
import importlib
import inspect
import json
import pydoc
import re
from pathlib import Path

import pytest
from monai.bundle import ConfigParser

from helpers import BUNDLES
from voxmix.cli import main

RELEASED = json.loads(Path(__file__).with_name("interfaces.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("path", RELEASED["names"])
def test_a_module_keeps_its_names_and_their_arguments_in_order(path):
    module = importlib.import_module(path)
    for name, arguments in RELEASED["names"][path].items():
        thing = functools.reduce(getattr, name.split("."), module)
        if arguments:
            taken = inspect.signature(thing).parameters
            by_place = [key for key, one in taken.items() if one.kind is not one.KEYWORD_ONLY and key in arguments]
            assert set(arguments) <= set(taken), name
            assert by_place == [key for key in arguments if key in by_place], name
            added = [one for key, one in taken.items() if key not in arguments]
            assert all(one.default is not one.empty or "VAR" in one.kind.name for one in added), name


def test_an_old_path_is_the_same_module_as_the_new_one():
    from voxmix.inference import folder
    from voxmix.training import run_folder

    assert folder is run_folder


def test_every_target_can_be_imported():
    assert [name for name in RELEASED["targets"] if not callable(pydoc.locate(name))] == []


def test_every_config_keeps_its_ids():
    for file, ids in RELEASED["ids"].items():
        config = ConfigParser.load_config_file(BUNDLES / file)
        parser = ConfigParser(config)
        assert [name for name in ids.split() if name not in config and name not in parser] == [], file


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    listed = capsys.readouterr().out.partition("\noptions:\n")[2]  # the description and examples name flags too
    assert set(RELEASED["flags"][command]) <= set(re.findall(r"--[\w-]+", listed))
