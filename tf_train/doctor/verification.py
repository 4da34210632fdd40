"""Whether a stage that exited well also computed the right thing. Each function returns what it saw, or raises."""

import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.training import rollout_gap

# In nats, for a choice of a few tokens. Each is several times the dtype's rounding.
ENGINE_TOLERANCE = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.15}
# Checkpoints must be this many tolerances apart, or an engine that served the wrong one could pass.
_SEPARATION = 3
_LEAST_FALL_IN_LOSS = 0.1
_BUG = "This may be a bug in tf-train or in a library: attach the doctor's file to a bug report."

Scores = dict[int, np.ndarray]  # by step, the log-likelihood of every choice of every problem


class WrongResult(Exception):
    def __init__(self, cause: str, cure: str = _BUG) -> None:
        super().__init__(cause)
        self.cause, self.cure = cause, cure


def verify_sft(metrics: Sequence[dict[str, Any]]) -> str:
    _require_finite(metrics, "loss", "grad_norm")
    first, last = metrics[0]["loss"], metrics[-1]["loss"]
    if last > first - _LEAST_FALL_IN_LOSS:
        raise WrongResult(f"the loss did not fall: it went from {first:.2f} to {last:.2f}")
    return f"the loss fell from {first:.2f} to {last:.2f}"


def verify_grpo(metrics: Sequence[dict[str, Any]], dtype: str) -> str:
    _require_finite(metrics, "grad_norm", rollout_gap.GAP)
    if not any(line["grad_norm"] for line in metrics[:-1]):
        raise WrongResult("every gradient was zero, so the weights never changed")
    for line in metrics:
        if cause := rollout_gap.mismatch(line, in_16_bits=dtype != "float32"):
            raise WrongResult(cause)
    gap = max(line[rollout_gap.GAP] for line in metrics)
    return f"rollouts come from the current weights (log-probabilities within {gap:.1g})"


def _require_finite(metrics: Sequence[dict[str, Any]], *names: str) -> None:
    for line in metrics:
        for name in names:
            if line.get(name) is None:
                raise WrongResult(f"{name} is missing or not finite at step {line['step']}")


def read_scores(run: RunFolder) -> Scores:
    outcomes = OutcomeStore(run).load().dropna(subset="choice_log_probs").sort_values("problem_id")
    return {int(step): np.concatenate(rows.choice_log_probs.tolist()) for step, rows in outcomes.groupby("step")}


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.abs(one - other).mean())


def verify_checkpoints_differ(scores: Scores, checkpoints: int, dtype: str) -> str:
    if len(scores) != checkpoints + 1:
        raise WrongResult(f"{len(scores)} of {checkpoints + 1} models were scored")
    for one, other in combinations(scores, 2):
        if (gap := _distance(scores[one], scores[other])) < _SEPARATION * ENGINE_TOLERANCE[dtype]:
            earlier = f"checkpoint {one}" if one else "the base"
            raise WrongResult(f"checkpoint {other} scores like {earlier} ({gap:.1g} apart), so its weights went unused")
    return f"{len(scores)} models score differently"


def verify_engines_agree(vllm: Scores, transformers: Scores, dtype: str) -> str:
    gaps = {step: _distance(vllm[step], scores) for step, scores in transformers.items()}
    step, tolerance = max(gaps, key=gaps.__getitem__), ENGINE_TOLERANCE[dtype]
    if not gaps[step] <= tolerance:
        raise WrongResult(
            f"vLLM's log-likelihoods are {gaps[step]:.2g} from those of transformers at "
            f"{f'checkpoint {step}' if step else 'the base'}, and {dtype} explains {tolerance:g}",
            "Sweep with eval.engine=transformers, and attach the doctor's file to a bug report.",
        )
    closest = min(_distance(one, other) for one, other in combinations(transformers.values(), 2))
    return f"vLLM is within {gaps[step]:.1g} of transformers, and the closest two models are {closest:.2g} apart"


def workers_that_scored(log: str) -> int:
    """A worker that was replaced counts once, where the log names its GPUs."""
    slot_of = {}
    for process, host, gpus in re.findall(r"worker (\d+): starting \w+ on (\S+)(?: with GPUs (\S+))?", log):
        slot_of[host, process] = host, gpus or process
    scored = set(re.findall(r"worker (\d+): loaded step", log))
    return len({slot for (_, process), slot in slot_of.items() if process in scored})
