"""What a phase would train on, for a dry run: its rows, its epochs and its first example."""

from dataclasses import replace
from itertools import groupby

from tf_train.prompting.renderer import Renderer
from tf_train.terminal import number_of, say, warn
from tf_train.training.algorithms import DYNAMIC_SAMPLING
from tf_train.training.data.encoding import Encoded
from tf_train.training.data.phase_data import PhaseData
from tf_train.training.data.schedule import Schedule
from tf_train.training.plan import TrainingPlan

_ROWS_TOKENISED = 4096
_EXAMPLE_CHARACTERS = 440


def first_example(data: PhaseData, renderer: Renderer) -> str:
    plan = data.plan
    drawn = min(_ROWS_TOKENISED, plan.steps * plan.batch_size)
    if drawn < min(plan.steps * plan.batch_size, data.rows):
        say(f"Phase {plan.name}: a dry run tokenises only the first {drawn:,} rows that are drawn.")
    one_step = replace(plan, steps=1, batch_size=drawn, replay=0.0, anchor=0.0, anchor_rows=0)
    one_step = replace(one_step, verl=plan.verl | {f"{DYNAMIC_SAMPLING}.enable": False})
    schedule = Schedule.of(replace(data, plan=one_step), renderer)
    if notice := schedule.end_of_turn_notice():
        warn(notice)
    *earlier, last = schedule.first_row
    shown = _show(last, renderer, plan.method)
    return shown.replace("First row", f"First row's last of {len(earlier) + 1} sequences", 1) if earlier else shown


def rows_and_epochs(plan: TrainingPlan, rows: dict[str, int]) -> str:
    parts, task_rows = [], plan.steps * plan.batch_size - plan.replayed_rows
    for source, count in rows.items():
        drawn, name = task_rows * plan.data[source], f" of {source}" if len(rows) > 1 else ""
        if count:
            parts.append(f"{number_of(count, 'row')}{name}, {drawn / count:.3g} epochs")
        else:
            parts.append(f"{drawn:,.0f} rows drawn from {source}, whose size is on the hub")
    for purpose, count in {"self-replay": plan.replay_responses, "the anchor": plan.anchor_responses}.items():
        if count:
            prompts = plan.replay_prompts or "prompts of its own"
            parts.append(f"{number_of(count, 'response')} of the base model for {purpose}, to {prompts}")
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
