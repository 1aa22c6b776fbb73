import monai.bundle
import numpy as np
import onnxruntime
import pytest
import torch
from monai.data import MetaTensor
from monai.fl.client import MonaiAlgo
from monai.fl.utils.exchange_object import ExchangeObject

from helpers import BUNDLES, TINY, blobs, load, predict, record, weights
from voxmix.bundle.launch import run_bundle


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["transformer", "posenc_learned", "posenc_sinusoid", "conv", "pool_max", "pool_avg", "unet"]
)
def test_load_torchscript_and_onnx_match_eager(name, data, tmp_path):
    run = tmp_path / "run"
    # Export time grows with the blocks. Shifted windows without a bias table are covered by posenc_sinusoid.
    size = {"depth": 1} if name in ("posenc_learned", "pool_max", "pool_avg") else {}
    run_bundle("training", name, data, run, preset="cpu", max_steps=3, patch_size=[16, 16, 24], fold="all", **size)
    network = monai.bundle.load("run", bundle_dir=tmp_path, device="cpu").eval()
    assert all(torch.equal(tensor, weights(run)[key]) for key, tensor in network.state_dict().items())

    files = {"config_file": str(run / "configs/inference.json"), "meta_file": str(run / "configs/metadata.json")}
    files |= {"ckpt_file": str(run / "models" / "model.pt")}
    monai.bundle.ckpt_export("network_def", filepath=str(run / "models" / "model.ts"), **files)
    monai.bundle.onnx_export("network_def", filepath=str(run / "models" / "model.onnx"), **files)
    scripted = torch.jit.load(run / "models" / "model.ts")
    session = onnxruntime.InferenceSession(run / "models" / "model.onnx", providers=["CPUExecutionProvider"])
    image, other_size = torch.randn(1, 1, 16, 16, 24), torch.randn(2, 1, 9, 30, 21)
    with torch.no_grad():
        (logits,) = session.run(None, {session.get_inputs()[0].name: image.numpy()})
        np.testing.assert_allclose(logits, network(image), atol=1e-3, rtol=0)
        torch.testing.assert_close(scripted(other_size), network(other_size), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cotr", "utnet"])
def test_a_published_network_exports_by_tracing(name, data, tmp_path):
    run_bundle("training", name, data, run := tmp_path / "run", preset="cpu", max_steps=1, fold="all")
    files = {"config_file": str(run / "configs/inference.json"), "bundle_root": str(run)}
    monai.bundle.ckpt_export("network_def", use_trace=True, **files)
    network = monai.bundle.load("run", bundle_dir=tmp_path, device="cpu").eval()
    image = torch.randn(1, 1, *record(run)["plan"]["patch_size"])
    torch.testing.assert_close(torch.jit.load(run / "models" / "model.ts")(image), network(image), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_the_parts_work_as_monai_deploy_uses_them(trained, data, tmp_path):
    """Without ``initialize``, and without the transforms that it drops by name."""
    parser = monai.bundle.ConfigParser()
    parser.read_config(trained / "configs" / "inference.json")
    item = {"image": MetaTensor(blobs(0)[0][None], affine=np.diag([1.5, 1.5, 2, 1]))}

    def apply(name, dropped, item):
        for step in parser.get_parsed_content(name).transforms:
            item = item if dropped in type(step).__name__ else step(item)
        return item

    item, network = apply("preprocessing", "LoadImage", item), parser.get_parsed_content("network").cpu().eval()
    network.load_state_dict(weights(trained))
    with torch.no_grad():
        item["pred"] = parser.get_parsed_content("inferer")(item["image"][None], network)[0]
    expected = load(predict(trained, data, tmp_path) / "smith0.nii.gz")
    np.testing.assert_array_equal(apply("postprocessing", "SaveImage", item)["pred"][0], expected)


@pytest.mark.slow
def test_the_ids_that_monai_label_overrides(data, tmp_path):
    items = [{key: str(data / f"{key}sTr" / f"smith{i}.nii.gz") for key in ("image", "label")} for i in range(4)]
    overrides = {"train#dataset#data": items[:3], "validate#dataset#data": items[3:], "train#trainer#max_epochs": 2}
    settings = TINY | {"steps_per_epoch": 2, "output_dir": str(tmp_path)}
    monai.bundle.run(config_file=str(BUNDLES / "conv" / "configs" / "train.json"), **settings, **overrides)
    assert (record(tmp_path)["steps"], record(tmp_path)["data"]["cases"], record(tmp_path)["data"]["validated"]) == (
        4,
        3,
        1,
    )
    assert "smith" not in (tmp_path / "configs" / "train.json").read_text()


@pytest.mark.slow
def test_monai_algo_rounds(data, tmp_path):
    settings = TINY | {"dataset_dir": str(data), "output_dir": str(tmp_path), "steps_per_epoch": 40}
    client = MonaiAlgo(
        str(BUNDLES / "conv"), send_weight_diff=False, train_kwargs=dict(settings), eval_kwargs=dict(settings)
    )
    client.initialize()
    shared = ExchangeObject(weights={name: tensor.clone() for name, tensor in client.get_weights().weights.items()})
    before = client.evaluate(shared).metrics["val_mean_dice"]
    for _ in range(2):
        client.train(shared)
        shared = client.get_weights()
        assert shared.statistics["num_executed_iterations"] == 40
    assert before < 0.3 < 0.6 < client.evaluate(shared).metrics["val_mean_dice"]
    client.finalize()
