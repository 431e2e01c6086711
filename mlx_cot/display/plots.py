"""PNG and SVG plots for the HTML views. Requires the `notebook` extra."""

import base64
import io
import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from PIL import Image

from mlx_cot.layouts.base import Region

if TYPE_CHECKING:
    from mlx_cot.display.runs import LossCurve

_PALETTE_SIZE = 32
_CURVE_POINTS = 200
_TEXT_COLOR = "#010203"  # replaced by `currentColor`, to suit light and dark themes


@cache
def _build_palette() -> list[int]:
    colors = matplotlib.colormaps["viridis"](np.linspace(0.1, 0.95, _PALETTE_SIZE), bytes=True)
    eos, bos, empty = (0, 0, 0, 0), (0, 0, 0, 0), (128, 128, 128, 28)  # BOS and EOS are drawn as letters over the image
    return np.vstack([colors, eos, bos, empty]).ravel().tolist()


def render_code_image(normalized_codes: np.ndarray) -> str:
    """Return a PNG data URL with one pixel for each cell of `normalized_codes` (positions, levels)."""
    pixels = np.where(
        normalized_codes >= 0, normalized_codes * _PALETTE_SIZE, _PALETTE_SIZE + 3 + normalized_codes
    ).astype(np.uint8)
    image, file = Image.fromarray(np.ascontiguousarray(pixels.T)), io.BytesIO()
    image.putpalette(_build_palette(), "RGBA")
    image.save(file, "png")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def plot_length_histogram(lengths: np.ndarray, widths: Sequence[int] = ()) -> str:
    """Return an SVG histogram of row `lengths`, with a dashed line at each batch width in `widths`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

    low, high = int(lengths.min()), int(max(lengths.max(), *widths, 0))
    long_tail = high > 8 * np.median(lengths)
    space: Any = np.geomspace if long_tail else np.linspace
    edges = np.unique(space(low, high + 1, int(np.clip(2 * len(lengths) ** 0.5, 8, 60))).round()) - 0.5
    with _use_plot_style():
        figure = Figure(figsize=(9, 1.9))
        axes = figure.add_axes((0.07, 0.22, 0.92, 0.74))
        axes.hist(lengths, edges.tolist(), color=Region.PROMPT.color, rwidth=0.9)
        for width in widths:
            axes.axvline(width + 0.5, color=_TEXT_COLOR, linewidth=0.6, linestyle=(0, (3, 2)))
        if long_tail:
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if long_tail else MaxNLocator(integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.set(xlabel="positions in a row (log scale)" if long_tail else "positions in a row", ylabel="rows")
        axes.spines[["top", "right"]].set_visible(False)
        return _render_svg(figure)


def plot_loss_curves(curves: Sequence[LossCurve]) -> str:
    """Return an SVG of each run's training loss, averaged over short windows of steps, and its validation loss."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

    with _use_plot_style():
        figure = Figure(figsize=(9, 2.6))
        axes = figure.add_axes((0.07, 0.17, 0.91, 0.8))
        for _, color, records in curves:
            points = np.array([(record["step"], record["loss"]) for record in records])
            means = [window.mean(axis=0) for window in np.array_split(points, min(len(points), _CURVE_POINTS))]
            axes.plot(*np.transpose(means), color=color, linewidth=1)
            validated = [record for record in records if "validation_loss" in record]
            steps, losses = ([record[name] for record in validated] for name in ("step", "validation_loss"))
            axes.plot(steps, losses, "o", color=color, markersize=4)
        low, high = axes.dataLim.intervaly
        if 0 < 8 * low < high:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.set(xlabel="step", ylabel="loss")
        axes.spines[["top", "right"]].set_visible(False)
        return _render_svg(figure)


def _use_plot_style() -> Any:
    style = dict.fromkeys(
        ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _TEXT_COLOR
    )
    matplotlib_style = {**style, "svg.fonttype": "none", "font.size": 8.5, "axes.linewidth": 0.5, "axes.grid": False}
    return matplotlib.rc_context(matplotlib_style)


def _render_svg(figure: Any) -> str:
    file = io.StringIO()
    figure.savefig(file, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # An inline SVG's style sheet would apply to the whole page, and its namespaces are implicit.
    svg = re.sub(r"<style.*?</style>| xmlns(:xlink)?=\"[^\"]*\"", "", file.getvalue(), flags=re.DOTALL)
    return re.sub(
        r"font-family: [^;\"]*", "font-family: inherit", svg[svg.index("<svg") :].replace(_TEXT_COLOR, "currentColor")
    )
