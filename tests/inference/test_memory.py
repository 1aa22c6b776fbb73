"""Many classes in a large scan: keeping each voxel's likeliest, and leaving a GPU that is too small."""

import tracemalloc
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, Identityd
from scipy import ndimage

import voxmix
from helpers import NARROW, evaluate, load, make_plan, predict, save, train
from voxmix.image import top_k
from voxmix.image.volume import Volume
from voxmix.inference.ensemble import AverageEnsembled, Member
from voxmix.inference.postprocess import ToScanGridd, restore_mask
from voxmix.inference.predictor import Predictor
from voxmix.inference.search import Search
from voxmix.inference.windows import SlidingWindows, Tiles, with_findings
from voxmix.transforms.prepare import prepare_image


def many(organs, **changes):
    values = list(range(1, organs + 1))
    return make_plan(label_values=values, label_names=list(map(str, values)), **changes)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_the_top_classes_are_those_of_the_full_sum(seed):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    network = torch.nn.Conv3d(1, 12, 3, padding=1).requires_grad_(False)
    image = torch.randn(1, 1, *random.integers(3, 17, 3))  # some sides are shorter than the window
    inferer = SlidingWindows([4, 6, 8], random.choice([0, 0.5, 0.6]), [0, 2], batch_voxels=random.integers(1, 2000))
    full, (kept,) = inferer(image, network)[0], inferer.predict(image, network, top_k=True)[0]
    np.testing.assert_allclose(kept.probabilities, full.sort(0, descending=True).values[:4], atol=1e-6)
    np.testing.assert_allclose(kept.probabilities, np.take_along_axis(full.numpy(), kept.classes, 0), atol=1e-6)
    np.testing.assert_allclose(kept[:, :].sum(0), 1, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mirror_dims", [[], [1]])
def test_of_many_classes_only_one_window_holds_them_all(mirror_dims, monkeypatch):
    held, add = [], Tiles.add

    def watched(self, *arguments):
        add(self, *arguments)
        held.append(sum(total[0, 0].numel() for total, *_ in self.open.values() if total.shape[1] == 105))

    monkeypatch.setattr(Tiles, "add", watched)
    torch.manual_seed(0)
    logits, errors = 6 * torch.randn(1, 105, 18, 15, 17), torch.randn(105, 8, 8, 8)  # so that windows disagree
    inferer = SlidingWindows([8, 8, 8], mirror_dims=mirror_dims)
    full, kept = (inferer.predict(logits, lambda views: views + errors, spare)[0][0] for spare in (False, True))
    assert 0 < max(held) <= 8**3
    assert held[-1] == 0
    np.testing.assert_array_equal(kept.classes[0], full.argmax(0))
    np.testing.assert_allclose(kept.probabilities[0], full.amax(0), atol=1e-5)


def scene(organs, seed, shape):
    """A scan, its plan at another spacing, and smooth probabilities."""
    random = np.random.default_rng(seed)
    plan = many(organs, spacing=random.uniform(1, 2, 3))
    image, trace = prepare_image(Volume(np.ones((1, *shape), np.float32), np.diag([1.5, -1.5, 1.5, 1])), plan)
    logits = ndimage.gaussian_filter(random.normal(size=(organs + 1, *image.shape[1:])), (0, 4, 4, 4), mode="wrap")
    full = torch.from_numpy(3 * logits / logits.std()).float().softmax(0)
    kept = top_k.TopK.background(organs + 1, image.shape[1:])
    kept[:, :] = full
    return plan, trace, full.numpy(), kept


@pytest.mark.parametrize("seed", range(4))
def test_going_back_in_blocks_gives_the_mask_of_going_back_at_once(seed, monkeypatch):
    monkeypatch.setattr("voxmix.inference.postprocess.BLOCK", 7)
    plan, trace, full, kept = scene(11, seed, (20, 24, 17))
    found, at_once, of_all = (
        restore_mask(scores, trace, plan.label_values)[0].array for scores in (kept, kept[:, :], full)
    )
    assert len(np.unique(found)) > 6
    np.testing.assert_array_equal(found, at_once)
    assert np.mean(found != of_all) < 0.002  # where over four classes contend, as they often do in this noise


def test_going_back_holds_no_array_of_all_classes(monkeypatch):
    monkeypatch.setattr("voxmix.inference.postprocess.BLOCK", 9)
    plan, trace, full, kept = scene(60, 0, (24, 24, 24))
    tracemalloc.start()
    ToScanGridd(plan)({"pred": kept, "trace": trace})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < full.nbytes / 4


@pytest.mark.parametrize("spared", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_an_ensemble_averages_top_classes_across_grids(spared):
    (plan, trace, *ours), (_, _, *theirs) = (scene(11, seed, (20, 24, 17)) for seed in (0, 1))
    factors = [1, *np.divide(ours[0].shape[1:], theirs[0].shape[1:])]
    expected = (ours[0] + 2 * ndimage.zoom(theirs[0], factors, order=1, mode="nearest", grid_mode=True)) / 3
    scores, member = top_k.turned(theirs[spared[1]], "SAR", "LIA"), Mock(prepare=dict)
    pred = scores if spared[1] else torch.from_numpy(scores.copy())
    member.infer.return_value = {"pred": pred, "trace": Mock(axes="LIA")}
    ensemble = AverageEnsembled(Mock(organs=None), plan, "cpu", {})
    ensemble.members = [Member(member, plan, {})] * 2
    item = {"trace": trace, "scan": Volume(np.ones((1, 20, 24, 17), np.float32), trace.affine)}
    mean = ensemble(item | {"pred": ours[1] if spared[0] else torch.from_numpy(ours[0])})["pred"]
    assert np.mean(top_k.winners(mean)[0] != expected.argmax(0)) <= (0.01 if any(spared) else 0)


def test_only_what_wants_all_classes_gets_them(monkeypatch):
    def sparing(inferer, postprocessing, item):
        return Predictor(None, dict, inferer, postprocessing, device="meta").infer(item)["pred"]

    def asked(self, inputs, network, top_k=False):
        return [top_k], {}

    class Subclass(SlidingWindows):
        pass

    monkeypatch.setattr(SlidingWindows, "predict", asked)
    plan, item = many(104), {"image": torch.empty(1, 432, 288, 288, device="meta")}
    inferer, back = SlidingWindows(plan.patch_size, search=Search(plan)), ToScanGridd(plan)
    assert sparing(inferer, Compose([back, Identityd("pred")]), item) is True
    assert not sparing(inferer, Compose([Identityd("pred"), back]), item)
    assert not sparing(inferer, back, item | {"keep_probabilities": True})
    assert not sparing(inferer, back, {"image": item["image"][:, :20]})
    assert not sparing(inferer, ToScanGridd(replace(plan, label_values=[1], label_names=["a"])), item)
    assert not sparing(SlidingWindows(plan.patch_size, search=lambda *_: None), back, item)
    assert not sparing(Subclass(plan.patch_size), back, item)


def test_a_subclass_of_the_windows_is_called_and_its_findings_go_on():
    class Swapped(SlidingWindows):
        def __call__(self, inputs, network):
            return super().__call__(inputs, network).flip(1)

    image = MetaTensor(torch.randn(2, 8, 8, 8))
    item = Predictor(torch.nn.Identity(), dict, Swapped([8, 8, 8], mirror_dims=[0]), with_findings)({"image": image})
    np.testing.assert_allclose(item["pred"], image.softmax(0).flip(0), atol=1e-6)
    assert item["agreement"].dice([1]) == 1


@pytest.mark.parametrize("search", [None, Search(many(11), "body")])
@pytest.mark.parametrize("spare", [False, True])
def test_a_sum_that_does_not_fit_on_the_gpu_moves_to_the_host(search, spare, monkeypatch, capsys):
    image, network = torch.randn(1, 1, 9, 9, 9), torch.nn.Conv3d(1, 12, 1).requires_grad_(False)
    inferer, cover = SlidingWindows([6, 6, 6], search=search), SlidingWindows.cover
    expected = inferer.predict(image, network, spare)[0][0][:, :]

    def small_gpu(self, *arguments):
        if self.device != "cpu":
            raise torch.OutOfMemoryError
        return cover(self, *arguments)

    monkeypatch.setattr(SlidingWindows, "cover", small_gpu)
    np.testing.assert_array_equal(inferer.predict(image, network, spare)[0][0][:, :], expected)
    assert "summed on the host" in capsys.readouterr().err
    assert inferer.device is None  # the next scan may fit
    with pytest.raises(torch.OutOfMemoryError):
        SlidingWindows([6, 6, 6], device="cuda")(image, network)


@pytest.mark.slow
def test_every_workflow_keeps_the_top_classes_and_gives_the_same_mask(tmp_path, monkeypatch):
    data, label = tmp_path / "data", np.pad(np.arange(1, 10, dtype=np.uint8).reshape(3, 3, 1), 1)
    label = label.repeat(4, 0).repeat(4, 1).repeat(6, 2)
    for index in range(5):
        image = label * 40.0 + np.random.default_rng(index).normal(0, 3, label.shape)
        save(data / "images" / f"c{index}.nii.gz", image.astype(np.float32))
        save(data / "labels" / f"c{index}.nii.gz", label)
    scan, sums, start = data / "images" / "c0.nii.gz", [], Tiles.add
    monkeypatch.setattr(Tiles, "add", lambda self, *arguments: (sums.append(self), start(self, *arguments)))

    def spared(work):
        sums.clear()
        with monkeypatch.context() as patch:
            patch.setattr(top_k, "MAX_BYTES", 0)
            return work(), len(set(sums))

    run, validated = spared(lambda: train("conv", data, tmp_path / "run", background_logit=0, **NARROW))
    assert validated
    mask = load(predict(run, scan, tmp_path / "full") / scan.name)
    assert len(np.unique(mask)) > 2
    for work, count in (
        (lambda: load(predict(run, scan, tmp_path / "out") / scan.name), 1),
        (lambda: voxmix.load(run, ensemble=[run]).predict(scan).mask, 2),
        (lambda: load(predict(run, scan, tmp_path / "soft", probabilities=True) / scan.name), 0),
    ):
        found, used = spared(work)
        np.testing.assert_array_equal(found, mask)
        assert used == count
    assert spared(lambda: evaluate(run, data, tmp_path / "scored")) == (evaluate(run, data, tmp_path / "all"), 1)
