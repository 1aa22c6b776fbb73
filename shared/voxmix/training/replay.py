"""Recording a step's kernels as CUDA graphs, and replaying them.

A small network's thousand kernels take Python many times longer to launch than a GPU takes to run them. A replay is one
launch, of the same kernels on the same addresses. It keeps its memory for the whole run.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from monai.engines import SupervisedTrainer
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..errors import root_cause
from ..nets.layers import is_as_built
from ..planning.memory import memory_limit, memory_of
from ..planning.recipe import Recipe
from ..util import ranks
from ..util.console import say
from .step import Muon, StepInferer, orthogonalised

#: The calls that come before a recording. In them cuDNN chooses its kernels, which it cannot do while being recorded.
_PLAIN_CALLS = 2
#: These and the recording take far longer than later steps, so timings leave them out.
WARM_UP_STEPS = _PLAIN_CALLS + 1
#: A step is replayed only if the memory holds so many: its own, the allocator's waste, and the validation's beside it.
_STEPS_OF_ROOM = 2.5


@contextmanager
def replayed(trainer: SupervisedTrainer, recipe: Recipe) -> Iterator[None]:
    """Within the block, the network's passes and Muon's iteration are replayed, where that is possible."""
    inferer, optimizer, network = trainer.inferer, trainer.optimizer, trainer.network
    is_ours = type(network).__module__.startswith("voxmix.") and is_as_built(network)
    if not (is_ours and isinstance(inferer, StepInferer) and _suits(trainer, recipe)):
        yield
        return
    inferer.replayed = ReplayedNetwork(network)
    if isinstance(optimizer, Muon):
        optimizer.orthogonalised = ReplayedFunction(orthogonalised)
    try:
        yield
    finally:
        inferer.replayed = None
        if isinstance(optimizer, Muon):
            optimizer.orthogonalised = orthogonalised


def _suits(trainer: SupervisedTrainer, recipe: Recipe) -> bool:
    settings, device = recipe.settings, trainer.state.device
    if device.type != "cuda" or not torch.version.cuda or ranks.count() > 1 or settings.checkpointing:
        return False
    needed = memory_of(trainer.network, recipe.plan, trainer.data_loader.dataset.patches_per_step, settings, "cuda")
    limit = memory_limit(settings, device)
    return bool(needed and limit and _STEPS_OF_ROOM * needed <= limit * 2**30)


class _Replay:
    """Decides when to record, and whether a call is like the recorded one."""

    def __init__(self) -> None:
        self._calls = 0
        self._recorded_for: Any = None
        self._pool: Any = None

    def _can_replay(self, state: Any, record: Callable[[], None], device: torch.device) -> bool:
        self._calls += 1
        if self._calls == _PLAIN_CALLS + 1:
            gc.collect()  # an earlier run's graph must not be freed in the middle of a recording
            with torch.cuda.device(device):
                self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
                try:
                    with torch.cuda.stream(torch.cuda.current_stream()):  # a failed recording would keep its own
                        record()
                    self._recorded_for = state
                except RuntimeError as error:
                    self._pool = None
                    self._graph(lambda: torch.zeros(1, device=device))  # the random numbers await a recording's end
                    cause = str(root_cause(error)).strip().partition("\n")[0]
                    say(f"warning: training goes on without a CUDA graph, which failed: {cause}")
        return state == self._recorded_for

    def _graph(self, work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        """The recording of ``work``, and the tensors that a replay will fill. Nothing is computed yet."""
        graph = torch.cuda.CUDAGraph()
        # The loader's thread goes on pinning memory meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            return graph, work()


class ReplayedFunction(_Replay):
    """Gives what ``function`` gives for a list of tensors, without gradients. The next call overwrites the results."""

    def __init__(self, function: Callable[[Sequence[Tensor]], list[Tensor]]) -> None:
        super().__init__()
        self.function = function

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        def record() -> None:
            self._inputs = [tensor.clone() for tensor in tensors]
            self._work, self._outputs = self._graph(lambda: self.function(self._inputs))

        if not self._can_replay([tensor.shape for tensor in tensors], record, tensors[0].device):
            return self.function(tensors)
        torch._foreach_copy_(self._inputs, list(tensors))
        self._work.replay()
        return self._outputs


class ReplayedNetwork(_Replay):
    """Gives a network's outputs and, in the backward pass, its gradients. Call it once between two backward passes.

    If a handler has since frozen a layer or added a hook, or if gradients accumulate, the network runs as it is.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self._layers, self._parameters = network, [*network.modules()], [*network.parameters()]

    def __call__(self, image: Tensor) -> Any:
        is_hooked = any(
            layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks for layer in self._layers
        )
        accumulates = any(weight.grad is not None for weight in self._parameters)
        if is_hooked or accumulates or not torch.is_grad_enabled():
            return self.network(image)
        state = (
            (image.shape, image.dtype, torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")),
            [layer.training for layer in self._layers],
            [(weight.requires_grad, weight.data_ptr()) for weight in self._parameters],
        )
        if not self._can_replay(state, lambda: self._record(image), image.device):
            return self.network(image)
        return tree_unflatten(_Passes.apply(self, image, *self._trained), self._form)

    def _record(self, image: Tensor) -> None:
        self._image, self._trained = image.clone(), [weight for weight in self._parameters if weight.requires_grad]
        with torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False):
            self._forwards, outputs = self._graph(lambda: self.network(self._image))
        heads, self._form = tree_flatten(outputs)
        self._heads, self._of_heads = [head.detach() for head in heads], [torch.empty_like(head) for head in heads]
        with torch.autocast("cuda", enabled=False):
            self._backwards, self._of_weights = self._graph(
                lambda: torch.autograd.grad(heads, self._trained, self._of_heads, allow_unused=True)
            )

    def forwards(self, image: Tensor) -> tuple[Tensor, ...]:
        self._image.copy_(image)
        self._forwards.replay()
        return tuple(head.clone() for head in self._heads)

    def backwards(self, of_heads: Sequence[Tensor]) -> list[Tensor | None]:
        torch._foreach_copy_(self._of_heads, list(of_heads))
        self._backwards.replay()
        return [gradient if gradient is None else gradient.detach() for gradient in self._of_weights]


class _Passes(torch.autograd.Function):
    """The whole network as one operation on the image and the weights."""

    @staticmethod
    def forward(ctx: Any, replay: ReplayedNetwork, image: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.replay = replay
        return replay.forwards(image)

    @staticmethod
    def backward(ctx: Any, *of_heads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.replay.backwards(of_heads)
