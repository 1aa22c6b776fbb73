"""What a study's runs learn from: the cases of each scale, and each pretraining's cases or weights."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..bundle.catalog import find_trained
from ..bundle.record import read_record
from ..config.settings import read_settings
from ..dataset.cases import Case, row_of
from ..dataset.check import label_names
from ..dataset.description import Description, default_names
from ..dataset.organs import organ_key
from ..dataset.split import describe_file, split_files
from ..errors import VoxmixError, some
from ..planning.cohort import Cohort
from ..planning.unlabelled import UnlabelledCohort, case_table, without_label
from ..scoring.organs import Organs
from ..transforms.plan import Plan
from ..util.files import child
from .arms import Arm
from .entries import Entry
from .patients import Cases, Patients, Split
from .spec import Pretraining, Study

#: Where a pretraining comes from: a trained bundle, or a data set and its cases.
Source = Path | tuple[Cohort, Sequence[Case]]


class Sources:
    """Each is checked against the test patients.

    Attributes:
        notes: what a reader must know of them.
        test_data: ``data``, unless the study is tested on an outside data set.
        learnt, organs: the organs of those two. ``scored`` are the rows of ``organs`` that both have.
    """

    def __init__(self, study: Study) -> None:
        self.study, self.notes = study, list[str]()
        self._cohorts: dict[tuple[Path, bool, bool], Cohort] = {}
        self.data = self.test_data = self._cohort(study.dataset, study.entries.get("dataset"))
        dataset, outside = self.data.require(), None
        self.learnt = self.organs = _organs(self.data)
        self.scored = self.organs.rows
        if study.outside:
            self.test_data = self._cohort(study.outside.path(study.folder), study.outside)
            outside = Patients(self.test_data.require().cases, self.test_data.surveyor, {})
            self.organs = _organs(self.test_data)
            self.scored = self._shared_organs(study.outside)
        folders = study.folder, study.dataset
        self.patients = Patients(dataset.cases, self.data.surveyor, study.entries, folders, outside)
        for path in split_files(study.dataset, dataset.cases):
            if path.resolve() != self.patients.split_file.resolve():
                self.note(
                    f"The study does not use {describe_file(Path(path.name))}. To do so, write 'folds: {path.name}'."
                )

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _shared_organs(self, entry: Entry) -> dict[int, str]:
        ours, theirs = self.learnt.rows, self.organs.rows
        keys = {*map(organ_key, ours.values())} & {*map(organ_key, theirs.values())}
        if not keys or (ours != theirs and default_names(ours) == ours):
            raise entry.error(
                f"the test set has {some(theirs.values())}, and the training set {some(ours.values())}. "
                "Organs pair by name, so give them the same names in each dataset.json."
            )
        if alone := [name for name in (*ours.values(), *theirs.values()) if organ_key(name) not in keys]:
            self.note(f"Not scored, because only the training set or only the test set has them: {some(alone, 20)}.")
        return {value: name for value, name in theirs.items() if organ_key(name) in keys}

    def require_channels(self, plan: Plan) -> None:
        """Refuse a model that does not take the test cases' scans. Its organs may be others."""
        dataset, labels = self.test_data.require(), self.organs.described.labels
        if (count := len(self.test_data.surveyor(dataset.cases[0]).has_air)) != plan.in_channels:
            raise VoxmixError(
                f"the test scans have {count} channel(s), not {plan.in_channels}. Give the same channels."
            )
        organs: dict[str, Any] = {"label_values": [*labels], "label_names": [*labels.values()]}
        organs |= {"regions": dataset.description.regions, "region_order": dataset.description.region_order}
        self.test_data.require_fit(dataset, replace(plan, **organs))

    def _cohort(self, folder: Path, entry: Entry | None, labelled: bool = True, plan: Plan | None = None) -> Cohort:
        """Scans without labels are read as the channels of ``plan``."""
        if (key := (folder, labelled, bool(plan))) not in self._cohorts:
            if entry and not folder.is_dir():
                flag = "" if "datasets" in self.study.entries else ", or pass --dataset"
                raise entry.error(f"{folder} is not a folder. Give a path from this file's folder{flag}.")
            local: dict[str, Any] = {name: self.study.train.get(name) for name in ("repair", "cache_dir")}
            settings = read_settings({"dataset_dir": folder, "fold": "all", **local})
            self._cohorts[key] = Cohort(settings) if labelled else UnlabelledCohort(settings, plan=plan)
        return self._cohorts[key]

    def cases(self, names: Cases) -> list[Case]:
        return [self.patients.cases[name] for name in sorted(names)]

    def test_cases(self, split: Split) -> list[Case]:
        return [self.patients.tested.cases[name] for name in sorted(split.test)]

    def scale(self, scale: str, split: Split) -> Cases:
        entry = self.study.scales[scale]
        names = self.patients.training(entry, split, f"the scale {scale}")
        present = {organ.value for case in self.cases(names) for organ in self.data.surveyor(case).organs}
        if lacking := [name for value, name in self.learnt.described.labels.items() if value not in present]:
            if not (present and self.data.require().description.labels):
                raise entry.error(f"no case of the scale {scale} has {some(lacking)}. Choose more patients.")
            self.note(f"No training case of the scale {scale} has {some(lacking)}.")
        return names

    def pretraining(self, pretraining: Pretraining, split: Split) -> Source:
        """A pretraining's trained bundle or its cases, once they are known to be clear of the test patients."""
        what = f"the pretraining {pretraining.name}"
        if pretraining.source == "data":
            names = self.patients.training(pretraining.entry, split, what)
            for scale in pretraining.scales:
                if not pretraining.self_supervised and names & self.patients.training(
                    self.study.scales[scale], split, ""
                ):
                    self.note(f"The pretraining {pretraining.name} and the scale {scale} share patients.")
            if pretraining.self_supervised:
                scans = child(self.study.dataset, "imagesTr", "images") or self.study.dataset
                return self._cohort(scans, None, labelled=False), list(map(without_label, self.cases(names)))
            return self.data, self.cases(names)
        path = pretraining.entry.path(self.study.folder)
        if pretraining.source == "dataset":
            other = self._cohort(path, pretraining.entry, labelled=not pretraining.self_supervised)
            self._refuse_leaks(pretraining.entry, what, other, split)
            return other, other.require().cases
        with pretraining.entry.blamed(what):
            bundle = find_trained(path if path.exists() else pretraining.entry.text()).absolute()
        self.patients.refuse_leaks(
            pretraining.entry, what, [(None, scan) for scan in read_record(bundle).scan_hashes], split.test
        )
        return bundle

    def unlabelled(self, arm: Arm, split: Split, labelled: Cases, plan: Plan) -> tuple[Path, dict[str, Case]]:
        """An arm's folder of scans without labels, and those scans by their hashes, clear of the test patients.

        Of the study's own ``data``, it gets the patients whom the ``labelled`` cases of its scale leave over.
        """
        entry, what = arm.unlabelled, f"the unlabelled data of {arm.name}"
        assert entry
        if not entry.is_mapping:
            other = self._cohort(folder := entry.path(self.study.folder), entry, labelled=False, plan=plan)
            self._refuse_leaks(entry, what, other, split)
            return folder, {other.surveyor(case).scan_hash: case for case in other.require().cases}
        if not (pool := entry.fields("key of unlabelled", ["data"]).get("data")):
            raise entry.error("this names no scans. Give a folder, or write 'unlabelled: {data: all}'.")
        known = {self.patients.patient[name] for name in labelled}
        names = [name for name in self.patients.training(pool, split, what) if self.patients.patient[name] not in known]
        if not names:
            self.note(f"Where a scale leaves no patient over, {arm.name} has no unlabelled scans.")
        return self.study.dataset, {
            self.patients.hashes[n]: without_label(self.patients.cases[n]) for n in sorted(names)
        }

    def _refuse_leaks(self, entry: Entry, what: str, other: Cohort, split: Split) -> None:
        """Of another data set. A DICOM series' patient is found in the import's table beside the test set."""
        cases, known = other.require().cases, self.patients.tested.cases
        trained = [(case, other.surveyor(case).scan_hash) for case in cases]
        self.patients.refuse_leaks(entry, what, trained, split.test, foreign=True)
        if not isinstance(other, UnlabelledCohort):
            return
        table = case_table(self.test_data.settings.dataset_dir)  # it may name patients' scans that have no label
        listed = [(replace(case, columns=row), "") for case in cases if (row := row_of(table, case)).get("patient")]
        self.patients.refuse_leaks(entry, what, listed, split.test, foreign=True)
        # The scans' own table may name test cases too.
        table, own = case_table(other.settings.dataset_dir), {case.name.casefold() for case in cases}
        rows = [(case, row_of(table, case)) for case in self.test_cases(split) if case.name.casefold() not in own]
        named = {row["patient"].casefold(): case.patient for case, row in rows if row.get("patient")}
        twins = [replace(case, columns={"patient": named[case.patient]}) for case in cases if case.patient in named]
        self.patients.refuse_leaks(entry, what, [(case, "") for case in twins], split.test)
        linked = all(case.columns.get("patient") for case in (*cases, *self.test_cases(split)))
        if other.export:
            from ..dicom.identifiers import identifiers_beside, related_cases

            if linked := (path := identifiers_beside(Path(self.test_data.settings.dataset_dir or ""))).is_file():
                related = related_cases(path, other.export)
                pairs = [(series, case) for series, cases in related.items() for case in cases if case in known]
                repeats = [(replace(known[case], name=series), "") for series, case in pairs]
                self.patients.refuse_leaks(entry, what, repeats, split.test)
        if not linked:
            self.note(
                f"The scans of {what} hold no copy of a test scan. Nothing says whose they are, so other scans of "
                "the test patients may be among them."
            )


def _organs(data: Cohort) -> Organs:
    dataset = data.require()
    labels = label_names(dataset, data.surveyor.all(dataset.cases))
    return Organs(Description(labels, regions=dataset.description.regions))
