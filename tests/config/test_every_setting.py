"""For each kind of bundle, another value of a setting changes what is built or done, or is refused.

A probe looks only at what the built parts do. It never reads the settings, the recipe's values or a fingerprint.
"""

import json
import multiprocessing
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.bundle import ComponentLocator
from pydicom import dcmread
from torch import nn

from exports import write_pet, write_phases, write_scan
from helpers import blobs, load, make_dataset, predict, save
from voxmix.bundle.fingerprint import OUR_CODE
from voxmix.bundle.launch import open_config, plain_errors, run_bundle
from voxmix.config.settings import SETTINGS
from voxmix.errors import VoxmixError
from voxmix.inference.evaluation import prepare_evaluation
from voxmix.inference.predictor import check_prediction
from voxmix.training.initial_weights import build_seeded
from voxmix.training.run import build_task, prepare_recipe, train
from voxmix.training.run_folder import RunFolder

pytestmark = pytest.mark.slow

SHORT = {"preset": "cpu", "max_epochs": 2, "steps_per_epoch": 2, "monitor_batches": 0}
CUBE = {"patch_size": [16, 16, 16]}
MIXER = CUBE | {"embed_width": 8, "width": 8, "depth": 1}
KINDS = {
    "transformer": ("transformer", MIXER),
    "conv": ("conv", MIXER),
    "unet": ("unet", CUBE | {"width": 4}),
    "transformer auto": ("transformer", {"preset": "auto"}),
    "conv auto": ("conv", {"preset": "auto"}),
    "unet auto": ("unet", {"preset": "auto"}),
    "unetr": ("unetr", {"patch_size": [16, 16, 32], "embed_width": 16, "width": 4}),
    "transunet": ("transunet", {"patch_size": [1, 32, 32], "embed_width": 16, "depth": 1, "slices": 2}),
    "swin_unetr": ("swin_unetr", {"patch_size": [32, 32, 32], "depth": 1}),
    "resenc": ("resenc", CUBE | {"width": 4}),
    "segresnet": ("segresnet", {"patch_size": [16, 16, 32]}),
    "pretraining": ("swin_unetr_pretrain", MIXER | {"encoder": "transformer", "batch_size": 2}),
}
#: Jobs that give none of these share the checked cases, to save time.
OF_THE_CASES = {"cache_dir", "fold", "splits", "repair", "pretrained", "max_minutes", "unlabelled"}


def hashed(*arrays):
    arrays = [np.asarray(array.detach().float() if torch.is_tensor(array) else array) for array in arrays]
    return sha256(b"".join(repr(array.shape).encode() + array.tobytes() for array in arrays)).hexdigest()


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def tensors(outputs):
    if torch.is_tensor(outputs):
        return [outputs]
    return [tensor for part in (outputs.values() if isinstance(outputs, dict) else outputs) for tensor in tensors(part)]


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


