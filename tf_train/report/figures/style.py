"""What all figures share. The colours are those of Okabe and Ito, and no meaning rests on colour alone."""

import io
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from tf_train import atomic
from tf_train.terminal import printable

BLUE, RED, GREEN, ORANGE, PURPLE, SKY, GREY = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#E69F00",
    "#CC79A7",
    "#56B4E9",
    "#666666",
)
_COLOURS, _MARKERS = (BLUE, RED, GREEN, ORANGE, PURPLE, SKY, GREY), "os^DvPX"
MOST_PANELS, FEWEST_TASKS_SHOWN = 12, 4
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
    "legend.frameon": False,
    "text.parse_math": False,  # names are text
    "svg.fonttype": "none",
    "svg.hashsalt": "tf-train",
}


@dataclass(frozen=True)
class Picture:
    name: str
    svg: bytes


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


def panels(number: int, across: int | None = None, height: float = 3.0) -> tuple[Figure, list[Axes]]:
    across = across or (2 if number == 4 else min(number, 3))
    down = math.ceil(number / across)
    figure = _NotebookFigure(figsize=(max(6.4, 3.9 * across), height * down + 0.45), layout="constrained")
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(number)]


def short(name: object, most: int = 34) -> str:
    text = printable(str(name)).lstrip("_")  # a legend hides a label that starts so
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def legend_labels(names: Iterable[str]) -> list[str]:
    """As short as they can be while they still differ."""
    names = list(names)
    tries = ([short(name, most) for name in names] for most in range(34, 400, 8))
    return next((labels for labels in tries if len(set(labels)) == len(labels)), list(map(printable, names)))


def looks() -> Iterator[tuple[str, str]]:
    """A colour and a marker for each series. No pair comes again before the fiftieth."""
    return ((_COLOURS[n % 7], _MARKERS[(n + n // 7) % 7]) for n in count())


def as_percent(axes: Axes) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(
        PercentFormatter(1, decimals=0 if axes.get_ylim()[1] - axes.get_ylim()[0] > 0.05 else 1)
    )
    axes.grid(axis="y")


def by_step(axes: Axes, rows: pd.DataFrame) -> None:
    """An axis of training steps, with every other phase shaded."""
    axes.set_xlabel("training step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if axes.get_xlim()[1] >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    rows = rows[rows["step"] > 0].drop_duplicates("step").sort_values("step")
    ends = rows[rows["phase"] != rows["phase"].shift(-1)]
    if not 1 < len(ends) <= 12:
        return
    for number, (start, end, phase) in enumerate(zip([0, *ends["step"]], ends["step"], ends["phase"], strict=False)):
        axes.axvspan(start, end, color="#000000", alpha=0.055 * (number % 2 == 0), linewidth=0)
        if end - start >= ends["step"].iloc[-1] / 8:
            place = {"transform": axes.get_xaxis_transform(), "ha": "center", "va": "top"}
            axes.text((start + end) / 2, 0.985, short(phase, 14), color=GREY, size=9, **place)  # type: ignore[arg-type]


def name_blends(axes: Axes, blends: pd.DataFrame, column: str) -> None:
    """By their weights, since their places on the axis of steps mean nothing."""
    for _, row in blends.dropna(subset="weight").iterrows() if "weight" in blends else ():
        place = {"xytext": (-6, 0), "textcoords": "offset points", "ha": "right", "va": "center"}
        axes.annotate(f"{row['weight']:g}", (row["step"], row[column]), color=GREY, size=8, **place)  # type: ignore[arg-type]


def shared_legend(figure: Figure) -> None:
    pairs = (pair for axes in figure.axes for pair in zip(*axes.get_legend_handles_labels(), strict=True))
    entries = {label: handle for handle, label in pairs}
    across = max(1, int(figure.get_figwidth() * 12 / (max(map(len, entries), default=1) + 8)))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=min(len(entries), across) or 1)


def save(figure: Figure, folder: Path, name: str) -> Picture:
    with atomic.replacing(folder / f"{name}.png") as scratch:
        figure.savefig(scratch, format="png", dpi=200)
    figure.set_layout_engine("none")
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    atomic.write_text(folder / f"{name}.svg", svg.getvalue().decode())
    return Picture(name, svg.getvalue())
