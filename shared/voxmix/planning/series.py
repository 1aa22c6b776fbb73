"""Which DICOM series make up the scans that a model takes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..config.settings import Settings
from ..dataset.channels import SUV, Channel, grid_index
from ..errors import VoxmixError, some
from ..transforms.plan import Plan
from ..util.names import are_reordered, modality_of

if TYPE_CHECKING:
    from ..dicom.export import Export
    from ..dicom.joining import Joined


def dicom_cases(export: "Export", plan: Plan | None, settings: Settings) -> list["Joined"]:
    """An export's cases: the series that make the model's channels together, or else each series by itself."""
    from ..dicom.joining import Joined, Joiner

    channels = settings.channels or (plan.series if plan else ())
    if plan and not channels and (plan.in_channels > 1 or SUV in plan.units):
        named = zip(plan.channels, plan.units or [""] * plan.in_channels, strict=True)
        channels = ["PET" if unit == SUV else modality_of(name) or "MR" for name, unit in named]
        if len(set(channels)) < len(channels):
            raise VoxmixError(
                f"the model's channels, {some(plan.channels, 10)}, do not say which DICOM series they are. "
                "Name those in order, as in --channels CT,PET or --channels 'T2=*t2*,ADC=*adc*'."
            )
    if not channels:
        if settings.grid:
            raise VoxmixError("--grid chooses among several channels, and the model has one. Leave it out.")
        return list(map(Joined.single, export.series.values()))
    if plan and settings.channels:
        _require_fitting(channels, plan)
    grid = grid_index(channels, settings.grid) if settings.grid else plan.grid if plan else 0
    return Joiner(export.series.values(), channels, grid).every_case()


def _require_fitting(channels: Sequence[str], plan: Plan) -> None:
    """Refuse another number of channels than the model's, or its own in another order."""
    given = [Channel.from_text(channel).name for channel in channels]
    trained = plan.channels
    if len(given) != len(trained) or are_reordered(given, trained):
        raise VoxmixError(
            f"--channels is {some(channels, 10)}, but the model takes {some(plan.channels, 10)}. "
            "Give as many, in that order."
        )


def trained_modalities(cases: Sequence["Joined"], plan: Plan) -> list[str]:
    """The modality of a model of one channel, if any of the cases has it."""
    present = {case.base.modality for case in cases}
    by_name, by_values = modality_of(plan.channels[0]), "PET" if plan.takes_suv[0] else None
    fitting = present & ({"PET"} if SUV in plan.units else {by_name, by_values})
    if plan.in_channels == 1 and len(fitting) > 1:
        raise VoxmixError(
            f"the model's channel is called {plan.channels[0]}, but its range would suit PET too, and the scans "
            "have both. Choose with --modality in prediction, or give scans of one modality."
        )
    return list(map(str, fitting)) if plan.in_channels == 1 else []