class Bench:
    """The data sets and bundles that conditions call for. ``scratch`` is emptied before each probe."""

    def __init__(self, root, data, request):
        self.root, self.data, self.request, self.scratch = root, data, request, root / "scratch"
        self.baselines, self.cases, self.earlier = {}, {}, cache(self._train)

    def _train(self, kind):
        bundle, settings = KINDS[kind]
        settings = SHORT | settings | {"max_steps": 1, "fold": "all", "seed": 7}
        with patch("voxmix.bundle.writing.draw_learning_curve"), patch("voxmix.bundle.writing.draw_pretext_curves"):
            run_bundle("training", bundle, self.other_data, self.root / kind, **settings)
        return self.root / kind

    @cached_property
    def trained(self):
        return self.request.getfixturevalue("trained")

    @cached_property
    def other_data(self):
        return make_dataset(self.root / "other", 2, first_seed=20)

    @cached_property
    def more_data(self):
        return make_dataset(self.root / "more", 5, first_seed=30)

    @cached_property
    def scribbled(self):
        return make_dataset(self.root / "scribbled", 5, ("ball", "ignore"))

    @cached_property
    def pet_data(self):
        described = make_dataset(self.root / "suv", 5) / "dataset.json"
        described.write_text(json.dumps({"modality": {"0": "PET"}, "channel_units": {"0": "SUV"}}))
        return described.parent

    @cached_property
    def new_patients(self):
        return make_dataset(self.root / "new", 10, first_seed=60)

    @cached_property
    def shifted_labels(self):
        folder, affine = make_dataset(self.root / "shifted", 5, first_seed=40), np.diag([1.5, 1.5, 2, 1])
        affine[0, 3] = 3
        for path in (folder / "labelsTr").iterdir():
            save(path, load(path), affine)
        return folder

    @cached_property
    def wide_scans(self):
        folder = make_dataset(self.root / "wide", 5)
        for index in range(5):
            for part, array in zip(("imagesTr", "labelsTr"), blobs(index, (64, 64, 18)), strict=True):
                save(folder / part / f"smith{index}.nii.gz", array)
        return folder

    @cached_property
    def stray_ball(self):
        """One long scan, with a second and smaller ball."""
        folder, (image, label) = make_dataset(self.root / "stray", 1), blobs(50, (20, 34, 18))
        image[7:13, 26:32, 6:12] = 200
        save(folder / "imagesTr" / "smith0.nii.gz", image)
        save(folder / "labelsTr" / "smith0.nii.gz", np.roll(label, 1, axis=0))
        return folder

    @cached_property
    def long_scan(self):
        return save(self.root / "long.nii.gz", blobs(0, (20, 160, 18))[0])

    @cached_property
    def splits(self):
        fold = {"train": [f"smith{index}" for index in range(1, 10)], "val": ["smith0"]}
        (self.root / "splits.json").write_text(json.dumps([fold]))
        return self.root / "splits.json"

    @cached_property
    def series(self):
        return write_scan(self.root / "series", blobs(0)[0].round(), "HFP", (1.5, 1.5, 2)).folder

    @cached_property
    def template(self):
        (self.root / "template.yaml").write_text("organs: {ball: Kugel}")
        return self.root / "template.yaml"

    @cached_property
    def two_series(self):
        for text in ("lung", "body"):
            write_scan(self.root / "two" / text, blobs(0)[0].round(), "HFP", (1.5, 1.5, 2), SeriesDescription=text)
        return self.root / "two"

    @cached_property
    def pet(self):
        return write_pet(self.root / "pet", blobs(0)[1] + 0.01, (1.5, 1.5, 2)).folder

    @cached_property
    def phases(self):
        arrays = [blobs(seed)[0].round() for seed in (0, 1)]
        write_phases(self.root / "phases", arrays, values=(1, 2), position="HFP", spacing=(1.5, 1.5, 2))
        return self.root / "phases"


@pytest.fixture(scope="module")
def bench(data, tmp_path_factory, request):
    locator = ComponentLocator()
    components = locator._find_classes_or_functions(locator._find_module_names())
    with (
        # Each of MONAI's parsers would search all of its modules again.
        patch.object(ComponentLocator, "_find_classes_or_functions", lambda *_: components),
        patch("voxmix.training.step.has_bfloat16", return_value=False),
        patch("voxmix.inference.runtime.has_bfloat16", return_value=True),
    ):
        yield Bench(tmp_path_factory.mktemp("bench"), data, request)


