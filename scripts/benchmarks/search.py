"""Dice and passes of each ``search`` setting, on the cases of DATA that BUNDLE was not trained on.

A third of the cases are moved off centre, and a third are cut off through their organs.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from voxmix.bundle.launch import open_workflow
from voxmix.bundle.record import read_record
from voxmix.config.settings import Settings
from voxmix.dataset.cases import Case
from voxmix.dataset.survey import read_case
from voxmix.image.io import write_volume
from voxmix.image.volume import Volume, bounding_box
from voxmix.inference.evaluation import prepare_evaluation
from voxmix.inference.search import MODES
from voxmix.metrics.table import mean_dice
from voxmix.planning.cohort import Cohort
from voxmix.util.console import columns
from voxmix.util.files import read_json, write_json

KINDS = ("whole", "off-centre", "cut-off")


def changed(image: Volume, label: Volume, kind: str, side: int) -> list[Volume]:
    """The scan and its label, moved until the organs are near two faces, or cut a third of the way into them."""
    image, label = image.oriented("SAR"), label.oriented("SAR")
    arrays, box = [image.array[0], label.array], bounding_box(label.array)
    assert box
    if kind == "cut-off":
        third = (box[0].stop - box[0].start) // 3
        arrays = [array[box[0].start + third :] if side else array[: box[0].stop - third] for array in arrays]
    for axis in (0, 2) if kind == "off-centre" else ():
        room = box[axis].start if side else label.shape[axis] - box[axis].stop
        by = room * 3 // 4
        widths = [(0, 0) if other != axis else (0, by) if side else (by, 0) for other in range(3)]
        kept = np.arange(label.shape[axis]) + by * side
        arrays = [np.pad(array, widths, constant_values=array.min()).take(kept, axis) for array in arrays]
    return [Volume(np.ascontiguousarray(array), image.affine) for array in arrays]


def write_cases(cases: Sequence[Case], folder: Path) -> None:
    for index, case in enumerate(cases):
        kind = KINDS[index % 3]
        for part, volume in zip(("images", "labels"), changed(*read_case(case), kind, index // 3 % 2), strict=True):
            write_volume(folder / part / f"{kind}_{index}.nii.gz", volume, "")


def evaluate(bundle: Path, data: Path, mode: str) -> list[str]:
    folders = {"dataset_dir": data, "output_dir": data.parent / mode, "cache_dir": data.parent / "cache"}
    workflow = open_workflow(bundle, "evaluation", {**folders, "search": mode})
    prepare_evaluation(workflow)
    passes: list[int] = []
    workflow.get("network").register_forward_pre_hook(lambda _, given: passes.append(len(given[0])))
    evaluator = workflow.get("validate#evaluator")
    evaluator.run()
    scores = evaluator.case_scores.scores
    dice = [mean_dice([score for score in scores if score.case.startswith(kind)]) for kind in ("", *KINDS)]
    missed = sum(score.status == "missed" for score in scores)
    return [
        mode,
        f"{sum(passes) / len({score.case for score in scores}):.0f}",
        *(f"{value:.4f}" for value in dice),
        str(missed),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    arguments = parser.parse_args()
    cohort = Cohort(Settings(dataset_dir=arguments.data))
    cohort.require()
    cases = list(map(Case.from_item, cohort.unseen(set(read_record(arguments.bundle).scan_hashes))))
    with tempfile.TemporaryDirectory() as folder:
        write_cases(cases, data := Path(folder, "data"))
        for description in arguments.data.glob("dataset.json"):
            write_json(data / description.name, {**read_json(description), "training": []})
        rows = [evaluate(arguments.bundle, data, mode) for mode in arguments.modes]
    print(f"{len(cases)} cases\n{columns([['search', 'passes a scan', 'Dice', *KINDS, 'organs missed'], *rows])}")


if __name__ == "__main__":
    main()
