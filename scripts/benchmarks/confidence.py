"""How well confidence ranks true Dice, on the patients that a bundle has not seen, some of them degraded.

    python scripts/benchmarks/confidence.py OUT --set NAME DATA BUNDLE [BUNDLE ...] [--set ...]

Every scan is predicted as it is and as a degraded copy; small sets get several copies, to make at least 30. Several
bundles are an ensemble. The bundle's own calibration is not used, since it may have seen these cases. Each patient is
calibrated on the clean scans of the others instead. OUT gets NAME.json, which a rerun reuses, and risk_coverage.png.
"""

import argparse
import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from degradations import degraded
from matplotlib.figure import Figure
from scipy.stats import spearmanr

import voxmix
from voxmix.bundle.catalog import find_trained
from voxmix.bundle.launch import open_config
from voxmix.bundle.record import read_record
from voxmix.dataset.cases import Case
from voxmix.image.io import read_image
from voxmix.image.volume import Volume
from voxmix.planning.recipe import open_cases
from voxmix.planning.request import read_request
from voxmix.review.calibration import Sample, calibrated, fit_calibration
from voxmix.review.confidence import OrganReview
from voxmix.util.console import columns, progress
from voxmix.util.files import read_json, write_json

Row = dict[str, Any]
#: A miss is an organ below this Dice with a confidence above the next.
POOR, TRUSTED = 0.7, 0.8


def predict(data: Path, bundles: Sequence[str]) -> list[Row]:
    folders = list(map(find_trained, bundles))
    cohort = open_cases(read_request(open_config(folders[0], "evaluation", {"dataset_dir": data})))
    cohort.require()
    seen = {scan_hash for folder in folders for scan_hash in read_record(folder).scan_hashes}
    cases = list(map(Case.from_item, cohort.unseen(seen)))
    model = voxmix.load(folders[0], **({"ensemble": folders[1:]} if folders[1:] else {}))
    rows, numbers = [], itertools.count()
    for case in progress(cases, "predicting"):
        image, reference = read_image(case.images), case.read_label().array
        scan = Volume(image.array[0], image.affine)
        copies = [degraded(scan, next(numbers)) for _ in range(math.ceil(30 / len(cases)))]
        for copy, (kind, version) in enumerate([("clean", scan), *copies]):
            result = model.predict(version.array, version.affine)
            for organ in result.review:
                ours, theirs = result.mask == organ.label, reference == organ.label
                if theirs.any():
                    dice = 2 * np.count_nonzero(ours & theirs) / (np.count_nonzero(ours) + np.count_nonzero(theirs))
                    names = {"patient": case.patient, "scan": f"{case.name} {copy}", "kind": kind}
                    rows.append(names | {"dice": dice, "warned": bool(result.warnings), "organ": asdict(organ)})
    return rows


def with_confidence(rows: Sequence[Row]) -> dict[str, np.ndarray]:
    organs = [OrganReview(**row["organ"]) for row in rows]
    samples = [
        Sample(row["patient"], organ.label, organ.uncalibrated, row["dice"])
        for row, organ in zip(rows, organs, strict=True)
        if row["kind"] == "clean" and organ.uncalibrated
    ]
    table = {name: [row[name] for row in rows] for name in ("patient", "scan", "kind", "dice", "warned")}
    table |= {"label": [organ.label for organ in organs], "raw": [organ.uncalibrated for organ in organs]}
    table["confidence"] = [
        calibrated(organ, fit_calibration([sample for sample in samples if sample.case != patient])).confidence
        for organ, patient in zip(organs, table["patient"], strict=True)
    ]
    return {name: np.array(column) for name, column in table.items()}