class Job:
    """A training, an inference or an evaluation that has been asked for. A callable value is asked for its folder."""

    def __init__(self, bench, kind, settings):
        self.bench, self.kind = bench, kind
        if kind in KINDS:
            (self.bundle, usual), self.stage = KINDS[kind], "training"
            usual = SHORT | usual | {"dataset_dir": bench.data}
        else:
            self.bundle, self.stage = bench.trained, kind
            usual = {"dataset_dir": bench.stray_ball / ("imagesTr" if kind == "inference" else "")}
        given = usual | {"output_dir": bench.scratch / "out"} | settings
        self.given = {
            name: value(self) if callable(value) else value for name, value in given.items() if value is not None
        }

    @cached_property
    def workflow(self):
        return open_config(self.bundle, self.stage, self.given).start()

    @cached_property
    def recipe(self):
        if self.stage == "evaluation":
            return prepare_evaluation(self.workflow)[0]
        if self.given["dataset_dir"] != self.bench.data or self.given.keys() & OF_THE_CASES:
            return prepare_recipe(self.workflow)
        recipe = prepare_recipe(self.workflow, self.bench.cases.get(self.kind))
        self.bench.cases[self.kind] = recipe.cases
        return recipe

    def get(self, name):
        check_prediction(self.workflow) if self.stage == "inference" else self.recipe
        return self.workflow.get(name)

    def network(self):
        build_seeded(self.recipe.settings, lambda: self.get("network_def"))
        return self.get("network")

    def with_small_network(self):
        """For settings that act outside the network, three small layers stand in for a segmenter."""
        if self.kind != "pretraining":
            torch.manual_seed(0)
            layers = [nn.Conv3d(1, 8, 1), nn.Conv3d(8, 8, 1), nn.Conv3d(8, self.recipe.plan.out_channels, 1)]
            self.workflow.provide({"network_def": nn.Sequential(*layers)})
        return self

    def task(self):
        return build_task(self.with_small_network().workflow, self.recipe)


# The probes of training.


def patches(job):
    loader = job.get("train#dataloader")
    return hashed(*(next(loader)["image"] for _ in range(3)))


def workers(job):
    loader, before = job.get("train#dataloader"), {*multiprocessing.active_children()}
    next(loader)
    started = {*multiprocessing.active_children()} - before
    loader.restart()
    return len(started)


def cached_files(job):
    patches(job)
    return bool(names_in(job.bench.scratch))


def logits(job):
    network = job.network()
    torch.manual_seed(0)
    with torch.no_grad():
        return hashed(*tensors(network.train()(noise(2, 1, *job.recipe.plan.patch_size))))


def trainable(job):
    return [name for name, weight in job.network().named_parameters() if weight.requires_grad]


def activations_kept(job):
    sizes, network = [], job.network()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
        network.train()(noise(2, 1, *job.recipe.plan.patch_size))
    return sum(sizes)


def compiled(job):
    with patch("torch.compile") as compiler:
        compiler.side_effect = lambda forward, **_: forward
        published(job) if job.stage == "training" else job.get(predictor_id(job))
    return compiler.called


def loss(job):
    trainer = job.task().trainer
    image, target = trainer.prepare_batch(next(trainer.data_loader), "cpu")
    with torch.no_grad():
        return trainer.loss_function(trainer.inferer(image, trainer.network), target).item()


def loss_with_bfloat16(job):
    with patch("voxmix.training.step.has_bfloat16", return_value=True):
        return loss(job)


def weights(job):
    task = job.task()
    task.trainer.run()
    return hashed(*task.network.parameters())


def rates(job):
    task, seen = job.task(), []
    task.schedule.budget.spent_before = 3600
    groups = task.trainer.optimizer.param_groups
    task.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: seen.append(groups[0]["lr"]))
    task.trainer.run()
    return seen


def monitored(job):
    task = job.task()
    task.trainer.run()
    return task.history.entries


def validations(job):
    task = job.task()
    with patch.object(task.evaluator, "run") as validate:
        task.trainer.run()
    return validate.call_count


def files_of_steps(job):
    task, seen = job.task(), []
    task.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: seen.extend(names_in(job.bench.scratch)))
    with task.checkpoint.active({}):
        task.trainer.run()
    return [name.partition("tfevents")[0] for name in seen]


