"""The study file, read and checked as far as that is possible without the data."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator

from ..config.readers import number, word
from ..errors import VoxmixError, some
from ..metrics.table import MARGINS, METRICS
from ..util.files import read_text
from .analysis.outcome import Analysis
from .arms import Arm, read_arms, read_changes
from .comparisons import ablation_pairs, compared_pairs
from .entries import Entry, Flag, Section, Text, checked, read_entries

STUDY_FORMAT = 1
SHIPPED = Path(__file__).with_name("files")
_LENGTHS = {"max_steps", "max_epochs"}
_MOST_SEEDS, _MOST_DATASETS = 100, 30
#: What each of ``datasets`` may have for itself.
_OF_A_DATASET = "dataset test folds parts scales seeds train pilot pretraining primary metrics margins tubular notes"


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
    """A study file, for one of its data sets.

    Attributes:
        name: that of the data set, if the file lists ``datasets``.
        outside: the folder of another data set, on which it is tested.
        pilot_steps, pilot_arm: the lengths among which a pilot chooses, and its arm. ``train`` then has the longest.
        entries: its top-level values. Those that name sites and organs are read against the data.
        until_decided: whether ``seeds`` are only used as far as the open comparisons need them.
        learning_rates: those among which each arm chooses its own.
        machine: the ``device`` and the ``memory_gb`` that the preset ``auto`` plans for.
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
    machine: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""
    outside: Entry | None = None
    pilot_steps: Sequence[int] = ()
    pilot_arm: str = ""

    @property
    def folder(self) -> Path:
        return self.path.parent.absolute()


def _format(entry: Entry) -> int:
    version = entry.read("format", number(1, whole=True))
    if version > STUDY_FORMAT:
        raise entry.error(f"this voxmix reads study files of format {STUDY_FORMAT}. Upgrade voxmix.")
    return version


def _margins(entry: Entry) -> dict[str, float]:
    margins = dict(MARGINS)
    for metric, margin in entry.fields("metric", MARGINS).items():
        reader = number(1e-6, 0.5) if METRICS[metric].kind == "overlap" else number(1e-6)
        margins[metric] = margin.read(f"the margin of {metric}", reader)
    return margins


def _method(value: Any) -> str:
    return word("supervised", "self-supervised")("-".join(str(value).split()))


class _StudyKeys(Section):
    dataset: Entry | None = None
    test: Entry | None = None
    scales: Entry
    arms: Entry | None = None
    baseline: Entry | None = None
    seeds: Entry = Entry.given([0, 1, 2], "")
    train: Entry | None = None
    parts: Entry | None = None
    folds: Entry | None = None
    pretraining: Entry = Entry.given({}, "")
    compare: Entry | None = None
    format: Annotated[int, PlainValidator(_format)] = STUDY_FORMAT  # before the values that a later format may change
    match_parameters: Flag = False
    metrics: Annotated[Sequence[str], PlainValidator(lambda entry: entry.choices("metric", MARGINS))] = Analysis.metrics
    margins: Annotated[Mapping[str, float], PlainValidator(_margins)] = MARGINS
    alpha: Annotated[float, checked(number(1e-6, 0.25))] = Analysis.alpha
    tubular: Entry | None = None
    title: Text = ""
    notes: Text = ""
    slurm: Entry | None = None
    primary: Entry | None = None
    learning_rates: Entry | None = None
    pilot: Entry | None = None
    datasets: Entry | None = None


class _PretrainingKeys(Section):
    data: Entry | None = None
    dataset: Entry | None = None
    bundle: Entry | None = None
    method: Annotated[str, checked(_method)] = "supervised"
    arms: Entry | None = None
    scales: Entry | None = None
    train: Entry | None = None
    tune: Entry | None = None


