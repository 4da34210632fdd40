"""What a repair trains on, and how: what its command says, then what it has begun with, then as the fine-tune was."""

from collections import Counter
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tf_train.checkpoints.locations import Location, trainer_state
from tf_train.config.compose import Request
from tf_train.config.schema import Train, VerlKeys
from tf_train.pipeline.settings.settle import stored_config
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import PhaseRecord
from tf_train.training.outside_checkpoint import stays_an_adapter

_ANCHOR = 1.0
_FEWEST_STEPS, _MOST_STEPS, _OUTSIDE_STEPS, _OUTSIDE_BATCH = 24, 200, 48, 8


def repair_folder(run: RunFolder, step: int) -> RunFolder:
    """The repair of another step keeps its own."""
    usual = RunFolder(run.runs / "repair")
    origin = usual.state.training.origin
    is_free = origin.step == step if origin else not usual.state.training.trained
    return usual if is_free else RunFolder(run.runs / f"repair_{step}")


def settle_repair_training(request: Request, repair: RunFolder, phases: list[PhaseRecord], location: Location) -> Train:
    """`phases` led to the checkpoint, and are empty where another trainer made it."""
    train = _as_trained(phases) if phases else _as_logged(location)
    if repair.state.training.trained:
        train = stored_config(repair).train
    named = {each.name: getattr(request.config.train, each.name) for each in fields(Train)}
    named = {name: value for name, value in named.items() if request.names(f"train.{name}")}
    if "data" in named and phases and _sources(named["data"]) != _sources(_as_trained(phases).data):
        train = replace(train, holdout=None, drop_overlap=True, max_rows=None, columns={})
    return replace(replace(train, epochs=None) if "steps" in named else train, **named)


def _sources(data: Any) -> set[Path]:
    return {Path(source).expanduser().resolve() for source in ([data] if isinstance(data, str) else data or ())}


def _as_trained(phases: list[PhaseRecord]) -> Train:
    """On the data of all phases, so that what each taught is kept."""
    last, shares = phases[-1], Counter[str]()
    for phase in phases:
        shares.update(phase.data)
    train = Train(
        data=dict(shares) or None,
        columns={name: column for phase in phases for name, column in phase.columns.items()},
        holdout=last.holdout,
        drop_overlap=last.drop_overlap,
        max_rows=last.max_rows,
        chat_template=last.chat_template,
        template_args=last.template_args,
        original=last.original,
        anchor=_ANCHOR,
        steps=min(max(sum(phase.steps for phase in phases) // 2, _FEWEST_STEPS), _MOST_STEPS),
        save_every=None,
        batch_size=_OUTSIDE_BATCH,
    )
    if last.method != "sft":
        return train
    own = {"batch_size": last.batch_size, "lr": last.lr, "max_tokens": last.max_tokens, "verl": VerlKeys(sft=last.verl)}
    return replace(train, **own)  # type: ignore[arg-type]


def _as_logged(location: Location) -> Train:
    """Trainer and TRL keep their learning rates in each checkpoint. An adapter's is too high once it is merged."""
    state, rate = trainer_state(location.place) if isinstance(location.place, Path) else {}, None
    with suppress(KeyError, TypeError, ValueError):
        rate = max(float(line["learning_rate"]) for line in state["log_history"] if "learning_rate" in line) or None
    usual = Train(holdout="auto", anchor=_ANCHOR, steps=_OUTSIDE_STEPS, save_every=None, batch_size=_OUTSIDE_BATCH)
    layout = location.layout(allow_pickle=True) if rate else None  # which loads nothing
    return usual if layout and layout.rank and not stays_an_adapter(layout) else replace(usual, lr=rate)