def autocast(job):
    if job.stage != "training":
        predictor = job.get(predictor_id(job))
        return predictor.amp, predictor.amp_dtype
    job.with_small_network().get("network")
    job.workflow.provide({"device": "cuda"})
    trainer = job.get("train#trainer")
    return trainer.amp, trainer.amp_kwargs


def locator_training(job):
    with (
        patch("voxmix.training.segmentation.worth_locating", return_value=True),
        patch("voxmix.training.segmentation.train_locator", return_value=None) as train_locator,
    ):
        job.task().prepare()
    return [call.kwargs["steps"] for call in train_locator.call_args_list]


def training_cases(job):
    task = job.task()
    task.prepare()
    return len(task.patches)


def scans_to_predict(job):
    task = job.task()
    task.prepare()
    return task.self_training and len(task.self_training.scans)


def published(job):
    """The weights that reach the bundle, if any, when no epoch scores better than the first."""
    job.with_small_network().network()
    with (
        patch.object(type(job.get("monitor")), "__call__", return_value={"val_dice": 0.5, "val_inpainting": 0.5}),
        patch("voxmix.training.segmentation.Segmentation._validate", return_value=None),
        patch("voxmix.training.pretraining.draw_restorations"),
        patch("voxmix.training.run.describe_run", return_value=""),
        patch("voxmix.training.run.write_bundle") as write,
    ):
        train(job.workflow)
    return [hashed(*call.args[4].values()) for call in write.call_args_list]


