"""TotalSegmentator's published models, and how it runs each. The facts are those of its release 2.18."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import numpy as np

from ..errors import VoxmixError, some
from ..image.volume import axis_indices
from ..transforms.plan import Plan
from .results import Results


@dataclass(frozen=True)
class Convention:
    """What TotalSegmentator does round one nnU-Net model. It always turns the scan to RAS, and never mirrors.

    Attributes:
        zoom: the voxel size in mm, for all axes or along R, A and S, to which it brings the scan first; 0 for none,
            and ``None`` for that of the plans.
        crop: the organs whose box, with ``margin_mm`` round it, is all that the model sees.
        labels: how many of the model's labels count, if the later ones only helped in training.
        cleans: whether it cleans the mask in a way of its own, which voxmix does not.
        task: the model that this is a part of, in which ``offset`` is added to its label values.
    """

    zoom: float | Sequence[float] | None = 0
    crop: Sequence[str] = ()
    margin_mm: float = 20
    overlap: float = 0.5
    all_folds: bool = False
    labels: int | None = None
    cleans: bool = False
    licensed: bool = False
    task: str = ""
    offset: int = 0

    def applied_to(self, plan: Plan) -> Plan:
        zoom = np.take(plan.spacing, axis_indices("RAS", plan.axes)) if self.zoom is None else np.ones(3) * self.zoom
        return replace(plan, nnunet={**plan.nnunet, "zoom": zoom.tolist()}) if zoom.all() else plan

    @property
    def notes(self) -> list[str]:
        """What its user must know."""
        crop = f"It is meant for a crop round {some(self.crop, 10)}, so it predicts with a --locator that finds that."
        notes = {
            crop: self.crop,
            "TotalSegmentator cleans this model's masks in a way of its own, which voxmix does not.": self.cleans,
            "This model needs a licence from TotalSegmentator's authors.": self.licensed,
        }
        return [note for note, applies in notes.items() if applies]


def _parts(task: str, convention: Convention, labels: dict[str, int]) -> dict[str, Convention]:
    """The parts in the order in which they are painted, from each one's number of labels."""
    counts = list(labels.values())
    return {
        name: replace(convention, task=task, labels=counts[at], offset=sum(counts[:at]))
        for at, name in enumerate(labels)
    }


def _total_ct(first: int) -> dict[str, int]:
    labels = {"part1_organs": 24, "part2_vertebrae": 26, "part3_cardiac": 18, "part4_muscles": 23, "part5_ribs": 26}
    return {f"{first + at}_TotalSegmentator_{name}": count for at, (name, count) in enumerate(labels.items())}


