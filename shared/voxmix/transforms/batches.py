"""Making a batch of patches at once, on a CPU or a GPU. It equals the patches that the transforms make one by one.

Only cutting a block and drawing its random numbers is done for each patch, and a worker can do that.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from monai.transforms import apply_transform
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .augment import for_batches, stack_numbers
from .warp import Block, SamplePatchd, stack_blocks

#: A patch's block, and each augmentation's numbers for it, if it has drawn any.
Draft = tuple[Block, list[Sequence[Any] | None]]


def obstacle(steps: Sequence[Any], keys: Sequence[str]) -> str | None:
    """Why these steps cannot be done for a whole batch, if they cannot. Those before the sampler need not be."""
    if {*keys} != {"image", "label"}:
        return "a patch is not just an image and a label"
    if SamplePatchd not in (kinds := list(map(type, steps))):
        return "the patches are not cut by SamplePatchd"
    for step in steps[kinds.index(SamplePatchd) + 1 :]:
        if not for_batches(step):
            return f"{type(step).__name__} has no form for the device"
    return None


class BatchMaker:
    """Does the ``steps``, which have no :func:`obstacle`, in three parts: draft, stack and finish."""

    def __init__(self, steps: Sequence[Any]) -> None:
        at = list(map(type, steps)).index(SamplePatchd)
        self.before, self.sampler = steps[:at], steps[at]
        self.after = list(filter(None, map(for_batches, steps[at + 1 :])))

    def draft(self, item: Any) -> list[Draft]:
        """A case gives several patches if a transform before the sampler makes several samples of it."""
        for step in self.before:
            item = apply_transform(step, item)
        drafts = []
        for sample in item if isinstance(item, list) else [item]:
            block = self.sampler.draw(sample)
            shape = len(block.image), *self.sampler.patch_size.tolist()
            drafts.append((block, [step.draw(shape) for step in self.after]))
        return drafts

    def stack(self, drafts: Sequence[Draft]) -> dict[str, Any]:
        """The blocks, and for each augmentation that has drawn numbers, its place, its patches and those numbers."""
        blocks, by_patch = zip(*drafts, strict=True)
        changes = []
        for place, drawn in enumerate(zip(*by_patch, strict=True)):
            if rows := [row for row, numbers in enumerate(drawn) if numbers is not None]:
                changes.append([place, torch.tensor(rows), stack_numbers([drawn[row] for row in rows])])
        return {"blocks": stack_blocks(blocks, self.sampler.patch_size), "changes": changes}

    def finish(self, stacked: Mapping[str, Any], device: torch.device | None = None) -> dict[str, Tensor]:
        """The batch's ``image`` and ``label``. With a ``device`` the warp is linear, and nothing waits for it."""
        if device:
            stacked = tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), stacked)
        image, label = self.sampler.warp(**stacked["blocks"], linear=bool(device))
        batch = {"image": image, "label": label}
        for place, rows, numbers in stacked["changes"]:
            step = self.after[place]
            for key in step.changes:
                batch[key][rows] = step.change(batch[key][rows], *(batch[name][rows] for name in step.reads), *numbers)
        return batch
