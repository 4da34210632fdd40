"""How often each training problem of an RL phase was solved, each time that it was drawn."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tf_train import atomic
from tf_train.run_folder.folder import RunFolder


@dataclass(frozen=True)
class StepTally:
    step: int  # whose update learned from these rollouts
    samples: int  # of each problem
    problems: list[str]
    right: list[int] | None  # unless the reward does not say what is right


class RolloutStore:
    def __init__(self, run: RunFolder, phase: str) -> None:
        self._tallies, self._problems = run.rollouts / f"{phase}.jsonl", run.rollouts / f"{phase}.parquet"

    def write_problems(self, problems: pa.Table) -> None:
        """With the columns problem_id, question and reference."""
        with atomic.replacing(self._problems) as scratch:
            pq.write_table(problems, scratch)

    def append(self, tally: StepTally) -> None:
        """The line break comes first, so that a line which a crash cut short spoils no other."""
        with self._tallies.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(tally))

    def tallies(self, steps: Collection[int]) -> list[StepTally]:
        """A step that was trained again, after a crash, counts as it was last."""
        by_step = {}
        for line in self._tallies.read_bytes().splitlines() if self._tallies.exists() else ():
            with suppress(msgspec.DecodeError):
                tally = msgspec.json.decode(line, type=StepTally)
                by_step[tally.step] = tally
        return [by_step[step] for step in sorted(by_step) if step in steps]

    def problems(self) -> pd.DataFrame:
        return pd.read_parquet(self._problems).drop_duplicates("problem_id")
