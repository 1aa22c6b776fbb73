"""Who is tested on and who is trained on, at each scale and fold. No patient and no scan may be both."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.readers import number
from ..dataset.cases import Case
from ..dataset.split import Fold, patient_groups, read_splits
from ..dataset.survey import Surveyor
from ..errors import some
from .entries import Entry

#: Cases, by name.
Cases = frozenset[str]


@dataclass(frozen=True)
class Split:
    """``fold`` is empty without folds. No run of this split may train on the ``withheld`` cases."""

    fold: str
    test: Cases
    withheld: Cases


class Patients:
    """A data set's cases by patient, site and part. Copies of one scan count as one patient.

    Every choice depends on the patients' names and sites alone, so that it is the same for all arms and seeds.

    Attributes:
        patient: each case's patient.
        groups: the cases of each site and part.
        tested: the patients among whom the splits' test cases are: these, or those of an ``outside`` data set.
        phrase: the test patients in running text, such as "12 held-out patients".
    """

    def __init__(
        self,
        cases: Sequence[Case],
        surveyor: Surveyor,
        entries: Mapping[str, Entry],
        folders: Sequence[Path] = (),
        outside: "Patients | None" = None,
    ) -> None:
        """A file of folds is looked for in ``folders``."""
        self.folders, self.split_file = folders, Path()
        self.cases, self.everyone = {case.name: case for case in cases}, frozenset(case.name for case in cases)
        self.hashes = {case.name: surveyor(case).scan_hash for case in cases}
        self.patient: dict[str, str] = {}
        self._rank: dict[str, str] = {}
        for group in patient_groups(cases, list(self.hashes.values())):
            name = group[0].columns.get("patient") or group[0].name
            self._rank[name] = min(hashlib.sha256(case.patient.encode()).hexdigest() for case in group)
            self.patient |= {case.name: name for case in group}
        self.site = self._column("site")
        self.groups = _grouped(self.site)
        self._add_parts(entries.get("parts"))
        self._named_test: Cases = frozenset()
        self.tested = outside or self
        self.splits, self.phrase = self._split(None if outside else entries.get("test"), entries.get("folds"))
        if outside:
            self.splits = [replace(split, test=outside.everyone) for split in self.splits]
            folds = f", with {len(self.splits)} folds of the training patients" * (len(self.splits) > 1)
            self.phrase = f"the {outside.count(outside.everyone)} patients of an outside data set{folds}"

    def apart_from(self, test: Cases) -> Cases:
        """The cases of the patients who have no scan among these test cases."""
        scans = {self.tested.hashes[name] for name in test}
        return self.everyone - self._of((self.patient[n] for n in self.cases if self.hashes[n] in scans), self.everyone)

    def count(self, cases: Iterable[str]) -> int:
        return len({self.patient[case] for case in cases})

    def training(self, entry: Entry, split: Split, what: str) -> Cases:
        """The cases that ``entry`` asks for: ``all``, ``10``, ``A1+B`` or ``10 of A1+B``."""
        text = entry.text() if isinstance(entry.node.value, str) else "+".join(item.text() for item in entry.items())
        counted = re.fullmatch(r"(\d+)(?:\s+of\s+(.+))?", text, re.IGNORECASE)
        if counted and not counted[2] and text in self.groups:
            raise entry.error(f"{text} could be a site or a count. Write 'all of {text}' or '{text} of all'.")
        named = (counted[2] or "all") if counted else re.sub(r"(?i)^all\s+of\s+", "", text)
        pool = self.everyone - self._named_test if named.casefold() == "all" else self._union(entry, named)
        if leaked := pool & self._named_test:
            raise entry.error(
                f"{what} has test cases: {some(sorted(leaked))}. Train on other sites, or test on others."
            )
        pool -= split.withheld
        self.refuse_leaks(entry, what, [(self.cases[name], self.hashes[name]) for name in sorted(pool)], split.test)
        order, outside = self._interleaved(pool), f" outside fold {split.fold}" if split.fold else ""
        if not order:
            raise entry.error(f"{what} has no patient{outside} who is not tested on. Add another site or part to it.")
        if counted and not 1 <= int(counted[1]) <= len(order):
            raise entry.error(
                f"{what} asks for {counted[1]} patients, but {len(order)} are left to train on{outside}. "
                f"Choose from 1 to {len(order)}, or {some(['all', *self.groups], 30)}."
            )
        return self._of(order[: int(counted[1])], pool) if counted else pool

    def set_aside(self, cases: Cases, share: float) -> Cases:
        """The cases of about ``share`` of these patients, and of at least one."""
        order = self._interleaved(cases)
        return self._of(order[-max(round(share * len(order)), 1) :], cases)

    def refuse_leaks(
        self, entry: Entry, what: str, trained: Iterable[tuple[Case | None, str]], test: Cases, *, foreign: bool = False
    ) -> None:
        """Refuse cases, each with its scan's hash, that share a patient or a scan with ``test``.

        ``foreign`` cases are of another data set, where only a ``patient`` column can name the same patient.
        """
        if self.tested is not self:
            return self.tested.refuse_leaks(entry, what, trained, test, foreign=True)
        tested = {self.patient[name]: name for name in sorted(test)}
        related = {name: tested[self.patient[name]] for name in self.cases if self.patient[name] in tested}
        by_scan = {self.hashes[name]: twin for name, twin in related.items()}
        by_patient = {
            self.cases[name].patient: twin
            for name, twin in related.items()
            if not foreign or self.cases[name].columns.get("patient")
        }
        leaks = []
        for case, scan in trained:
            name = case.name if case else "a scan"
            if scan in by_scan and scan == self.hashes[by_scan[scan]]:
                leaks.append(f"{name} is a copy of the test case {by_scan[scan]}")
            elif twin := by_scan.get(scan) or (
                case and (not foreign or case.columns.get("patient")) and by_patient.get(case.patient)
            ):
                leaks.append(f"{name} is of the same patient as the test case {twin}")
        if leaks:
            raise entry.error(f"{what} would leak: {some(leaks, 3)}. Keep each patient on one side.")

    def _column(self, title: str) -> dict[str, str]:
        """Each case's value in a column of ``cases.csv``, in the spelling that comes first."""
        spellings: dict[str, str] = {}
        values = {
            name: next((value for key, value in case.columns.items() if key.casefold() == title), "")
            for name, case in self.cases.items()
        }
        return {name: spellings.setdefault(value.casefold(), value) for name, value in values.items()}

    def _add_parts(self, entry: Entry | None) -> None:
        listed = _grouped(self._column("part"))
        self.groups = listed | self.groups
        for site, shares in entry.pairs() if entry else ():
            pool = self._union(site, site.text())
            parts = shares.pairs() if shares.is_mapping else [(item, None) for item in shares.items()]
            if all(name.text().casefold() in map(str.casefold, listed) for name, _ in parts):
                continue  # cases.csv says who is in them
            sizes = [size.read("a part's size", number(0, above=True)) if size else 1 for _, size in parts]
            order, start = self._interleaved(pool), 0
            for index, (name, _) in enumerate(parts):
                if name.text().casefold() in ("all", *map(str.casefold, self.groups)):
                    raise name.error(f"there is already a site or part '{name.text()}'. Choose another name.")
                if (end := round(len(order) * sum(sizes[: index + 1]) / sum(sizes))) == start:
                    raise name.error(f"{len(order)} patients leave none for {name.text()}. Use fewer parts.")
                self.groups[name.text()], start = self._of(order[start:end], pool), end

    def _union(self, entry: Entry, text: str) -> Cases:
        if not self.groups:
            raise entry.error(f"'{text}' is not a number, and cases.csv has no 'site' column that could name it.")
        names = [text] if text in self.groups else [part.strip() for part in text.split("+")]
        return frozenset().union(*(self.groups[entry.choice("site or part", self.groups, name)] for name in names))

    def _split(self, test: Entry | None, folds: Entry | None) -> tuple[list[Split], str]:
        tested, phrase = self._test(test) if test else (frozenset(), "")
        if folds is None:
            return [Split("", tested, tested)], phrase
        rest, unused = self.everyone - tested, dict[str, Cases]()
        if isinstance(folds.value(), int):
            count = folds.read("folds", number(2, max(self.count(rest), 2), whole=True))
            order = self._by_site(rest)
            parts = {str(index): self._of(order[index::count], rest) for index in range(count)}
        elif isinstance(folds.value(), str) and folds.text().lower().endswith((".json", ".csv", ".tsv")):
            listed = {str(index): fold for index, fold in enumerate(self._read_folds(folds))}
            parts = {name: fold.val - tested for name, fold in listed.items()}
            unused = {name: self.everyone - fold.train for name, fold in listed.items()}
            if len(parts) == 1 and (only := tested or parts["0"]):
                return [Split("", only, tested | unused["0"])], phrase or f"{self.count(only)} held-out patients"
        else:
            parts = {item.text(): self._union(item, item.text()) - tested for item in folds.items()}
        everyone = frozenset().union(*parts.values())
        if len(parts) < 2 or not all(parts.values()) or self.count(everyone) < sum(map(self.count, parts.values())):
            raise folds.error("the folds must be two or more, none empty, with no patient or scan in two of them.")
        splits = [Split(name, tested or part, tested | unused.get(name, part)) for name, part in parts.items()]
        crossed = f"{self.count(everyone)} patients, by {len(parts)}-fold cross-validation"
        return splits, f"{phrase}, with {len(parts)} folds of the training patients" if tested else crossed

    def _read_folds(self, entry: Entry) -> list[Fold]:
        paths = [entry.path(folder) for folder in self.folders if entry.path(folder).is_file()]
        if not paths:
            raise entry.error(f"there is no {entry.text()} beside this file or in the data set. Give its path.")
        self.split_file = paths[0]
        with entry.blamed("folds"):
            return read_splits(paths[0], list(self.cases.values()), list(self.hashes.values()))

    def _test(self, entry: Entry) -> tuple[Cases, str]:
        text = entry.node.value.strip() if isinstance(entry.node.value, str) else ""
        share = re.fullmatch(r"(\d*[.,]?\d+)\s*(%?)", text)
        if share and text not in self.groups:
            fraction = float(share[1].replace(",", ".")) / (100 if share[2] else 1)
            order = self._by_site(self.everyone)
            chosen = [name for n, name in enumerate(order) if _floor(n * fraction) > _floor((n - 1) * fraction)]
            if not 0 < len(chosen) < len(order):
                raise entry.error(
                    f"'test: {text}' leaves none of the {len(order)} patients on one side. "
                    f"Give a share such as 0.25{f', or one of {some(self.groups, 30)}' if self.groups else ''}."
                )
            return self._of(chosen, self.everyone), f"{len(chosen)} held-out patients"
        names = [item.text() for item in entry.items()]
        self._named_test = tested = self._union(entry, "+".join(names))
        if blank := [name for name in self.cases if not self.site[name] and any(self.site.values())]:
            raise entry.error(f"cases.csv gives no site for {some(blank)}, which might be a test site's. Fill it in.")
        sites = {self.site[name] for name in tested}
        unseen = all(self.site[name] not in sites for name in self.everyone - tested)
        place = f"the unseen site{'s' * (len(sites) > 1)} {some(sorted(sites))}" if unseen else some(names)
        return tested, f"the {self.count(tested)} patients of {place}"

    def _sites(self, cases: Cases) -> list[list[str]]:
        """The patients of each site, shuffled. A patient who was scanned at several sites belongs to the first."""
        site = {
            self.patient[name]: self.site[name].casefold() for name in sorted(cases, key=self.site.__getitem__)[::-1]
        }
        return [sorted(group, key=self._rank.__getitem__) for _, group in sorted(_grouped(site, blank=True).items())]

    def _by_site(self, cases: Cases) -> list[str]:
        return [patient for site in self._sites(cases) for patient in site]

    def _interleaved(self, cases: Cases) -> list[str]:
        """An order in which the first n patients have the sites in their proportions, for every n."""
        places = {name: (rank + 0.5) / len(site) for site in self._sites(cases) for rank, name in enumerate(site)}
        return sorted(places, key=places.__getitem__)

    def _of(self, patients: Iterable[str], cases: Cases) -> Cases:
        chosen = set(patients)
        return frozenset(name for name in cases if self.patient[name] in chosen)


def _grouped(values: Mapping[str, str], *, blank: bool = False) -> dict[str, Cases]:
    groups = defaultdict(set)
    for name, value in values.items():
        groups[value].add(name)
    return {value: frozenset(names) for value, names in sorted(groups.items()) if value or blank}


def _floor(value: float) -> int:
    return math.floor(value + 1e-9)
