"""What `repair` ends with: the checkpoint before and after, side by side, and the verdict."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile

from tf_train.analysis.comparison import Comparison
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.series import KL
from tf_train.report.describe import ADVICE_KINDS, named, value
from tf_train.report.report_text import ReportText
from tf_train.report.wording import aligned, clipped
from tf_train.run_folder.folder import RunFolder

_EXAMPLES, _WIDTH = 3, 70


def repair_text(comparison: Comparison, text: ReportText, repair: RunFolder) -> ReportText:
    """After is the advised checkpoint or, where there is none, the repair's last."""
    before = comparison.main, comparison.checks.step
    key, step = comparison.advised or next(
        (k, max(e.steps)) for k, e in comparison.runs.items() if e.run.path == repair.path
    )
    after = comparison.runs[key], step
    names = f"Before: {before[0].step_name(before[1])}", f"After: {after[0].step_name(step)} of {comparison.names[key]}"
    lines = [*_table(before, after, names), *_examples(before, after), ""]
    verdict = [each for each in text.answer if each.topic == "advice"]
    verdict = list(dropwhile(lambda each: each.kind not in ADVICE_KINDS, verdict))
    return replace(text, scope="\n".join(lines), scorecard=replace(text.scorecard, rows=[], remarks=verdict), notes=[])


def _table(before: tuple[RunAnalysis, int], after: tuple[RunAnalysis, int], names: tuple[str, str]) -> Iterator[str]:
    sides, rows = (before, after), [["", "Base", *names]]
    statuses = [{(e.task, e.measure): e.status for e in run.series.checks(step).changes} for run, step in sides]
    for series in (*before[0].series.checked, *before[0].series.of(KL)):
        key, cells = (series.task, series.measure), []
        for (run, step), status in zip(sides, statuses, strict=True):
            own = run.series.series.get(key)
            shown = value(own, own.means[step]) if own and step in own.means else "-"
            cells.append(f"{shown} ({status[key]})" if key in status else shown)
        rows.append([named(series), value(series, series.means[0]), *cells])
    return aligned(rows)


def _examples(before: tuple[RunAnalysis, int], after: tuple[RunAnalysis, int]) -> Iterator[str]:
    """The first prompts that were taken over, whatever has become of them."""
    then, now = (next((each for each in run.responses if each.step == step), None) for run, step in (before, after))
    if not (then and now):
        return
    pairs = then.own[then.affected].merge(now.own, on="problem_id", suffixes=("", "_after"))
    for row in pairs[["question", "response", "response_after"]].dropna().head(_EXAMPLES).itertuples():
        yield f"\n{clipped(row.question, _WIDTH)}"
        yield f"  Before: {clipped(row.response, _WIDTH)}"
        yield f"  After:  {clipped(row.response_after, _WIDTH)}"
