"""The columns of an outcome. docs/formats.md explains each.

Every file has all of them, because pandas drops a column that the first file of a folder lacks. Changing them
takes a new format version and a migration.
"""

import pyarrow as pa

from tf_train.run_folder.state_file import FORMAT_VERSION

VERSION_KEY = b"tf_train_format_version"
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
        "written_answer": pa.string(),  # since version 2
    },
    metadata={VERSION_KEY: str(FORMAT_VERSION)},
)
