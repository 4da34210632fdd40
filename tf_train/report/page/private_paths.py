"""A page is made to be sent on, so it names files and folders without saying where on this machine they lie."""

import re
from collections.abc import Callable, Iterator
from pathlib import PurePath

from tf_train.analysis.comparison import Comparison


def without_paths(comparison: Comparison) -> Callable[[str], str]:
    """The folders that the runs' settings name may have any characters. Any other is known by its slashes."""
    runs = [each.run for each in comparison.runs.values() if not comparison.is_inside(each)]
    known = [*(str(run.path) for run in runs), *_paths_in([run.stored_settings() for run in runs])]
    folders = {str(PurePath(path).parent) for path in known if not any(path.startswith(f"{r.path}/") for r in runs)}
    starts = [re.escape(f"{folder}/") for folder in sorted(folders - {"/"}, key=len, reverse=True)]
    pattern = re.compile(r"""(?<![^\s='"`(\[,])(?:{})""".format("|".join([*starts, "/(?:[^ /`]+/)+"])))
    return lambda text: pattern.sub("", text)


def _paths_in(value: object) -> Iterator[str]:
    if isinstance(value, str) and value.startswith("/"):
        yield value
    for each in [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _paths_in(each)
