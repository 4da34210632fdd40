"""Results by training step, in TensorBoard or Weights & Biases."""

import os
import shutil
import time
from collections.abc import Sequence

import pandas as pd

from tf_train.errors import RunError, first_line
from tf_train.run_folder.folder import RunFolder

_CURVES = ("accuracy", "cut_off", "no_answer", "response_tokens", "bits_per_byte", "log_rank", "kl", "first_token_kl")


def send(tables: Sequence[pd.DataFrame], run: RunFolder, loggers: Sequence[str]) -> None:
    if not loggers:
        return
    curves = (
        table.melt(["step", "task"], [name for name in _CURVES if name in table]) for table in tables if len(table)
    )
    values = pd.concat(curves).dropna()
    by_step = {
        int(step): {f"{row.variable}/{row.task}": float(row.value) for row in rows.itertuples()}
        for step, rows in values.groupby("step")
    }
    for name in loggers:
        try:
            {"tensorboard": _to_tensorboard, "wandb": _to_wandb}[name](by_step, run)
        except Exception as error:  # each has errors of its own
            raise RunError(f"the report is written, but {name} did not take it: {first_line(error)}") from None


def _to_tensorboard(by_step: dict[int, dict[str, float]], run: RunFolder) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    folder = run.logs / "tensorboard" / "eval.results"
    shutil.rmtree(folder, ignore_errors=True)  # or each step would stand twice
    writer = EventFileWriter(str(folder))
    for step, values in by_step.items():
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
        writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
    writer.close()


def _to_wandb(by_step: dict[int, dict[str, float]], run: RunFolder) -> None:
    import wandb

    project, folder = os.environ.get("WANDB_PROJECT", "tf-train"), run.log("wandb").parent
    with wandb.init(project=project, name=f"{run.path.name} results", job_type="report", dir=folder) as sent:
        for step, values in by_step.items():
            sent.log(values, step=step)
