"""Each checkpoint is asked as it will be used: in its own chat template and tokens, where it has any."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.errors import UserError
from tf_train.evaluation import history
from tf_train.prompting.renderer import Renderer
from tf_train.results.schema import STORES
from tf_train.results.store import Outcome, OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.measurements import PreparedTask
from tf_train.tasks.protocol import stored_protocol
from tf_train.terminal import say, step_list


def chat_format(checkpoint: Checkpoint, shared: Renderer) -> str | None:
    """A fingerprint of how it is asked in a chat, unless that is how step 0 is."""
    own = checkpoint.own_format and shared.in_format(checkpoint.own_format).chat_fingerprint()
    return own if own and own != shared.chat_fingerprint() else None


def format_error(checkpoint: Checkpoint, tasks: Sequence[PreparedTask], shared: Renderer) -> UserError | None:
    """Its tokenizer may be damaged, or its template refuse a problem."""
    if not checkpoint.own_format:
        return None
    try:
        chat_format(checkpoint, shared)
        for task in tasks:
            task.as_asked_of(checkpoint).longest()
    except UserError as error:
        return UserError(f"{checkpoint.name}, with its own tokenizer and chat template: {error}")
    return None


def record_formats(
    run: RunFolder, checkpoints: Iterable[Checkpoint], tasks: Sequence[PreparedTask], shared: Renderer
) -> None:
    sweep, examined = run.state.evaluation.sweep, [each for each in checkpoints if each.is_examined]
    formats = {each.step: chat_format(each, shared) for each in examined}
    changed = {step for step, own in formats.items() if own != sweep.chat_formats.get(step)}
    own_template = {each.step for each in examined if any(task.as_asked_of(each).has_own_template for task in tasks)}
    if new := sorted(own_template.difference(sweep.own_template_steps)):
        say(f"Step {step_list(new)} has its own chat template, and is scored with that.")
    if changed:
        _set_aside_other_tasks(run, changed, {task.name for task in tasks})
    kept = set(sweep.own_template_steps) - changed - {each.step for each in examined if not each.own_format}
    chat_formats = {step: own for step, own in sorted((sweep.chat_formats | formats).items()) if own}
    history.update(run, chat_formats=chat_formats, own_template_steps=sorted(kept | own_template))


def _set_aside_other_tasks(run: RunFolder, steps: Collection[int], named: Collection[str]) -> None:
    """A sweep checks the rows of its own tasks one by one. The others' come back, if valid, with their next sweep."""

    @cache
    def uses_chat(protocol: str) -> bool:
        return bool(stored_protocol(run, protocol).get("chat_template"))

    def is_current(row: Outcome) -> bool:
        return row["step"] not in steps or row["task"] in named or not uses_chat(row["protocol"])

    if moved := sum(OutcomeStore(run, each).keep_only(["step", "task", "protocol"], is_current) for each in STORES):
        say(f"{moved:,} outcomes of other tasks were asked in another chat format, and wait to be scored again.")
