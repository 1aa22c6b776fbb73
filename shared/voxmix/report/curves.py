"""The learning curves of a training run, and the restored slices of a self-supervised one."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..util.files import atomic

TRAINING, HELD_OUT = "#2563a8", "#d9662b"


def draw_learning_curve(path: Path, history: Sequence[Mapping[str, float]]) -> None:
    """Write a PNG of ``loss`` and ``learning_rate`` by ``step``, with ``val_loss`` and ``val_dice`` where given."""
    validated = any(entry.get("val_dice") is not None for entry in history)
    figure = Figure(figsize=(12 if validated else 8, 3.6), layout="constrained")
    panels = figure.subplots(1, 3 if validated else 2, sharex=True)
    panels[0].set_title("Loss")
    _plot_history(panels[0], history, "loss", "training", TRAINING)
    _plot_history(panels[0], history, "val_loss", "held-out patches", HELD_OUT)
    if panels[0].lines:
        panels[0].legend(frameon=False)
    if validated:
        panels[1].set(title="Dice on held-out patches", ylim=(0, 1))
        _plot_history(panels[1], history, "val_dice", "held-out patches", HELD_OUT)
    panels[-1].set_title("Learning rate")
    _plot_history(panels[-1], history, "learning_rate", "learning rate", TRAINING)
    _save_curves(path, figure)


def draw_pretext_curves(path: Path, history: Sequence[Mapping[str, float]]) -> None:
    """Write a PNG of each task's loss, and of the held-out rotation accuracy and inpainting error."""
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    losses, (accuracy, error, rate) = figure.subplots(2, 3, sharex=True)
    for panel, task in zip(losses, ("inpainting", "rotation", "contrast"), strict=True):
        panel.set_title(f"{task.capitalize()} loss")
        _plot_history(panel, history, task, "training", TRAINING)
        _plot_history(panel, history, f"val_{task}", "held-out scans", HELD_OUT)
    accuracy.set(title="Held-out rotation accuracy", ylim=(0, 1.02))
    _plot_history(accuracy, history, "val_rotation_accuracy", "network", HELD_OUT)
    accuracy.axhline(0.25, color="grey", label="chance")
    error.set_title("Held-out error on the cut-out voxels")
    _plot_history(error, history, "val_cut_error", "network", HELD_OUT)
    _plot_history(error, history, "val_mean_fill_error", "filling with the mean", "grey")
    rate.set_title("Learning rate")
    _plot_history(rate, history, "learning_rate", "learning rate", TRAINING)
    if not error.lines:
        for panel in (accuracy, error):
            panel.text(0.5, 0.5, "Not measured in this run", ha="center", transform=panel.transAxes)
    for panel in (losses[0], accuracy, error):
        if panel.lines:
            panel.legend(frameon=False)
    _save_curves(path, figure)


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


def _plot_history(panel: Axes, history: Sequence[Mapping[str, float]], key: str, name: str, colour: str) -> None:
    if entries := [entry for entry in history if entry.get(key) is not None]:
        steps, heights = [entry["step"] for entry in entries], [entry[key] for entry in entries]
        panel.plot(steps, heights, color=colour, label=name, marker="." if len(entries) <= 40 else "")


def _save_curves(path: Path, figure: Figure) -> None:
    for panel in figure.axes:
        panel.set_xlabel("step")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    with atomic(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110)
