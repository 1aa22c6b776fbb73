"""Calibrating the confidence of a bundle that is already trained."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..bundle.catalog import find_trained
from ..bundle.launch import open_workflow, plain_errors
from ..errors import VoxmixError
from ..review.calibration import fit_calibration
from ..review.confidence import structures
from ..store.record import RECORD, read_record
from ..util.console import columns, say
from ..util.files import check_writable, read_json, write_json


def calibrate(bundle: str | Path, data: Path, /, overlays: Sequence[Path] = (), **overrides: Any) -> dict[str, Any]:
    """Evaluate ``bundle`` on the patients of ``data`` that it has not seen, and store the calibration in its record."""
    root = find_trained(bundle)
    record = read_record(root)
    if record.self_supervised:
        raise VoxmixError(f"{root}: is an encoder, which segments nothing. Fine-tune it first.")
    check_writable((root / RECORD).parent)
    if not record.scan_hashes:
        say("warning: the bundle's training scans are unknown. If any is among these, confidence will be too high.")
    with tempfile.TemporaryDirectory() as masks, plain_errors():
        own = {"dataset_dir": data, "output_dir": Path(masks)}
        own_run = {"run": ["$@evaluation_run.require()", "$@validate#evaluator.run()"]}  # no report
        workflow = open_workflow("evaluation", root, overlays, overrides | own | own_run)
        workflow.initialize()
        workflow.run()
        evaluator, plan = map(workflow.parser.get_parsed_content, ("validate#evaluator", "plan"))
    if not (calibration := fit_calibration(evaluator.case_scores.samples)):
        raise VoxmixError(f"{data}: the model found no organ here. Give scans like those that it was trained on.")
    stored = read_json(root / RECORD)  # as it is, so that it keeps its format
    stored["data"]["calibration"] = calibration
    write_json(root / RECORD, stored)
    organs = {name: calibration["organs"].get(str(label)) for label, (name, _) in structures(plan).items()}
    rows = [
        [name, str(own["cases"]), f"{own['factor']:.2f}"] if own else [name, "0", "-"] for name, own in organs.items()
    ]
    say(columns([["organ", "cases", "true / expected errors"], *rows]))
    say(f"Calibrated on {calibration['cases']} cases, and stored in {root / RECORD}")
    return calibration
