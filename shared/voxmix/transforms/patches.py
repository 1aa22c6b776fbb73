"""An endless, repeatable stream of training patches."""

import copy
import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.transforms import Compose, MapTransform, Randomizable
from torch.utils.data import DataLoader, Dataset, DistributedSampler, RandomSampler, SequentialSampler, default_collate

from ..dataset.cases import Case
from ..errors import VoxmixError
from ..util import ranks
from ..util.console import say
from .batches import BatchMaker, Draft, obstacle
from .cache import Cache, Entry


class Source(NamedTuple):
    """A prepared scan to cut patches from, and which of the classes have been drawn in it."""

    name: str
    entry: Entry
    contoured: np.ndarray


class PatchDataset(Dataset):
    """Patch number ``n`` depends on ``seed`` and ``n`` alone, so workers, ranks and restarts cannot change it.

    Cases are drawn uniformly with replacement. The last ``foreground_share`` of every batch, rounded, is centred on
    an organ. Where that would round to none or all, each patch is with that probability. With ``exact_share`` nothing
    is rounded, and the share holds over the stream. ``keys`` are the arrays that a patch keeps of what ``transform``
    returns. If it returns several samples, as MONAI's crops can, all go into the batch.

    Attributes:
        sources: the cases, once they are prepared.
        pseudo_labelled: scans with the network's own masks. If there are any, every second patch is from them.
    """

    def __init__(
        self,
        data: Sequence[Mapping[str, Any]],
        cache: Cache,
        transform: Callable[[dict[str, Any]], Any],
        batch_size: int,
        foreground_share: float,
        seed: int,
        keys: Sequence[str] = ("image", "label"),
        exact_share: bool = False,
    ) -> None:
        self.data, self.cache, self.transform, self.batch_size, self.seed = data, cache, transform, batch_size, seed
        self.foreground_share, self.keys, self.exact_share = foreground_share, keys, exact_share
        self.sources: list[Source] = []
        self.pseudo_labelled: list[Source] = []

    def __len__(self) -> int:
        return len(self.data)

    def set_aside(self, names: Collection[str]) -> list[Mapping[str, Any]]:
        """Cut no patch from the cases of these names, and return their items."""
        aside = [item for item in self.data if Case.from_item(item).name in names]
        self.data, self.sources = [item for item in self.data if item not in aside], []
        return aside

    def prepare(self) -> None:
        """Fill the cache. Building the data set touches no file; reading from it needs this first."""
        if self.data and not self.sources:
            cases, plan = [Case.from_item(item) for item in self.data], self.cache.plan
            self.cache.fill(cases)
            for case in cases:
                contoured = np.ones(plan.class_count, bool)
                contoured[plan.classes(case.not_contoured(plan.labels))] = False
                self.sources.append(Source(case.name, self.cache.entry(case), contoured))

    def __getitem__(self, number: int) -> Any:
        item, about = self.source(number)
        patches = self.transform(item)

        def sample(patch: Mapping[str, Any]) -> dict[str, Any]:
            return {key: torch.from_numpy(np.ascontiguousarray(patch[key])) for key in self.keys} | about

        return list(map(sample, patches)) if isinstance(patches, list) else sample(patches)

    def source(self, number: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Seed the transforms for patch ``number``. Returns their input, and what the patch says about its case."""
        self.prepare()
        random = np.random.RandomState(np.random.PCG64([self.seed, number]))
        if not (self.sources or self.pseudo_labelled):
            raise VoxmixError("there are no cases to train on. Set dataset_dir, and run 'voxmix check' on it.")
        is_pseudo = sum(divmod(number, self.batch_size)) % 2 or not self.sources
        sources = self.pseudo_labelled if is_pseudo and self.pseudo_labelled else self.sources
        name, entry, contoured = sources[random.randint(len(sources))]
        for step in self.steps:
            if isinstance(step, Randomizable):
                step.set_random_state(state=random)
        case = entry.open()
        if self.steps and isinstance(self.steps[0], MapTransform | Compose):
            case |= _as_monai_expects(case, self.cache.plan.patch_size)
        about = {"case": name, "contoured": torch.from_numpy(contoured)}
        return case | {"foreground": self._on_an_organ(number, random)}, about

    @property
    def steps(self) -> Sequence[Any]:
        return self.transform.transforms if isinstance(self.transform, Compose) else [self.transform]

    @property
    def patches_per_step(self) -> int:
        croppers = (getattr(step, "cropper", step) for step in self.steps)
        return self.batch_size * math.prod(getattr(cropper, "num_samples", 1) for cropper in croppers)

    def _on_an_organ(self, number: int, random: np.random.RandomState) -> bool:
        share, size = self.foreground_share, self.batch_size
        if self.exact_share:
            return int((number + 1) * share) > int(number * share)
        uniform = round(size * (1 - share))
        return number % size >= uniform if 0 < uniform < size else random.rand() < share


def _as_monai_expects(case: Mapping[str, np.ndarray], patch_size: Sequence[int]) -> dict[str, np.ndarray]:
    """The whole image in float32 and the label with a channel axis, padded to be no smaller than a patch."""
    gaps = np.maximum(np.subtract(patch_size, case["label"].shape), 0)
    pads = [(0, 0), *((gap // 2, gap - gap // 2) for gap in gaps)]
    return {"image": np.pad(case["image"].astype(np.float32), pads), "label": np.pad(case["label"][None], pads)}


def _collate(samples: Sequence[Any]) -> dict[str, Any]:
    return default_collate(
        [patch for sample in samples for patch in (sample if isinstance(sample, list) else [sample])]
    )


class _Drafts(Dataset):
    """The patches of a :class:`PatchDataset` as drafts, which :meth:`collate` makes into a batch.

    Unless it is to ``finish`` the batch, it leaves that to the device.
    """

    def __init__(self, patches: PatchDataset, finish: bool) -> None:
        self.patches, self.maker, self.finish = patches, BatchMaker(patches.steps), finish

    def __getitem__(self, number: int) -> list[tuple[Draft, dict[str, Any]]]:
        item, about = self.patches.source(number)
        return [(draft, about) for draft in self.maker.draft(item)]

    def collate(self, samples: Sequence[Any]) -> dict[str, Any]:
        drafts, about = zip(*itertools.chain(*samples), strict=True)
        stacked = self.maker.stack(drafts)
        return default_collate(list(about)) | (self.maker.finish(stacked) if self.finish else {"stacked": stacked})


class PatchLoader:
    """Batches of a :class:`PatchDataset` from step ``start`` onwards. Each rank gets its own part of every batch.

    With a ``device``, patches are warped and augmented there, and a batch's image and label stay there.

    Attributes:
        waited: the seconds spent so far in waiting for the host's part of the batches.
    """

    def __init__(self, dataset: PatchDataset, num_workers: int = 0, device: str | torch.device | None = None) -> None:
        self.dataset, self.num_workers, self.start, self.waited = dataset, num_workers, 0, 0.0
        self.device = None if device is None else torch.device(device)
        if self.device and (cause := obstacle(dataset.steps, dataset.keys)):
            say(f"warning: {cause}, so the workers augment the patches in spite of augment_on_device.")
            self.device = None
        self._batches: Iterator[dict[str, Any]] | None = None
        self._stock: DataLoader | None = None

    @classmethod
    def around(cls, loader: Any) -> Any:
        """``loader``; but a stock one, which would ask for the same few patches in every epoch, is fed the stream."""
        if not (isinstance(loader, DataLoader) and isinstance(loader.dataset, PatchDataset)):
            return loader
        if not (loader.batch_size and type(loader.sampler) in (SequentialSampler, RandomSampler, DistributedSampler)):
            raise VoxmixError(
                "train#dataloader has a sampler, but the data set draws the cases. Give batch_size alone."
            )
        loader.dataset.batch_size = loader.batch_size * ranks.count()
        ours = cls(loader.dataset, loader.num_workers)
        ours._stock = loader
        return ours

    def __iter__(self) -> "PatchLoader":
        return self

    def __next__(self) -> dict[str, Any]:
        if self._batches is None:
            self.dataset.prepare()
            size = self.dataset.batch_size
            numbers = (range(step * size, (step + 1) * size) for step in itertools.count(self.start))
            self._batches = iter(self._loader(list(batch[ranks.rank() :: ranks.count()]) for batch in numbers))
        asked = time.perf_counter()
        batch = next(self._batches)
        self.waited += time.perf_counter() - asked
        if self.device:
            batch |= BatchMaker(self.dataset.steps).finish(batch.pop("stacked"), self.device)
        return batch

    def _loader(self, batches: Iterator[list[int]]) -> DataLoader:
        if self._stock is not None:
            loader = copy.copy(self._stock)
            vars(loader).update(batch_sampler=batches, worker_init_fn=partial(_start_worker, loader.worker_init_fn))
            return loader
        drafts = None if obstacle(self.dataset.steps, self.dataset.keys) else _Drafts(self.dataset, not self.device)
        return DataLoader(
            drafts or self.dataset,
            batch_sampler=batches,
            collate_fn=drafts.collate if drafts else _collate,
            num_workers=min(self.num_workers, ranks.cores()),
            pin_memory=torch.cuda.is_available(),
            worker_init_fn=partial(_start_worker, None),
            generator=torch.Generator(),
        )

    def restart(self, step: int = 0) -> None:
        """End the workers. The next batch will be that of ``step``."""
        self._batches, self.start = None, step


def _start_worker(first: Callable[[int], None] | None, worker: int) -> None:
    """Schedulers signal every process of a job. A worker heeds only its parent, so that the trainer can save first."""

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    if first:
        first(worker)
    for number in (signal.SIGINT, getattr(signal, "SIGUSR2", signal.SIGINT)):
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=wait, daemon=True).start()