def shipped_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def with_changes(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """``changes`` over ``settings``. A new length of training replaces the old one, in whichever unit that was."""
    replaced = _LENGTHS if changes.keys() & _LENGTHS else ()
    return {name: value for name, value in settings.items() if name not in replaced} | dict(changes)


def read_studies(file: str | Path, *replacements: Any) -> list[Study]:
    """:func:`read_study`, for each of the file's data sets."""
    first = read_study(file, *replacements)
    return [first, *(read_study(file, *replacements, index=index) for index in range(1, first.analysis.datasets))]


def read_study(
    file: str | Path,
    dataset: Path | None = None,
    seeds: Any = None,
    train: Mapping[str, Any] | None = None,
    *,
    index: int = 0,
) -> Study:
    """Read a study file, or a shipped one by name, for its data set ``index``. The rest replaces what it says.

    Raises:
        VoxmixError: with the line at fault and the valid choices.
    """
    path = Path(file) if Path(file).is_file() else shipped_studies().get(Path(file).name.lower(), Path(file))
    if not path.is_file():
        raise VoxmixError(f"{path}: no such file. Give a study file, or one of {some(shipped_studies(), 20)}.")
    common, datasets = read_entries(path).fields("key", _StudyKeys.model_fields), {"": dict[str, Entry]()}
    if "datasets" in common:
        if dataset or "dataset" in common:
            raise common["datasets"].error("this lists the data sets, so leave 'dataset' and --dataset out.")
        datasets = _datasets(common["datasets"])
    name, own = list(datasets.items())[index]
    replaced = {"test", "folds"} if own.keys() & {"test", "folds"} else ()
    entries = {key: entry for key, entry in common.items() if key not in replaced} | own
    keys, folder = _StudyKeys.model_validate({"scales": Entry.given("all", str(path))} | entries), path.parent
    if dataset is None:
        if not keys.dataset:
            raise VoxmixError(f"{path}: names no data set. Add 'dataset: FOLDER', or pass --dataset.")
        dataset = keys.dataset.path(folder)
    if not keys.arms:
        raise VoxmixError(f"{path}: has no arms. Add, say, 'arms: [transformer, conv_matched]'.")
    if not (keys.test or keys.folds):
        where = f" in {name}" if name else ""
        raise VoxmixError(
            f"{path}: does not say who is tested on{where}. Add 'test: 0.25', 'test: SITE' or 'folds: 5'."
        )

    arms, scales = read_arms(keys.arms, folder, keys.match_parameters), _scales(keys.scales)
    flags = read_changes(Entry.given(dict(train or {}), "the command line"), Path())
    settings = with_changes(read_changes(common.get("train"), folder), read_changes(own.get("train"), folder))
    pretrainings = [_pretraining(name, entry, arms, scales, folder, flags) for name, entry in keys.pretraining.pairs()]
    remark = " ".join(f"--{name} {value}" for name, value in {"seeds": seeds, **flags}.items() if value is not None)
    seeding = keys.seeds if seeds is None else _seeds_flag(seeds)
    analysis = _analysis(keys, arms, scales, pretrainings)
    pilot_steps, pilot_arm = list[int](), ""
    if keys.pilot and not flags.keys() & _LENGTHS:
        pilot_steps, pilot_arm = _pilot(keys.pilot, arms, analysis.baseline, settings)
        settings["max_steps"] = pilot_steps[-1]
    settings = with_changes(settings, flags)
    return Study(
        path=path,
        title=keys.title or path.stem,
        dataset=dataset.absolute(),
        arms=arms,
        scales=scales,
        analysis=replace(
            analysis, tolerance_mm=settings.get("tolerance_mm", Analysis.tolerance_mm), datasets=len(datasets)
        ),
        seeds=_seeds(seeding, in_file=seeds is None),
        train=settings,
        pretrainings=pretrainings,
        notes=[level["notes"].text() for level in (common, own) if "notes" in level],
        entries=entries,
        source=read_text(path) + (f"\n# Run with: {remark}\n" if remark else ""),
        until_decided=seeding.is_mapping,
        learning_rates=_rates(keys.learning_rates, arms, pretrainings) if keys.learning_rates else (),
        name=name,
        outside=_outside(keys.test) if keys.test and keys.test.is_mapping else None,
        pilot_steps=pilot_steps,
        pilot_arm=pilot_arm,
    )


def _datasets(entry: Entry) -> dict[str, dict[str, Entry]]:
    """Each data set's own keys, by its name. In a list of folders, that is the folder's."""
    datasets: dict[str, dict[str, Entry]] = {}
    for item in [entry] if entry.is_mapping else entry.items():
        for key, body in item.pairs() if item.is_mapping else [(item, item)]:
            name = key.text() if item.is_mapping else Path(key.text()).name
            if not re.fullmatch(r"\w([\w .+-]{0,60}\w)?", name) or name.casefold() in map(str.casefold, datasets):
                raise key.error(
                    f"each data set needs a plain name of its own, not '{name}'. Write, say, 'hearts: DATA'."
                )
            if body.is_mapping or body.is_blank:
                datasets[name] = {"dataset": key} | body.fields("key of a data set", _OF_A_DATASET.split())
            else:
                datasets[name] = {"dataset": body}
    if not 0 < len(datasets) <= _MOST_DATASETS:
        raise entry.error(f"there are {len(datasets)} data sets. List from 1 to {_MOST_DATASETS}.")
    return datasets


def _outside(entry: Entry) -> Entry:
    if not (folder := entry.fields("key of test", ["dataset"]).get("dataset")):
        raise entry.error("this names no test set. Write 'test: {dataset: FOLDER}'.")
    return folder


def _pilot(entry: Entry, arms: Mapping[str, Arm], baseline: str, settings: Mapping[str, Any]) -> tuple[list[int], str]:
    """Its lengths, each half the next, and its arm."""
    fields = entry.fields("key of the pilot", ["max_steps", "min_steps", "arm"]) if entry.is_mapping else {}
    trained = [arm.name for arm in arms.values() if not arm.given]
    if "max_steps" not in fields or not trained:
        raise entry.error("a pilot needs an arm to train, and a limit. Write, say, 'pilot: {max_steps: 8000}'.")
    if given := settings.keys() & _LENGTHS:
        raise entry.error(f"the pilot chooses the length, and so does {min(given)} under 'train'. Keep one.")
    most = fields["max_steps"].read("max_steps", number(2, 10**7, whole=True))
    least = most // 8
    if "min_steps" in fields:
        least = fields["min_steps"].read("min_steps", number(1, most // 2, whole=True))
    lengths = [most >> halvings for halvings in reversed(range(most.bit_length())) if most >> halvings >= least]
    if "arm" in fields:
        return lengths, fields["arm"].choice("arm", trained)
    return lengths, baseline if baseline in trained else trained[0]


def _scale_name(entry: Entry) -> str:
    name = re.sub(r"\s*\+\s*", "+", entry.text())
    return "all" if name.casefold() == "all" else name


def _scales(entry: Entry) -> dict[str, Entry]:
    scales: dict[str, Entry] = {}
    for item in [entry] if entry.is_mapping else entry.items():
        for name, value in item.pairs() if item.is_mapping else [(item, item)]:
            if _scale_name(name).casefold() in map(str.casefold, scales):
                raise name.error(f"the scale {name.text()} is given twice. Keep one.")
            scales[_scale_name(name)] = value
    if not scales:
        raise entry.error("there are no scales. Write, say, [10, all].")
    return scales


def _seeds_flag(seeds: Any) -> Entry:
    most = re.fullmatch(r"\W*max\s*[:= ]\s*(\w+)\W*", seeds, re.IGNORECASE) if isinstance(seeds, str) else None
    return Entry.given({"max": most[1]} if most else seeds, "--seeds")


def _seeds(entry: Entry, in_file: bool) -> list[int]:
    if entry.is_mapping:
        limit = entry.fields("key of seeds", ["max"]).get("max")
        if not limit:
            raise entry.error("the seeds have no limit. Write, say, 'seeds: {max: 8}'.")
        return list(range(limit.read("max", number(1, _MOST_SEEDS, whole=True))))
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
    tuned = [pretraining.name for pretraining in pretrainings if "learning_rate" in pretraining.tune]
    if tuned:
        raise entry.error(f"the pretraining {tuned[0]} sets a rate under 'tune', and this searches for one. Keep one.")
    return rates


def _pretraining(
    name: Entry, entry: Entry, arms: Mapping[str, Arm], scales: Collection[str], folder: Path, flags: Mapping[str, Any]
) -> Pretraining:
    fields = {"data": name if entry.is_blank else entry}
    if entry.is_mapping:
        fields = entry.fields("key", _PretrainingKeys.model_fields)
    keys = _PretrainingKeys.model_validate(fields)
    sources = [source for source in ("data", "dataset", "bundle") if source in fields] or ["data"]
    if len(sources) > 1:
        raise entry.error(f"{some(sources)} each say where the weights come from. Keep one.")
    if keys.bundle and keys.train:
        raise keys.train.error("that bundle is trained already. Put the settings of fine-tuning under 'tune'.")
    if keys.bundle and "method" in fields:
        raise fields["method"].error("that bundle is trained already, and knows its own method. Leave method out.")
    trained = [arm.name for arm in arms.values() if not arm.given]
    chosen_arms = keys.arms.choices("arm", trained) if keys.arms else trained
    chosen_scales = _chosen_scales(keys.scales.items() if keys.scales else [], scales)
    return Pretraining(
        name=name.text(),
        source=sources[0],
        entry=fields.get(sources[0], name),
        arms=[arm for arm in arms if arm in chosen_arms],
        scales=[scale for scale in scales if scale in chosen_scales],
        train=with_changes(read_changes(keys.train, folder), flags),
        tune=with_changes(read_changes(keys.tune, folder), flags),
        self_supervised=keys.method == "self-supervised",
    )


def _chosen_scales(items: Sequence[Entry], scales: Collection[str]) -> Collection[str]:
    """The scales that ``items`` name, or all of them if there are no items."""
    return [item.choice("scale", scales, _scale_name(item)) for item in items] or scales


def _analysis(
    keys: _StudyKeys, arms: Mapping[str, Arm], scales: Collection[str], starts: Sequence[Pretraining]
) -> Analysis:
    """Which arms are compared, and how. ``starts`` are the study's pretrainings."""
    baseline = keys.baseline.choice("baseline", arms) if keys.baseline else next(iter(arms))
    tuned = {start.arm(arm): start.scales for start in starts for arm in start.arms}
    if clash := arms.keys() & set(tuned):
        raise arms[min(clash)].entry.error(f"'{min(clash)}' is also the name of a pretrained arm. Rename it.")
    pretrained = [{arm: start.arm(arm) for arm in start.arms} for start in starts]
    pairs = compared_pairs(arms, baseline, pretrained, keys.compare)
    primary = _primary(keys.primary, dict.fromkeys(arms, tuple(scales)) | tuned, pairs) if keys.primary else []
    return Analysis(
        baseline=baseline,
        pairs=list(dict.fromkeys([*pairs, *(question[:2] for question in primary)])),
        metrics=tuple(dict.fromkeys(["dice", *keys.metrics])),
        margins=keys.margins,
        alpha=keys.alpha,
        ablations=ablation_pairs(arms),
        primary=primary,
    )


def _primary(
    entry: Entry, scales_of: Mapping[str, Sequence[str]], pairs: Sequence[tuple[str, str]]
) -> list[tuple[str, str, str]]:
    """Each primary (arm, baseline, scale). A pair that is among ``pairs`` keeps the direction that it has there."""
    questions = []
    for item in entry.items():
        parts = item.items()
        pair = tuple(part.choice("arm", scales_of) for part in parts[:2])
        if len(set(pair)) != 2 or len(parts) > 3:
            raise item.error("each needs two arms, and may name a scale, as in primary: [[a, b], [c, d, 10]].")
        arm, other = pair[::-1] if pair[::-1] in pairs else pair
        shared = [scale for scale in scales_of[arm] if scale in scales_of[other]]
        if not shared:
            raise item.error(f"{arm} and {other} share no scale. Choose another pair.")
        questions += [(arm, other, scale) for scale in _chosen_scales(parts[2:], shared)]
    return list(dict.fromkeys(questions))
