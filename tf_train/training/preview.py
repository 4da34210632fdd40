"""What a phase would train on, for a dry run: its rows, its epochs and its first example. Nothing is downloaded."""

from dataclasses import replace
from itertools import groupby

from tf_train.data.sources import DATA_SETS
from tf_train.prompting.renderer import Renderer
from tf_train.terminal import number_of
from tf_train.training.data.encoding import Encoded
from tf_train.training.data.examples import check_source, is_on_disk
from tf_train.training.data.phase_data import PhaseData
from tf_train.training.data.schedule import Schedule
from tf_train.training.plan import TrainingPlan

_ROWS_TOKENISED = 256
_EXAMPLE_CHARACTERS = 440


def preview_phase(plan: TrainingPlan, data_dir: str | None, renderer: Renderer | None) -> tuple[str, str | None]:
    """A line on the rows and epochs, and one with the first example where the data and a `renderer` are there."""
    for source in plan.data:
        check_source(source)
    if not all(is_on_disk(source, data_dir) for source in plan.data):
        published = {source: DATA_SETS[source].train_rows if source in DATA_SETS else 0 for source in plan.data}
        rows = {source: min(count, plan.max_rows or count) for source, count in published.items()}
        return _rows_and_epochs(plan, rows), None
    data = PhaseData.load(plan, data_dir)
    counted = _rows_and_epochs(plan, {source: len(rows) for source, rows in data.examples.items()})
    if renderer is None:
        return counted, None
    start = replace(plan, steps=1, batch_size=min(_ROWS_TOKENISED, plan.steps * plan.batch_size))
    schedule = Schedule.of(replace(data, plan=start), renderer)
    return counted, _show(schedule.first_row(), renderer, plan.method)


def _rows_and_epochs(plan: TrainingPlan, rows: dict[str, int]) -> str:
    parts = []
    for source, count in rows.items():
        drawn, name = plan.steps * plan.batch_size * plan.data[source], f" of {source}" * (len(rows) > 1)
        if count:
            parts.append(f"{number_of(count, 'row')}{name}, {drawn / count:.3g} epochs")
        else:
            parts.append(f"{drawn:,.0f} rows drawn from {source}, whose size is on the hub")
    return "; ".join(parts)


def _show(row: Encoded, renderer: Renderer, method: str) -> str:
    marked = groupby(zip(row.tokens, row.learn, strict=True), key=lambda pair: pair[1])
    runs = [(learned, [token for token, _ in run]) for learned, run in marked]
    if len(runs) > 6:  # a long conversation: its start and its end
        runs = [*runs[:2], (False, []), *runs[-2:]]
    texts = [(learned, renderer.tokenizer.decode(tokens) or " [more turns] ") for learned, tokens in runs]
    # A part that is short leaves its room to the others.
    widths = range(_EXAMPLE_CHARACTERS, 0, -1)
    width = next(each for each in widths if sum(min(each, len(text)) for _, text in texts) <= _EXAMPLE_CHARACTERS)
    shown = "".join(f"«{_clip(text, width)}»" if learned else _clip(text, width) for learned, text in texts)
    if method == "sft":
        return f"First row ({len(row.tokens):,} tokens, {sum(row.learn):,} «learned»): {shown}"
    reward = f"rewarded for the answer {_clip(row.reference, 60)}" if row.reference else "scored by train.reward"
    return f"First prompt ({len(row.tokens):,} tokens): {shown}«the rollout, {reward}»"


def _clip(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2]} [...] {text[-(width // 2) :]}"
