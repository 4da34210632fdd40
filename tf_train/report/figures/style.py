"""What all figures share. The colours are those of Okabe and Ito, and no meaning rests on colour alone."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tf_train.terminal import printable

BLUE, RED, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#666666"
_COLOURS, _MARKERS = (BLUE, RED, GREEN, "#E69F00", "#CC79A7", "#56B4E9", GREY), "os^DvPX"
_CHARACTERS_AN_INCH, _TITLE_CHARACTERS_AN_INCH = 14.5, 7.6
_STYLE = {
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "figure.constrained_layout.h_pad": 0.07,
    "figure.constrained_layout.w_pad": 0.07,
    "legend.frameon": False,
    "text.parse_math": False,  # names are text
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "tf-train",
}


class _NotebookFigure(Figure):
    """A notebook shows a plain `Figure` only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()


@contextmanager
def styled() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")
        yield


def panels(
    number: int, across: int | None = None, width: float = 3.9, height: float = 3.0
) -> tuple[Figure, list[Axes]]:
    across = across or (2 if number == 4 else min(number, 3))
    down = math.ceil(number / across)
    figure = _NotebookFigure(figsize=(max(5.4, width * across), height * down + 0.1), layout="constrained")
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(number)]


def short(name: object, most: int = 34) -> str:
    text = printable(str(name)).lstrip("_")  # a legend hides a label that starts so
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def set_title(axes: Axes, title: str, verdict: str = "") -> None:
    """On as many lines as it needs to stay above its own panel, broken between the parts of a name."""
    grid = axes.get_gridspec()
    inches = axes.get_figure(root=True).get_figwidth() / (grid.ncols if grid else 1)  # type: ignore[union-attr]
    parts = re.sub(r"(?<=[_/:-])(?=\w)", "\t", short(title, 90))  # a tab marks where a line may break
    room = int(inches * _TITLE_CHARACTERS_AN_INCH)
    text = "\n".join(textwrap.wrap(parts, room, expand_tabs=False, replace_whitespace=False)).replace("\t", "")
    if verdict:
        text += f": {verdict}" if len(text) + len(verdict) + 2 <= room else f":\n{verdict}"
    axes.set_title(text)


def legend_labels(names: Iterable[str]) -> list[str]:
    """As short as they can be while they still differ."""
    names = list(names)
    tries = ([short(name, most) for name in names] for most in range(34, 400, 8))
    return next((labels for labels in tries if len(set(labels)) == len(labels)), list(map(printable, names)))


def looks() -> Iterator[tuple[str, str]]:
    """A colour and a marker for each series. No pair comes again before the fiftieth."""
    return ((_COLOURS[n % 7], _MARKERS[(n + n // 7) % 7]) for n in count())


def as_percent(axes: Axes, can_pass_100: bool = False) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(
        PercentFormatter(1, decimals=0 if axes.get_ylim()[1] - axes.get_ylim()[0] > 0.05 else 1)
    )
    if not can_pass_100:
        low, high = axes.get_ylim()
        axes.set_yticks([tick for tick in axes.get_yticks() if max(low, -0.001) <= tick <= min(high, 1.001)])
    axes.grid(axis="y")


def shared_legend(figure: Figure) -> None:
    """Beneath the panels, which keep their size however long it is."""
    every: list[Any] = [each for axes in figure.axes for each in (axes, *axes.child_axes)]
    pairs = (pair for axes in every for pair in zip(*axes.get_legend_handles_labels(), strict=True))
    if not (entries := {label: handle for handle, label in pairs}):
        return
    room = int(figure.get_figwidth() * _CHARACTERS_AN_INCH / (max(map(len, entries)) + 7))
    across = max(1, min(len(entries), room))
    figure.set_figheight(figure.get_figheight() + 0.1 + 0.22 * math.ceil(len(entries) / across))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=across, fontsize=9)