def takes_foreign_folder(job):
    out = job.given["output_dir"]
    for name in ("LICENSE", "smith0.nii.gz", "predictions/smith0.nii.gz"):
        (out / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(job.bench.long_scan, out / name)
    with suppress(VoxmixError):
        written(job) if job.stage == "inference" else job.recipe
        return True
    return False


def resumes_older_code(job):
    task, folder = job.task(), RunFolder(job.recipe)
    with task.checkpoint.active(folder.identity | {OUR_CODE: -1}):
        task.trainer.run()
    with suppress(VoxmixError):
        return bool(folder.resumable())
    return False


# The probes of prediction.


def predictor_id(job):
    return "predictor" if job.stage == "inference" else "validate#predictor"


def predictor(job):
    return (job.with_small_network() if job.stage == "training" else job).get(predictor_id(job))


def windows(job):
    inferer, plan, seen = predictor(job).inferer, job.get("plan"), []

    def network(batch):
        seen.append(batch)
        return batch.expand(-1, plan.out_channels, -1, -1, -1)

    inferer(noise(1, 1, *plan.patch_size[:2], 6 * plan.patch_size[2]), network)
    return hashed(*seen)


def cleaned_and_scored(job):
    """What becomes of probabilities that show each organ in two pieces."""
    parts = predictor(job)
    item = parts.prepare(job.get("validate#dataset#data")[0])
    classes = torch.zeros(item["image"].shape[1:], dtype=torch.long)
    classes[2:9, 2:9, 2:9], classes[11:15, 11:15, 11:15] = 1, 1
    done = parts.finish(item | {"pred": nn.functional.one_hot(classes, 3).movedim(-1, 0).float()})
    return hashed(done["pred"]), repr(done["scores"])


def runtime_chosen(job):
    with patch("voxmix.inference.runtime.openvino_version", return_value="2026"):
        parts = predictor(job)
        return parts.inferer.runtime.choose(parts.network, 1)


def written(job):
    """The masks and probabilities by their content, and the other files by their kind."""
    given = dict(job.given)
    predict(job.bundle, given.pop("dataset_dir"), given.pop("output_dir"), **given)
    files = [Path(name) for name in names_in(job.bench.scratch)]
    return sorted(
        (file.parts[0], hashed(load(job.bench.scratch / file)) if file.suffix == ".gz" else file.suffix)
        for file in files
    )


def structure_names(job):
    written(job)
    return [roi.ROIName for path in job.bench.scratch.rglob("*.dcm") for roi in dcmread(path).StructureSetROISequence]


def evaluated(job):
    evaluator = job.get("validate#evaluator")
    evaluator.run()
    return repr(evaluator.case_scores.scores), names_in(job.bench.scratch)


@dataclass
class Evidence:
    """How a setting shows.

    Attributes:
        values: the first of these that the job does not have already is tried.
        when: the settings under which it acts. ``None`` takes one of the kind's own away.
        because: the condition, in words, and what stands in for it here.
    """

    probe: Callable
    values: tuple
    when: dict = field(default_factory=dict)
    because: str = ""


def at(name):
    return lambda job: getattr(job.bench, name)


def in_scratch(name):
    return lambda job: job.bench.scratch / name


def earlier_run(job):
    return job.bench.earlier(job.kind if job.kind in KINDS else "conv")


def per_stage(first, rest):
    def levels(job):
        stages = job.bench.baselines[job.kind, "values"].get("stages") or 2
        return [first, *[rest] * (stages - 1)]

    return levels


EITHER = (True, False)
WARPED = {"augment": 3}
ON_GPU = "on a GPU: the trainer or predictor that is built for one"
PRETRAINED = ({"pretrained": earlier_run}, "with a pretrained bundle")
DICOM = ({"dataset_dir": at("series")}, "on a DICOM series")
SOFT = {"probabilities": True}
# fmt: off
EVIDENCE = {
    "dataset_dir": Evidence(patches, (at("more_data"),)),
    "output_dir": Evidence(files_of_steps, (in_scratch("elsewhere"),)),
    "cache_dir": Evidence(cached_files, (in_scratch("cache"),)),
    "fold": Evidence(patches, ("all",)),
    "splits": Evidence(patches, (at("splits"),)),
    "seed": Evidence(patches, (1,)),
    "weights_seed": Evidence(logits, (1,)),
    "max_minutes": Evidence(rates, (30,), {}, "once time is up: an earlier attempt has spent an hour"),
    "max_steps": Evidence(rates, (1,)),
    "memory_gb": Evidence(patches, (1,)),
    "dry_run": Evidence(published, (True,)),
    "pretrained": Evidence(logits, (earlier_run,)),
    "unlabelled": Evidence(scans_to_predict, (at("other_data"),)),
    "freeze_encoder": Evidence(trainable, (True,), *PRETRAINED),
    "keep_plan": Evidence(patches, (True,), *PRETRAINED),
    "keep": Evidence(published, ("best",), {}, "if the last epoch is not the best: the monitor gives a constant"),
    "repair": Evidence(patches, ("resample",), {"dataset_dir": at("shifted_labels"), "repair": "copy_header"},
                       "for labels on another grid"),
    "checkpoint_minutes": Evidence(files_of_steps, (0,)),
    "tolerance_mm": Evidence(cleaned_and_scored, (9,)),
    "overwrite": Evidence(takes_foreign_folder, (True,), {}, "where files are in the way"),
    "keep_old": Evidence(resumes_older_code, (True,), {"checkpoint_minutes": 0}, "on a checkpoint of other numerics"),
    "max_epochs": Evidence(rates, (1,)),
    "steps_per_epoch": Evidence(rates, (1,)),
    "batch_size": Evidence(patches, (3,)),
    "muon": Evidence(weights, EITHER),
    "learning_rate": Evidence(weights, (0.02,)),
    "weight_decay": Evidence(weights, (0.5,)),
    "momentum": Evidence(weights, (0.5,)),
    "beta2": Evidence(weights, (0.5,)),
    "warmup": Evidence(rates, (0.9,)),
    "decay_per_epoch": Evidence(rates, EITHER),
    "clip_norm": Evidence(weights, (1e-6,)),
    "amp": Evidence(autocast, EITHER, {}, ON_GPU),
    "amp_dtype": Evidence(autocast, ("bfloat16",), {}, ON_GPU),
    "cpu_bfloat16": Evidence(loss_with_bfloat16, EITHER, {}, "on a processor that has the type: it is emulated"),
    "compile": Evidence(compiled, (True,), {}, "with a compiler: whether torch.compile is called"),
    "locator_steps": Evidence(locator_training, (123,), {"max_epochs": 500}, "on large scans: these are called so"),
    "spacing": Evidence(patches, ([3, 3, 3],)),
    "patch_size": Evidence(patches, (lambda job: [1, 48, 48] if job.kind == "transunet" else [32, 64, 64],)),
    "patch_voxels": Evidence(patches, (10**6,), {"patch_size": None, "dataset_dir": at("wide_scans")},
                             "where the patch is fitted, to scans that are larger than it"),
    "own_slices": Evidence(patches, (True,), {"patch_size": [1, 32, 32], "spacing": [3, 1.5, 1.5]},
                           "for patches of one slice, at another spacing than the scans'"),
    "ct_window": Evidence(patches, ([-50, 50],)),
    "suv_scale": Evidence(patches, (True,), {"dataset_dir": at("pet_data"), "suv_scale": False}, "on PET in SUV"),
    "background_logit": Evidence(logits, (1,)),
    "checkpointing": Evidence(activations_kept, EITHER),
    "foreground_share": Evidence(patches, (0,)),
    "augment": Evidence(patches, (3,)),
    "warp_prob": Evidence(patches, (1, 0)),
    "scale_range": Evidence(patches, ([2, 3],), WARPED, "in patches that are warped"),
    "in_plane": Evidence(patches, EITHER, WARPED, "in patches that are warped"),
    "full_turn": Evidence(patches, (1,), WARPED, "in patches that are warped"),
    "shading": Evidence(patches, (1,)),
    "local_shading": Evidence(patches, (True,), {"shading": 1}, "with shading"),
    "appearance": Evidence(patches, (1,)),
    "foreign_bodies": Evidence(patches, (1,)),
    "warp_order": Evidence(patches, (3,), WARPED, "in patches that are warped"),
    "augment_on_device": Evidence(patches, (True,), WARPED | {"warp_order": 3}, "its warp is linear, on any device"),
    "mirror_axes": Evidence(patches, (["anterior-posterior"],)),
    "batch_dice": Evidence(loss, EITHER),
    "fill_ignored": Evidence(scans_to_predict, (True,), {"dataset_dir": at("scribbled"), "fill_ignored": False},
                             "where some voxels have the ignore label"),
    "set_aside": Evidence(training_cases, (0.5,)),
    "monitor_batches": Evidence(monitored, (1,)),
    "val_interval": Evidence(validations, (1,)),
    "num_workers": Evidence(workers, (1,)),
    "embed_width": Evidence(logits, (48,)),
    "width": Evidence(logits, (lambda job: 32 if job.kind in ("transunet", "segresnet") else 36,)),
    "parameter_ratio": Evidence(logits, (2,), {"width": None}, "unless the width is given"),
    "heads": Evidence(logits, (2, 1)),
    "stages": Evidence(logits, (3, 2)),
    "depth": Evidence(logits, (2, 1)),
    "window": Evidence(logits, (2,)),
    "token_size": Evidence(logits, ([1, 2, 2], [2, 2, 2])),
    "strides": Evidence(logits, (per_stage([1, 1, 1], [1, 2, 2]),)),
    "kernels": Evidence(logits, (per_stage([1, 1, 3], [1, 1, 3]),)),
    "layout": Evidence(logits, ("planned",)),
    "drop_path": Evidence(logits, (0.9,)),
    "ablate": Evidence(logits, (True,)),
    "search": Evidence(windows, ("fast",)),
    "mirror": Evidence(windows, EITHER),
    "overlap": Evidence(windows, (0,)),
    "window_scale": Evidence(windows, (2,)),
    "largest_component": Evidence(cleaned_and_scored, (True,)),
    "slices": Evidence(patches, (3,)),
    "task": Evidence(patches, ("Task09_Spleen",)),
    "normalise": Evidence(patches, ("unit",)),
    "flip_prob": Evidence(patches, (1,)),
    "rotate_prob": Evidence(patches, (1,)),
    "scale_intensity_prob": Evidence(patches, (1,)),
    "shift_intensity_prob": Evidence(patches, (1,)),
    "affine_prob": Evidence(patches, (1,)),
    "encoder": Evidence(logits, ("conv",)),
    "cutout": Evidence(patches, (0.6,)),
    "temperature": Evidence(loss, (0.1,)),
    "skips": Evidence(logits, EITHER),
    "ensemble": Evidence(written, (lambda job: [earlier_run(job)],), SOFT),
    "runtime": Evidence(runtime_chosen, ("openvino",), {}, "with OpenVINO: what the inferer chooses to run"),
    "precision": Evidence(runtime_chosen, ("bfloat16",), {}, "on a processor that has the type: the same"),
    "format": Evidence(written, ("rtstruct",), *DICOM),
    "template": Evidence(structure_names, (at("template"),), DICOM[0] | {"format": "rtstruct"}, "in DICOM output"),
    "modality": Evidence(written, (["MR"],), *DICOM),
    "description": Evidence(written, (["*knee*"],), *DICOM),
    "body_part": Evidence(written, (["KNEE"],), *DICOM),
    "channels": Evidence(written, (["CT=*lung*"],), {"dataset_dir": at("two_series")}, "on several DICOM series"),
    "grid": Evidence(written, ("CT",), *DICOM),
    "pet_units": Evidence(written, ("suv",), SOFT | {"dataset_dir": at("pet")}, "on a DICOM series of PET"),
    "status": Evidence(written, (in_scratch("status.json"),)),
    "probabilities": Evidence(written, (True,)),
    "phase": Evidence(written, (2,), {"dataset_dir": at("phases"), "phase": 1}, "on a DICOM series with phases"),
    "organs": Evidence(written, (["ball"],)),
    "locator": Evidence(written, (at("trained"),), SOFT | {"dataset_dir": at("long_scan")}, "on a long scan"),
}
#: Where a trained bundle shows a setting in another way than a training does.
EVIDENCE_OF_STAGE = {
    ("inference", "dataset_dir"): Evidence(written, (at("series"),)),
    ("inference", "output_dir"): Evidence(written, (in_scratch("elsewhere"),)),
    ("inference", "largest_component"): Evidence(written, (True,), {"largest_component": False}),
    ("inference", "repair"): Evidence(written, ("resample",)),
    ("evaluation", "dataset_dir"): Evidence(evaluated, (at("other_data"),)),
    ("evaluation", "output_dir"): Evidence(evaluated, (in_scratch("elsewhere"),)),
    ("evaluation", "cache_dir"): Evidence(evaluated, (in_scratch("cache"),)),
    ("evaluation", "splits"): Evidence(evaluated, (at("splits"),), {"dataset_dir": at("new_patients")}),
    ("evaluation", "repair"): Evidence(evaluated, ("resample",), EVIDENCE["repair"].when),
}
# fmt: on

#: The settings that a bundle has and that these values of them are refused for. All that it lacks are refused too.
NOT_AUTO = [kind for kind in KINDS if "auto" not in kind]
REFUSED = {
    "memory_gb": NOT_AUTO,
    "heads": ["conv", "conv auto"],
    "window": ["conv", "conv auto"],
    "token_size": ["unet auto"],
    "patch_voxels": ["transformer auto", "conv auto", "unet auto"],
    "in_plane": ["transunet"],
    "warp_prob": ["swin_unetr"],
    "scale_range": ["swin_unetr"],
    "ablate": ["conv", "conv auto", "unet", "unet auto", "resenc", "segresnet"],
    "strides": ["unet"],
    "kernels": ["unet"],
    "layout": ["unet", "pretraining"],
    "keep_plan": ["pretraining"],
    # These need a bundle with two channels, which tests/cli/test_channels.py has.
    "grid": ["inference"],
    "repair": ["inference"],
}
#: What an evaluation has a use for. Its config also holds all the settings of training.
OF_EVALUATION = {name for stage, name in EVIDENCE_OF_STAGE if stage == "evaluation"}
OF_EVALUATION |= {"search", "mirror", "overlap", "window_scale", "largest_component", "tolerance_mm", "overwrite"}
OF_EVALUATION |= {"amp", "amp_dtype", "compile", "runtime", "precision"}


@cache
def settings_of(bundle, stage):
    return open_config(bundle, stage).setting_names


def observe(probe, job):
    shutil.rmtree(job.bench.scratch, ignore_errors=True)
    job.bench.scratch.mkdir()
    with plain_errors():
        return probe(job)


def baseline(bench, kind, probe, when):
    key = kind, probe, repr(when)
    if key not in bench.baselines:
        bench.baselines[key] = observe(probe, Job(bench, kind, when))
    if probe not in bench.baselines:
        assert observe(probe, Job(bench, kind, when)) == bench.baselines[key], "the probe differs from itself"
        bench.baselines[probe] = True
    return bench.baselines[key]


def other_value(bench, kind, name, evidence):
    """The recipe only tells here which value would be no change."""
    if (kind, "values") not in bench.baselines:
        job = Job(bench, kind, {})
        ask = (lambda job: job.get("settings").values) if kind == "inference" else lambda job: job.recipe.values
        bench.baselines[kind, "values"] = observe(ask, job)
    return next(value for value in evidence.values if value != bench.baselines[kind, "values"].get(name))


def test_the_tables_name_exactly_the_settings():
    assert EVIDENCE.keys() == SETTINGS.keys(), "Each setting needs a row in EVIDENCE, which says where it shows."
    assert REFUSED.keys() | OF_EVALUATION <= SETTINGS.keys()


def test_each_setting_acts_in_some_kind_of_bundle():
    acting = {*settings_of("conv", "inference")}
    for kind, (bundle, _) in KINDS.items():
        acting |= {name for name in settings_of(bundle, "training") if kind not in REFUSED.get(name, ())}
    assert acting == SETTINGS.keys()


CASES = [(kind, name) for kind in (*KINDS, "inference") for name in SETTINGS]
CASES += [("evaluation", name) for name in SETTINGS if name in OF_EVALUATION]


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_another_value_acts_or_is_refused(kind, name, bench):
    evidence = EVIDENCE_OF_STAGE.get((kind, name)) or EVIDENCE[name]
    value, plain = other_value(bench, kind, name, evidence), Job(bench, kind, {})
    if name not in settings_of(plain.bundle, plain.stage):
        with pytest.raises(VoxmixError, match=name):
            observe(lambda job: job.get("plan"), Job(bench, kind, {name: 1 if callable(value) else value}))
    elif kind in REFUSED.get(name, ()):
        with pytest.raises(VoxmixError, match=name):
            observe(evidence.probe, Job(bench, kind, evidence.when | {name: value}))
    else:
        before = baseline(bench, kind, evidence.probe, evidence.when)
        assert observe(evidence.probe, Job(bench, kind, evidence.when | {name: value})) != before


def test_an_evaluation_passes_over_no_setting_of_training(bench):
    before, ignored = baseline(bench, "evaluation", evaluated, {}), []
    for name in (name for name in SETTINGS if name not in OF_EVALUATION):
        evidence = Evidence(evaluated, EITHER) if name == "keep_plan" else EVIDENCE[name]
        with suppress(VoxmixError):
            job = Job(bench, "evaluation", {name: other_value(bench, "evaluation", name, evidence)})
            if observe(evaluated, job) == before:
                ignored.append(name)
    assert not ignored, f"accepted without effect: {' '.join(ignored)}"
