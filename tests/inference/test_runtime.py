"""OpenVINO and lower precision, against torch in float32."""

import os
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import voxmix
from helpers import ROOT, evaluate, load, predict, python
from voxmix.errors import VoxmixError
from voxmix.inference import runtime
from voxmix.inference.runtime import Runtime
from voxmix.inference.windows import SlidingWindows
from voxmix.nets import BaselineUNet, MixerUNet, PlannedUNet
from voxmix.nets.hardware import has_bfloat16
from voxmix.nets.published import MedNeXt, SegResNet
from voxmix.nets.unets.compact import CompactUNet

openvino = pytest.mark.skipif(not runtime.openvino_version(), reason="needs the extra openvino")
bfloat16 = pytest.mark.skipif(not has_bfloat16(), reason="needs a processor with bfloat16")
vnni = pytest.mark.skipif(not torch.cpu._is_vnni_supported(), reason="needs a processor with VNNI")

LEVELS = {"strides": [[1, 1, 1], [1, 2, 2]], "kernels": [[1, 3, 3], [3, 3, 3]]}
FLAT = LEVELS | {"kernels": [[1, 3, 3]] * 2}
CHANNELS = {"in_channels": 2, "out_channels": 3}
MIXER = {"embed_width": 12, "width": 12, "heads": 2, "stages": 2, "token_size": (1, 2, 2), "patch_size": (9, 30, 21)}
NETWORKS = {
    "planned, wide enough for Winograd": lambda: PlannedUNet(**CHANNELS, **LEVELS | {"kernels": [[3, 3, 3]] * 2}),
    "residual": lambda: PlannedUNet(**CHANNELS, **LEVELS, width=4, residual=True),
    "compact": lambda: CompactUNet(**CHANNELS, **LEVELS, width=4),
    "compact 2D": lambda: CompactUNet(**CHANNELS, **FLAT, width=4),
    "compact, of one channel": lambda: CompactUNet(in_channels=1, **LEVELS, width=4),
    "compact 2D, of one channel": lambda: CompactUNet(in_channels=1, **FLAT, width=4),
    "attention, of one channel": lambda: MixerUNet(in_channels=1, **MIXER),
    "baseline": lambda: BaselineUNet(**CHANNELS, width=4, stages=3),
    "attention": lambda: MixerUNet(**CHANNELS, **MIXER),
    "attention by slice": lambda: MixerUNet(**CHANNELS, **MIXER, **LEVELS, position="learned"),
    "conv": lambda: MixerUNet(**CHANNELS, **MIXER, depth=1, mixer="conv", position="none", norm=False),
    "max_pool": lambda: MixerUNet(**CHANNELS, **MIXER, depth=1, mixer="max_pool", position="sinusoid"),
    "avg_pool": lambda: MixerUNet(**CHANNELS, **MIXER, depth=1, mixer="avg_pool", position="none"),
    "mednext": lambda: MedNeXt(**CHANNELS, width=2, depth=1),
    "segresnet": lambda: SegResNet(**CHANNELS, width=2, depth=1, patch_size=(1, 32, 32)),
}


def disturbed(name, seed=0):
    """With no bias, scale or statistic at the value that would hide a mistake."""
    torch.manual_seed(seed)
    network = NETWORKS[name]().eval()
    for tensor in network.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim <= 2:
            tensor += 0.2 * torch.rand_like(tensor) - 0.1
    return network


@torch.no_grad()
def through(way, network, image):
    with way.running(network, image, image.shape[2:], len(image)) as forward:
        return forward(image)


@pytest.fixture
def image():
    return torch.randn(2, 2, 9, 30, 21, generator=torch.Generator().manual_seed(1))


@openvino
@pytest.mark.parametrize("name", NETWORKS)
def test_openvino_gives_torch_s_logits(name, image):
    network, way = disturbed(name), Runtime("openvino", "float32")
    image = image[:, :1] if "one channel" in name else image
    found = through(way, network, image)
    assert way.used == ("openvino", "float32") and "forward" not in vars(network)
    torch.testing.assert_close(found, through(Runtime(), network, image), atol=1e-3, rtol=0)


