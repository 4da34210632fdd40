"""The stores of a run, and the columns of each. docs/formats.md explains each.

Every file has all of them, because pandas drops a column that the first file of a folder lacks. Changing them
takes a new format version, in `run_folder.migration`.
"""

from dataclasses import dataclass

import pyarrow as pa

from tf_train.run_folder.migration import FORMAT_VERSION

VERSION_KEY = b"tf_train_format_version"
_METADATA = {VERSION_KEY: str(FORMAT_VERSION)}
IMPORTED = "imported"  # as a grader, a judge or a reward's source
IDENTITY = ["task", "step", "problem_id", "sample"]  # no two current outcomes share all four

SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "task": pa.string(),
        "problem_id": pa.string(),
        "sample": pa.int64(),
        "response": pa.large_string(),
        "answer": pa.string(),
        "correct": pa.bool_(),
        "reward": pa.float64(),
        "protocol": pa.string(),
        # With step, protocol and sample, these two identify a response.
        "weights": pa.string(),
        "problem_content": pa.string(),
        "phase": pa.string(),
        "kind": pa.string(),
        "question": pa.large_string(),
        "choices": pa.list_(pa.string()),
        "reference": pa.string(),
        "seed": pa.int64(),
        "choice_log_probs": pa.list_(pa.float64()),
        "mean_log_prob": pa.float64(),
        "response_tokens": pa.int64(),
        "cut_off": pa.bool_(),
        "prompt_truncated": pa.bool_(),
        "grader": pa.string(),
        "failure": pa.string(),
        "rule_correct": pa.bool_(),
        "judge": pa.string(),
        "judge_correct": pa.bool_(),
        "reward_source": pa.string(),
        "step_rewards": pa.list_(pa.float64()),
        "written_answer": pa.string(),
        "score": pa.float64(),
    },
    metadata=_METADATA,
)

_WHAT_WAS_ASKED = {
    name: SCHEMA.field(name).type
    for name in (
        *("step", "task", "problem_id", "sample", "protocol", "weights", "problem_content"),
        *("phase", "kind", "prompt_truncated"),
    )
}
_LIKELIHOOD_SCHEMA = pa.schema(
    _WHAT_WAS_ASKED
    | {
        "text": pa.string(),  # its start
        "bytes": pa.int64(),
        "tokens": pa.int64(),
        "log_prob": pa.float64(),
        "first_log_prob": pa.float64(),
        "log_rank": pa.float64(),
    },
    metadata=_METADATA,
)
_RESPONSE_SCHEMA = pa.schema(
    _WHAT_WAS_ASKED
    | {name: SCHEMA.field(name).type for name in ("question", "seed", "response", "response_tokens", "cut_off")}
    | {"token_ids": pa.list_(pa.int32())},
    metadata=_METADATA,
)
SCORES = pa.schema(
    {
        "task": pa.string(),
        "step": pa.int64(),
        "accuracy": pa.float64(),
        "stderr": pa.float64(),
        "problems": pa.float64(),
        "metric": pa.string(),
        "protocol": pa.string(),
        "source": pa.string(),
        "phase": pa.string(),
    }
)


@dataclass(frozen=True)
class StoreLayout:
    folder: str
    superseded: str
    schema: pa.Schema
    labels: tuple[str, ...] = ()  # a row whose values in these are out of date is graded again, with no model


def _beside_outcomes(folder: str, schema: pa.Schema) -> StoreLayout:
    return StoreLayout(folder, f"{folder}/_superseded", schema)  # pandas skips a folder whose name starts so


OUTCOMES = StoreLayout("outcomes", "superseded", SCHEMA, ("reference", "grader"))
LIKELIHOODS = _beside_outcomes("likelihoods", _LIKELIHOOD_SCHEMA)
DRIFT_RESPONSES = _beside_outcomes("drift/responses", _RESPONSE_SCHEMA)
BASE_SAMPLES = _beside_outcomes("drift/base_samples", _RESPONSE_SCHEMA)
DRIFT_LIKELIHOODS = _beside_outcomes("drift/likelihoods", _LIKELIHOOD_SCHEMA)
STORES = (OUTCOMES, LIKELIHOODS, DRIFT_RESPONSES, BASE_SAMPLES, DRIFT_LIKELIHOODS)
