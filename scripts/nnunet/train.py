"""Have nnU-Net plan a data set and train a narrow network briefly. Run it with the Python of nnU-Net's environment.

agreement.py, speed.py and hour.py call it. The argument is a JSON object; see ``main``.
"""

import json
import multiprocessing
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch


def resize(configuration: dict[str, Any], widths: list[int], patch: list[int]) -> None:
    """Keep the planner's first stages, at these widths."""
    sizes = configuration["architecture"]["arch_kwargs"]
    for name in sizes.keys() & {"kernel_sizes", "strides", "n_conv_per_stage", "n_blocks_per_stage"}:
        sizes[name] = sizes[name][: len(widths)]
    sizes["n_conv_per_stage_decoder"] = sizes["n_conv_per_stage_decoder"][: len(widths) - 1]
    sizes |= {"n_stages": len(widths), "features_per_stage": widths}
    configuration |= {"patch_size": patch, "batch_size": 2 if len(patch) == 3 else 6, "batch_dice": True}


def as_before_2_3(configuration: dict[str, Any]) -> None:
    """Describe the network with the keys of the first plans files."""
    architecture = configuration.pop("architecture")
    sizes = architecture["arch_kwargs"]
    configuration |= {
        "UNet_class_name": architecture["network_class_name"].rpartition(".")[2],
        "UNet_base_num_features": sizes["features_per_stage"][0],
        "unet_max_num_features": sizes["features_per_stage"][-1],
        "n_conv_per_stage_encoder": sizes.get("n_conv_per_stage") or sizes["n_blocks_per_stage"],
        "n_conv_per_stage_decoder": sizes["n_conv_per_stage_decoder"],
        "num_pool_per_axis": [axis.count(2) for axis in zip(*sizes["strides"], strict=True)],
        "pool_op_kernel_sizes": sizes["strides"],
        "conv_kernel_sizes": sizes["kernel_sizes"],
    }


def save_untrained(run: Any) -> None:
    vars(sys.modules[type(run).__module__])["infer_dataset_class"] = lambda folder: None  # no cases are prepared
    run.initialize()
    run.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    run.save_checkpoint(f"{run.output_folder}/checkpoint_final.pth")
    for name, content in (("plans", run.plans_manager.plans), ("dataset", run.dataset_json)):
        Path(run.output_folder_base, f"{name}.json").write_text(json.dumps(content))


def train_for(run: Any, minutes: float) -> None:
    """Run the trainer as it is, stop it after ``minutes``, and let it predict the held-out cases."""
    step, deadline, losses = run.train_step, time.monotonic() + 60 * minutes, []

    def timed_step(batch: dict[str, Any]) -> dict[str, Any]:
        if time.monotonic() > deadline:
            raise TimeoutError
        outputs = step(batch)
        losses.append(float(outputs["loss"]))
        print(f"step {len(losses)}, loss {losses[-1]:.3f}", flush=True)
        return outputs

    run.train_step = timed_step
    with suppress(TimeoutError):
        run.run_training()
    run.save_checkpoint(f"{run.output_folder}/checkpoint_final.pth")
    run.perform_actual_validation()


def main(
    dataset: int,
    configuration: str = "3d_fullres",
    planner: str = "ExperimentPlanner",
    trainer: str = "nnUNetTrainer",
    folds: tuple[int, ...] = (0,),
    steps: int = 0,
    minutes: float = 0,
    widths: list[int] | None = None,
    patch: list[int] | None = None,
    spacing: list[float] | None = None,
    changes: dict[str, Any] | None = None,
    old_plans: bool = False,
    export: str | None = None,
) -> None:
    """Without ``steps`` or ``minutes`` the weights stay random. ``export`` also writes a zip with post-processing."""
    from nnunetv2.evaluation.find_best_configuration import find_best_configuration
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.model_sharing.model_export import export_pretrained_model
    from nnunetv2.run.run_training import get_trainer_from_args
    from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler

    fork = multiprocessing.get_context("fork")  # a spawned worker would take longer to start than to work
    multiprocessing.get_context = lambda method=None: fork  # type: ignore[assignment]
    planning.extract_fingerprints([dataset], num_processes=1, verbose=False)
    name = planning.plan_experiments([dataset], planner, overwrite_target_spacing=spacing)
    path = next(Path(os.environ["nnUNet_preprocessed"]).glob(f"Dataset{dataset:03}_*/{name}.json"))  # noqa: SIM112
    plans = json.loads(path.read_text())
    planned = plans["configurations"]["2d" if configuration == "2d" else "3d_fullres"]
    if widths and patch:
        resize(planned, widths, patch)
    if old_plans:
        as_before_2_3(planned)
    if configuration == "3d_lowres":  # which the planner gives only to large scans
        plans["configurations"][configuration] = {"inherits_from": "3d_fullres", "data_identifier": "lowres"}
    plans["configurations"][configuration] |= changes or {}
    path.write_text(json.dumps(plans))
    if steps or minutes:
        planning.preprocess([dataset], name, [configuration], [1], verbose=False)
    os.environ.update(nnUNet_n_proc_DA="0")  # no workers
    for fold in folds:
        torch.manual_seed(fold)
        run = get_trainer_from_args(str(dataset), configuration, fold, trainer, name, device=torch.device("cpu"))
        if minutes:
            train_for(run, minutes)
            continue
        if not steps:
            save_untrained(run)
            continue
        run.num_epochs, run.num_iterations_per_epoch, run.num_val_iterations_per_epoch = 2, steps // 2, 1
        run.oversample_foreground_percent = 0.6
        run.initialize()
        # Its own SGD needs thousands of steps before every organ is predicted.
        run.optimizer = torch.optim.Adam(run.network.parameters(), 1e-2)
        run.lr_scheduler = PolyLRScheduler(run.optimizer, 1e-2, 2)
        run.optimizer.state_dict = lambda: {}
        run.logger.plot_progress_png = lambda folder: Path(folder, "progress.png").touch()
        run.run_training()
        if export:
            run.perform_actual_validation()
    if export:
        model = {"plans": name, "configuration": configuration, "trainer": trainer}
        find_best_configuration(dataset, (model,), False, 1, folds=tuple(folds))
        export_pretrained_model(dataset, export, (configuration,), trainer, name, tuple(folds))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
