"""Running a network in OpenVINO: its graphs, compiled and cached."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import VoxmixError
from ..nets.hardware import has_bfloat16
from ..util.files import atomic, clear_partial, digest, file_digest
from .openvino_graph import Graph, ov  # OpenVINO, without its reports to Google

CACHE_FORMAT, CACHE_BYTES = 1, 4 * 2**30
#: How many window shapes of a network stay compiled in the memory.
SHAPES = 2


class Compiled:
    """Gives what ``network`` gives in evaluation mode, up to rounding. It compiles each shape when it first comes.

    Windows go through one by one, so a window's result does not depend on the others in its batch.
    """

    def __init__(self, network: nn.Module, precision: str, cache: Path | None = None) -> None:
        self.network, self.precision, self.cache = network, precision, cache
        self._requests: dict[tuple[int, ...], tuple[Any, Any]] = {}

    def __call__(self, windows: Tensor) -> Tensor:
        request = self.prepare(windows.shape[1:])
        logits = np.empty((len(windows), *request.get_compiled_model().output().shape), np.float32)
        for window, result in zip(windows.detach().float().contiguous().numpy(), logits, strict=True):
            request.set_output_tensor(ov.Tensor(result, shared_memory=True))
            request.infer(window[None], share_inputs=True, share_outputs=True)
        return torch.from_numpy(logits[:, 0])

    def prepare(self, shape: Sequence[int]) -> Any:
        """OpenVINO's request for one window of (channels, d, h, w)."""
        key = tuple(shape)
        if (entry := self._requests.pop(key, None)) is None:
            compiled, source = self._compile(key)
            entry = compiled.create_infer_request(), source
        self._requests = dict([*self._requests.items(), (key, entry)][-SHAPES:])
        return entry[0]

    def rest(self) -> None:
        """Give back the memory of the layers' results, which the next step or an ensemble's next member needs."""
        for request, _ in self._requests.values():
            request.get_compiled_model().release_memory()

    def _compile(self, shape: Sequence[int]) -> tuple[Any, Any]:
        """The compiled model, and what holds its weights."""
        graph, core = Graph(self.network, (1, *shape), self.precision), _core()
        options = {
            "INFERENCE_PRECISION_HINT": "bf16" if self.precision != "float32" and has_bfloat16() else "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # or several commands would crowd onto the same cores
        }
        if self.cache is None:
            return core.compile_model(graph.model, "CPU", options), graph
        processor = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
        key = digest(CACHE_FORMAT, graph.key, options, ov.__version__, processor)
        for path in self.cache.glob(f"{key}-*.blob"):
            with suppress(OSError, VoxmixError, RuntimeError):  # another process may remove it at any time
                if path.stem == f"{key}-{file_digest(path)}":  # OpenVINO would not notice damaged weights
                    os.utime(path)
                    blob = ov.Tensor(np.memmap(path, mode="c"), shared_memory=True)
                    return core.import_model(blob, "CPU", options), blob
                path.unlink()
        compiled = core.compile_model(graph.model, "CPU", options)
        with suppress(OSError, VoxmixError):  # a full or read-only cache only costs time
            _store(compiled.export_model().getbuffer(), self.cache, key)
        return compiled, graph


@lru_cache
def _core() -> Any:
    return ov.Core()


def _store(blob: memoryview, folder: Path, key: str) -> None:
    """The file's name holds its hash. Those that were used longest ago make room for it."""
    clear_partial(folder)
    with atomic(folder / f"{key}-{hashlib.sha256(blob).hexdigest()}.blob") as temporary:
        temporary.write_bytes(blob)
    total = 0
    for path in sorted(folder.glob("[!.]*.blob"), key=lambda path: -path.stat().st_mtime):
        if (total := total + path.stat().st_size) > CACHE_BYTES:
            path.unlink()
