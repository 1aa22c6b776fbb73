"""The pictures of a self-supervised run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..files import atomic
from .curve import HELD_OUT, TRAINING, plot_history, save_curves


def draw_pretext_curves(path: Path, history: Sequence[Mapping[str, float]]) -> None:
    """Write a PNG of each task's loss, and of the held-out rotation accuracy and inpainting error."""
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    losses, (accuracy, error, rate) = figure.subplots(2, 3, sharex=True)
    for panel, task in zip(losses, ("inpainting", "rotation", "contrast"), strict=True):
        panel.set_title(f"{task.capitalize()} loss")
        plot_history(panel, history, task, "training", TRAINING)
        plot_history(panel, history, f"val_{task}", "held-out scans", HELD_OUT)
    accuracy.set(title="Held-out rotation accuracy", ylim=(0, 1.02))
    plot_history(accuracy, history, "val_rotation_accuracy", "network", HELD_OUT)
    accuracy.axhline(0.25, color="grey", label="chance")
    error.set_title("Held-out error on the cut-out voxels")
    plot_history(error, history, "val_cut_error", "network", HELD_OUT)
    plot_history(error, history, "val_mean_fill_error", "filling with the mean", "grey")
    rate.set_title("Learning rate")
    plot_history(rate, history, "learning_rate", "learning rate", TRAINING)
    if not error.lines:
        for panel in (accuracy, error):
            panel.text(0.5, 0.5, "Not measured in this run", ha="center", transform=panel.transAxes)
    for panel in (losses[0], accuracy, error):
        if panel.lines:
            panel.legend(frameon=False)
    save_curves(path, figure)


def draw_restorations(path: Path, slices: np.ndarray, title: str) -> None:
    """Write a PNG of (views, 3, h, w) slices. The three of a view share the original's grey scale."""
    figure = Figure(figsize=(2.2 * len(slices) + 0.4, 7), layout="constrained")
    figure.suptitle(title)
    for column, view in zip(figure.subplots(3, len(slices), squeeze=False).T, slices, strict=True):
        for panel, name, image in zip(column, ("Original", "Corrupted", "Restored"), view, strict=True):
            panel.imshow(image, cmap="gray", vmin=view[0].min(), vmax=view[0].max(), origin="lower")
            panel.set(xticks=[], yticks=[], ylabel=name)
            panel.label_outer()
    with atomic(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110)
