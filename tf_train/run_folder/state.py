"""A run's state, as config.yaml holds it. Each part has one writer, which its docstring names.

The file's other keys are the settings that later commands take over. Only `pipeline.settings` reads and writes those.
"""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from tf_train.config.schema import Judge, Reward


@dataclass(frozen=True)
class BaseRecord:
    """The model that the run starts from. Written by `checkpoints.base_model.record_base`."""

    name: str
    revision: str | None = None
    fingerprint: str | None = None  # unknown where another trainer's checkpoint only names its base


@dataclass(frozen=True)
class PhaseRecord:
    """All that decided a phase's result. A blend has only the first five fields and the last four."""

    name: str
    method: str
    start: int
    steps: int
    parent: int = 0
    data: dict[str, float] = field(default_factory=dict)
    max_rows: int | None = None
    save_every: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    lora_rank: int | None = None
    lora_alpha: int | None = None
    max_tokens: int | None = None
    chat_template: bool | None = None
    save_dtype: str | None = None
    algorithm: str | None = None
    reward: str | None = None
    seed: int | None = None
    verl: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)
    template_args: dict[str, Any] = field(default_factory=dict)
    drop_overlap: bool = False
    holdout: float | str | None = None
    holdout_by: str | None = None  # what stays on one side of the split: a "conversation", or only a "prompt"
    anchor: float = 0.0
    anchor_rows: int = 0
    eaft: bool = False
    original: str | None = None  # the user's choice
    replay: float = 0.0
    replay_tokens: int | None = None
    replay_prompts: str | None = None  # the user's file, where they gave one
    replay_fingerprint: str | None = None  # of those prompts
    holdout_tasks: list[str] = field(default_factory=list)  # those that were taken from its data
    dropped_rows: list[str] = field(default_factory=list)  # for each source, their numbers from 0, between spaces
    rows: int | None = None
    data_fingerprint: str | None = None
    reward_fingerprint: str | None = None
    reward_columns_fingerprint: str | None = None  # of what the rows hand to the reward
    kl_reference: int | None = None
    toward: int | None = None
    weights: list[float] | None = None
    search: str | None = None  # "open" or "ended", where the weights are those that a search has tried so far
    averaged: list[int] = field(default_factory=list)  # steps, where the blend is their mean

    @property
    def end(self) -> int:
        return self.start + self.steps

    @property
    def last_saved(self) -> int:
        """A search may end before it has used all of its steps."""
        return self.start + len(self.weights or ()) if self.search == "ended" else self.end


@dataclass(frozen=True)
class OriginRecord:
    """Where a branch leaves another run."""

    run: str
    step: int
    weights: str
    steps: list[int]  # the checkpoints that lead to `step`, and itself
    phase_ends: dict[str, int]
    phases: list[PhaseRecord]
    base: BaseRecord
    lora_rank: int
    lora_alpha: int
    is_outside: bool = False  # `run` is then another trainer's checkpoint
    is_repaired: bool = False  # by the branch, which takes over no earlier checkpoint

    @property
    def checkpoint(self) -> str:
        return self.run if self.is_outside else f"{self.run}/checkpoints/step_{self.step}"


