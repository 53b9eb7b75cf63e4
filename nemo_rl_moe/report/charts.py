"""Draw the report's plots as SVG. They contain no user text; the page itself names the runs."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.lib.stride_tricks import sliding_window_view

from nemo_rl_moe.report.runs import Series

# Okabe and Ito's palette.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_SMOOTH_FROM, _MOST_POINTS = 60, 600
_LEAST_RANGE = 0.002  # of an axis, as a share of its middle value
_LARGEST = 1e300  # Matplotlib overflows on larger values


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _axes(height: float = 2.5) -> Any:
    axes = Figure(figsize=(4.4, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8, color="#999999")
    return axes


def _svg(axes: Any) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nemo-rl-moe"}):
        axes.figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def lines(
    by_run: Sequence[Series],
    label: str = "",
    names: Sequence[str] = (),
    marks: Sequence[int | None] = (),
    last_step: int | None = None,
) -> str:
    """Plot a curve for each run, with a legend if they have `names`, and a line at each's mark."""
    axes = _axes()
    for index, series in enumerate(by_run):
        _draw(axes, series, colour(index))
    for index, step in enumerate(marks):
        if step is not None:
            axes.axvline(step, color=colour(index), linewidth=0.8, linestyle=":")
    if last_step:
        axes.set_xlim(-0.02 * last_step, 1.02 * last_step)
    _label_plainly(axes)
    if names:
        keys = [axes.plot([], [], color=colour(index))[0] for index in range(len(names))]
        axes.legend(keys, names, fontsize=8, frameon=False)
    axes.set_xlabel("step", fontsize=8)
    axes.set_ylabel(label, fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.grid(axis="y", color="#e5e5e5")
    return _svg(axes)


def _draw(axes: Any, series: Series, shade: str) -> None:
    """Draw a long series faintly, under its moving average over a fortieth of the run."""
    steps, values = np.array(series[0]), np.clip(series[1], -_LARGEST, _LARGEST)
    if len(steps) < _SMOOTH_FROM:
        axes.plot(steps, values, color=shade, linewidth=1.5, marker="o", markersize=2.5)
        return
    stride, window = len(steps) // _MOST_POINTS + 1, len(steps) // 40 + 1
    # Each stride is drawn from its lowest value to its highest, so that no spike is left out.
    starts = np.arange(0, len(steps), stride)
    ends = np.stack([each.reduceat(values, starts) for each in (np.minimum, np.maximum)], axis=1)
    axes.plot(steps[starts].repeat(2), ends.ravel(), color=shade, linewidth=0.7, alpha=0.3)
    means = (sliding_window_view(each, window)[::stride].mean(axis=1) for each in (steps, values))
    axes.plot(*means, color=shade, linewidth=1.5)


def _label_plainly(axes: Any) -> None:
    """Give each tick its whole value, with no offset, and do not magnify rounding to a trend."""
    low, high = axes.get_ylim()
    middle = (low + high) / 2
    if high - low < (least := _LEAST_RANGE * abs(middle)):
        axes.set_ylim(middle - least / 2, middle + least / 2)
    zero = (high - low) * 1e-9
    axes.yaxis.set_major_formatter(lambda value, _: f"{value if abs(value) > zero else 0:g}")
    axes.xaxis.set_major_formatter("{x:,.0f}")


def phases(by_run: Sequence[Mapping[str, float]]) -> str:
    """Plot each run's seconds per phase as a stacked bar, labelled with the run's number."""
    axes, left = _axes(), np.zeros(len(by_run))
    for name, shade in zip(by_run[0], ("#33435c", "#e0a030", "#8fa8c8", "#d5d5d5"), strict=True):
        seconds = [run[name] for run in by_run]
        axes.barh(
            [f"run {index + 1}" for index in range(len(by_run))],
            seconds,
            0.55,
            left,
            color=shade,
            label=name,
        )
        left = left + seconds
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("seconds a step", fontsize=8)
    axes.figure.legend(loc="outside upper center", ncols=4, fontsize=8, frameon=False)
    return _svg(axes)


def heat_map(load: Mapping[str, Sequence[int]]) -> str:
    counts, axes = np.array(list(load.values()), float), _axes(2.8)
    relative = counts / counts.mean(axis=1, keepdims=True).clip(min=1e-9)
    image = axes.imshow(relative, aspect="auto", interpolation="nearest", cmap="magma_r", vmin=0)
    shown = range(0, len(counts), len(counts) // 8 + 1)
    axes.set_yticks(shown, [int(list(load)[index]) for index in shown])
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    axes.set_xlabel("expert", fontsize=8)
    axes.set_ylabel("layer", fontsize=8)
    scale = axes.figure.colorbar(image)
    scale.set_label("tokens over the layer's mean", fontsize=8)
    scale.ax.tick_params(labelsize=8)
    return _svg(axes)
