"""Clinicians' ratings from the viewer, and the key that tells which set was which in a blind one."""

import secrets
import string
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..dataset.description import read_case_rows
from ..dataset.organs import organ_key
from ..errors import VoxmixError, some
from ..metrics.dvh import REFERENCE
from ..metrics.table import OrganScore
from ..report.score_page import GRADES, Rating
from ..util.files import read_json, write_json
from ..util.names import plain
from .pairing import namesakes

KEY_FORMAT, KEY_SUFFIX = 1, ".key.json"
_GRADES = {
    plain(word): grade for number, grade in enumerate(GRADES, start=1) for word in (grade, grade.split()[0], number)
}


def key_beside(out: Path) -> Path:
    """It lies outside the viewer's folder, which the clinician gets."""
    return Path(f"{out.resolve() if out.name in ('', '..') else out}{KEY_SUFFIX}")


@dataclass(frozen=True)
class Key:
    """``cases`` has the set behind each letter, for each case. The ratings repeat ``code``."""

    code: str
    cases: Mapping[str, Mapping[str, str]]

    @classmethod
    def read(cls, path: Path) -> "Key":
        with suppress(KeyError, TypeError, AttributeError):
            if (stored := read_json(path))["format"] == KEY_FORMAT:
                cases = {case: {**letters} for case, letters in stored["cases"].items()}
                return cls(str(stored["blinding"]), cases)
        raise VoxmixError(f"{path}: is not a key of this version of voxmix view --blind. Give the one that it wrote.")

    @classmethod
    def of_viewer(cls, out: Path, sets: Sequence[str], cases: Iterable[str]) -> "Key":
        """Shuffle the sets anew for each case. One that the folder's key has keeps its order, and so its ratings."""
        # A spreadsheet would take a code of digits for a number.
        key = cls.read(path) if (path := key_beside(out)).exists() else cls(f"k{secrets.token_hex(4)}", {})
        if any({*letters.values()} != {*sets} for letters in key.cases.values()):
            raise VoxmixError(f"{path}: is the key to other sets, and their ratings need it. Choose another folder.")
        shuffle = secrets.SystemRandom().sample
        new = {case: dict(zip(string.ascii_uppercase, shuffle(sets, len(sets)), strict=False)) for case in cases}
        return replace(key, cases={**new, **key.cases})

    def write(self, out: Path) -> None:
        write_json(key_beside(out), {"format": KEY_FORMAT, "blinding": self.code, "cases": self.cases})


def read_ratings(paths: Sequence[Path]) -> list[Rating]:
    """The ratings in each CSV file, under their sets' own names. A key is among ``paths``, or beside one of them."""
    tables = list(dict.fromkeys(path.resolve() for path in paths if path.suffix.lower() != ".json"))
    keys = [Key.read(path) for path in paths if path.suffix.lower() == ".json"]
    if paths and not tables:
        raise VoxmixError("--ratings has only a key. Add the CSV file that the viewer saved.")
    for path in (path for table in tables for path in table.parent.glob(f"*{KEY_SUFFIX}")):
        with suppress(VoxmixError):  # it is another program's
            keys.append(Key.read(path))
    by_code = {plain(key.code): key for key in reversed(keys)}
    return [rating for rater, path in enumerate(tables, start=1) for rating in _read_table(path, rater, by_code)]


def _read_table(path: Path, rater: int, keys: Mapping[str, Key]) -> list[Rating]:
    ratings: dict[tuple[str, ...], Rating] = {}
    for line, row in read_case_rows(path, "case,organ,set,rating"):
        cells = {plain(title): _unguarded(cell) for title, cell in row.items()}
        if lacking := [title for title in ("organ", "set", "rating") if title not in cells]:
            raise VoxmixError(f"{path}: has no column {some(lacking)}. Give the CSV file that the viewer saved.")
        case, organ, name, where = cells["case"], cells["organ"], cells["set"], f"{path}, line {line}"
        if not cells["rating"]:
            continue
        if not (grade := _GRADES.get(plain(cells["rating"]))):
            raise VoxmixError(f"{where}: '{cells['rating']}' is no rating. Write one of {some(GRADES)}.")
        if code := cells.get("blinding"):
            if plain(code) not in keys:
                raise VoxmixError(
                    f"{where}: was rated blind, with the key {code}. Add that key to --ratings: it lies beside the "
                    f"viewer's folder, and ends in {KEY_SUFFIX}."
                )
            known = keys[plain(code)].cases
            fitting = [case] if case in known else namesakes({case: [case]}, {other: [other] for other in known})[case]
            if not (name := known[fitting[0]].get(name.upper(), "") if fitting else ""):
                raise VoxmixError(f"{where}: the key has no set '{cells['set']}' for '{case}'. Restore that row.")
        if not (organ and name):
            raise VoxmixError(f"{where}: the organ or the set is blank. Fill it in or remove the row.")
        rating = Rating(rater, case, organ, name, grade, bool(code))
        if ratings.setdefault((case.casefold(), organ_key(organ), plain(name)), rating).grade != grade:
            raise VoxmixError(f"{where}: that contour has another rating above. Give each rater a file of their own.")
    if not ratings:
        raise VoxmixError(f"{path}: has no ratings. Rate some contours in the viewer, and save it again.")
    return list(ratings.values())


def _unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from taking it for a formula."""
    return cell[1:] if cell[:1] == "'" and cell[1:].lstrip().startswith(("=", "+", "-", "@")) else cell


def with_scores(
    ratings: Sequence[Rating], scores: Mapping[str, Sequence[OrganScore]], cases: Mapping[str, Collection[str]]
) -> tuple[list[Rating], list[str]]:
    """The ratings of the report's cases and organs, under its names and with its scores; and warnings.

    ``cases`` has each case's other names. A set that is not scored, as the reference is not, keeps its ratings.
    """
    rows = {(plain(name), row.case, organ_key(row.organ)): row for name, of_set in scores.items() for row in of_set}
    organs, names = {key[2]: row.organ for key, row in rows.items()}, {plain(name): name for name in scores}
    rated = {rating.case: [rating.case] for rating in ratings}
    by_name, by_alias = namesakes(rated, {case: [case] for case in cases}), namesakes(rated, cases)
    matched, lost = [], []
    for rating in ratings:
        fitting, organ = by_name[rating.case] or by_alias[rating.case], organ_key(rating.organ)
        if len(fitting) == 1 and organ in organs:
            name = names.setdefault(plain(rating.set), rating.set)
            row = rows.get((plain(name), fitting[0], organ))
            score = row if row and row.scored else None
            matched.append(replace(rating, case=fitting[0], organ=organs[organ], set=name, score=score))
        else:
            lost.append(f"{rating.organ} of {rating.case}")
    if ratings and not matched:
        raise VoxmixError(
            f"no rating is of these cases and organs: they are of {some(dict.fromkeys(lost), 3)}. Give the viewer's "
            "scans with --images, and the same --labels or --organs."
        )
    notes = [f"{len(lost)} rating(s) are of other cases or organs, and are left out: {some(dict.fromkeys(lost))}."]
    notes = notes if lost else []
    if others := [name for name in names.values() if name not in scores and plain(name) != REFERENCE]:
        notes.append(f"The ratings of {some(others)} have no measures, because no compared set has that name.")
    return matched, notes
