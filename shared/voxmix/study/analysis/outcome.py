"""What a study's runs have left, and the metrics that it can compare."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ...dataset.description import Description
from ...metrics.case import SHARED_SLICES
from ...metrics.table import HEADLINE, MARGINS, METRICS, figure


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """How arms are compared.

    Attributes:
        pairs: each comparison, as (arm, baseline). One applies at the scales at which both have runs.
        ablations: those of ``pairs`` that are (ablated arm, whole arm) of one network.
        metrics: the columns of ``results.csv`` that are compared, Dice first.
        margins: for each metric, the largest difference that still counts as equivalent.
        tubular: the organs that are also scored on the slices that both contours share.
        primary: the (arm, baseline, scale) that were named as the study's questions. Without any, all are.
        looks: if seeds are added until the questions are decided, the numbers of seeds after which it tests.
        datasets: the number of data sets that share ``alpha``.
    """

    baseline: str
    pairs: Sequence[tuple[str, str]]
    metrics: Sequence[str] = tuple(HEADLINE)
    margins: Mapping[str, float] = field(default_factory=MARGINS.copy)
    alpha: float = 0.05
    tolerance_mm: float = 2.0
    tubular: Sequence[str] = ()
    ablations: Sequence[tuple[str, str]] = ()
    primary: Sequence[tuple[str, str, str]] = ()
    looks: Sequence[int] = ()
    datasets: int = 1

    def is_primary(self, arm: str, baseline: str, scale: str) -> bool:
        return not self.primary or (arm, baseline, scale) in self.primary

    @property
    def trusts_spacing(self) -> bool:
        """Whether millimetres and millilitres may be shown. A study on Dice alone may have a placeholder spacing."""
        return any(key == "surface_dice" or METRICS[key].unit for key in self.metrics)


@dataclass(frozen=True, kw_only=True)
class Cost:
    """A network's trainable parameters and its FLOPs on one patch; for training, seconds a step and peak MiB."""

    parameters: int
    flops: int | None
    step_seconds: float
    memory_mib: float


@dataclass(frozen=True, kw_only=True)
class Run:
    """One arm at one scale, seed and fold.

    Attributes:
        arm: such as ``conv``, or ``conv from B`` when it starts from the pretraining B.
        origin, pretraining: those two parts of the name; the latter is empty from scratch.
        fold: empty in a study without folds.
        patients: how many it trains on.
        settings: what makes this run what it is, by name: the variant, every setting's value, and overrides.
        scores: its rows of ``results.csv``, from ``case`` onwards: the fields of ``OrganScore``, then ``patient``
            and ``site``, and in a study with tubular organs ``shared_dice``, ``shared_hd95_mm`` and
            ``length_error_mm``. A blank is ``None``.
        history: the learning curve, as entries with ``step`` and ``loss``.
        calming: the share of the run after which the augmentations that imitate other scanners became rarer, and the
            factor on their probabilities; ``None`` if it has none of them.
        masks: the folder with each test case's ``<case>.nii.gz``.
        bundle: the trained bundle's folder, as the user should see it.
        deleted: whether the user has deleted its weights since the test.
        run_seed: the seed that it was trained with, if each fold has its own.
        given: whether its masks are the user's, or those of a model that was not trained here.
    """

    arm: str
    origin: str
    pretraining: str = ""
    scale: str
    seed: int
    fold: str = ""
    patients: int
    status: Literal["done", "failed", "pending"]
    error: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    cost: Cost | None = None
    steps: int = 0
    minutes: float = 0.0
    hardware: str = ""
    versions: Mapping[str, str] = field(default_factory=dict)
    scores: Sequence[Mapping[str, Any]] = ()
    history: Sequence[Mapping[str, float]] = ()
    calming: tuple[float, float] | None = None
    masks: Path | None = None
    bundle: str = ""
    deleted: bool = False
    run_seed: int | None = None
    given: bool = False

    @property
    def case_dice(self) -> dict[str, float]:
        """Each case's mean Dice over its scored organs."""
        cases = defaultdict(list)
        for row in self.scores:
            if row.get("dice") is not None:
                cases[row["case"]].append(row["dice"])
        return {case: statistics.fmean(values) for case, values in cases.items()}

    @property
    def dice(self) -> float | None:
        cases = self.case_dice
        return statistics.fmean(cases.values()) if cases else None

    @property
    def has_fold_seed(self) -> bool:
        return self.run_seed not in (None, self.seed)

    @property
    def losses(self) -> list[tuple[float, float]]:
        """The learning curve as (step, loss)."""
        return [(entry["step"], entry["loss"]) for entry in self.history if entry.get("loss") is not None]

    def measured(self, name: str) -> float | None:
        """A field of its ``cost``, or ``None`` if that was not measured."""
        value = getattr(self.cost, name, None)
        return None if value is None or math.isnan(value) else value


