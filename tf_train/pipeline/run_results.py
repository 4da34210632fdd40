"""`Run`: a run folder's results, for scripts and notebooks."""

import html
import os
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from tf_train.analysis.api import ship_from_outcomes
from tf_train.analysis.comparison import Comparison
from tf_train.checkpoints.checkpoint import saved_steps, step_folder
from tf_train.config.checks import check_limits, require
from tf_train.config.compose import compose_keywords
from tf_train.config.schema import Report
from tf_train.errors import UserError, did_you_mean
from tf_train.pipeline.api import plain_values
from tf_train.pipeline.report import load_comparison, text_of
from tf_train.pipeline.settings.settle import settle_report
from tf_train.report.report_text import ReportText
from tf_train.report.tables import TABLES
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import DamagedState, RunFolder
from tf_train.terminal import printable, step_list

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Run:
    """A run folder's outcomes, findings, tables and figures. It writes nothing, so the folder may be read-only.

    Tables are those of the report, under the settings that the run remembers. `report`, `compare` and `check` change
    those for this object alone. Results are read when first asked for, so make a new `Run` after scoring more.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        report: dict[str, Any] | None = None,
        compare: list[str | os.PathLike[str]] | None = None,
        check: dict[str, int] | None = None,
    ) -> None:
        self._folder = RunFolder(path)
        with suppress(DamagedState):  # its outcomes still open
            RunFolder.existing(path)
        keys = {"report": report or {}} | ({} if compare is None else {"compare": compare})
        self._request, self._checked_step = compose_keywords(plain_values(keys)), (check or {}).get("step")

    @classmethod
    def _planned(cls, path: str | os.PathLike[str]) -> "Run":
        """After a dry run, when the folder need not exist."""
        run = cls.__new__(cls)
        run._folder, run._request, run._checked_step = RunFolder(path), compose_keywords({}), None
        return run

    @property
    def path(self) -> Path:
        return self._folder.path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def checkpoints(self) -> dict[int, Path]:
        """The folder of each step that was trained in this run."""
        return {step: step_folder(self._folder, step) for step in saved_steps(self._folder)}

    @property
    def metrics(self) -> pd.DataFrame:
        """A row for each training step."""
        return pd.DataFrame(self._folder.read_metrics()[0])

    @cached_property
    def outcomes(self) -> pd.DataFrame:
        """A row for each sample of each problem at each checkpoint."""
        return OutcomeStore(self._folder).load()

    @property
    def answer(self) -> list[str]:
        """The report's first screen: what was gained and lost, when and why, and which checkpoint to take."""
        return [self._text.scope, *(finding.sentence for finding in self._text.answer)]

    @property
    def verdict(self) -> dict[str, Any]:
        """What verdict.json holds: the `status`, `step` and `checks` of the checked checkpoint, and the `advice`."""
        return deepcopy(self._comparison.verdict)

    @property
    def findings(self) -> list[str]:
        """All that the tables say, in sentences."""
        return [finding.sentence for finding in self._text.findings]

    @property
    def notes(self) -> list[str]:
        """What to keep in mind when reading the numbers."""
        return list(map(str, self._text.notes))

    @property
    def tables(self) -> list[str]:
        """The names of the tables that have rows for this run."""
        return [name for name, make in TABLES.items() if len(make(self._comparison))]

    def table(self, name: str) -> pd.DataFrame:
        """The table that the report holds as `name`.csv. It is empty where it does not apply."""
        if name not in TABLES:
            raise UserError(f"there is no table {name}.{did_you_mean(name, TABLES)} They are: {', '.join(TABLES)}.")
        return TABLES[name](self._comparison).copy()

    def figure(self, name: str, *, tasks: str | Sequence[str] | None = None) -> "Figure":
        """The figure that the report holds as `name`.png, for further work in matplotlib.

        `tasks` chooses the tasks that it shows and their order, in place of `report.tasks`.
        """
        from tf_train.report.figures.figure_files import draw_figure

        return draw_figure(self._comparison, name, [tasks] if isinstance(tasks, str) else tasks)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{_escaped(str(self.path))}</b></p>"]
        if not (self._folder.is_scored or self._folder.scores.exists()):
            return f"{parts[0]}<p>Not scored yet. Checkpoints: {step_list(list(self.checkpoints)) or 'none'}.</p>"
        scope, *answer = self.answer
        parts.append(f"<p>{_escaped(scope)}</p>{_html_list(answer)}")
        for title, items in {"All findings": self.findings, "Notes": self.notes}.items():
            if items:
                parts.append(f"<details><summary>{title}</summary>{_html_list(items)}</details>")
        parts.append(f"<p>Tables: {', '.join(self.tables)}.</p>")
        # These classes keep a notebook from reading $...$ in a task's name as math.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    @cached_property
    def _comparison(self) -> Comparison:
        return load_comparison(self._folder, *settle_report(self._request, self._folder), self._checked_step)

    @cached_property
    def _text(self) -> ReportText:
        return text_of(self._comparison)


def checkpoint_to_ship(
    outcomes: "pd.DataFrame | Run | str | os.PathLike[str]", target: str | None = None, *, margin: float | None = None
) -> pd.DataFrame:
    """The table `ship` of a run, given as a folder or a `Run`. Given only outcomes, it says what it could not see."""
    if isinstance(outcomes, pd.DataFrame):
        return ship_from_outcomes(
            outcomes, require(target, "target", "gsm8k"), Report.margin if margin is None else margin
        )
    run = outcomes if isinstance(outcomes, Run) else Run(outcomes)
    settings, compared = settle_report(run._request, run._folder)
    settings = replace(settings, target=target or settings.target, margin=settings.margin if margin is None else margin)
    check_limits(settings, "")
    if (table := load_comparison(run._folder, settings, compared).ship).empty:
        raise UserError(f"no task of {run.path} says what training was for. Name it as the target.")
    return table


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _html_list(items: list[str]) -> str:
    return f"<ul>{''.join(f'<li>{_escaped(item)}</li>' for item in items)}</ul>"