_TOTAL, _FINE = Convention(1.5, overlap=0.2), (0.75, 0.75, 1.0)
_LIVER, _SKULL, _BRAIN, _HEART = ["liver"], ["skull"], ["brain"], ["heart"]
_LUNGS = [f"lung_{lobe}_lobe_{side}" for lobe in ("upper", "lower") for side in ("left", "right")]
_LUNGS += ["lung_middle_lobe_right"]
_NECK = ["clavicula_left", "clavicula_right", "vertebrae_C1", "vertebrae_C5", "vertebrae_T1", "vertebrae_T4"]
#: By the data set's name, without "Dataset" and without its number of subjects.
CONVENTIONS = {
    **_parts("total", _TOTAL, _total_ct(291)),
    **_parts("total_v3", _TOTAL, _total_ct(831)),
    **_parts("total_mr", _TOTAL, {"850_TotalSegMRI_part1_organs": 29, "851_TotalSegMRI_part2_muscles": 21}),
    **_parts(
        "headneck_muscles",
        Convention(_FINE, _NECK),
        {"778_headneck_muscles_part1": 11, "779_headneck_muscles_part2": 12},
    ),
    "297_TotalSegmentator_total_3mm": replace(_TOTAL, zoom=3),
    "298_TotalSegmentator_total_6mm": replace(_TOTAL, zoom=6),
    "836_TotalSegmentator_total_3mm": replace(_TOTAL, zoom=3),
    "837_TotalSegmentator_total_6mm": replace(_TOTAL, zoom=6),
    "852_TotalSegMRI_total_3mm": replace(_TOTAL, zoom=3),
    "853_TotalSegMRI_total_6mm": replace(_TOTAL, zoom=6),
    "008_HepaticVessel": Convention(0, _LIVER),
    "113_ToothFairy3": Convention(0.5, ["teeth_lower", "teeth_upper"], margin_mm=10),
    "115_mandible": Convention(0.5, _SKULL),
    "117_lung_airways_arteries_veins": Convention((0.703125, 0.703125, 1.0), _LUNGS),
    "150_icb_v0": Convention(0, _BRAIN),
    "258_lung_vessels": Convention(0, _LUNGS),
    "260_hip_implant": Convention(0, ["femur_left", "femur_right", "hip_left", "hip_right"]),
    "299_body": Convention(1.5, cleans=True),
    "300_body_6mm": Convention(6, cleans=True),
    "301_heart_highres": Convention(0, _HEART, cleans=True, licensed=True),
    "303_face": Convention(1.5, licensed=True),
    "304_appendicular_bones_ext": Convention(1.5, labels=11, licensed=True),
    "305_vertebrae_discs": Convention(1.5),
    "315_thoraxCT": Convention(0, _LUNGS, all_folds=True),
    "343_mediastinum": Convention(1.5),
    "351_oculomotor_muscles": Convention((0.4725156, 0.4725156, 0.8500002), _SKULL),
    "409_neuro": Convention((0.5, 0.5, 1.0), _BRAIN, licensed=True),
    "481_tissue": Convention(1.5, licensed=True),
    "485_tissue_4types": Convention(1.5, licensed=True),
    "507_coronary_arteries_cm_nativ": Convention(0.7, _HEART, licensed=True),
    "509_coronary_arteries_cm_nativ_SKELETON": Convention(0.7, _HEART, licensed=True),
    "514_annulus_pulmonary": Convention((0.7802734, 0.7802734, 1.0), all_folds=True, licensed=True),
    "527_breasts": Convention(1.5),
    "552_ventricle_parts": Convention((0.4384766, 0.4345703, 1.0), _BRAIN),
    "570_ct_liver_segments": Convention((0.804688, 0.804688, 1.5), _LIVER),
    "576_mri_liver_segments": Convention((1.125, 1.1875, 3.0), _LIVER),
    "589_ct_mri_liver_lesions": Convention((0.8603516, 0.8574219, 1.0), _LIVER),
    "591_ct_liver_lesions": Convention(_FINE, _LIVER),
    "597_mri_body": Convention(1.5),
    "598_mri_body_6mm": Convention(6),
    "615_MAXIMUS": Convention((0.390625, 0.390625, 0.5000016), all_folds=True),
    "710_renal_arteries": Convention(1.5, labels=3, licensed=True),
    "713_annulus_proper": Convention(0.8, all_folds=True, licensed=True),
    "716_aorta_true_false_lumen": Convention(0.8, all_folds=True, licensed=True),
    "756_mri_vertebrae": Convention(1.5),
    "775_head_glands_cavities": Convention(_FINE, _SKULL),
    "776_headneck_bones_vessels": Convention(_FINE, _NECK),
    "777_head_muscles": Convention(_FINE, _SKULL),
    "789_kidney_cyst": Convention(1.5, ["kidney_left", "kidney_right", "liver", "spleen", "colon"], labels=2),
    "803_TotalSegmentator_vertebrae_inner": Convention(1.5, cleans=True),
    "855_TotalSegMRI_appendicular_bones": Convention(1.5, licensed=True),
    "856_TotalSegMRI_face": Convention(1.5, labels=1, licensed=True),
    "857_TotalSegMRI_thigh_shoulder": Convention(1.5, licensed=True),
    "913_lung_nodules": Convention(1.5, _LUNGS),
    "920_aortic_sinuses_cm_nativ": Convention(0.7, _HEART, licensed=True),
    "925_MRI_tissue_subset": Convention(1.5, licensed=True),
    "952_abdominal_muscles": Convention(_FINE, ["body_trunc"]),
}
#: Public data sets, on which others train under the same name.
PUBLIC = ("008_HepaticVessel", "113_ToothFairy3")
TASKS = {convention.task for convention in CONVENTIONS.values()} - {""}


def published_name(results: Results, folder: PurePosixPath) -> str | None:
    """The key of ``CONVENTIONS`` for the data set that the plans name, or else for the folder above the model."""
    plans, keys = results.json(folder / "plans.json"), {f"dataset{key}".lower(): key for key in CONVENTIONS}
    names = [isinstance(plans, dict) and plans.get("dataset_name"), (results.source.resolve() / folder).parent.name]
    bare = [re.sub(r"_\d+subj", "", str(name).lower()) for name in names]
    return next((keys[name] for name in bare if name in keys), None)


def find_parts(results: Results, configuration: str | None) -> list[PurePosixPath]:
    """The folders of a task's parts, in order, if ``configuration`` names that task or chooses nothing but its parts.

    ``total/3d_fullres`` names a task together with its parts' configuration.
    """
    task, _, ending = (configuration or "").lower().partition("/")
    task, ending = (task, ending) if task in TASKS else ("", configuration or "")
    names = {folder: published_name(results, folder) for folder in results.models(ending)}
    tasks = {CONVENTIONS[name].task if name else "" for name in names.values()}
    if not task and len(set(names.values())) > 1:
        if len(tasks) > 1 and (among := sorted(tasks - {""})):
            raise VoxmixError(
                f"{results.source}: holds {len(names)} models. Pass --configuration {' or '.join(among)} to merge "
                "TotalSegmentator's parts, or give the folder of one model."
            )
        task = tasks.pop()
    parts = []
    for wanted in (name for name, convention in CONVENTIONS.items() if task and convention.task == task):
        folders = [folder for folder, name in names.items() if name == wanted]
        if not folders:
            raise VoxmixError(
                f"{results.source}: lacks Dataset{wanted}, a part of TotalSegmentator's {task}. "
                "Put its folder beside the others, or give the folder of one part."
            )
        if len(folders) > 1:
            raise VoxmixError(
                f"{results.source}: holds Dataset{wanted} as {some(folder.name for folder in folders)}. "
                f"Choose with --configuration {task}/NAME."
            )
        parts += folders
    return parts
