"""Grading 9 checkpoints, 30 problems and 64 samples, against a math-verify loop on the same responses.

python benchmarks/grading_speed.py DATA

No such sweep is public, so each response is a real solution's text with a drawn final answer: the right one about a
third of the time, and else one of a long tail of wrong ones, as in the samples of a real model.
"""

import json
import logging
import sys
import time
from pathlib import Path

import numpy as np
from grading_accuracy import plain_math_verify

from tf_train.config.schema import Eval
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.outcome_grader import OutcomeGrader
from tf_train.tasks.problem import Task


def compare(task: Task, texts: list[str], wrong: list[str]) -> None:
    chance, problems, responses = np.random.default_rng(0), [], []
    for problem in task.problems[:30]:
        solved, others = chance.beta(0.5, 1), chance.permutation(wrong)
        for _ in range(9 * 64):
            answer = problem.reference if chance.random() < solved else others[chance.zipf(1.3) % len(others)]
            responses.append(f"{texts[chance.integers(len(texts))]}\n\nFinal Answer: $\\boxed{{{answer}}}$")
            problems.append(problem)
    started = time.monotonic()
    ours = OutcomeGrader(task).grade_all([{"response": each} for each in responses], problems)
    seconds, started = time.monotonic() - started, time.monotonic()
    theirs = [plain_math_verify(each, problem.reference) for each, problem in zip(responses, problems, strict=True)]
    peer = time.monotonic() - started
    distinct = len({(each["written_answer"], each["reference"]) for each in ours})
    differing = sum(each["correct"] != other for each, other in zip(ours, theirs, strict=True))
    print(
        f"{task.name}: {len(ours):,} responses, {distinct:,} distinct pairs, {differing} verdicts differ. "
        f"tf-train {seconds:.1f} s, math-verify {peer:.1f} s. Ratio: {peer / seconds:.1f}"
    )


if __name__ == "__main__":
    logging.disable()
    lines = Path(sys.argv[1], "graded_responses/math_qwen.jsonl").read_text().splitlines()
    solutions = [json.loads(line)["response"].replace("\\boxed", "") for line in lines]
    aime, math = load_tasks(["aime24", "math500"], sys.argv[1], Eval())
    compare(aime, solutions, [str(number) for number in range(1000)])
    compare(math, solutions, [problem.reference for problem in math.problems])
