"""What a run was really built from, whatever its settings say. Model cards and fairness tables show this."""

from typing import Any

from monai.engines import SupervisedTrainer

from ..bundle.table import Table


def describe_built(settings: Table, trainer: SupervisedTrainer, loss: Any) -> dict[str, Any]:
    """Components are described as calls. A key that is also a setting's name holds the value that took effect."""
    config, patches, schedule = settings.config, trainer.data_loader.dataset, trainer.state.schedule
    group = trainer.optimizer.param_groups[0]
    betas = group.get("betas", (group.get("momentum"), None))
    found = {
        "network": config.describe(config.get("network_def")),
        "loss": config.describe(loss),
        "optimiser": type(trainer.optimizer).__name__,
        "learning_rate": group.get("initial_lr", trainer.optimizer.defaults["lr"]),
        "weight_decay": group.get("weight_decay"),
        "momentum": betas[0],
        "beta2": betas[1],
        "schedule": [config.describe(getattr(one, "lr_scheduler", one)) for one in schedule.stock]
        or [("cosine" if schedule.cosine else f"polynomial {schedule.power:g}") if schedule.sets_rate else "own"],
        "batch_size": patches.patches_per_step // (settings.slices or 1),
        "transforms": list(map(config.describe, patches.steps)),
    }
    return found | {"warmup": schedule.warmup if schedule.sets_rate else 0}
