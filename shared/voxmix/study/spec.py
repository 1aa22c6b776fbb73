"""The study file, read and checked as far as that is possible without the data."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.readers import flag, number, word
from ..errors import VoxmixError, some
from ..metrics.table import MARGINS, METRICS
from ..util.files import read_text
from .analysis.outcome import Analysis
from .arms import Arm, read_arms, read_changes
from .entries import Entry, read_entries

STUDY_FORMAT = 1
SHIPPED = Path(__file__).with_name("files")
_KEYS = (
    *("dataset", "test", "scales", "arms", "baseline", "seeds", "train", "parts", "folds", "pretraining", "compare"),
    *("match_parameters", "metrics", "margins", "alpha", "tubular", "title", "notes", "slurm", "format"),
    *("primary", "learning_rates"),
)
_SOURCES = ("data", "dataset", "bundle")
_LENGTHS = ("max_steps", "max_epochs")
_MOST_SEEDS = 100


@dataclass(frozen=True)
class Pretraining:
    """Weights to start from, which come from ``data`` of the study's set, another ``dataset``, or a trained ``bundle``.

    Attributes:
        source, entry: which of those three, and its value.
        train, tune: changes to the study's ``train`` for the pretraining, and for the runs that start from it.
        self_supervised: whether it leaves the labels aside. Its ``dataset`` is then any folder of scans.
    """

    name: str
    source: str
    entry: Entry
    arms: Sequence[str]
    scales: Sequence[str]
    train: Mapping[str, Any]
    tune: Mapping[str, Any]
    self_supervised: bool = False

    def arm(self, origin: str) -> str:
        return f"{origin} from {self.name}"


@dataclass(frozen=True)
class Study:
    """A study file.

    Attributes:
        entries: its top-level values. Those that name sites and organs are read against the data.
        until_decided: whether ``seeds`` are only used as far as the open comparisons need them.
        learning_rates: those among which each arm chooses its own.
    """

    path: Path
    title: str
    dataset: Path
    arms: Mapping[str, Arm]
    scales: Mapping[str, Entry]
    seeds: Sequence[int]
    train: Mapping[str, Any]
    pretrainings: Sequence[Pretraining]
    analysis: Analysis
    notes: Sequence[str]
    entries: Mapping[str, Entry]
    source: str
    until_decided: bool = False
    learning_rates: Sequence[float] = ()

    @property
    def folder(self) -> Path:
        return self.path.parent.absolute()


def shipped_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def with_changes(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """``changes`` over ``settings``. A new length of training replaces the old one, in whichever unit that was."""
    replaced = _LENGTHS if changes.keys() & set(_LENGTHS) else ()
    return {name: value for name, value in settings.items() if name not in replaced} | dict(changes)


def read_study(
    file: str | Path, dataset: Path | None = None, seeds: Any = None, train: Mapping[str, Any] | None = None
) -> Study:
    """Read a study file, or a shipped one by name. The other arguments replace what it says.

    Raises:
        VoxmixError: with the line at fault and the valid choices.
    """
    path = Path(file) if Path(file).is_file() else shipped_studies().get(Path(file).name.lower(), Path(file))
    if not path.is_file():
        raise VoxmixError(f"{path}: no such file. Give a study file, or one of {some(shipped_studies(), 20)}.")
    entries, folder = read_entries(path).fields("key", _KEYS), path.parent
    if "format" in entries and entries["format"].read("format", number(1, whole=True)) > STUDY_FORMAT:
        raise entries["format"].error(f"this voxmix reads study files of format {STUDY_FORMAT}. Upgrade voxmix.")
    if dataset is None and "dataset" not in entries:
        raise VoxmixError(f"{path}: names no data set. Add 'dataset: FOLDER', or pass --dataset.")
    if "arms" not in entries:
        raise VoxmixError(f"{path}: has no arms. Add, say, 'arms: [transformer, conv_matched]'.")
    if not entries.keys() & {"test", "folds"}:
        raise VoxmixError(f"{path}: does not say who is tested on. Add 'test: 0.25', 'test: SITE' or 'folds: 5'.")

    match = entries["match_parameters"].read("match_parameters", flag) if "match_parameters" in entries else False
    arms, scales = read_arms(entries["arms"], folder, match), _scales(entries.get("scales", Entry.given("all", "")))
    flags = read_changes(Entry.given(dict(train or {}), "the command line"), Path())
    settings = with_changes(read_changes(entries.get("train"), folder), flags)
    pretrainings = [
        _pretraining(name, entry, arms, scales, folder, flags)
        for name, entry in (entries["pretraining"].pairs() if "pretraining" in entries else ())
    ]
    given = {"--dataset": dataset, "--seeds": seeds, **{f"--{name}": value for name, value in flags.items()}}
    remark = " ".join(f"{name} {value}" for name, value in given.items() if value is not None and name != "--dataset")
    seeding = entries.get("seeds") if seeds is None else _seeds_flag(seeds)
    analysis = _analysis(entries, arms, scales, pretrainings)
    return Study(
        path=path,
        title=entries["title"].text() if "title" in entries else path.stem,
        dataset=(dataset or folder / Path(entries["dataset"].text()).expanduser()).absolute(),
        arms=arms,
        scales=scales,
        seeds=_seeds(seeding, seeds is None),
        train=settings,
        pretrainings=pretrainings,
        analysis=replace(analysis, tolerance_mm=settings.get("tolerance_mm", 2.0)),
        notes=[entries["notes"].text()] if "notes" in entries else [],
        entries=entries,
        source=read_text(path) + (f"\n# Run with: {remark}\n" if remark else ""),
        until_decided=bool(seeding and seeding.is_mapping),
        learning_rates=_rates(entries["learning_rates"], arms, pretrainings) if "learning_rates" in entries else (),
    )


def scale_name(entry: Entry) -> str:
    name = re.sub(r"\s*\+\s*", "+", entry.text())
    return "all" if name.casefold() == "all" else name


def _scales(entry: Entry) -> dict[str, Entry]:
    scales: dict[str, Entry] = {}
    for item in [entry] if entry.is_mapping else entry.items():
        for name, value in item.pairs() if item.is_mapping else [(item, item)]:
            if scale_name(name).casefold() in map(str.casefold, scales):
                raise name.error(f"the scale {name.text()} is given twice. Keep one.")
            scales[scale_name(name)] = value
    if not scales:
        raise entry.error("there are no scales. Write, say, [10, all].")
    return scales


def _seeds_flag(seeds: Any) -> Entry:
    most = re.fullmatch(r"\W*max\s*[:= ]\s*(\w+)\W*", seeds, re.IGNORECASE) if isinstance(seeds, str) else None
    return Entry.given({"max": most[1]} if most else seeds, "--seeds")


def _seeds(entry: Entry | None, in_file: bool) -> list[int]:
    if entry is None:
        return [0, 1, 2]
    if entry.is_mapping:
        if not (fields := entry.fields("key of seeds", ["max"])):
            raise entry.error("the seeds have no limit. Write, say, 'seeds: {max: 8}'.")
        return list(range(fields["max"].read("max", number(1, _MOST_SEEDS, whole=True))))
    if in_file and isinstance(entry.value(), int):
        raise entry.error(f"'seeds: {entry.text()}' could be a seed or a count. Write [0, 1, 2] or {{max: 8}}.")
    seeds = [item.read("a seed", number(0, 2**32 - 1, whole=True)) for item in entry.items()]
    if len(set(seeds)) < len(seeds):
        raise entry.error("a seed is given twice. Keep one.")
    return seeds


def _rates(entry: Entry, arms: Mapping[str, Arm], pretrainings: Sequence[Pretraining]) -> list[float]:
    rates = sorted({item.read("a learning rate", number(0, above=True)) for item in entry.items()})
    if len(rates) < 2:
        raise entry.error("a search needs two or more rates. Set a single one as learning_rate under 'train'.")
    for arm in arms.values():
        if "learning_rate" in arm.changes:
            raise arm.entry.error(f"{arm.name} sets its own rate, and learning_rates searches for one. Keep one.")
    if tuned := next((one.name for one in pretrainings if "learning_rate" in one.tune), None):
        raise entry.error(f"the pretraining {tuned} sets a rate under 'tune', and this searches for one. Keep one.")
    return rates


def _pretraining(
    name: Entry,
    entry: Entry,
    arms: Mapping[str, Arm],
    scales: Mapping[str, Entry],
    folder: Path,
    flags: Mapping[str, Any],
) -> Pretraining:
    keys = (*_SOURCES, "method", "arms", "scales", "train", "tune")
    fields = entry.fields("key", keys) if entry.is_mapping else {"data": name if entry.is_blank else entry}
    if len(sources := [source for source in _SOURCES if source in fields]) > 1:
        raise entry.error(f"{some(sources)} each say where the weights come from. Keep one.")
    source = sources[0] if sources else "data"
    if source == "bundle" and "train" in fields:
        raise fields["train"].error("that bundle is trained already. Put the settings of fine-tuning under 'tune'.")
    method = fields["method"].read("method", _method) if "method" in fields else "supervised"
    if source == "bundle" and "method" in fields:
        raise fields["method"].error("that bundle is trained already, and knows its own method. Leave method out.")
    trained = [name for name, arm in arms.items() if not arm.given]
    chosen_arms = [item.choice("arm", trained) for item in fields["arms"].items()] if "arms" in fields else trained
    listed = fields["scales"].items() if "scales" in fields else ()
    chosen_scales = [item.choice("scale", scales, scale_name(item)) for item in listed] or scales
    train, tune = (with_changes(read_changes(fields.get(part), folder), flags) for part in ("train", "tune"))
    return Pretraining(
        name.text(),
        source,
        fields.get(source, name),
        [arm for arm in arms if arm in chosen_arms],
        [scale for scale in scales if scale in chosen_scales],
        train,
        tune,
        method == "self-supervised",
    )


def _method(value: Any) -> str:
    return word("supervised", "self-supervised")("-".join(str(value).split()))


def _primary(
    entry: Entry, places: Mapping[str, Sequence[str]], pairs: Sequence[tuple[str, str]]
) -> list[tuple[str, str, str]]:
    """``places`` are each arm's scales. A pair that is among ``pairs`` keeps the direction that it has there."""
    found = []
    for item in entry.items():
        parts = item.items()
        pair = tuple(part.choice("arm", places) for part in parts[:2])
        if len(set(pair)) != 2 or len(parts) > 3:
            raise item.error("each needs two arms, and may name a scale, as in primary: [[a, b], [c, d, 10]].")
        arm, other = pair[::-1] if pair[::-1] in pairs else pair
        shared = [scale for scale in places[arm] if scale in places[other]]
        if not shared:
            raise item.error(f"{arm} and {other} share no scale. Choose another pair.")
        named = [part.choice("scale", shared, scale_name(part)) for part in parts[2:]]
        found += [(arm, other, scale) for scale in named or shared]
    return list(dict.fromkeys(found))