class Overlap(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How many of a phase's rows match the problems of a `task`, or the rows of an `earlier_phase`."""

    phase: str
    task: str | None = None
    earlier_phase: str | None = None
    rows: int
    of: int
    problems: int = 0
    problem_ids: list[str] = []  # msgspec copies it
    compared: list[str] = []  # fingerprints of the data with the task, whole and as far as it was scored
    unchecked: str | None = None  # why the data could not be read. The counts are then earlier ones, or 0


@dataclass(frozen=True)
class TrainingState:
    """Written by `training.run_trainer`. Each sweep completes `overlap`, in `training.data.overlap_record`."""

    origin: OriginRecord | None = None
    reuses_outcomes_of: str | None = None
    trained: list[PhaseRecord] = field(default_factory=list)
    overlap: list[Overlap] = field(default_factory=list)

    @property
    def repaired_step(self) -> int | None:
        return self.origin.step if self.origin and self.origin.is_repaired else None

    @property
    def knows_overlap(self) -> bool:
        """Of the tasks with all that the checkpoints were trained on."""
        is_ours = not (self.origin and self.origin.is_outside)
        return is_ours and bool(self.overlap) and not any(each.unchecked for each in self.overlap)

    @property
    def all_phases(self) -> list[PhaseRecord]:
        """Those that a branch inherited, and then its own."""
        return [*(self.origin.phases if self.origin else []), *self.trained]


@dataclass(frozen=True)
class GuardStop:
    """Why training ended before its last step. Written by `pipeline.guard` or the callback, as `guard_stop`."""

    step: int  # the first checkpoint at which the loss was established
    last_step: int  # the last that was trained
    task: str
    keep: int  # the newest earlier checkpoint that shows no loss, or the step that the run started from
    evidence: str  # a clause
    # The guard's settings. With others, the stored scores are judged anew.
    tasks: list[str] = field(default_factory=list)
    margin: float = 0.0


@dataclass(frozen=True)
class EvaluatedTask:
    source: str
    protocol: str
    problems: int
    samples: int
    group: str | None = None
    group_size: int | None = None  # the group's tasks, with any that `data_dir` lacks
    stores: dict[str, str] = field(default_factory=dict)  # where it is not outcomes/ alone: each one's protocol
    scored: int | None = None  # under eval.until_decided, how many of its problems are asked for so far
    not_checked: str | None = None  # for an ability that the template or the base lacks: a clause that says so

    @property
    def asked(self) -> int:
        return self.scored or self.problems


@dataclass(frozen=True)
class HubRecord:
    """A checkpoint on the hub, as the run first found it."""

    commit: str
    step: int
    weights: str
    rank: int
    phase: str
    kind: str


@dataclass(frozen=True)
class SweepRecord:
    # What a machine chose where the user did not. Later commands keep to it, on any machine.
    default_engine: str | None = None
    default_dtype: str | None = None
    steps: list[int] = field(default_factory=list)
    failed: dict[int, str] = field(default_factory=dict)
    abandoned: list[int] = field(default_factory=list)
    # Checkpoints past the step that a trainer went back to, each with a stamp that changes once it is written anew.
    left_over: dict[int, str] = field(default_factory=dict)
    commits: dict[str, HubRecord] = field(default_factory=dict)  # by id and revision
    doubts: dict[int, list[str]] = field(default_factory=dict)  # each is a sentence that lacks its subject, the step
    remarks: list[str] = field(default_factory=list)  # on the checkpoints as a whole
    overridden_bases: list[str] = field(default_factory=list)  # adapters named these, and model= overrode them
    earlier_checkpoints: dict[int, str] = field(default_factory=dict)  # scored, and no longer named by `checkpoints`
    losses: dict[int, str] = field(default_factory=dict)  # a few from another trainer's log, by step
    chat_formats: dict[int, str] = field(default_factory=dict)  # fingerprints of those that are not step 0's
    own_template_steps: list[int] = field(default_factory=list)  # scored with another chat template than step 0
    put_off: list[str] = field(default_factory=list)  # the tasks of a `check` that has not come to its end


@dataclass(frozen=True)
class EvaluationState:
    """Written by `evaluation.history`."""

    evaluated: dict[str, EvaluatedTask] = field(default_factory=dict)
    sweep: SweepRecord = field(default_factory=SweepRecord)


@dataclass(frozen=True)
class ImportState:
    """Written by `importers.storing`."""

    contents: dict[str, dict[str, str]] = field(default_factory=dict)  # by source, a digest of each step and task
    notes: dict[str, list[str]] = field(default_factory=dict)
    groups: dict[str, list[str]] = field(default_factory=dict)
    files: dict[str, list[str]] = field(default_factory=dict)  # by source, its files in outcomes/
    retiring: list[str] | None = None  # set while an import's files move into place: see `results.staging`


@dataclass(frozen=True)
class RunState:
    """Empty for a new run."""

    base: BaseRecord | None = None
    training: TrainingState = field(default_factory=TrainingState)
    evaluation: EvaluationState = field(default_factory=EvaluationState)
    imported: ImportState | None = None
    guard: GuardStop | None = None
    versions: dict[str, str] = field(default_factory=dict)
    # The few settings that describe the results, and that stages therefore read.
    model: str | None = None
    checkpoints: Any = None
    description: str | None = None
    judge: Judge = field(default_factory=Judge)
    reward: Reward = field(default_factory=Reward)

    @classmethod
    def parse(cls, document: dict[str, Any]) -> "RunState":
        """In the file, the fields of `training` and `evaluation` stand beside all other keys."""
        parts = {"training": document, "evaluation": document, "guard": document.get("guard_stop")}
        return msgspec.convert(document | parts, cls)
