"""Training a bundle's locator on its prepared cases, and keeping it only if it can be trusted."""

import math
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..dataset.survey import Survey
from ..inference.locating import locate, located_boxes, with_margin
from ..inference.windows import SlidingWindows
from ..nets.locator import Locator
from ..transforms.cache import Entry
from ..transforms.plan import Plan
from ..util.console import progress, say

MAX_CASES, MIN_STEPS, PATCH, BATCH = 60, 100, 32, 2
#: The organs' box is about this many cells long.
CELLS = 16
#: The share of a one-piece organ that the box must hold in every case that checks the locator; widening the search
#: follows the rest. Any other organ must lie wholly inside, since widening cannot reach a separate piece.
COVERED = 0.5


def _extent_mm(plan: Plan, surveys: Sequence[Survey]) -> np.ndarray:
    return plan.ordered(np.median([survey.extent for survey in surveys if survey.organs], axis=0))


def worth_locating(plan: Plan, surveys: Sequence[Survey]) -> bool:
    """Whether the organs of a typical case take at most half the windows of its scan, and that takes many."""
    if any(survey.ignored for survey in surveys):  # nothing could check that a box holds the organs
        return False
    size_mm = plan.ordered(np.median([np.multiply(survey.shape, survey.spacing) for survey in surveys], axis=0))
    organs, scan = (
        SlidingWindows(plan.patch_size).passes(np.ceil(mm / plan.spacing).astype(int).tolist())
        for mm in (_extent_mm(plan, surveys), size_mm)
    )
    return scan >= max(2 * organs, 16)


def train_locator(
    entries: Sequence[Entry],
    plan: Plan,
    surveys: Sequence[Survey],
    *,
    steps: int,
    seed: int,
    device: torch.device,
    seconds: float = math.inf,
) -> Locator | None:
    """Train on four fifths of up to ``MAX_CASES`` cases and check on the rest; ``None`` if that check fails."""
    started, random = time.monotonic(), np.random.default_rng(seed)
    entries = [entries[index] for index in random.permutation(len(entries))[:MAX_CASES]]
    checking, training = (
        (entries[::5], [entry for index, entry in enumerate(entries) if index % 5]) if entries[4:] else (entries,) * 2
    )
    torch.manual_seed(seed)
    cell_mm = max(float(np.prod(_extent_mm(plan, surveys))) ** (1 / 3) / CELLS, *plan.spacing)
    locator = Locator(plan.in_channels, len(plan.label_values), cell_mm).to(device)
    cases = [_coarse(locator, entry, plan) for entry in progress(training, "shrinking", leave=False)]
    optimizer = torch.optim.AdamW(locator.parameters(), betas=(0.9, 0.95), fused=True)
    for step in progress(range(steps), "locator", unit="step", leave=False):
        if (done := max(step / steps, (time.monotonic() - started) / seconds)) >= 1:
            break
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - done)
        locator.train(done < 0.7)  # two patches make noisy batch statistics, so it ends on those that it will use
        batch = torch.stack([_patch(cases[random.integers(len(cases))], plan, random, at == 0) for at in range(BATCH)])
        image, truth = batch.to(device).split([plan.in_channels, len(plan.label_values)], dim=1)
        logits = locator(image)
        chances = logits.sigmoid()
        dice = (2 * (chances * truth).sum((0, 2, 3, 4)) + 1) / ((chances + truth).sum((0, 2, 3, 4)) + 1)
        optimizer.zero_grad()
        (10 * F.binary_cross_entropy_with_logits(logits, truth) - dice.mean()).backward()
        optimizer.step()

    verdicts = [_covers(locator, entry, plan, device) for entry in checking]
    if False in verdicts or verdicts.count(True) < len(verdicts) / 2:
        say("note: the locator did not find the organs reliably, so prediction will search the whole body.")
        return None
    return locator.eval()


def _coarse(locator: Locator, entry: Entry, plan: Plan) -> Tensor:
    """A case in cells: its channels, and then whether each organ is in the cell."""
    arrays = entry.open()
    image = locator.shrink(torch.from_numpy(np.array(arrays["image"])), plan.spacing)
    organs = torch.zeros(plan.class_count, *image.shape[1:])
    voxels = np.nonzero(arrays["label"])
    cells = [at * n // side for at, n, side in zip(voxels, image.shape[1:], arrays["label"].shape, strict=True)]
    organs[torch.from_numpy(arrays["label"][voxels]).long(), *map(torch.from_numpy, cells)] = 1
    return torch.cat([image, organs[1:]])


def _patch(case: Tensor, plan: Plan, random: np.random.Generator, on_organ: bool) -> Tensor:
    """A patch near an organ or anywhere in the body, stretched, turned a little, and in another contrast."""
    marked = case[plan.in_channels :].amax(0) if on_organ else case[0] > case[0].min()
    size, places = np.array(case.shape[1:]), marked.nonzero().numpy()
    centre = random.choice(places) + random.uniform(-6, 6, 3) if len(places) else size / 2
    matrix = (np.eye(3) + random.uniform(-0.1, 0.1, (3, 3))) * PATCH
    theta = np.column_stack([matrix / size[:, None], (2 * centre + 1) / size - 1])[::-1, [2, 1, 0, 3]]
    grid = F.affine_grid(torch.from_numpy(theta.astype(np.float32))[None], [1, 1, PATCH, PATCH, PATCH], False)
    patch = F.grid_sample(case[None], grid, mode="nearest", align_corners=False)[0]
    patch[: plan.in_channels] *= random.uniform(0.85, 1.15)
    return patch


def _covers(locator: Locator, entry: Entry, plan: Plan, device: torch.device) -> bool | None:
    """Whether the boxes to search hold the case's organs; ``None`` if the locator is unsure, which is safe."""
    arrays = entry.open()
    cells = locate(locator, torch.from_numpy(np.array(arrays["image"])).to(device), plan)
    if not (boxes := located_boxes(cells, arrays["label"].shape, plan)):
        return None
    searched, positions = np.zeros(arrays["label"].shape, bool), arrays["positions"]
    for box in boxes:
        searched[with_margin(box, searched.shape, plan.spacing)] = True
    inside = searched[tuple(positions.T[1:])]
    shares = {plan.label_values[organ - 1]: inside[positions[:, 0] == organ].mean() for organ in set(positions[:, 0])}
    return all(share >= (COVERED if value in plan.single_piece else 1) for value, share in shares.items())