def _analysis(
    entries: Mapping[str, Entry],
    arms: Mapping[str, Arm],
    scales: Mapping[str, Entry],
    pretrainings: Sequence[Pretraining],
) -> Analysis:
    baseline = entries["baseline"].choice("baseline", arms) if "baseline" in entries else next(iter(arms))
    tuned = {one.arm(arm): one.scales for one in pretrainings for arm in one.arms}
    if clash := arms.keys() & set(tuned):
        raise arms[min(clash)].entry.error(f"'{min(clash)}' is also the name of a pretrained arm. Rename it.")
    pairs = [(arm, baseline) for arm in arms if arm != baseline]
    ablations = [(arm, whole) for arm in arms for whole in arms if arms[arm].ablates(arms[whole])]
    pairs = [pair for pair in pairs if pair[::-1] not in ablations] + ablations
    for item in entries["compare"].items() if "compare" in entries else ():
        pair = [part.choice("arm", [*arms, *tuned]) for part in item.items()]
        if len(set(pair)) != 2 or len(pair) != 2:
            raise item.error("each comparison needs two different arms, as in compare: [[a, b], [c, d]].")
        if (pair[1], pair[0]) not in ablations:
            pairs = [other for other in pairs if set(other) != set(pair)] + [(pair[0], pair[1])]
    # Each pair is compared again after each pretraining, and each pretrained arm with itself from scratch.
    for one, (arm, other) in itertools.product(pretrainings, list(pairs)):
        if arm in one.arms and other in one.arms:
            pairs.append((one.arm(arm), one.arm(other)))
    pairs += [(one.arm(arm), arm) for one in pretrainings for arm in one.arms]
    distinct = {frozenset(pair): pair for pair in reversed(pairs)}.values()

    kept = [pair for pair in dict.fromkeys(pairs) if pair in distinct]
    primary = (
        _primary(entries["primary"], dict.fromkeys(arms, tuple(scales)) | tuned, kept) if "primary" in entries else []
    )
    kept = list(dict.fromkeys([*kept, *(one[:2] for one in primary)]))
    analysis = Analysis(baseline=baseline, pairs=kept, ablations=ablations, primary=primary)
    listed = [item.choice("metric", MARGINS) for item in entries["metrics"].items()] if "metrics" in entries else ()
    margins = dict(MARGINS)
    for metric, entry in entries["margins"].fields("metric", MARGINS).items() if "margins" in entries else ():
        fraction = METRICS[metric].kind == "overlap"
        margins[metric] = entry.read(f"the margin of {metric}", number(1e-6, 0.5) if fraction else number(1e-6))
    return replace(
        analysis,
        metrics=tuple(dict.fromkeys(["dice", *(listed or analysis.metrics)])),
        margins=margins,
        alpha=entries["alpha"].read("alpha", number(1e-6, 0.25)) if "alpha" in entries else analysis.alpha,
    )
