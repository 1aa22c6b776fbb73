"""The report over several data sets, each of which has a whole report of its own."""

import csv
from collections.abc import Mapping
from dataclasses import astuple, replace
from pathlib import Path

from ...report.page import printable, write_page
from ...util.files import write_csv, write_text
from ...util.outputs import replacing
from ..analysis.findings import Findings
from ..analysis.outcome import DICE, Outcome
from ..analysis.ranking import Rank, rank_arms
from ..analysis.results import MEAN, Results
from .tables import Cell, Table, score_cell
from .write import sentences

#: The folder that has one for each data set.
DATASETS = "datasets"
_CAUTION = "Ranks are no verdicts, and with few runs they look steadier than they are."
Ranks = Mapping[tuple[str, str], Mapping[str, Rank]]


def write_overview(out: Path, title: str, outcomes: Mapping[str, Outcome]) -> list[str]:
    """Write it from the data sets' own files and ``outcomes``, and return the mean ranks as a sentence."""
    studies = {name: Findings(Results(outcome)) for name, outcome in outcomes.items()}
    ranks = rank_arms({name: findings.results for name, findings in studies.items()})
    table, folders = _table(studies, ranks), {name: out / DATASETS / name for name in studies}
    overall = sorted(ranks.get(("", ""), {}).items(), key=lambda pair: pair[1].rank)
    listed = "; ".join(f"{arm} {rank.rank:.3g}, first in {rank.first:.0%} of the resamples" for arm, rank in overall)
    summary = [f"Mean ranks over the data sets: {printable(listed)}. {_CAUTION}"] if overall else []
    with replacing(out, "study") as staged:
        for file in ("results.csv", "comparisons.csv"):
            _join(staged / file, folders)
        methods = [f"{name}\n\n{(at / 'methods.txt').read_text(encoding='utf-8')}" for name, at in folders.items()]
        write_text(staged / "methods.txt", "\n\n".join(methods))
        table.write_csv(staged / "tables" / "datasets.csv")
        table.write_latex(staged / "tables" / "datasets.tex")
        rows = [[*place, arm, *astuple(rank)] for place, of_arm in ranks.items() for arm, rank in of_arm.items()]
        write_csv(staged / "tables" / "ranks.csv", ["dataset", "scale", "arm", "rank", "low", "high", "first"], rows)
        said = {name: sentences(findings) for name, findings in studies.items()}
        content = {"outcomes": outcomes, "said": said, "table": table, "listed": printable(listed), "folder": DATASETS}
        write_page(staged / "report.html", "datasets.html", title=title, **content)
    return summary


def _table(studies: Mapping[str, Findings], ranks: Ranks) -> Table:
    places = [(name, scale) for name, findings in studies.items() for scale in findings.results.scales]
    rows = []
    for arm in dict.fromkeys(arm for findings in studies.values() for arm in findings.results.arms):
        row = [Cell(arm)]
        for name, scale in places:
            cell, rank = score_cell(studies[name], arm, scale, MEAN, DICE), ranks.get((name, scale), {}).get(arm)
            row.append(replace(cell, note=f"rank {rank.rank:g} {_span(rank)}" if rank else ""))
        overall = ranks.get(("", ""), {}).get(arm)
        rows.append([*row, Cell(f"{overall.rank:.3g}", _span(overall)) if overall else Cell("−")])
    columns = [f"{name}, {scale}" if len(places) > len(studies) else name for name, scale in places]
    return Table(["Arm", *columns, "Mean rank"], rows)


def _span(rank: Rank) -> str:
    return f"[{rank.low:.3g}, {rank.high:.3g}]"


def _join(path: Path, folders: Mapping[str, Path]) -> None:
    """The rows of each folder's file of this name, as they are written there, with their data set."""
    rows, columns = [], dict[str, None]()
    for name, folder in folders.items():
        with (folder / path.name).open(encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file)
            rows += [{"dataset": name, **row} for row in reader]
            columns |= dict.fromkeys(reader.fieldnames or ())
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["dataset", *columns], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
