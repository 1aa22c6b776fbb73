"""The share of training time that the optimiser waits for patches."""

import argparse
import tempfile
import time
from pathlib import Path

from ignite.engine import Events

from voxmix.bundle.launch import open_workflow
from voxmix.cli.overrides import parse_overrides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Settings of 'voxmix train' may follow.")
    parser.add_argument("bundle")
    parser.add_argument("data", type=Path)
    arguments, settings = parser.parse_known_args()
    marks: dict[object, list[float]] = {Events.GET_BATCH_STARTED: [], Events.GET_BATCH_COMPLETED: []}
    with tempfile.TemporaryDirectory() as out:
        changes = {
            "preset": "cpu",
            "max_steps": 100,
            "locator_steps": 0,
            "monitor_batches": 0,
            **parse_overrides(settings),
        }
        changes |= {"dataset_dir": arguments.data, "output_dir": Path(out), "validate#dataset#data": []}
        workflow = open_workflow("training", arguments.bundle, (), changes)
        workflow.initialize()
        workflow.parser.get_parsed_content("run#0")
        trainer = workflow.parser.get_parsed_content("train#trainer")
        for event, times in marks.items():
            trainer.add_event_handler(event, lambda _, times=times: times.append(time.perf_counter()))
        workflow.run()
    asked, given = (times[5:] for times in marks.values())  # the first steps warm up
    waited, total = sum(given[:-1]) - sum(asked[:-1]), asked[-1] - asked[0]
    print(f"{total / (len(asked) - 1):.3f} s a step, of which {waited / total:.1%} is waiting for the loader")


if __name__ == "__main__":
    main()
