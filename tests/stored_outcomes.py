"""A run that holds given responses, as if they had been generated."""

from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.outcome_grader import OutcomeGrader
from tf_train.tasks.problem import Problem, Task


def store_responses(out, responses, reference="4", step=1):
    run, problem = RunFolder(out), Problem("0", "What is 2+2?", reference)
    run.save_settings({})
    fixed = {
        "step": step,
        "phase": "sft",
        "kind": "trained",
        "question": problem.question,
        "problem_content": problem.content,
        "protocol": "p",
    }
    rows = [fixed | {"sample": n, "response": each, "mean_log_prob": -1.0 - n} for n, each in enumerate(responses)]
    OutcomeStore(run).append(OutcomeGrader(Task("t", (problem,))).grade_all(rows, [problem] * len(rows)))
    return run
