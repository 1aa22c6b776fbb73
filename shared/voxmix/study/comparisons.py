"""Which arms of a study are compared. Each pair is an arm and the one that it is measured against."""

from collections.abc import Mapping, Sequence

from .arms import Arm
from .entries import Entry


def ablation_pairs(arms: Mapping[str, Arm]) -> list[tuple[str, str]]:
    return [(arm, whole) for arm in arms for whole in arms if arms[arm].ablates(arms[whole])]


def compared_pairs(
    arms: Mapping[str, Arm], baseline: str, pretrained: Sequence[Mapping[str, str]], asked: Entry | None
) -> list[tuple[str, str]]:
    """Each arm against the baseline, each ablation against its whole network, and the pairs that are ``asked`` for.

    ``pretrained`` has, for each pretraining, the name that each of its arms has when it starts from it.
    """
    ablations = ablation_pairs(arms)
    pairs = [(arm, baseline) for arm in arms if arm != baseline and (baseline, arm) not in ablations] + ablations
    for item in asked.items() if asked else ():
        pair = item.choices("arm", [*arms, *(name for names in pretrained for name in names.values())])
        if len(set(pair)) != 2 or len(pair) != 2:
            raise item.error("each comparison needs two different arms, as in compare: [[a, b], [c, d]].")
        if (pair[1], pair[0]) not in ablations:
            pairs = [other for other in pairs if set(other) != set(pair)] + [(pair[0], pair[1])]
    # Each pair is compared again after each pretraining, and each pretrained arm with itself from scratch.
    pairs += [(names[a], names[b]) for names in pretrained for a, b in pairs if a in names and b in names]
    pairs += [(name, arm) for names in pretrained for arm, name in names.items()]
    return [pair for pair in pairs if pair[::-1] not in pairs[: pairs.index(pair)]]
