"""What ``evaluate.json`` runs around its evaluator: choosing the unseen cases, and writing the report."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ..bundle.guard import check_config
from ..bundle.readers import path
from ..bundle.settings import Settings
from ..bundle.table import PREDICTION
from ..dataset.cases import Case
from ..dataset.survey import ignored_notes
from ..errors import VoxmixError, some
from ..image.stamp import is_current
from ..planning.cohort import Cohort, Items
from ..scoring.extras import Extras
from ..scoring.output import check_output_folder, write_scores
from ..scoring.scored import CaseFiles
from ..store.record import UNKNOWN_SCANS, listed_folds, read_record
from ..util.console import say
from ..util.files import check_writable, read_json
from .ensemble import AverageEnsembled, add_search
from .folder import require_trained
from .runtime import PLAIN
from .scoring import MeanCaseDice
from .speed import add_runtime, runtime_of

MASKS = "predictions"


class Evaluation:
    """Scores a trained bundle on the patients of a data set that it was not trained on.

    ``dose``, ``dose_measures`` and ``pass_levels`` are as in ``voxmix score``.
    """

    def __init__(
        self,
        settings: Settings,
        cases: Cohort,
        trained: bool,
        dose: str | None = None,
        dose_measures: Sequence[str] = (),
        pass_levels: str | None = None,
    ) -> None:
        self.settings, self.cases, self.trained = settings, cases, trained
        self.masks: Path = settings.output_dir / MASKS
        self._asked = path(dose) if dose else None, dose_measures, path(pass_levels) if pass_levels else None

    @cached_property
    def _extras(self) -> Extras:
        return Extras.read(self.settings.output_dir, *self._asked)

    def _sources(self, items: Items) -> dict[str, CaseFiles]:
        return {
            case.name: CaseFiles(
                self.masks / f"{case.name}.nii.gz", case.label, case.images, organs=case.organs, ignore=case.ignore
            )
            for case in map(Case.from_item, items)
        }

    @property
    def unseen(self) -> Items:
        """The data list. For an untrained bundle, whose weights a federated server supplies, the held-out fold."""
        if not self.trained or self.settings.dataset_dir is None:
            return self.cases.held_out
        unseen = self.cases.unseen(set(read_record(self.settings.bundle_root).scan_hashes))
        held_out = {item["case"] for item in (self.cases.held_out if self.settings.splits else unseen)}
        return [item for item in unseen if item["case"] in held_out]

    def require(self) -> None:
        check_config("evaluation", self.settings)
        require_trained(self.settings, self.trained)
        check_output_folder(self.settings.output_dir)
        check_writable(self.settings.output_dir)
        self._compare_settings()
        self.cases.use_cache()
        config, root = self.settings.config, self.settings.bundle_root
        if not (items := config.get("validate#dataset#data")):
            self.cases.require()
            where = "that --splits holds out" if self.settings.splits else "here"
            card = ", or see the cross-validated scores in its model card" * bool(read_record(root).folds)
            raise VoxmixError(
                f"{self.settings.dataset_dir}: the model was trained on every patient {where}, which biases scores. "
                f"Evaluate on other cases{card}."
            )
        self._extras.pair(self._sources(items))
        self.cases.require_fit(self.cases.dataset_of(items), config.get("plan"))
        add_search(config.get("validate#inferer"), self.settings)
        add_runtime(config.get("validate#inferer"), self.settings)
        if folds := listed_folds(root):
            average = AverageEnsembled(self.settings, config.get("plan"), config.get("device"), folds)
            average.members  # noqa: B018  # refuses a missing fold before any scan is read
            steps = config.get("validate#postprocessing")
            steps.transforms = (average, *steps.transforms)
        for case in map(Case.from_item, () if self.settings.overwrite else items):
            is_current(self.masks / f"{case.name}.nii.gz", None)

    def _compare_settings(self) -> None:
        root, settings = self.settings.bundle_root, self.settings
        if settings.fold != (fold := read_record(root).identity["fold"]):
            raise VoxmixError(
                f"{root}: held out fold {fold}, so it cannot be scored on fold {settings.fold}. Omit --fold."
            )
        stored = read_json(root / "configs" / "inference.json")
        if other := [name for name in PREDICTION if stored.get(name) != settings.values.get(name)]:
            say(f"note: this evaluation differs from prediction by inference.json in {some(other)}.")

    def report(self, items: Items, metric: MeanCaseDice) -> None:
        cases, notes = list(map(Case.from_item, items)), []
        if self.settings.dataset_dir and (left_out := len(self.cases.require().cases) - len(cases)) > 0:
            split = ", or the split does not hold them out" * bool(self.settings.splits)
            notes.append(f"{left_out} cases are left out, because the model was trained on those patients{split}.")
        notes += [UNKNOWN_SCANS] * (not read_record(self.settings.bundle_root).knows_its_scans)
        notes += ignored_notes(map(self.cases.surveyor, cases))
        if self.settings.repair:
            notes.append(f"Any label on another grid than its scan was repaired by {self.settings.repair}.")
        if ((runtime := runtime_of(self.settings)).name, runtime.precision) != PLAIN:
            notes.append(f"Predicted with runtime {runtime.name} and precision {runtime.precision}.")
        others = self.settings.config.get("validate#evaluator").other_metrics
        notes += [f"{name}: {value:.4g}" for name, value in others.items()]
        found = write_scores(
            self.settings.output_dir,
            metric.scores,
            self._sources(items),
            tolerance_mm=self.settings.tolerance_mm,
            title=f"Evaluation of {self.settings.bundle_root.resolve().name}",
            notes=notes,
            repair=self.settings.repair,
            regions=self.settings.config.get("plan").regions,
            inputs={"Bundle": self.settings.bundle_root, "Data set": self.settings.dataset_dir},
            extras=self._extras,
        )
        say("\n".join([found.text(), *notes, f"Report: {self.settings.output_dir / 'report.html'}"]))
