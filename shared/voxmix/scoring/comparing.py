"""Scoring several sets of contours against the same references, for one page."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import VoxmixError, some, unknown
from ..metrics.dvh import REFERENCE
from ..report.score_page import Findings
from ..util.console import said_once
from ..util.names import plain
from .extras import Extras
from .folders import check_request, measure_folders
from .output import report_sets, warn
from .pairing import is_dicom_side, locate_references
from .scored import Scored

MAX_SETS, MAX_NAME = 12, 40
_AS_A_MAP = (
    "A label map is scored against the references as one label map, in which overlaps go to the earlier organ. "
    "DICOM contours are scored against each whole organ."
)


@said_once()
def compare_folders(
    references: Path,
    out: Path,
    predictions: Mapping[str, Path],
    *,
    title: str = "Comparison of contours",
    tolerance_mm: float = 2.0,
    organs: Path | None = None,
    prediction_organs: Mapping[str, Path] | None = None,
    dose: Path | None = None,
    dose_measures: Sequence[str] = (),
    pass_levels: Path | None = None,
    **options: Any,
) -> Findings:
    """Score each named set of ``predictions`` as ``score_folders`` does with these ``options``, and test each pair.

    ``prediction_organs`` are the organs files of the sets that have structure names of their own.
    """
    own_organs = prediction_organs or {}
    _check_names(list(predictions))
    for name in own_organs.keys() - predictions.keys():
        raise unknown("set in --prediction_organs", name, predictions)
    check_request(out, tolerance_mm)
    for name in (name for name, path in predictions.items() if not path.exists()):
        raise VoxmixError(f"{name}: {predictions[name]}: no such file or folder. Check the path.")
    extras, masks = Extras.read(out, dose, dose_measures, pass_levels), locate_references(references).masks
    dicom = {name for name, path in predictions.items() if is_dicom_side(path, masks) or is_dicom_side(masks, path)}
    sets = {}
    for name, path in predictions.items():
        options["organs"] = organs if name in dicom or not dicom else None
        options["prediction_organs"] = own_organs.get(name)
        try:
            sets[name] = measure_folders(path, references, out, extras, tolerance_mm=tolerance_mm, **options)
        except VoxmixError as error:
            raise VoxmixError(f"{name}: {error}") from None
        if sets[name].structures.get("reference") and not sets[name].structures["prediction"]:
            sets[name] = replace(sets[name], notes=[*sets[name].notes, _AS_A_MAP])
        warn(sets[name].notes, name)
    _check_alike(sets)
    if masks.is_file() and all(len(one.sources) == 1 for one in sets.values()):
        sets = _as_one_case(sets)
    inputs = {"References": references, "Organs file": organs}
    for name, path in predictions.items():
        inputs |= {f"Set {name}": path, f"Organs file of {name}": own_organs.get(name)}
    return report_sets(out, sets, tolerance_mm, title, inputs, extras)


def _check_names(names: Sequence[str]) -> None:
    if not 2 <= len(names) <= MAX_SETS:
        raise VoxmixError(f"compare takes 2 to {MAX_SETS} sets, not {len(names)}. For one set, use 'voxmix score'.")
    for place, name in enumerate(names):
        if not (plain(name) and name.isprintable() and len(name) <= MAX_NAME) or plain(name) == REFERENCE:
            raise VoxmixError(f"{name!r} cannot be a set's name. Choose another, of up to {MAX_NAME} characters.")
        if plain(name) in map(plain, names[:place]):
            raise VoxmixError(f"two sets are called '{name}', apart from case and punctuation. Rename one.")


def _check_alike(sets: Mapping[str, Scored]) -> None:
    (first, ours), *others = ((name, {row.organ for row in one.scores}) for name, one in sets.items())
    for name, theirs in others:
        if ours.isdisjoint(theirs):
            raise VoxmixError(
                f"{first} and {name} have no organ in common: {some(sorted(ours), 3)} against "
                f"{some(sorted(theirs), 3)}. Name the label values with --labels."
            )


def _as_one_case(sets: Mapping[str, Scored]) -> dict[str, Scored]:
    """Against a single label map, DICOM contours are named by their series and a mask by its reference."""
    (case,) = next(iter(sets.values())).sources
    return {
        name: replace(
            one,
            scores=[replace(row, case=case) for row in one.scores],
            sources={case: next(iter(one.sources.values()))},
        )
        for name, one in sets.items()
    }
