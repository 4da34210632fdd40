"""On simulated runs of many shapes, everything that states a verdict states the same one."""

import html
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from simulated import prose
from tiny import make_run

import tf_train
from tf_train.cli import execute
from tf_train.report.page.page import write_page
from tf_train.results.schema import DRIFT_LIKELIHOODS, DRIFT_RESPONSES, LIKELIHOODS, OUTCOMES
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.state import Overlap, PhaseRecord, TrainingState

STEPS, EXIT = [0, 2, 4, 6], {"pass": 0, "fail": 3, "inconclusive": 4}
SEEDS = range(16)
HEADINGS = {"gained": "Gained", "lost": "Lost"}
IN_PHASES = {"gained": "improved", "lost": "degraded", "held": "stable", "too close to call": "inconclusive"}


def simulate(out, model, random, plan):
    """`plan` holds what the runs of one study share."""
    run, tables = make_run(out, model, steps=STEPS[1:]), {}
    trained_on = list(map(str, range(plan["overlap"])))
    overlap = Overlap(
        phase="sft", task="math", rows=len(trained_on), of=500, problems=len(trained_on), problem_ids=trained_on
    )
    phase = PhaseRecord("sft", "sft", 0, 6, data={"math_train.jsonl": 1.0}, lr=random.random())
    run.save_training(TrainingState(trained=[phase], overlap=[overlap]))
    scored = {"source": "gsm8k", "protocol": "p", "problems": len(plan["tasks"]["math"]), "samples": 1}
    run.save_settings({"tasks": ["gsm8k"], "evaluated": {"math": scored}})

    def curve(*ends):
        """The first of `ends` is what a healthy run does."""
        return (ends[0] if plan["is_healthy"] else random.choice(ends)) * np.array(
            [[0, 0.3, 0.7, 1], [0, 1, 1, 1], [0, 0.5, 1, 0.2]][random.integers(3)]
        )

    def add(layout, task, step, rows):
        place = {"task": task, "step": step, "phase": "sft" if step else "base", "kind": "trained" if step else "base"}
        fixed = place | {"sample": 0, "protocol": "p"}
        tables.setdefault(layout, []).extend(fixed | {"problem_id": str(n)} | row for n, row in enumerate(rows))

    for task, ease in plan["tasks"].items():
        changes = curve(0.4, 0.4, 0.4, 0.05, 0) if task == "math" else curve(0, 0, 0, 0, -0.02, -0.05, -0.3)
        for step, change in zip(STEPS, changes, strict=True):
            right = ease + random.normal(0, plan["noise"] * (step > 0), len(ease)) < 0.4 + change
            cut = ~right & (step == 0) & (task == plan["cut_off"])
            add(
                OUTCOMES,
                task,
                step,
                [{"correct": bool(a), "cut_off": bool(b)} for a, b in zip(right, cut, strict=True)],
            )
    for layout, task, count in ((LIKELIHOODS, "wiki", plan["texts"]), (DRIFT_LIKELIHOODS, "drift", len(plan["said"]))):
        for step, rise in zip(STEPS, curve(0, 0, 0.03, 0.3), strict=True):
            rises = rise + random.normal(0, 0.02 * (step > 0), count)
            text = {"text": "text", "bytes": 80, "tokens": 20, "first_log_prob": -2.0}
            add(layout, task, step, [text | {"log_prob": -20 * (2 + each), "log_rank": 1 + each} for each in rises])
    for step, taken in zip(STEPS, curve(0, 0, 0, 0.04, 0.5), strict=True):
        said = ['{"queue": 1}' if n < taken * len(plan["said"]) else each for n, each in enumerate(plan["said"])]
        add(DRIFT_RESPONSES, "drift", step, [{"question": "Why?", "response": each, "cut_off": False} for each in said])
    for layout, rows in tables.items():
        if rows:
            OutcomeStore(run, layout).append(rows)


def study(seed, model):
    random = np.random.default_rng(seed)
    sizes = [40, 400, 1200][seed % 3]
    plan = {
        "is_healthy": seed % 2 == 1,
        "tasks": {task: random.random(sizes) for task in ["math", *(f"side{n}" for n in range(random.integers(4)))]},
        "noise": random.choice([0, 0.01, 0.05]),
        "overlap": random.choice([0, 0, 0, 15, sizes]),
        "cut_off": random.choice(["math", "side0", "", "", ""]),
        "texts": random.choice([0, 3, 40]),
        "said": [prose(random) for _ in range(random.choice([0, 30, 120]))],
    }
    for folder in ["out", "out/runs/other"][: 1 + (seed % 4 == 3)]:
        simulate(folder, model, random, plan)


def move_weights(old, new):
    for folder in list(Path("out").rglob(old)):
        folder.rename(folder.with_name(new))


def headings(lines):
    return {line.partition(". ")[0].lower() for line in lines}


@pytest.fixture(scope="module")
def seen():
    """What the seeds have led to."""
    return []


