"""What imports have put into a data set, and the two files that describe it. What the user adds to those stays."""

import re
from collections import UserString
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..dataset.cases import UNFINISHED
from ..dataset.channels import AS_STORED, SUV, Channel, grid_index
from ..dataset.description import read_case_table
from ..dataset.organs import Organ
from ..errors import VoxmixError, some
from ..util.console import say
from ..util.files import read_json, write_csv, write_json, write_text
from ..util.names import modality_of, plain

DRAFT, LEDGER = "organs.yaml", "import.json"
LEDGER_FORMAT = 2
#: What the imports of format 1 did: each series was a case, and PET stayed as it was.
_BEFORE_CHANNELS: dict[str, Any] = {"channels": [], "grid": 0, "pet_units": None}


def open_ledger(data: Path, organs: Sequence[Organ], organs_file: Path) -> dict[str, Any]:
    """What earlier imports put into ``data``."""
    names, path = [organ.name for organ in organs], data / LEDGER
    if not path.exists():
        entries = sorted(data.iterdir()) if data.is_dir() else []
        expected = (DRAFT, organs_file.name)
        if any(entry.name not in expected and not entry.name.startswith(".") for entry in entries):
            raise VoxmixError(f"{data}: holds files that no import wrote. Choose a new folder.")
        return {"format": LEDGER_FORMAT, "organs": names, "modality": "", **_BEFORE_CHANNELS, "cases": {}}
    ledger = read_json(path)
    if not isinstance(ledger, dict) or ledger.get("format") not in range(1, LEDGER_FORMAT + 1):
        raise VoxmixError(f"{path}: is not in format 1 to {LEDGER_FORMAT}, which this voxmix reads. Upgrade voxmix.")
    if ledger["cases"] and ledger["organs"] != names:
        raise VoxmixError(
            f"{data}: was imported with the organs {some(ledger['organs'], 20)}, in that order. "
            "Choose a new folder for other organs."
        )
    for name, read in (("cases.csv", read_case_table), ("dataset.json", read_json)):
        if (data / name).exists():  # they are added to at the end, so a fault in them must show before the work
            read(data / name)
    return _BEFORE_CHANNELS | ledger | {"organs": names}


def choose_series(
    data: Path, ledger: dict[str, Any], channels: Sequence[str] | None, grid: str | None, pet_units: str | None
) -> None:
    """Enter the options of a first import. Those of a later one may be left out, and must not differ."""
    earlier = ledger if ledger["cases"] else _BEFORE_CHANNELS | {"pet_units": "suv"}
    chosen = {"channels": list(channels or earlier["channels"]), "pet_units": pet_units or earlier["pet_units"]}
    if grid and not chosen["channels"]:
        raise VoxmixError("--grid chooses among several channels. Pass --channels too, or leave it out.")
    chosen["grid"] = grid_index(chosen["channels"], grid) if grid else earlier["grid"]
    if not ledger["cases"]:
        ledger.update(chosen, format=LEDGER_FORMAT)
        return
    if str(chosen["channels"]).casefold() != str(ledger["channels"]).casefold() or chosen["grid"] != ledger["grid"]:
        then = f"--channels {','.join(ledger['channels'])}" if ledger["channels"] else "no --channels"
        then += f" and --grid {channel_names(ledger)[ledger['grid']]}" * bool(ledger["channels"])
        raise VoxmixError(f"{data}: was imported with {then}. Keep to that, or choose a new folder.")
    if "PET" in map(modality_of, channel_names(ledger)):
        unit = "in SUV" if ledger["pet_units"] == "suv" else "as it was stored"
        if (chosen["pet_units"] == "suv") != (ledger["pet_units"] == "suv"):
            raise VoxmixError(f"{data}: holds PET {unit}, and a data set has one unit. Choose a new folder.")
        if not chosen["pet_units"]:
            say(f"note: {data} holds PET {unit}, and gets more of that. Import into a new folder for SUV.")


def channel_names(ledger: Mapping[str, Any]) -> list[str]:
    return [Channel.from_text(channel).name for channel in ledger["channels"]] or [ledger["modality"]]


def scan_files(case: str, ledger: Mapping[str, Any]) -> list[str]:
    """A case's scan within the data set: one file, or one a channel as in nnU-Net."""
    count = len(ledger["channels"])
    endings = [f"_{number:04d}" for number in range(count)] if count > 1 else [""]
    return [f"./imagesTr/{case}{ending}.nii.gz" for ending in endings]


