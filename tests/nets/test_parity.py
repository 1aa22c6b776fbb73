import csv

import numpy as np
import pytest
import torch

from voxmix.errors import VoxmixError
from voxmix.nets import MixerUNet, import_reference_weights

PARITY = {
    "transformer": {},
    "conv": {"mixer": "conv", "position": "none", "width": 6},
    "maxpool": {"mixer": "max_pool", "position": "none"},
    "avgpool": {"mixer": "avg_pool", "position": "none"},
    "nopos": {"position": "none"},
    "absolute": {"position": "learned"},
    "lnoff": {"norm": False},
    "transformer_reduced": {"width": 6},
    "transformer_padded": {},
}
FULL_SIZE = {
    "transformer": {},
    "conv": {"mixer": "conv", "width": 144},
    "maxpool": {"mixer": "max_pool"},
    "absolute": {"position": "learned"},
    "sinusoid": {"position": "reference_sinusoid"},
    "lnoff": {"norm": False},
    "transformer_l": {"width": 270},
    "conv_30m": {"mixer": "conv", "embed_width": 84, "width": 64},
}


def load(shared, name, **changes):
    arrays = np.load(shared / "reference" / "parity" / f"{name}.npz")
    image = torch.from_numpy(arrays["input_int8"]).float() / 4
    settings = {"embed_width": 8, "width": 8, "heads": 2, "drop_path": 0, **PARITY[name], **changes}
    state = {key.removeprefix("state/"): arrays[key] for key in arrays if key.startswith("state/")}
    return MixerUNet(patch_size=image.shape[2:], **settings), state, image, arrays


@pytest.mark.slow
@pytest.mark.parametrize("name", PARITY)
def test_both_heads_match_the_reference(shared, name):
    network, state, image, arrays = load(shared, name)
    import_reference_weights(network, {"state_dict": {f"module.{key}": value for key, value in state.items()}})
    with torch.no_grad():
        outputs = network.train()(image)
        torch.testing.assert_close(network.eval()(image), outputs[0])
    assert len(outputs) == 2
    for head, logits in enumerate(outputs):
        np.testing.assert_allclose(logits[..., ::3, ::5, ::5], arrays[f"output{head}"], atol=1e-3, rtol=0)
        np.testing.assert_allclose(logits.mean((0, 2, 3, 4)), arrays[f"output{head}_mean"].ravel(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("variant", FULL_SIZE)
def test_full_size_checkpoint_keys_import(shared, variant):
    with (shared / "reference" / "parity" / "checkpoint-keys.tsv").open() as stream:
        rows = [row for row in csv.DictReader(stream, delimiter="\t") if row["variant"] == variant]
    with torch.device("meta"):
        network = MixerUNet(**FULL_SIZE[variant])
        state = {row["key"]: torch.empty([int(side) for side in row["shape"].split("x")]) for row in rows}
    import_reference_weights(network, state)
    live = sum(state[row["key"]].numel() for row in rows if row["kind"] == "parameter")
    assert sum(parameter.numel() for parameter in network.parameters()) == live


@pytest.mark.parametrize(
    ("change", "message"),
    [({"position": "none"}, "unexpected"), ({"width": 16}, "another shape"), ({"mixer": "conv"}, "missing")],
)
def test_weights_of_another_variant_are_refused(shared, change, message):
    network, state, _, _ = load(shared, "transformer", **change)
    with pytest.raises(VoxmixError, match=message):
        import_reference_weights(network, state)
