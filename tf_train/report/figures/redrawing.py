"""Figures take most of a small report's time, so they are drawn again only if what they show may have changed."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import msgspec

from tf_train import atomic
from tf_train.analysis.comparison import Comparison
from tf_train.digest import fingerprint
from tf_train.report.figures.picture import Part, Picture
from tf_train.results.schema import STORES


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