@openvino
def test_a_hook_on_the_network_is_called_round_openvino(image):
    network, way = disturbed("compact"), Runtime("openvino", "float32")
    network.register_forward_hook(lambda _, inputs, logits: -logits)
    torch.testing.assert_close(through(way, network, image), through(Runtime(), network, image), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "precision", "bound"),
    [
        pytest.param("torch", "bfloat16", 0.02, marks=bfloat16),
        pytest.param("openvino", "bfloat16", 0.02, marks=[openvino, bfloat16]),
        pytest.param("openvino", "int8", 0.08, marks=[openvino, vnni]),
    ],
)
def test_lower_precision_rounds_and_no_more(name, precision, bound, image):
    network = disturbed("planned, wide enough for Winograd")
    plain, found = (through(way, network, image[:1]) for way in (Runtime(), Runtime(name, precision)))
    assert found.dtype == torch.float32
    assert bound / 20 < (found - plain).std() / plain.std() < bound


@openvino
def test_the_cache_is_used_and_never_gives_another_model(image, tmp_path, monkeypatch):
    from voxmix.inference import openvino_model as compiled

    def check(network, scans=image):
        found = through(Runtime("openvino", "float32", cache_dir=tmp_path), network, scans)
        torch.testing.assert_close(found, through(Runtime(), network, scans), atol=1e-4, rtol=0)
        return sorted((tmp_path / "compiled").iterdir(), key=lambda path: path.stat().st_mtime_ns)

    (first,) = check(network := disturbed("compact"))
    with monkeypatch.context() as patch:
        patch.setattr(compiled.ov.Core, "compile_model", None)
        assert check(network) == [first]
    weights = network.head.weight.detach().numpy().tobytes()
    assert weights in first.read_bytes()
    first.write_bytes(first.read_bytes().replace(weights, bytes(len(weights))))
    assert len(check(network)) == 1
    assert len(check(disturbed("compact", seed=1))) == 2
    assert len(check(network, image[..., :16])) == 3
    network.encoder[0][2] = nn.LeakyReLU(0.3)  # the same weights
    assert len(check(network)) == 4
    monkeypatch.setattr(compiled.ov, "__version__", "later")
    monkeypatch.setattr(compiled, "CACHE_BYTES", 2.5 * max(path.stat().st_size for path in tmp_path.glob("compiled/*")))
    last = check(network)
    assert len(last) == 2 and len({path.name[:32] for path in last}) == 2


@openvino
def test_new_weights_count_and_a_cache_that_cannot_be_written_does_no_harm(image, tmp_path):
    (tmp_path / "file").touch()
    network, way = disturbed("compact"), Runtime("openvino", "float32", cache_dir=tmp_path / "file")
    through(way, network, image)
    network.load_state_dict(disturbed("compact", seed=1).state_dict())
    torch.testing.assert_close(through(way, network, image), through(Runtime(), network, image), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("installed", "short", "unet", "mixer"),
    [
        ("2026.5", True, ("openvino", "bfloat16"), ("openvino", "bfloat16")),
        ("2026.5", False, ("openvino", "float32"), runtime.PLAIN),
        (None, True, ("torch", "bfloat16"), runtime.PLAIN),
        (None, False, runtime.PLAIN, runtime.PLAIN),
    ],
)
def test_auto_takes_what_the_machine_has_where_it_pays(installed, short, unet, mixer, monkeypatch):
    monkeypatch.setattr(runtime, "openvino_version", lambda: installed)
    monkeypatch.setattr(runtime, "has_bfloat16", lambda: short)
    choose, network, large = Runtime("auto", "auto").choose, disturbed("residual"), 10**9
    assert choose(network, large) == unet and choose(disturbed("attention"), large) == mixer
    assert choose(network, 1000) == choose(nn.Conv3d(64, 64, 3), large) == runtime.PLAIN
    network.heads[0].register_forward_hook(lambda *_: None)
    assert choose(network, large) == runtime.PLAIN


