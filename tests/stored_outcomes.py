"""Runs that hold given results, as if they had been generated."""

import numpy as np
from simulated import prose

from tf_train.results.schema import DRIFT_LIKELIHOODS, DRIFT_RESPONSES, LIKELIHOODS, OUTCOMES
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


def store_fine_tune(
    out,
    right,
    kl,
    *,
    weights=(),
    taken_over=(),
    on_prompts=24,
    wiki=None,
    holdout_nats=None,
    asked="q",
    random=None,
    **settings,
):
    """A run with a checkpoint every 10 steps, and then blends, of which `right` and `kl` give each after the base.

    `right` counts the first of 60 held-out rows, or with `random` their chance. `kl` is the mean over 24 prompts.
    """
    run, end = RunFolder(out), 10 * (len(right) - len(weights))
    steps = [*range(0, end + 1, 10), *range(end + 1, end + 1 + len(weights))]
    trained = [{"name": "sft", "method": "sft", "start": 0, "steps": end, "lr": 1e-4, "seed": 0} | settings]
    trained[0]["holdout_tasks"] = ["holdout"]
    if weights:
        blend = {"name": "blend", "method": "blend", "start": end, "steps": len(weights), "parent": end}
        trained.append(blend | {"toward": 0, "weights": list(weights)})
    run.save_settings({"model": "base", "trained": trained})
    words = np.random.default_rng(0)
    answers, shares = [prose(words) for _ in range(24)], np.linspace(0.5, 1.5, 24)
    tables = {layout: [] for layout in (OUTCOMES, DRIFT_LIKELIHOODS, DRIFT_RESPONSES, LIKELIHOODS)}
    for place, (step, count, nats) in enumerate(zip(steps, [0, *right], [0, *kl], strict=True)):
        (run.checkpoints / f"step_{step}").mkdir(parents=True)
        phase, kind = ("base", "base") if not step else ("sft", "trained") if step <= end else ("blend", "blend")
        fixed = {"step": step, "phase": phase, "kind": kind, "sample": 0, "protocol": "p"}

        def rows(task, count, fixed=fixed):
            return [fixed | {"task": task, "problem_id": str(n), "problem_content": f"{n}"} for n in range(count)]

        def texts(task, rise):
            rises = rise * shares * (random.lognormal(0, 0.2, 24) if random else 1)
            return [
                row
                | {"text": "text", "bytes": 80, "tokens": 20, "log_rank": 1 + each}
                | {"log_prob": -20 * (2 + each), "first_log_prob": -2 - 6 * each}
                for row, each in zip(rows(task, 24), rises, strict=True)
            ]

        places = np.arange(60) + (random.normal(0, 6, 60) if random and step else 0)
        tables[OUTCOMES] += [
            row | {"problem_content": f"{asked}{n}", "answer": "a", "correct": bool(places[n] < count)}
            for n, row in enumerate(rows("holdout", 60))
        ]
        tables[DRIFT_LIKELIHOODS] += texts("drift", nats)
        for task, rises in {"wiki": wiki, "holdout": holdout_nats}.items():
            tables[LIKELIHOODS] += texts(task, [0, *rises][place]) if rises else []
        tables[DRIFT_RESPONSES] += [
            row
            | {"question": "Why?", "response_tokens": 9, "cut_off": False}
            | {"response": '{"queue": 1}' if step in taken_over and n < on_prompts else answer}
            for n, (row, answer) in enumerate(zip(rows("drift", 24), answers, strict=True))
        ]
    for layout, own in tables.items():
        if own:
            OutcomeStore(run, layout).append(own)
    return run
