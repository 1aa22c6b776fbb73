"""Under torchrun: hand a checkpoint from the first rank to all, and save by what multiple of it each has grown."""

import resource
import sys
from collections import Counter
from pathlib import Path

import torch

from voxmix.util import ranks


def checkpoint():
    torch.manual_seed(0)
    network = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(25)), torch.nn.BatchNorm1d(2))
    odd = [torch.arange(6).view(2, 3).t(), torch.tensor(3.0), torch.tensor([True, False]), torch.empty(0)]
    return {"network": network.state_dict(), "odd": {0: odd}, "plain": [7, None, "text", Counter([2, 2])]}


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


ranks.join_ranks()
assert ranks.from_first(None) is None
state = checkpoint() if ranks.rank() == 0 else None
before = peak()
state = ranks.from_first(state)
Path(sys.argv[1], f"growth{ranks.rank()}").write_text(str((peak() - before) / (25 * 4 * 1024**2)))
expected = checkpoint()
assert state.pop("plain") == expected.pop("plain") and state["network"]._metadata == expected["network"]._metadata
torch.testing.assert_close(state, expected, rtol=0, atol=0)
ranks.leave_ranks()
