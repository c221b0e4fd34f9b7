"""Loss curves of one run, or of several to compare."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rwkv_peft.checkpoints.atomic import atomic_path
from rwkv_peft.terminal import printable
from rwkv_peft.training.metrics import read_metrics

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PLOT = "loss.png"

_SMOOTHED_POINTS = 30
_RAW_POINTS = 5000


@dataclass(frozen=True)
class Curves:
    """Each is [points, 2]: step and loss."""

    training: NDArray[np.float64]
    validation: NDArray[np.float64]

    @classmethod
    def read(cls, metrics: Path) -> "Curves":
        points: dict[str, list[tuple[int, float]]] = {"loss": [], "val_loss": []}
        for row in read_metrics(metrics):
            if row.get("skipped"):
                row.pop("loss", None)
            for name, curve in points.items():
                if isinstance(row.get(name), int | float):
                    curve.append((row["step"], row[name]))
        return cls(*(np.array(curve, dtype=np.float64).reshape(-1, 2) for curve in points.values()))


def draw(runs: Mapping[str, Curves], output: Path) -> None:
    """Write a picture of the runs, by name, in the format that `output` ends in."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 4.5), dpi=120)
    figure.subplots_adjust(left=0.1, right=0.96, bottom=0.12, top=0.96)
    axes = figure.add_subplot(xlabel="optimizer step", ylabel="loss per token")
    for index, (name, curves) in enumerate(runs.items()):
        if len(runs) == 1:
            _draw_run(axes, curves, "", ("C0", "C1"))
        else:
            _draw_run(axes, curves, f"{printable(name)}: ", (f"C{index}", f"C{index}"))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if lines := [line for line in axes.lines if line.get_gid()]:
        legend = axes.legend(lines, [str(line.get_gid()) for line in lines], loc="best")
        for text in legend.get_texts():
            text.set_parse_math(False)
    with atomic_path(output) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(partial, format=output.suffix.removeprefix(".").lower())


def _draw_run(axes: "Axes", curves: Curves, prefix: str, colours: tuple[str, str]) -> None:
    """A line's gid is its text in the legend; matplotlib would hide a label starting with _."""
    training, validation = curves.training, curves.validation
    if len(training):
        if len(training) >= 2 * _SMOOTHED_POINTS:
            axes.plot(*_averaged(training, _RAW_POINTS).T, color=colours[0], alpha=0.2, lw=0.7)
        axes.plot(
            *_averaged(training, _SMOOTHED_POINTS).T,
            marker="." if len(training) == 1 else "",
            color=colours[0],
            gid=f"{prefix}training",
        )
    if len(validation):
        label = f"{prefix}validation (lowest {validation[:, 1].min():.3f})"
        axes.plot(*validation.T, "o--", color=colours[1], markersize=4, gid=label)


def _averaged(points: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """Means of equal stretches: at least `count` of them, if there are that many points."""
    stretches = np.array_split(points, len(points) // max(1, len(points) // count))
    return np.array([stretch.mean(axis=0) for stretch in stretches])
