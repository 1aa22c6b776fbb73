"""``--fold each``: training every fold in turn, scoring each on the cases it held out, and joining them."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..bundle.catalog import FOLDS_DONE, WEIGHTS
from ..bundle.fingerprint import fingerprint
from ..bundle.launch import open_config
from ..bundle.record import Record, fold_name, listed_folds, read_record
from ..bundle.writing import write_ensemble
from ..config.settings import Affects
from ..config.trained import DATA_LISTS
from ..config.tree import literal, part
from ..dataset.cases import Case
from ..dataset.description import Description
from ..dataset.survey import ignored_notes
from ..errors import VoxmixError
from ..image.stamp import evaluated_masks
from ..inference.evaluation import MASKS, score_cases
from ..metrics.table import OrganScore, figure, mean_dice, summarise, summary_table
from ..planning.cohort import Cohort
from ..planning.request import Request, read_request
from ..review.calibration import pooled_calibration
from ..review.plausibility import volume_ranges
from ..scoring.extras import Extras
from ..scoring.output import ONLY_SET, check_output_folder, report_sets
from ..scoring.scored import CasePair, Scored
from ..transforms.plan import Plan
from ..util import ranks
from ..util.console import columns, say
from ..util.files import check_writable, digest, file_digest, read_json, write_csv, write_json
from ..util.outputs import replacing
from . import run_folder
from .tune_postprocessing import best_choice, pooled_trials

SCORES = "scores"


class CrossValidation:
    """The folds of one request. ``train`` is what trains a single fold's workflow."""

    def __init__(self, request: Request, cases: Cohort, train: Callable[..., None]) -> None:
        self.config, self.settings, self.cases, self.train = request.config, request.settings, cases, train
        self.out = request.settings.output_dir
        if not cases.labelled:
            raise VoxmixError("encoders cannot be averaged, so --fold each is not for them. Give a number, or 'all'.")
        for section, usual in DATA_LISTS.items():
            if part(self.config.tree, f"{section}#dataset#data") != usual:
                raise VoxmixError(
                    f"--fold each splits the data set, but {section}#dataset#data is a list of your own. "
                    "Give your folds with --splits, or train one fold."
                )
        check_output_folder(self.out / SCORES)
        check_writable(self.out / SCORES)
        cases.require_split()
        cases.mention_other_splits()
        self.folders = [self.out / fold_name(number) for number in range(len(cases.split))]
        held_out = [name for fold in cases.split for name in fold.val]
        self.repeated = len(held_out) > len(set(held_out))

    def run(self) -> None:
        """Leave each fold's run in ``output_dir``, their scores, and the ensemble of them all."""
        run_folder.require_no_single_run(self.out, self.settings.overwrite)
        if self.settings.dry_run:
            print(f"{len(self.folders)} folds will be trained, each fitted to its own cases. This is the first.")
            return self._run(0)
        with run_folder.holding(self.out):
            first = ranks.rank() == 0
            device = self.config.value("device")  # to work it out later would join the ranks again
            self._train(first)
            ranks.leave_ranks()  # only the first rank has the folds' weights
            if not first:
                return
            records = list(map(read_record, self.folders))
            plans = [Plan(**record.plan) for record in records]
            if any((plan.labels, plan.channels) != (plans[0].labels, plans[0].channels) for plan in plans):
                raise VoxmixError(f"{self.out}: its folds differ in organs or channels. Declare both in dataset.json.")
            by_fold = [self._score(number, device) for number in range(len(self.folders))]
            record = self._record(records, by_fold)
            if record.validation:
                self._report(record, by_fold, plans[0])
            self.cases.write_split(self.out)
            self._write_ensemble(record)
            (self.out / FOLDS_DONE).unlink()
        say(f"The ensemble of {len(self.folders)} folds is {self.out}")

    def _write_ensemble(self, record: Record) -> None:
        """An ensemble of these very folds stays as it is, since the user may have calibrated, edited or exported it."""
        if not self.settings.overwrite and self._is_joined():
            stored = read_record(self.out)
            record = replace(record, data=record.data | {"calibration": stored.data.get("calibration", {})})
            if digest(record.validation) == digest(stored.validation):
                return
        write_ensemble(self.out, self.folders, record, best_choice(record.data["set_aside"]))

    def _is_joined(self) -> bool:
        if not (self.out / WEIGHTS).is_file():
            return False
        joined = [file_digest(self.out / WEIGHTS), *listed_folds(self.out).values()]
        return joined == [file_digest(folder / WEIGHTS) for folder in self.folders]

    def _train(self, first: bool) -> None:
        """A command with ``overwrite`` that is run again after an interruption keeps the folds that it has finished."""
        settings, mark = self.settings, self.out / FOLDS_DONE
        request = digest(self.config.tree, self.cases.training_key())
        done = ranks.gather(read_json(mark).get(request, 0) if first and mark.is_file() else 0)[0]
        for number in range(len(self.folders)):
            if first:
                write_json(mark, {request: max(done, number)})
            say(f"Fold {number} ({number + 1} of {len(self.folders)})")
            self._run(number, overwrite=bool(settings.overwrite) and number >= done)
            gc.collect()  # the last fold's network and loader workers hang in cycles
            torch.cuda.empty_cache()
        if first:
            write_json(mark, {request: len(self.folders)})

    def _run(self, number: int, **changes: bool) -> None:
        folders = {"bundle_root": self.settings.bundle_root.absolute(), "output_dir": self.folders[number]}
        workflow = self.config.override(**folders, fold=number, **changes).start()
        workflow.run(partial(self.train, cases=self.cases.for_fold(number)))

    def _score(self, number: int, device: Any) -> list[OrganScore]:
        """A fold's scores on all its held-out cases, which its own time limit may have cut short. They are kept."""
        settings, folder, items = self.settings, self.folders[number], self.cases.held_out_of(number)
        if not items:
            return []
        shared = {name: getattr(settings, name) for name in ("dataset_dir", "cache_dir", "repair", "tolerance_mm")}
        shared |= {"output_dir": self._masks(number).parent, "overwrite": settings.overwrite}
        shared |= {"device": device, "validate#dataset#data": literal(list(items))}
        config, cases = open_config(folder, "evaluation", shared), list(map(Case.from_item, items))
        key = digest(
            file_digest(folder / WEIGHTS),
            fingerprint(config, read_request(config).settings, Affects.MASKS),
            [(case.name, case.columns, self.cases.surveyor(case).files_hash) for case in cases],
        )
        kept = self.out / SCORES / f".{fold_name(number)}.json"
        masks = all((self._masks(number) / f"{case.name}.nii.gz").is_file() for case in cases)
        if masks and kept.is_file() and (rows := read_json(kept).get(key)):
            return [OrganScore(**row) for row in rows]
        say(f"Scoring the {len(cases)} held-out cases of fold {number}")
        kept.unlink(missing_ok=True)
        scores = score_cases(config.start(), self.cases.for_fold(number)).case_scores.scores
        write_json(kept, {key: list(map(asdict, scores))})
        return scores

    def _masks(self, number: int) -> Path:
        return self.out / SCORES / (fold_name(number) if self.repeated else "") / MASKS

    def _name(self, case: str, number: int) -> str:
        return f"{case} (fold {number})" if self.repeated else case

    def _pooled(self, by_fold: Sequence[Sequence[OrganScore]]) -> list[OrganScore]:
        rows = [
            replace(row, case=self._name(row.case, number))
            for number, fold_scores in enumerate(by_fold)
            for row in fold_scores
        ]
        return sorted(rows, key=lambda row: (row.case, row.label))

    def _record(self, records: Sequence[Record], by_fold: Sequence[Sequence[OrganScore]]) -> Record:
        split, first, scores = self.cases.split, records[0], self._pooled(by_fold)
        cases = [case for case in self.cases.require().cases if any(case.name in fold.train for fold in split)]
        spacings = [side for record in records for side in record.data["spacing_range"]]
        data = {
            "cases": len(cases),
            "patients": len({case.patient for case in cases}),
            "held_out": sum(len(fold.val) for fold in split),
            "validated": len({score.case for score in scores}),
            "tolerance_mm": self.settings.tolerance_mm,
            "metrics": {},
            "set_aside": pooled_trials([record.data.get("set_aside", {}) for record in records]),
            "calibration": pooled_calibration(record.data.get("calibration", {}) for record in records),
            "spacing_range": [np.min(spacings, axis=0).tolist(), np.max(spacings, axis=0).tolist()],
            "volume_range_ml": volume_ranges(self.cases.surveyor.all(cases)),
            "folds": [_fold_facts(record, fold_scores) for record, fold_scores in zip(records, by_fold, strict=True)],
        }
        return replace(
            first,
            identity=first.identity | {"fold": "each"},
            scan_hashes=sorted({scan for record in records for scan in record.scan_hashes}),
            data=first.data | data,
            validation=summarise(scores),
        )

    def _report(self, record: Record, by_fold: Sequence[Sequence[OrganScore]], plan: Plan) -> None:
        out, scores, pairs = self.out / SCORES, self._pooled(by_fold), {}
        masks, described = set(), Description(plan.labels, regions=plan.regions)
        for number in range(len(by_fold)):
            for case in map(Case.from_item, self.cases.held_out_of(number)):
                masks.add(mask := self._masks(number) / f"{case.name}.nii.gz")
                pairs[self._name(case.name, number)] = CasePair.of_case(mask, case, described, self.settings.repair)
        notes = [f"Each case is scored by the one of {len(by_fold)} folds that held it out, not by their ensemble."]
        if self.repeated:
            notes = ["The folds' held-out cases overlap. A case counts once for each fold that held it out."]
        if left_out := len(self.cases.require().cases) - len(
            {row.case for fold_scores in by_fold for row in fold_scores}
        ):
            notes.append(f"{left_out} case(s) have no score: no fold held them out, or the pretraining had them.")
        if self.settings.keep == "best":
            notes.append("These patients also chose the weights, which flatters the scores.")
        notes += ignored_notes(map(self.cases.surveyor, self.cases.require().cases))
        rows = [(number, *row) for number, fold_scores in enumerate(by_fold) for row in summarise(fold_scores).items()]
        with replacing(out, "folds", earlier=lambda: out.glob("folds.csv")) as staged:
            write_csv(
                staged / "folds.csv", ["fold", "organ", *rows[0][2]], ([*row[:2], *row[2].values()] for row in rows)
            )
            title, sets = f"Cross-validation of {self.out.resolve().name}", {ONLY_SET: Scored(scores, pairs, notes)}
            inputs = {"Predictions": "each fold's model, on its held-out cases", "Data set": self.settings.dataset_dir}
            report_sets(out, sets, self.settings.tolerance_mm, title, inputs, Extras())
        for folder in (out / MASKS, *out.glob(f"fold_*/{MASKS}")):
            for stale in {*evaluated_masks(folder)} - masks:
                stale.unlink()
        say("\n".join([_fold_table(record), summary_table(scores), *notes, f"Report: {out / 'report.html'}"]))


def _fold_facts(record: Record, scores: Sequence[OrganScore]) -> dict[str, Any]:
    return {
        "cases": record.data["cases"],
        "validated": len({score.case for score in scores}),
        "dice": mean_dice(scores) if any(score.dice is not None for score in scores) else None,
        **{name: record.plan[name] for name in ("patch_size", "spacing")},
        **{name: getattr(record, name) for name in ("parameters", "steps", "minutes")},
    }


def _fold_table(record: Record) -> str:
    folds: Sequence[Mapping[str, Any]] = record.data["folds"]
    rows = [[str(number), str(fold["validated"]), figure(fold["dice"], ".3f")] for number, fold in enumerate(folds)]
    return columns([["fold", "n", "Dice"], *rows])
