"""The rules of the package's design that import-linter does not check."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import voxmix
from helpers import ROOT
from voxmix import parts

PACKAGE = Path(voxmix.__file__).parent


def test_no_module_imports_one_that_imports_it():
    """Imports inside functions count too."""
    graph = grimp.build_graph("voxmix", cache_dir=None, exclude_type_checking_imports=True)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_only_the_adapter_looks_at_the_call_stack():
    looking = [
        path for path in PACKAGE.rglob("*.py") if re.search(r"currentframe|_getframe|inspect\.stack", path.read_text())
    ]
    assert looking == [PACKAGE / "config" / "adapter.py"]


def test_the_manual_lists_the_parts_and_each_can_be_imported():
    table = (ROOT / "docs" / "configs.md").read_text().partition("| Job | In `voxmix.parts` |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(parts.__all__)
    assert all(callable(getattr(parts, name)) for name in parts.__all__)


def test_the_files_that_the_architecture_page_names_exist():
    named = set(re.findall(r"`((?:\w+/)+\w+\.py)`", (ROOT / "docs" / "architecture.md").read_text()))
    assert len(named) > 10
    assert [name for name in named if not (PACKAGE / name).is_file()] == []
