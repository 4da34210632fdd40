"""A figure saved as files, and as the page holds it."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tf_train import atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from matplotlib.transforms import BboxBase

SUFFIXES = ("png", "svg", "pdf")
MOST_PANELS, FEWEST_PANELS = 12, 4
_POINTS_AN_INCH, _PADDING = 72, 3


@dataclass(frozen=True)
class Part:
    """A panel or a legend, by its box in points from the top left. A narrow screen shows them one below the other."""

    task: str
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class Picture:
    name: str
    svg: bytes
    whole: Part
    parts: list[Part]


def save(figure: "Figure", folder: Path, name: str, with_pdf: bool) -> Picture:
    """A PDF that is there already is kept up to date. Embedding its fonts takes as long as all the rest."""
    if engine := figure.get_layout_engine():  # once, instead of for every file
        engine.execute(figure)
    figure.set_layout_engine("none")
    with atomic.replacing(folder / f"{name}.png") as scratch:
        figure.savefig(scratch, format="png", dpi=200, pil_kwargs={"compress_level": 2})
    if with_pdf or (folder / f"{name}.pdf").exists():
        with atomic.replacing(folder / f"{name}.pdf") as scratch:
            figure.savefig(scratch, format="pdf", metadata={"CreationDate": None})
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    atomic.write_text(folder / f"{name}.svg", svg.getvalue().decode())
    boxes = [(str(axes.get_label()), axes.get_tightbbox()) for axes in figure.axes]
    boxes += [("", legend.get_window_extent()) for legend in figure.legends]
    parts = [_part(figure, task, box.padded(_PADDING)) for task, box in boxes if box]
    return Picture(name, svg.getvalue(), _part(figure, "", figure.bbox), parts)


def _part(figure: "Figure", task: str, box: "BboxBase") -> Part:
    pixels = box.x0, figure.bbox.height - box.y1, box.width, box.height
    return Part(task, *(round(float(each) * _POINTS_AN_INCH / figure.dpi, 1) for each in pixels))
