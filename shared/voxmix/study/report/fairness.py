"""What differs between two arms apart from their scores: settings, size and cost."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from ...config.settings import Affects, affecting
from ...report.page import at_scales, printable
from ..analysis.outcome import Run
from ..analysis.results import Results, cost
from .tables import COSTS, Cell, Table, cost_in_units, number_cell

#: Arms that differ in one of these do not see the same patches for the same number of steps.
PATCH_SETTINGS = ("steps", *(name for name in affecting(Affects.PATCHES) if name != "seed"), "transforms")
#: Runs from before voxmix 0.4 did not record these.
_RECORDED_LATER = ("optimiser", "loss", "schedule", "transforms", "amp_dtype", "ct_window")


def changes(ours: Sequence[Run], theirs: Sequence[Run]) -> dict[str, str]:
    """The settings that differ between runs of one fold, each as "theirs → ours"."""
    forms: dict[str, dict[str, None]] = defaultdict(dict)
    for run in ours:
        if peers := [other for other in theirs if other.fold == run.fold and not (run.given or other.given)]:
            peer = next((other for other in peers if other.seed == run.seed), peers[0])
            new, old = ({**side.settings, "steps": side.steps, "pretraining": side.pretraining} for side in (run, peer))
            names = [name for name in old | new if name != "seed" and _spelt(old.get(name)) != _spelt(new.get(name))]
            if ("optimiser" in old) != ("optimiser" in new):
                names = [name for name in names if name not in _RECORDED_LATER or (name in old and name in new)]
            for name in names:
                before, after = old.get(name), new.get(name)
                if name == "transforms":
                    before, after = _changed_steps(before or [], after or [], {*names} & {*PATCH_SETTINGS} != {name})
                if before or after or name != "transforms":
                    forms[name][f"{_spelt(before)} → {_spelt(after)}"] = None
    return {name: " or ".join(forms[name]) for name in forms}


def unfair_pairs(results: Results) -> dict[tuple[str, tuple[str, ...]], list[str]]:
    """The arms that did not see the same patches as the baseline, or as the other arm of their pair.

    They are grouped by that other arm and by the settings that differ.
    """
    unfair = defaultdict(list)
    pairs = [*results.analysis.pairs, *((arm, results.analysis.baseline) for arm in results.arms)]
    for arm, other in dict.fromkeys(pairs):
        by_scale = [changes(results.runs(arm, scale), results.runs(other, scale)) for scale in results.scales]
        if names := tuple(name for name in PATCH_SETTINGS if any(name in changed for changed in by_scale)):
            unfair[other, names].append(arm)
    return dict(unfair)


def fairness_table(results: Results) -> Table:
    """Each arm against the baseline at the same scale. Scales that agree in settings and sizes share a row."""
    baseline, rows = results.analysis.baseline, []
    for arm in sorted(results.arms, key=lambda arm: arm != baseline):
        groups = defaultdict(list)
        for scale in results.scales:
            ours, theirs = results.runs(arm, scale), results.runs(baseline, scale)
            if ours:
                differences = _differences(ours, theirs) if arm != baseline else Cell("the baseline")
                groups[differences, cost(ours), cost(theirs)].append(scale)
        if not groups:
            rows.append([Cell(arm), Cell("no run is done"), *[Cell()] * (2 * len(COSTS))])
        for (differences, _, _), scales in groups.items():
            row = [Cell(arm, at_scales(scales) if scales != results.scales else ""), differences]
            for field, (_, _, form) in COSTS.items():
                value, base = (cost_in_units(results.runs(side, *scales), field) for side in (arm, baseline))
                gap = 100 * (value / base - 1) if value and base and arm != baseline else None
                row.append(number_cell(value, form))
                row.append(Cell() if gap is None else Cell(f"{gap:+z.1f}".replace("-", "−"), style="gap", value=gap))
            rows.append(row)
    headings = [text for heading, _, _ in COSTS.values() for text in (heading, "Gap, %")]
    return Table(["Arm", "Differs from the baseline in", *headings], rows, names=2)


def recipe_text(results: Results) -> str:
    """Every setting that the runs had: the first arm's in full, and the other arms' where they differ."""
    arms: dict[str, dict[str, str]] = {}
    for arm in sorted(results.arms, key=lambda arm: arm != results.analysis.baseline):
        if runs := [run for run in results.runs(arm, *results.scales) if run.settings]:
            names = sorted({name for run in runs for name in run.settings})
            forms = {name: dict.fromkeys(_spelt(run.settings.get(name)) for run in runs) for name in names}
            arms[arm] = {name: " or ".join(forms[name]) for name in names}
    lines, first = [], next(iter(arms), "")
    for arm, settings in arms.items():
        shown = {} if arm == first else arms[first]
        lines.append(f"Settings of {arm}" + (f", where they differ from {first}'s:" if shown else ":"))
        settings = dict.fromkeys(shown, "none") | settings
        lines += [f"  {name}: {value}" for name, value in settings.items() if value != shown.get(name)]
    return "\n".join(map(printable, lines))


def _differences(ours: Sequence[Run], theirs: Sequence[Run]) -> Cell:
    if any(run.given for run in (*ours, *theirs)):
        return Cell("not trained here" if ours[0].given else "the baseline was not trained here")
    if not {run.fold for run in ours} & {run.fold for run in theirs}:
        return Cell("the baseline has no finished run to compare")
    changed = changes(ours, theirs)
    text = "; ".join(f"{name}: {change}" for name, change in changed.items()) or "nothing"
    return Cell(text, "not the same patches", "unfair") if changed.keys() & set(PATCH_SETTINGS) else Cell(text)


def _changed_steps(before: Sequence[str], after: Sequence[str], briefly: bool) -> tuple[list[str], list[str]]:
    """The transforms that only one side has. ``briefly`` leaves out their arguments, which a setting explains."""
    old, new = ([step.partition("(")[0] if briefly else step for step in side] for side in (before, after))
    if old != new and sorted(old) == sorted(new):
        return old, new
    return list((Counter(old) - Counter(new)).elements()), list((Counter(new) - Counter(old)).elements())


def _spelt(value: Any) -> str:
    if value is None or value in ("", []):
        return "none"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelt, value))}]"
    if isinstance(value, dict) and "_target_" in value:
        arguments = ", ".join(f"{name}={_spelt(part)}" for name, part in value.items() if not name.startswith("_"))
        return value["_target_"] + f"({arguments})" * bool(arguments)
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str, ensure_ascii=False)
