"""An arm's config, built as far as its network without any memory: to check it, count it, and match its size."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from ..bundle.cohort import Cohort, Items
from ..bundle.guard import check_config, find_target, settings_in_use
from ..bundle.initial_weights import ablated
from ..bundle.launch import open_workflow
from ..bundle.settings import Settings
from ..data.patches import PatchLoader
from ..data.plan import Plan
from ..errors import VoxmixError, root_cause, user_error
from ..nets.cost import count_parameters, solve_widths
from ..nets.mixer_unet import per_stage
from ..settings.parsing import literal
from ..settings.source import part, references
from ..train.prior import output_biases

#: The largest gap in parameters between a matched arm and the baseline.
MATCH = 0.02


def with_channels(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Give the user's own network the plan's ``in_channels`` and ``out_channels``, if it takes them and lacks them."""
    network = changes.get("network_def")
    if not (isinstance(network, dict) and isinstance(name := network.get("_target_"), str)):
        return dict(changes)
    taken = inspect.signature(find_target(name, "network#")).parameters.keys() & {"in_channels", "out_channels"}
    return {**changes, "network_def": {name: f"$@plan.{name}" for name in sorted(taken)} | network}


class Blueprint:
    """What training ``bundle`` with ``changes`` on ``data`` would build.

    ``cases`` spares reading the data again. ``warn_of`` are the settings that get a warning if they have no effect.
    """

    def __init__(
        self, bundle: str, changes: Mapping[str, Any], cases: Cohort, data: Items, warn_of: Collection[str] = ()
    ) -> None:
        own = {"cases": cases, "train#dataset#data": literal(list(data))}
        self.workflow = open_workflow("training", bundle, (), {**changes, **own})
        self.workflow.initialize()
        check_config("training", self.settings, expected=self.settings.given.keys() - {*warn_of})

    def get(self, name: str, device: str = "meta", **options: Any) -> Any:
        try:
            with torch.device(device):
                return self.workflow.parser.get_parsed_content(name, **options)
        except Exception as error:
            cause = root_cause(error)
            raise user_error(error) or VoxmixError(f"its {name} fails with {type(cause).__name__}: {cause}") from error

    @property
    def settings(self) -> Settings:
        return self.get("settings")

    @property
    def steps(self) -> int:
        whole = self.get("train#trainer#max_epochs") * self.get("train#trainer#epoch_length")
        handlers = part(self.settings.config.written, "train#handlers")
        limits = [
            self.get(f"train#handlers#{at}#max_steps") for at, one in enumerate(handlers) if part(one, "max_steps")
        ]
        return min(filter(None, [whole, *limits]))

    @property
    def batch_size(self) -> int:
        patches = PatchLoader.around(self.get("train#dataloader", "cpu")).dataset  # MONAI's draws a real seed
        return patches.patches_per_step // (self.settings.slices or 1)

    @property
    def takes_rate(self) -> bool:
        return "learning_rate" in settings_in_use(self.settings.config.written)

    @property
    def plan(self) -> Plan:
        return self.workflow.parser.get_parsed_content("plan")

    @cached_property
    def parameters(self) -> int:
        return self._count(self.get("network_def"))

    def _count(self, network: torch.nn.Module) -> int:
        return count_parameters(ablated(network, self.settings.ablate, self.plan))

    def check(self) -> None:
        """Refuse a network that cannot learn, or cannot start as the other arms do."""
        if not self.parameters:
            raise VoxmixError("its network has no parameters to train. Check its _target_.")
        if self.plan.region_order:
            raise VoxmixError("the labels are regions, and a study compares organs. Name each value in dataset.json.")
        if self.plan.regions:
            raise VoxmixError(f"{self.settings.task} predicts regions, and a study compares labels. Leave task out.")
        if self.settings.background_logit and not output_biases(self.get("network_def"), self.plan.out_channels):
            raise VoxmixError(
                f"its network has no output layer with {self.plan.out_channels} biases, one a class. Check its "
                "number of outputs, or set background_logit: 0 under 'train' so that all arms start alike."
            )

    def matched(self, target: int, strict: bool = True) -> dict[str, Any]:
        """The change of width that brings the network within ``MATCH`` of ``target`` parameters; none if it is.

        Unless ``strict``, the nearest widths will do.
        """
        if abs(self.parameters / target - 1) <= MATCH:
            return {}
        component = self.workflow.parser.ref_resolver.get_item("network_def")
        arguments = component.get_config()
        if "width" not in arguments:
            raise VoxmixError("its network is given no 'width' to solve. Give it one, or set match_parameters: false.")
        ours = "architecture" in references(self.workflow.parser["network_def#width"])
        if ours and "stages" not in arguments:
            raise VoxmixError("a published network's width is not solved for. Set it, and match_parameters: false.")
        single = not ours and isinstance(arguments["width"], int)
        stages = arguments["stages"] if ours else 1 if single else len(arguments["width"])
        # A mixer of the user's own may split its channels among the heads too.
        split = ours and "heads" in arguments and (arguments["mixer"] == "attention" or callable(arguments["mixer"]))
        multiples = per_stage("heads", arguments["heads"], stages) if split else [1] * stages

        def parameters(widths: Sequence[int]) -> int:
            with torch.device("meta"):
                network = component.instantiate(width=widths[0] if single else list(widths))
            return self._count(network)

        fitted = ours and self.settings.preset == "auto" and isinstance(arguments["width"], list)
        widths = solve_widths(parameters, target, multiples, arguments["width"] if fitted else ())
        for stage in reversed(range(stages - 1)):  # each earlier stage holds fewer parameters, so its steps are finer
            if abs(parameters(widths) / target - 1) > MATCH:
                nearby = range(widths[stage] - 4 * multiples[stage], widths[stage] + 5 * multiples[stage])
                trials = [[*widths[:stage], n, *widths[stage + 1 :]] for n in nearby[:: multiples[stage]] if n > 0]
                widths = min(trials, key=lambda trial: abs(parameters(trial) - target))
        if abs(gap := parameters(widths) / target - 1) > MATCH and strict:
            raise VoxmixError(
                f"no widths bring it within {MATCH:.0%} of the baseline's {target:,} parameters; {widths} is "
                f"{gap:+.1%} off. Change its depth or heads, or set match_parameters: false."
            )
        return {"width": widths} if ours else {"network_def#width": widths[0] if single else widths}