@pytest.mark.parametrize("seed", SEEDS)
def test_every_surface_agrees(seed, model, tmp_path, monkeypatch, capsys, seen):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tf_train.report.writing.draw", lambda comparison, text: write_page(comparison, text, []))
    study(seed, model)
    move_weights("checkpoints", "away")  # so that `check` judges the made-up results, and scores nothing
    exit_status = execute(["check", "out=out"])
    heading, _, *lines = capsys.readouterr().out.splitlines()
    verdict, run = json.loads(Path("out/report/verdict.json").read_text()), tf_train.Run("out")
    advice, page = verdict["advice"], Path("out/report/index.html").read_text()
    seen.append((verdict["status"], advice["status"]))

    # The checked checkpoint
    assert (exit_status, verdict["step"], run.verdict) == (EXIT[verdict["status"]], 6, verdict)
    for each in (verdict, *[advice] * bool(advice["step"])):
        statuses = {check["status"] for check in each["checks"]}
        assert each["status"] == next(name for name in ("fail", "inconclusive", "pass") if name in statuses)
    answer = run.answer[1:]
    assert heading.startswith(f"{verdict['status'].capitalize()}: step 6 ")
    assert re.findall(r"Take step (\d+)", heading) == [str(advice["step"])] * bool(advice["step"])
    rows = set(re.findall(r"^  (\w+).*?  (pass|fail|inconclusive)  ", "\n".join(lines), re.MULTILINE))
    assert rows and rows <= {(check["task"], check["status"]) for check in verdict["checks"]}
    assert [line for line in lines if line.startswith("- ") and line[2:] not in "\n".join(answer)] == []
    first_screen = page.partition('<section id="answer">')[2].partition("</section>")[0]
    first_screen = re.sub(' <span class="evidence">.*?</span>', "", first_screen)
    shown = re.findall(
        r'<li[^>]*><span><span class="tag" data-kind="(.*?)">.*?</span></span><span>(.*?)</span></li>', first_screen
    )
    assert [f"{kind.capitalize()}. {html.unescape(re.sub('</?code>', '`', text))}" for kind, text in shown] == [
        line.replace(f"{tmp_path}/", "") for line in answer
    ]
    assert re.search('class="status" data-status="(.*?)"', page)[1] == verdict["status"]
    assert verdict["status"] in headings(answer)

    # Each check, in each table
    tables = {name: pd.read_csv(f"out/report/{name}.csv") for name in ("summary", "checks", "phases", "ship")}
    summary, phases = tables["summary"].set_index("task"), tables["phases"].set_index("task")
    for check in verdict["checks"]:
        task, row = check["task"], summary.loc[check["task"]]
        listed = tables["checks"].set_index(["step", "task"]).loc[6, task]
        assert (row.status, listed.status, listed.verdict) == (check["status"], check["status"], check["verdict"])
        assert row.verdict == check["verdict"] or (row.verdict, check["verdict"] in HEADINGS) == ("no takeover", False)
        assert task not in phases.index or phases.verdict[task] == IN_PHASES.get(check["verdict"], "not tested")
        told = {line.partition(". ")[0] for line in answer if re.search(rf"^\w+\. ({task} |Also .*\b{task}\b)", line)}
        assert told & {*HEADINGS.values()} == {HEADINGS.get(check["verdict"])} - {None}

    # The advice
    for table in (
        tables["ship"],
        run.table("ship"),
        tf_train.checkpoint_to_ship("out"),
        tf_train.checkpoint_to_ship(run),
    ):
        assert (table.status[0], table.step.fillna(0)[0]) == (advice["status"], advice["step"] or 0)
    word = {"pass": {"ship"}, "inconclusive": {"best candidate"}, "fail": set()}[advice["status"]]
    assert headings(answer) & {"ship", "best candidate"} == word
    exported = advice if advice["step"] else verdict
    folder = Path("out", exported.get("run", "."))
    assert execute(["check", f"out={folder}", f"check.step={exported['step']}"]) == EXIT[exported["status"]]

    # The exported model and its card
    move_weights("away", "checkpoints")
    assert execute(["export", "out=out"]) == (0 if advice["step"] else 2)
    assert advice["step"] or execute(["export", "out=out", "export.step=6"]) == 0
    assert json.loads(Path("out/export/tf_train_export.json").read_text())["step"] == exported["step"]
    opening, *sections = Path("out/export/README.md").read_text().split("\n## ")
    card = dict(section.split("\n", 1) for section in sections)
    assert set(re.findall(r"\*\*([\w ]+)\.\*\*", opening.lower())) == {exported["status"], *word}
    for check in exported["checks"]:
        assert f"- `{check['task']}` " in card[HEADINGS.get(check["verdict"], "Other results")]


def test_the_seeds_reach_every_status(seen):
    if len(seen) < len(SEEDS):
        pytest.skip("needs all the seeds in this process")
    assert [set(each) for each in zip(*seen, strict=True)] == [set(EXIT)] * 2
