import pytest
import torch
from monai.bundle import ConfigWorkflow

from helpers import BUNDLES, blobs, evaluate, make_dataset, save


@pytest.fixture
def root(tmp_path):
    """Eight cases. In the first four the cube is in the scan but nobody drew it."""
    root = make_dataset(tmp_path / "data", 8, first_seed=50)
    for index in range(4):
        save(root / "labelsTr" / f"smith{index}.nii.gz", blobs(50 + index)[1] % 2)
    return root


def declare(root):
    rows = "".join(f"smith{index},{'cube' * (index < 4)}\n" for index in range(8))
    (root / "cases.csv").write_text(f"case,not_contoured\n{rows}")


def loss_of_finding_everything(root):
    settings = {"fold": "all", "patch_size": [18, 22, 20], "batch_size": 16, "augment": 0, "mirror_axes": "none"}
    flow = ConfigWorkflow(str(BUNDLES / "conv/configs/train.json"), dataset_dir=str(root), preset="cpu", **settings)
    flow.initialize()
    batch = next(flow.trainer.data_loader)
    truth = torch.stack([torch.from_numpy(blobs(50 + int(case[-1]))[1].T) for case in batch["case"]])
    logits = 50.0 * torch.nn.functional.one_hot(truth.long()).movedim(-1, 1)
    return flow.trainer.loss_function(logits, flow.trainer.prepare_batch(batch, "cpu")[1]).item() / (4 / 7)


def test_the_loss_does_not_punish_finding_an_undrawn_organ(root):
    assert loss_of_finding_everything(root) > -0.5
    declare(root)
    assert loss_of_finding_everything(root) == pytest.approx(-1, abs=1e-4)


@pytest.mark.slow
def test_the_scores_leave_an_undrawn_organ_out(root, trained, tmp_path):
    def statuses():
        return [row["status"] for row in evaluate(trained, root, tmp_path / "out") if row["organ"] == "cube"]

    assert statuses() == ["invented"] * 4 + ["ok"] * 4
    declare(root)
    assert statuses() == ["not_contoured"] * 4 + ["ok"] * 4