@dataclass(frozen=True, kw_only=True)
class RateTrial:
    """One learning rate's mean Dice on patients set aside from training; ``None`` if its run is not done."""

    arm: str
    scale: str
    fold: str
    rate: float
    dice: float | None
    chosen: bool
    error: str = ""


@dataclass(frozen=True, kw_only=True)
class Subject:
    """One case of the data set, with each contoured organ's volume in ml. Without sites, ``site`` is empty."""

    case: str
    site: str
    images: tuple[Path, ...]
    label: Path
    volumes: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A study as far as it has come. ``runs`` is the whole matrix, and gives the order of arms and scales.

    Attributes:
        test: who was tested on, as a phrase such as "the 12 patients of the unseen site HK".
        labels: each organ's or region's name by label value.
        described: what the values of the data set's labels mean, if that is more than ``labels`` say.
        notes: what a reader must know first, such as that the data are synthetic.
        source: the text of the study file.
        repair: how labels on another grid than their scan were repaired, if at all.
        trials: the search of the learning rate, if there is one.
        folder: the study's folder, as a command names it.
        planned_on: the number of patients to whom each arm was fitted, if that was done once for all its runs.
        pilot: the pilot's arm, and its mean Dice by its number of steps.
    """

    title: str
    test: str
    labels: Mapping[int, str]
    analysis: Analysis
    runs: Sequence[Run]
    subjects: Sequence[Subject]
    described: Description | None = None
    notes: Sequence[str] = ()
    credit: str = ""
    source: str = ""
    repair: str | None = None
    trials: Sequence[RateTrial] = ()
    folder: str = "."
    planned_on: int = 0
    pilot: tuple[str, Mapping[int, float]] = ("", {})


@dataclass(frozen=True)
class Measure:
    """A column of ``results.csv``. A fraction is better when higher; a distance, count or volume when lower."""

    key: str
    name: str
    margin_of: str = ""

    @property
    def fraction(self) -> bool:
        return METRICS[self.margin_of or self.key].kind == "overlap"

    @property
    def unit(self) -> str:
        return METRICS[self.margin_of or self.key].unit

    @property
    def heading(self) -> str:
        return self.name[0].upper() + self.name[1:] + (f", {self.unit}" if self.unit else "")

    def margin(self, analysis: Analysis) -> float:
        return analysis.margins.get(self.key, analysis.margins.get(self.margin_of, math.nan))

    def text(self, value: float, sign: str = "") -> str:
        form = f"{sign}z.{3 if self.fraction else 2}f"
        return figure(value if math.isfinite(value) else None, form).replace("-", "−")

    def possible(self, interval: Sequence[float]) -> list[float]:
        """The ends of a difference's interval, which for a fraction cannot reach past ±1."""
        most = 1 if self.fraction else math.inf
        return [math.copysign(min(abs(end), most), end) for end in interval]


WHOLE = tuple(Measure(key, METRICS[key].name) for key in MARGINS)
TUBULAR = tuple(Measure(key, *row) for key, row in SHARED_SLICES.items())
DICE, SURFACE_DICE = WHOLE[0], WHOLE[2]
