"""The report's charts, as SVG."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Concatenate

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pipeline.evaluation.diagnosis import LEVELS, Diagnosis
from pipeline.store.results import Result
from pipeline.tracking.metrics_log import Row

_MOST_POINTS, _MOST_CURVES, _MOST_CONFUSED, _LONGEST_NAME = 400, 7, 12, 18
_STYLE = {
    "axes.prop_cycle": "cycler('color', ['2563eb', 'ea580c', '16a34a', '9333ea', 'db2777', '0891b2', 'ca8a04'])",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.edgecolor": "#94a3b8",
    "axes.grid": True,
    "grid.color": "#eef2f6",
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",  # The browser draws the text, so any script shows.
    "text.parse_math": False,  # A class may be named $x$.
}


def _chart[**Inputs](draw: Callable[Concatenate[Axes, Inputs], None]) -> Callable[Inputs, bytes]:
    @wraps(draw)
    def as_svg(*inputs: Inputs.args, **named: Inputs.kwargs) -> bytes:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
            figure = Figure(figsize=(4.6, 3.1))
            # Fixed margins: laying out by content would draw everything twice.
            draw(figure.add_axes((0.14, 0.15, 0.83, 0.8)), *inputs, **named)
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Creator": None, "Date": None})
        return svg.getvalue()

    return as_svg


@_chart
def over_steps(
    axes: Axes, rows: list[Row], names: Sequence[str], mosaic_end: float | None, logarithmic: bool = False
) -> None:
    """A long run is averaged down to a few hundred points."""
    groups = np.array_split(np.arange(len(rows)), min(len(rows), _MOST_POINTS)) if rows else []
    table = np.array([[row.get(name) for name in ("step", *names)] for row in rows], float)
    means = np.array([np.nanmean(table[group], axis=0) for group in groups]).reshape(-1, 1 + len(names))
    for name, values in zip(names, means.T[1:], strict=True):
        axes.plot(means[:, 0], values, label=name, marker="o" if len(rows) <= 12 else "", markersize=4)
    for row in (row for row in rows if row.get("interval")):
        axes.vlines(row["step"], *row["interval"], linewidth=5, alpha=0.25)  # type: ignore[misc]
    if mosaic_end:
        axes.axvline(mosaic_end, color="#64748b", linestyle=":", linewidth=1)
        axes.annotate(
            "mosaic ends ", (mosaic_end, 1), xycoords=("data", "axes fraction"), ha="right", color="#64748b", fontsize=8
        )
    if logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    else:
        axes.set_ylim(0, 1.06 * axes.get_ylim()[1])
    axes.set_xlabel("step")
    if len(names) > 1:
        axes.legend(ncols=1 + len(names) // 5)


@_chart
def precision_recall(axes: Axes, diagnosis: Diagnosis, result: Result) -> None:
    """The mean, and the classes with the lowest AP."""
    names = sorted(diagnosis.precisions, key=result["per_class"].get)[:_MOST_CURVES]
    lines = [axes.plot(LEVELS, diagnosis.precisions[name], linewidth=1)[0] for name in names]
    if names:
        lines += axes.plot(LEVELS, np.mean(list(diagnosis.precisions.values()), axis=0), "#0f172a", linewidth=2)
        axes.legend(lines, [*map(_short, names), "all classes"], fontsize=8)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.03))


@_chart
def f1_by_confidence(axes: Axes, diagnosis: Diagnosis) -> None:
    axes.plot(LEVELS, diagnosis.f1)
    axes.axvline(diagnosis.best_conf, color="#ea580c", linestyle=":")
    axes.set(xlabel="confidence", ylabel="F1", xlim=(0, 1), ylim=(0, 1.03))


@_chart
def confusion_matrix(axes: Axes, diagnosis: Diagnosis) -> None:
    """Of many classes, those with the most errors."""
    none = len(diagnosis.classes)
    counts = np.zeros((none + 1, none + 1), int)
    for labelled, predicted, count in diagnosis.confusions:
        counts[labelled, predicted] = count
    errors = (counts.sum(0) + counts.sum(1) - 2 * counts.diagonal())[:none]
    shown = [*sorted(np.argsort(-errors, kind="stable")[:_MOST_CONFUSED]), none]
    shares = (counts / counts.sum(1, keepdims=True).clip(1))[np.ix_(shown, shown)]
    axes.set_position((0.28, 0.3, 0.69, 0.67))
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1, edgecolors="white")
    size = 9 if len(shown) < 7 else 6
    for (row, column), count in np.ndenumerate(counts[np.ix_(shown, shown)]):
        colour = "white" if shares[row, column] > 0.55 else "#0f172a"
        axes.text(column + 0.5, row + 0.5, str(count or ""), ha="center", va="center", color=colour, fontsize=size)
    names, middles = [_short([*diagnosis.classes, "nothing"][index]) for index in shown], np.arange(len(shown)) + 0.5
    axes.set_xticks(middles, names, rotation=35, ha="right", fontsize=size)
    axes.set_yticks(middles, names, fontsize=size)
    axes.set(xlabel="predicted", ylabel="labelled", ylim=(len(shown), 0))
    axes.grid(False)


def _short(name: str) -> str:
    name = "".join(letter if letter.isprintable() else " " for letter in name)  # SVG cannot hold control characters.
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
