"""Figures as files, and as the page holds them.

They take most of a small report's time, so they are drawn again only if what they show may have changed.
"""

import io
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from tf_train import atomic
from tf_train.analysis.comparison import Comparison
from tf_train.digest import fingerprint
from tf_train.results.schema import STORES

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


class _Drawn(msgspec.Struct):
    sources: str
    files: dict[str, int]  # with their checksums
    layouts: dict[str, tuple[Part, list[Part]]]


def current_pictures(comparison: Comparison) -> list[Picture]:
    """Call it once the tables are written."""
    folder, sources = comparison.main.run.report, fingerprint(list(_sources(comparison)))
    with suppress(OSError, msgspec.DecodeError):
        drawn = msgspec.json.decode((folder / ".figures.json").read_bytes(), type=_Drawn)
        if (drawn.sources, drawn.files) == (sources, checksums(folder, "png", "svg", "pdf")):
            return [Picture(name, (folder / f"{name}.svg").read_bytes(), *own) for name, own in drawn.layouts.items()]
    from tf_train.report.figures.figure_files import write_figures

    pictures = write_figures(comparison)
    layouts = {each.name: (each.whole, each.parts) for each in pictures}
    drawn = _Drawn(sources, checksums(folder, "png", "svg", "pdf"), layouts)
    atomic.write_text(folder / ".figures.json", msgspec.json.encode(drawn).decode())
    return pictures


def checksums(folder: Path, *suffixes: str) -> dict[str, int]:
    return {path.name: zlib.crc32(path.read_bytes()) for suffix in suffixes for path in folder.glob(f"*.{suffix}")}


def _sources(comparison: Comparison) -> Iterator[object]:
    yield from (checksums(comparison.main.run.report, "csv"), comparison.names)
    yield from (checksums(Path(__file__).parent, "py"), metadata.version("matplotlib"))
    for analysis in comparison.runs.values():
        run = analysis.run
        stored = (path for layout in STORES for path in (run.path / layout.folder).glob("*.parquet"))
        for path in sorted([*stored, *run.path.glob("*.parquet"), *run.path.glob("*.jsonl")]):
            with suppress(FileNotFoundError):  # a sweep may be moving it
                yield path.name, path.stat().st_size, path.stat().st_mtime_ns
        yield repr((analysis.settings, analysis.state))
