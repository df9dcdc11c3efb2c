"""Figures as inline images. They are SVG with live text, so that the browser's fonts draw any script."""

import base64
import io
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
from matplotlib import colormaps, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .logs import Curve

_WIDTH = 9.6  # inches, which fill the page
_COLUMNS = 3
_MOST_ANNOTATED = 14
_LONGEST_LABEL = 28
_COLOURS = [colormaps["tab20"](shade) for shade in (*range(0, 20, 2), *range(1, 20, 2))]
_VERDICT_COLOURS = {"helped": "#1a7f37", "hurt": "#cf222e"}
_STYLE = {
    "text.parse_math": False,  # a name may hold `$`
    "svg.fonttype": "none",
    "svg.hashsalt": "hf_mtl",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.hspace": 0.08,
}


@dataclass
class Image:
    source: str


def _image[**P](draw: Callable[P, Figure]) -> Callable[P, Image]:
    @wraps(draw)
    def drawn(*args: P.args, **kwargs: P.kwargs) -> Image:
        with style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            draw(*args, **kwargs).savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
        return Image("data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode())

    return drawn


def _labels(names: Iterable[str]) -> list[str]:
    """Short, and without the control characters that XML forbids."""
    plain = ("".join(letter if letter.isprintable() else " " for letter in name) for name in names)
    return [name if len(name) <= _LONGEST_LABEL else f"{name[:14]}…{name[-13:]}" for name in plain]


def _panels(titles: Iterable[str], height: float) -> tuple[Figure, list[Axes]]:
    names = _labels(titles)
    columns = 2 if len(names) == 4 else min(len(names), _COLUMNS)
    rows = math.ceil(len(names) / columns)
    figure = Figure((_WIDTH, rows * height + 0.3))
    return figure, [figure.add_subplot(rows, columns, index, title=name) for index, name in enumerate(names, 1)]


def _over_steps(axes: Axes) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def _plot(axes: Axes, curve: Curve, colour: int) -> Any:
    marker = "o" if len(curve) < 25 else ""
    return axes.plot(list(curve), list(curve.values()), marker=marker, ms=3, color=_COLOURS[colour % len(_COLOURS)])[0]


@_image
def curve_panels(panels: Mapping[str, Mapping[str, Curve]]) -> Figure:
    """A panel for each task, with curves that share one legend."""
    figure, grid = _panels(panels, 2.2)
    kinds = list(dict.fromkeys(kind for curves in panels.values() for kind in curves))
    lines: dict[str, Any] = {}
    for axes, curves in zip(grid, panels.values(), strict=True):
        lines |= {kind: _plot(axes, curve, kinds.index(kind)) for kind, curve in curves.items()}
        _over_steps(axes)
    figure.legend(lines.values(), _labels(lines), loc="outside upper right", ncols=6)
    return figure


@_image
def task_curves(curves: Mapping[str, Curve], tasks: Sequence[str], *, stacked: bool = False) -> Figure:
    """A task's colour follows its index in `tasks`."""
    figure = Figure((_WIDTH, max(2.4, 0.19 * len(curves))))
    axes = figure.add_subplot()
    steps = sorted({step for curve in curves.values() for step in curve})
    if stacked:
        drawn, edges, base = [], [0, *steps], np.zeros(len(steps))
        for name, curve in curves.items():
            top = base + [curve.get(step, 0) for step in steps]
            colour = _COLOURS[tasks.index(name) % len(_COLOURS)]
            drawn.append(axes.stairs(top, edges, baseline=base, fill=True, color=colour, alpha=0.85, lw=0))
            base = top
        axes.margins(0)
    else:
        drawn = [_plot(axes, curve, tasks.index(name)) for name, curve in curves.items()]
        axes.set_ylim(bottom=min(0, axes.get_ylim()[0]), top=1.05 * axes.get_ylim()[1])
    _over_steps(axes)
    figure.legend(drawn, _labels(curves), reverse=stacked, loc="outside right upper")
    return figure


@_image
def heat_map(values: np.ndarray, names: Sequence[str], titles: tuple[str, str] = ("", ""), form: str = ".2f") -> Figure:
    """Of a square matrix without its diagonal: blue above zero, red below. `titles` are of its rows and columns."""
    values = np.ma.masked_invalid(np.where(np.eye(len(names)), np.nan, values))
    side = min(1.9 + 0.45 * len(names), _WIDTH - 1.6)
    figure = Figure((side + 1.6, side))
    axes, limit = figure.add_subplot(ylabel=titles[0], xlabel=titles[1]), np.abs(values.filled(0)).max() or 1
    colours = colormaps["RdBu"].with_extremes(bad="#eeeeee")
    figure.colorbar(axes.imshow(values, cmap=colours, vmin=-limit, vmax=limit, interpolation="nearest"), shrink=0.8)
    axes.set_xticks(range(len(names)), _labels(names), rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), _labels(names))
    axes.spines[:].set_visible(False)
    for (row, column), value in np.ma.ndenumerate(values) if len(names) <= _MOST_ANNOTATED else ():
        ink = "white" if abs(value) > 0.6 * limit else "black"
        axes.text(column, row, format(value, form), ha="center", va="center", color=ink, size=8)
    return figure


@_image
def differences(tasks: Mapping[str, Mapping[str, Any]]) -> Figure:
    """Each variant's difference from the baseline, with its interval, for a comparison's tasks."""
    figure, grid = _panels(tasks, 0.7 + 0.24 * max(len(task["results"]) for task in tasks.values()))
    for axes, task in zip(grid, tasks.values(), strict=True):
        results = {name: result for name, result in task["results"].items() if "difference" in result}
        for row, result in enumerate(results.values()):
            mean, high = np.array([result["difference"]["mean"], result["difference"]["high"]], dtype=float)
            colour = _VERDICT_COLOURS.get(result["verdict"], "#6e7781")
            axes.errorbar(mean, row, xerr=np.nan_to_num(high - mean), fmt="o", color=colour, capsize=3, ms=5)
        axes.axvline(0, color="black", lw=0.8)
        axes.set_yticks(range(len(results)), _labels(results))
        axes.set_ylim(len(results) - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.set_xlabel(_labels([task["metric"]])[0] + ("" if task["higher_is_better"] else " (lower is better)"))
    return figure