def figures(table: dict[str, np.ndarray]) -> dict[str, str]:
    confidence, dice, clean = table["confidence"], table["dice"], table["kind"] == "clean"

    def rank(chosen: Any) -> float:
        return float(spearmanr(confidence[chosen], dice[chosen]).statistic)

    patients = [np.flatnonzero(table["patient"] == patient) for patient in np.unique(table["patient"])]
    draws = np.random.default_rng(0).integers(len(patients), size=(1000, len(patients)))
    ranks = [rank(np.concatenate([patients[index] for index in draw])) for draw in draws]
    low, high = np.percentile(ranks, [2.5, 97.5])
    missed = (dice < POOR) & (confidence > TRUSTED)
    return {
        "scans, clean + degraded": f"{len(set(table['scan'][clean]))} + {len(set(table['scan'][~clean]))}",
        "Dice, clean; degraded": f"{dice[clean].mean():.3f}; {dice[~clean].mean():.3f}",
        "Spearman": f"{rank(...):.3f}",
        "  95% interval over patients": f"{low:.2f} to {high:.2f}",
        "  uncalibrated": f"{spearmanr(table['raw'], dice).statistic:.3f}",
        "  within the worst organ": f"{min(rank(table['label'] == label) for label in set(table['label'])):.3f}",
        "  organs that were found": f"{rank(confidence > 0):.3f}",
        "  clean scans": f"{rank(clean):.3f}",
        "mean error, uncalibrated": f"{np.abs(table['raw'] - dice).mean():.3f}",
        "mean error, clean": f"{np.abs(confidence - dice)[clean].mean():.3f}",
        "mean error, degraded": f"{np.abs(confidence - dice)[~clean].mean():.3f}",
        "mean excess, degraded": f"{(confidence - dice)[~clean].mean():+.3f}",
        f"Dice < {POOR}: confidence > {TRUSTED}": f"{missed.sum()} of {(dice < POOR).sum()}",
        "  of those, with no warning": str((missed & ~table["warned"]).sum()),
        "  their kinds": " ".join(sorted(set(table["kind"][missed]))) or "-",
    }


def draw(tables: dict[str, dict[str, np.ndarray]], path: Path) -> None:
    """Scans are ordered as on the review page, by their least confident organ."""
    figure = Figure(figsize=(2.9 * len(tables), 5.6), layout="constrained")
    panels = figure.subplots(2, len(tables), sharey="row", squeeze=False)
    for (curve, scatter), (name, table) in zip(panels.T, tables.items(), strict=True):
        scans = [table["scan"] == scan for scan in np.unique(table["scan"])]
        risks = np.array([1 - table["dice"][rows].mean() for rows in scans])
        counts = np.arange(1, len(scans) + 1)
        by_confidence = np.argsort([-table["confidence"][rows].min() for rows in scans], kind="stable")
        for order, label, style in ((by_confidence, "by confidence", "C0"), (risks.argsort(), "by true Dice", "k:")):
            curve.plot(100 * counts / len(scans), risks[order].cumsum() / counts, style, label=label)
        curve.axhline(risks.mean(), color="0.6", linestyle="--", label="at random")
        curve.set(title=name, xlabel="Coverage: scans accepted, %", xlim=(0, 100))
        clean = table["kind"] == "clean"
        scatter.plot([0, 1], [0, 1], color="0.8", linewidth=1, zorder=0)
        for chosen, label, colour in ((~clean, "degraded", "C1"), (clean, "clean", "C0")):
            scatter.scatter(table["confidence"][chosen], table["dice"][chosen], 10, colour, alpha=0.6, label=label)
        scatter.set(xlabel="Confidence")
    panels[0, 0].set(ylabel="Risk: 1 − mean Dice of those", ylim=(0, None))
    panels[1, 0].set(ylabel="True Dice")
    for panel, place in zip(panels[:, 0], ("lower right", "upper left"), strict=True):
        panel.legend(frameon=False, loc=place, fontsize="small", borderaxespad=0)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--set", nargs="+", action="append", required=True, metavar="NAME DATA BUNDLE")
    arguments, tables = parser.parse_args(), {}
    for name, data, *bundles in arguments.set:
        if not (kept := arguments.out / f"{name}.json").is_file():
            write_json(kept, predict(Path(data), bundles))
        tables[name] = with_confidence(read_json(kept))
    by_set = list(map(figures, tables.values()))
    print(columns([["", *tables], *([row, *(column[row] for column in by_set)] for row in by_set[0])]))
    draw(tables, arguments.out / "risk_coverage.png")
