"""An export from start to end. One that is already there is kept, and only its card follows the results."""

from collections.abc import Callable

import psutil

from tf_train.exporting.card import Evidence, check_sentence, model_card
from tf_train.exporting.destination import CARD, Destination, ExportRecord, WrittenModel, describe_distance
from tf_train.exporting.original import note_original
from tf_train.exporting.source import ExportSource
from tf_train.run_folder.state import TrainingState
from tf_train.terminal import in_units, printable, say, warn


def write_export(
    source: ExportSource, training: TrainingState, evidence: Evidence, destination: Destination, dtype: str | None
) -> None:
    def card(model: WrittenModel) -> str:
        return model_card(source, training, evidence, model)

    if record := destination.holds(source.identity(dtype)):
        model = record.model
        say("The folder already holds this model.")
        if not destination.update_card(record, card(model)):
            warn(f"{CARD} was edited, and is left as it is. Delete it to get a card with the current results.")
    else:
        model = _write_anew(source, destination, dtype, card)
    for difference in source.differences_from_scoring():
        warn(f"this model is not quite what was scored. {difference}")
    (warn if model.exceeds_tolerance(model.distance) else say)(check_sentence(model))
    if model.needs_float32:
        say(
            "It is float32, so give vLLM --dtype float32. In bfloat16 it would be off by "
            f"{describe_distance(model.bfloat16_distance or 0, model.effect)}."
        )
    print(printable(str(destination.path)))


def _write_anew(
    source: ExportSource, destination: Destination, dtype: str | None, card: Callable[[WrittenModel], str]
) -> WrittenModel:
    destination.check_replaceable()
    if earlier := destination.record():
        say(f"It replaces an earlier export of step {earlier.step}.")
    if (needed := 4 * source.weight_count()) > (free := psutil.virtual_memory().available):
        warn(f"the model takes {in_units(needed)} of memory in float32, and only {in_units(free)} is free.")
    with destination.workspace() as scratch:
        destination.check_free_space(source.bytes_needed(dtype))
        from tf_train.exporting.model_files import write_model  # imports torch, which a repeat does without

        staged = scratch / "model"
        model = write_model(source.fetched(scratch / "fetched"), staged, dtype)
        (staged / CARD).write_text(card(model), "utf-8")
        checkpoint = source.checkpoint
        original = note_original(source.base) if source.base else None
        identity = source.identity(dtype)
        destination.commit(staged, ExportRecord(checkpoint.step, checkpoint.weights, identity, model, {}, original))
    return model