@contextmanager
def mark_unfinished(data: Path) -> Iterator[None]:
    """Have other commands refuse ``data`` until :func:`mark_finished`. A refusal in the block leaves it as it was."""
    marked = (data / UNFINISHED).exists()
    write_text(data / UNFINISHED, "An import is running or was stopped. Run the same 'voxmix import-dicom' again.\n")
    try:
        yield
    except VoxmixError:
        if not marked:
            mark_finished(data)
        raise


def mark_finished(data: Path) -> None:
    (data / UNFINISHED).unlink(missing_ok=True)


def describe(data: Path, ledger: dict[str, Any]) -> None:
    """Write ``cases.csv``, ``dataset.json`` and the ledger."""
    cases = sorted(case for case in ledger["cases"] if (data / "labelsTr" / f"{case}.nii.gz").exists())
    _write_table(data / "cases.csv", cases, ledger["cases"])
    _write_description(data / "dataset.json", cases, ledger)
    write_json(data / LEDGER, ledger)


def _write_table(path: Path, cases: Sequence[str], entries: dict[str, Any]) -> None:
    rows = read_case_table(path) if path.exists() else {}
    renamed = {
        entries[case]["patient"]: row["patient"] for case, row in rows.items() if case in entries and row.get("patient")
    }
    for case in cases:
        row, entry = rows.setdefault(case, {}), entries[case]
        row["patient"] = row.get("patient") or renamed.get(entry["patient"], entry["patient"])
        row["not_contoured"], entry["listed"] = _not_contoured(case, row.get("not_contoured"), entry), True
    columns = list(dict.fromkeys(["patient", "not_contoured", *(name for row in rows.values() for name in row)]))
    listed = [*cases, *(case for case in rows if case not in entries)]
    # The cells are the user's own words. As ``str``, a "-3" would be taken for a formula and get an apostrophe.
    cells = ([case, *(UserString(rows[case].get(name, "")) for name in columns)] for case in listed)
    write_csv(path, ["case", *columns], cells)


def _not_contoured(case: str, cell: str | None, entry: dict[str, Any]) -> str:
    """A case's cell. Once the user has changed it, it gains only the organs that the case has lost since."""
    undrawn = entry["not_contoured"]
    before = undrawn if entry.get("listed") else entry.pop("was_listed", [])
    written = {plain(name) for name in re.split("[;,|]", cell or "")} - {""}
    if cell is None or written == set(map(plain, before)):
        return ";".join(map(_as_text, undrawn))
    lost = [name for name in undrawn if name not in before and plain(name) not in written]
    if drawn := [name for name in before if name not in undrawn and plain(name) in written]:
        say(f"warning: {case}: now has {some(drawn)}, which your cell in cases.csv lists as not contoured. Check it.")
    return ";".join(filter(None, [cell, *map(_as_text, lost)]))


def _as_text(organ: str) -> str:
    """Each name is guarded from being run as a formula, since a spreadsheet may split the cell at its semicolons."""
    return f"'{organ}" if organ.startswith(("=", "+", "-", "@")) else organ


def _write_description(path: Path, cases: Sequence[str], ledger: dict[str, Any]) -> None:
    description = read_json(path) if path.exists() else {}
    names, training = channel_names(ledger), []
    for case in cases:
        files = scan_files(case, ledger)
        training.append({"image": files if len(files) > 1 else files[0], "label": f"./labelsTr/{case}.nii.gz"})
    imported = {f"{case}.nii.gz" for case in ledger["cases"]}
    training += [
        pair
        for pair in description.get("training") or ()
        if isinstance(pair, dict) and Path(str(pair.get("label"))).name not in imported
    ]
    if ledger["pet_units"] and (pet := [index for index, name in enumerate(names) if modality_of(name) == "PET"]):
        description["channel_units"] = dict.fromkeys(pet, SUV if ledger["pet_units"] == "suv" else AS_STORED)
    if ledger["channels"]:
        description |= {"channel_series": ledger["channels"], "channel_grid": ledger["grid"]}
    description |= {
        "modality": dict(enumerate(names)),
        "labels": dict(enumerate(["background", *ledger["organs"]])),
        "numTraining": len(training),
        "training": training,
    }
    write_json(path, description)
