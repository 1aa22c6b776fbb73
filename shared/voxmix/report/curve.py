"""The learning curve of a training run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..files import atomic

TRAINING, HELD_OUT = "#2563a8", "#d9662b"


def draw_learning_curve(path: Path, history: Sequence[Mapping[str, float]]) -> None:
    """Write a PNG of ``loss`` and ``learning_rate`` by ``step``, with ``val_loss`` and ``val_dice`` where given."""
    validated = any(entry.get("val_dice") is not None for entry in history)
    figure = Figure(figsize=(12 if validated else 8, 3.6), layout="constrained")
    panels = figure.subplots(1, 3 if validated else 2, sharex=True)
    panels[0].set_title("Loss")
    plot_history(panels[0], history, "loss", "training", TRAINING)
    plot_history(panels[0], history, "val_loss", "held-out patches", HELD_OUT)
    if panels[0].lines:
        panels[0].legend(frameon=False)
    if validated:
        panels[1].set(title="Dice on held-out patches", ylim=(0, 1))
        plot_history(panels[1], history, "val_dice", "held-out patches", HELD_OUT)
    panels[-1].set_title("Learning rate")
    plot_history(panels[-1], history, "learning_rate", "learning rate", TRAINING)
    save_curves(path, figure)


def save_curves(path: Path, figure: Figure) -> None:
    for panel in figure.axes:
        panel.set_xlabel("step")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    with atomic(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110)


def plot_history(panel: Axes, history: Sequence[Mapping[str, float]], key: str, name: str, colour: str) -> None:
    if entries := [entry for entry in history if entry.get(key) is not None]:
        steps, heights = [entry["step"] for entry in entries], [entry[key] for entry in entries]
        panel.plot(steps, heights, color=colour, label=name, marker="." if len(entries) <= 40 else "")
