import pytest
import torch

from helpers import evaluate, make_dataset, make_plan, record, train, weights
from voxmix.errors import VoxmixError
from voxmix.nets import BaselineUNet, MixerUNet
from voxmix.training.transfer import transfer_weights

SMALL = {"embed_width": 8, "width": 8, "heads": 2, "stages": 3, "token_size": (2, 2, 2), "patch_size": (32, 32, 32)}


def build(kind, plan, **changes):
    channels = {"in_channels": plan.in_channels, "out_channels": plan.out_channels}
    if kind == "unet":
        return BaselineUNet(**channels, width=4, stages=3).eval()
    return MixerUNet(**channels | SMALL | changes, mixer=kind).eval()


@pytest.mark.parametrize("kind", ["attention", "conv", "unet"])
def test_rows_move_by_name_and_the_stem_gains_a_channel(kind):
    old_plan = make_plan(label_names=["bladder", "rectum"])
    new_plan = make_plan(label_values=[1, 2, 3], label_names=["Rectum", "prostate", "bladder"], channels=["PET", "CT"])
    old, new = build(kind, old_plan), build(kind, new_plan)
    result = transfer_weights(new, old.state_dict(), old_plan, new_plan)
    image = torch.randn(1, 2, 16, 16, 16)
    torch.testing.assert_close(new(image)[:, [0, 3, 1]], old(image[:, 1:]), atol=1e-4, rtol=0)
    assert (result.kept_organs, result.new_organs) == (["Rectum", "bladder"], ["prostate"])
    heads, total = (sum(p.numel() for p in part.parameters()) for part in (new.heads, new))
    assert result.share == pytest.approx(1 - heads / 4 / total, abs=1e-4)


def test_channels_of_other_names_share_the_old_stem():
    old_plan, new_plan = make_plan(), make_plan(channels=["T2", "ADC"])
    old, new, image = build("conv", old_plan), build("conv", new_plan), torch.randn(1, 1, 8, 8, 8)
    transfer_weights(new, old.state_dict(), old_plan, new_plan)
    torch.testing.assert_close(new(image.repeat(1, 2, 1, 1, 1)), old(image), atol=1e-4, rtol=0)


@pytest.mark.parametrize("position", ["relative", "learned"])
@pytest.mark.parametrize("sides", [(32, 16), (16, 32)])
def test_another_patch_size_keeps_the_function_on_small_patches(position, sides):
    plan = make_plan()
    old, new = (build("attention", plan, position=position, patch_size=[side] * 3) for side in sides)
    assert transfer_weights(new, old.state_dict(), plan, plan).share == 1
    image = torch.randn(1, 1, 16, 16, 16)
    if position == "relative" or sides[0] > sides[1]:  # an enlarged learned table is smoothed
        torch.testing.assert_close(new(image), old(image), atol=1e-4, rtol=0)


@pytest.mark.parametrize("window", [4, 6])
def test_attention_within_slices_keeps_its_bias_and_is_refused_for_volumes(window):
    plan, flat = make_plan(), {"stages": 2, "token_size": (1, 2, 2), "patch_size": (1, 32, 32)}
    levels = {"strides": [[1, 1, 1], [1, 2, 2]], "kernels": [[1, 3, 3]] * 2}
    old, new = (build("attention", plan, **flat, **levels, window=side) for side in (4, window))
    assert transfer_weights(new, old.state_dict(), plan, plan).share == 1
    image = torch.randn(1, 1, 2, 8, 8)
    torch.testing.assert_close(new(image), old(image), atol=1e-5, rtol=0)
    with pytest.raises(VoxmixError, match="differ in shape"):
        transfer_weights(build("attention", plan, stages=2), old.state_dict(), plan, plan)


def test_a_prefix_does_not_hide_weights_and_a_gap_is_an_error():
    plan = make_plan()
    old, new = build("attention", plan), build("attention", plan)
    prefixed = {f"module.{name}": tensor for name, tensor in old.state_dict().items()}
    assert transfer_weights(new, prefixed, plan, plan).share == 1
    assert all(torch.equal(a, b) for a, b in zip(old.parameters(), new.parameters(), strict=True))
    del prefixed["module.encoder.1.down.conv.bias"]
    with pytest.raises(VoxmixError, match=r"lack part of this encoder.*encoder.1.down.conv.bias"):
        transfer_weights(new, prefixed, plan, plan)


def test_fine_tuning_inherits_the_architecture_and_can_freeze_the_encoder(trained, tmp_path, capsys):
    other = make_dataset(tmp_path / "other", 5, labels=("ball", "box"), first_seed=50)
    settings = {"pretrained": str(trained), "freeze_encoder": "true", "embed_width": None, "patch_size": [24, 24, 24]}
    tuned = train("conv", other, tmp_path / "run", **settings)
    assert "Organs carried over: ball. New: box." in capsys.readouterr().err
    before, after = weights(trained), weights(tuned)
    changed = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"decoder", "heads"}
    assert trained.parent.name not in (tuned / "configs" / "train.json").read_text()


def test_another_variant_s_weights_are_refused(trained, data, tmp_path):
    with pytest.raises(VoxmixError, match="is the variant conv, not conv_s"):
        train("conv_s", data, tmp_path, pretrained=str(trained))
    for change, message in (
        ({"width": 16}, "lack part of this encoder"),
        ({"depth": 1}, "parts that this one lacks"),
    ):
        with pytest.raises(VoxmixError, match=message):
            train("conv", data, tmp_path, pretrained=str(trained), **change)
    with pytest.raises(VoxmixError, match="has no trained weights"):
        train("conv", data, tmp_path, pretrained="conv")


def test_patients_of_the_pretraining_are_never_scored(trained, data, tmp_path):
    tuned = train("conv", data, tmp_path / "run", pretrained=str(trained), fold=1, keep_plan=True)
    assert (record(tuned)["data"]["held_out"], record(tuned)["plan"]) == (0, record(trained)["plan"])
    with pytest.raises(VoxmixError, match="trained on every patient"):
        evaluate(tuned, data, tmp_path / "scores")


@pytest.mark.slow
def test_another_mixer_with_the_same_keys_is_refused(data, tmp_path):
    source = train("pool_max", data, tmp_path / "source", mixer="avg_pool")
    assert "with its own mixer" in (source / "docs" / "README.md").read_text()
    with pytest.raises(VoxmixError, match="was trained with mixer avg_pool"):
        train("pool_max", data, tmp_path / "tuned", pretrained=str(source))