@openvino
def test_an_unknown_operation_is_refused_by_name_or_left_to_torch(image, monkeypatch):
    monkeypatch.setattr(runtime, "LEAST_WORK", 0)
    network, way = disturbed("compact"), Runtime("auto", "float32")
    network.encoder[0][2] = nn.Softplus()
    with pytest.raises(VoxmixError, match=r"uses softplus.*--runtime torch"):
        through(Runtime("openvino"), network, image)
    assert torch.equal(through(way, network, image), through(Runtime(), network, image))


def test_what_the_machine_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(runtime, "openvino_version", lambda: None)
    monkeypatch.setattr(runtime, "has_bfloat16", lambda: False)
    for way, device, message in [
        (("openvino", "auto"), "cpu", r"voxmix\[openvino\]"),
        (("auto", "int8"), "cpu", r"voxmix\[openvino\]"),
        (("auto", "bfloat16"), "cpu", "no instructions for bfloat16"),
        (("auto", "bfloat16"), "cuda", "for a CPU"),
    ]:
        with pytest.raises(VoxmixError, match=message):
            Runtime(*way, device)


def test_large_windows_overlap_by_a_share_of_the_patch():
    windows = SlidingWindows([8, 8, 8], overlap=0.5, window_scale=3)
    assert [windows.passes((8, 8, side)) for side in (24, 25, 44, 45)] == [1, 2, 2, 3]


@openvino
@pytest.mark.slow
def test_an_earlier_release_s_bundle_and_its_ensemble_take_the_settings(data, tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(ROOT / "tests" / "released" / "stored_0_3.tar.xz", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    old, scan, out = tmp_path / "trained", data / "imagesTr" / "smith0.nii.gz", tmp_path / "out"
    predict(old, scan, out, runtime="openvino", precision="float32", ensemble=[old])
    assert capsys.readouterr().err.count("runs in OpenVINO with float32") == 2
    np.testing.assert_array_equal(load(out / scan.name), load(tmp_path / "masks" / scan.name))
    found = voxmix.load(old, runtime="openvino", precision="float32").predict(scan)
    assert "OpenVINO" in capsys.readouterr().err
    np.testing.assert_array_equal(found.mask, load(out / scan.name))


@openvino
@pytest.mark.slow
def test_installing_the_extra_renews_masks_and_changes_no_score(trained, data, tmp_path, monkeypatch, capsys):
    def is_kept(**settings):
        capsys.readouterr()
        predict(trained, data / "imagesTr" / "smith0.nii.gz", tmp_path / "out", **settings)
        return "already have" in capsys.readouterr().err

    monkeypatch.setattr(runtime, "LEAST_WORK", 0)
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "openvino_version", lambda: None)
        assert [is_kept(runtime="torch"), is_kept(), is_kept()] == [False, False, True]
    assert [is_kept(), is_kept(), is_kept(precision="float32")] == [False, True, False]
    evaluate(trained, data, tmp_path / "plain")
    assert "The network runs in" not in capsys.readouterr().err
    evaluate(trained, data, tmp_path / "fast", runtime="openvino")
    assert "runtime openvino and precision float32" in (tmp_path / "fast" / "report.html").read_text()


COMMAND = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto", "urllib.Request"):
        print("network:", event)
        raise RuntimeError(event)
sys.addaudithook(refuse)
from voxmix.cli import main
assert main(sys.argv[1:]) == 0
print(sorted({"openvino", "openvino_telemetry"} & {*sys.modules}))
"""


@openvino
@pytest.mark.slow
def test_the_command_reports_to_nobody(trained, data, tmp_path):
    (home := tmp_path / "home").mkdir()
    words = ["predict", trained, data / "imagesTr" / "smith0.nii.gz", tmp_path / "out", "--runtime", "openvino"]
    environment = {name: value for name, value in os.environ.items() if name != "CI"} | {"HOME": str(home)}
    environment["MPLCONFIGDIR"] = str(tmp_path / "matplotlib")  # MONAI imports it, and it caches its fonts
    done = python("-c", COMMAND, *words, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "['openvino']\n" and not list(home.iterdir())
