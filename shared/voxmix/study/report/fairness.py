"""What differs between two arms apart from their scores: settings, size and cost."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from ...config.settings import Affects, affecting
from ...report.page import at_scales, listed
from ..analysis.outcome import Outcome, Run
from .tables import Cell, Table

#: Arms that differ in one of these do not see the same patches for the same number of steps.
PATCH_SETTINGS = ("steps", *(name for name in affecting(Affects.PATCHES) if name != "seed"), "transforms")
#: Runs from before voxmix 0.4 did not record these.
_RECORDED_LATER = ("optimiser", "loss", "schedule", "transforms", "amp_dtype", "ct_window")
#: Each field of ``Cost``: its heading, the divisor that gives that unit, and its format.
COSTS = {
    "parameters": ("Trainable parameters", 1, ",.0f"),
    "flops": ("GFLOPs per patch", 1e9, ",.2f"),
    "memory_mib": ("Peak MiB", 1, ",.0f"),
    "step_seconds": ("Seconds per step", 1, ".3f"),
}


def finished(outcome: Outcome, arm: str, scales: Sequence[str]) -> list[Run]:
    return [run for run in outcome.runs if run.status == "done" and run.arm == arm and run.scale in scales]


def measured(run: Run, field: str) -> float | None:
    """A field of the run's ``Cost``, or ``None`` if it was not measured."""
    value = getattr(run.cost, field, None)
    return None if value is None or math.isnan(value) else value


def cost(runs: Sequence[Run], field: str) -> float | None:
    """The median of a field of ``Cost`` over the runs that have it, in the unit of ``COSTS``."""
    values = [value for run in runs if (value := measured(run, field))]
    return statistics.median(values) / COSTS[field][1] if values else None


def changes(ours: Sequence[Run], theirs: Sequence[Run]) -> dict[str, str]:
    """The settings that differ between runs of one fold, each as "theirs → ours"."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for run in ours:
        if peers := [other for other in theirs if other.fold == run.fold and not (run.given or other.given)]:
            peer = next((other for other in peers if other.seed == run.seed), peers[0])
            new, old = ({**side.settings, "steps": side.steps, "pretraining": side.pretraining} for side in (run, peer))
            names = [
                name for name in {**old, **new} if name != "seed" and _spelt(old.get(name)) != _spelt(new.get(name))
            ]
            if ("optimiser" in old) != ("optimiser" in new):
                names = [name for name in names if name not in _RECORDED_LATER or (name in old and name in new)]
            for name in names:
                before, after = old.get(name), new.get(name)
                if name == "transforms":
                    before, after = _changed_steps(before or [], after or [], {*names} & {*PATCH_SETTINGS} != {name})
                if before or after or name != "transforms":
                    found[name][f"{_spelt(before)} → {_spelt(after)}"] = None
    return {name: " or ".join(forms) for name, forms in found.items()}


def unfair_pairs(outcome: Outcome, scales: Sequence[str]) -> list[str]:
    """A warning for the arms that did not see the same patches as the baseline, or as the other of their pair."""
    analysis = outcome.analysis
    unfair: dict[tuple[str, str], list[str]] = defaultdict(list)
    pairs = [*analysis.pairs, *((run.arm, analysis.baseline) for run in outcome.runs)]
    for arm, other in dict.fromkeys(pairs):
        differing = {
            name
            for scale in scales
            for name in changes(finished(outcome, arm, [scale]), finished(outcome, other, [scale]))
        }
        if names := [name for name in PATCH_SETTINGS if name in differing]:
            unfair[other, listed(names)].append(arm)
    if not unfair:
        return []
    clauses = [
        f"{arms[0]} and {other} differ in {names}"
        if len(arms) == 1
        else f"{listed(arms, 3)} differ from {other} in {names}"
        for (other, names), arms in unfair.items()
    ]
    sentence = f"Not the same patches, so a difference may not be the network's: {'; '.join(clauses)}."
    uneven = {(arm, other) for (other, _), arms in unfair.items() for arm in arms}
    if analysis.ablations and not any((ablated, whole) in uneven for ablated, whole in analysis.ablations):
        sentence += " No ablated network differs so from its whole one."
    return [sentence]


def fairness_table(outcome: Outcome, arms: Sequence[str], scales: Sequence[str]) -> Table:
    """Each arm against the baseline at the same scale. Scales that agree in settings and sizes share a row."""
    baseline, rows = outcome.analysis.baseline, []
    for arm in sorted(arms, key=lambda arm: arm != baseline):
        groups = defaultdict(list)
        for scale in scales:
            ours, theirs = finished(outcome, arm, [scale]), finished(outcome, baseline, [scale])
            if ours:
                sizes = cost(ours, "parameters"), cost(theirs, "parameters")
                groups[_differences(ours, theirs) if arm != baseline else Cell("the baseline"), sizes].append(scale)
        if not groups:
            rows.append([Cell(arm), Cell("no run is done"), *[Cell()] * (2 * len(COSTS))])
        for (differences, _), alike in groups.items():
            ours, theirs = finished(outcome, arm, alike), finished(outcome, baseline, alike)
            row = [Cell(arm, at_scales(alike) if len(alike) < len(scales) else ""), differences]
            for field, (_, _, form) in COSTS.items():
                own, base = cost(ours, field), cost(theirs, field)
                gap = 100 * (own / base - 1) if own and base and arm != baseline else None
                row.append(Cell(format(own, form), value=own) if own else Cell("−"))
                row.append(Cell() if gap is None else Cell(f"{gap:+z.1f}".replace("-", "−"), style="gap", value=gap))
            rows.append(row)
    headings = [text for heading, _, _ in COSTS.values() for text in (heading, "Gap, %")]
    return Table(["Arm", "Differs from the baseline in", *headings], rows, names=2)


def _differences(ours: Sequence[Run], theirs: Sequence[Run]) -> Cell:
    if any(run.given for run in (*ours, *theirs)):
        return Cell("not trained here" if ours[0].given else "the baseline was not trained here")
    if not {run.fold for run in ours} & {run.fold for run in theirs}:
        return Cell("the baseline has no finished run to compare")
    found = changes(ours, theirs)
    text = "; ".join(f"{name}: {change}" for name, change in found.items()) or "nothing"
    return Cell(text, "not the same patches", "unfair") if found.keys() & set(PATCH_SETTINGS) else Cell(text)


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
        arguments = ", ".join(f"{name}={_spelt(one)}" for name, one in value.items() if not name.startswith("_"))
        return value["_target_"] + f"({arguments})" * bool(arguments)
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str, ensure_ascii=False)
