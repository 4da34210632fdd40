"""Which checkpoint is exported, and what its card says, on runs whose results are made up to order."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from commands import tf_train
from huggingface_hub import ModelCard
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from tiny import make_run, sums, write_rows

from tf_train import Run
from tf_train.exporting.card import code, name, text
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.state import OriginRecord, Overlap, PhaseRecord, TrainingState
from tf_train.tasks.outcome_grader import OutcomeGrader
from tf_train.tasks.problem import Problem, Task

PROBLEMS = [Problem(str(n), f"Question {n}", "4") for n in range(100)]
SFT = PhaseRecord("sft", "sft", 0, 4, data={"/home/me/math_train.jsonl": 1.0}, batch_size=8, lr=1e-4, lora_rank=4)


def scored_run(out, base, phase=SFT, **right):
    """`right` gives, for each task, how many of 100 problems steps 0, 2 and 4 solve."""
    run = make_run(out, base)
    run.save_training(TrainingState(trained=[phase]))
    answers = {}
    for task, counts in right.items():
        grader, rows = OutcomeGrader(Task(task, tuple(PROBLEMS))), []
        for is_right in (True, False):
            fixed = {"sample": 0, "protocol": "p", "response": r"\boxed{4}" if is_right else r"\boxed{5}"}
            (answers[is_right],) = grader.grade_all([fixed], PROBLEMS[:1])
        for step, count in zip((0, 2, 4), counts, strict=False):
            place = {"step": step, "phase": "sft" if step else "base", "kind": "trained" if step else "base"}
            for number, problem in enumerate(PROBLEMS):
                own = {"problem_id": problem.id, "question": problem.question, "problem_content": problem.content}
                rows.append(answers[number < count] | place | own)
        OutcomeStore(run).append(rows)
    return run


def exported_step():
    return json.loads(Path("out/export/tf_train_export.json").read_text())["step"]


def card():
    """The opening, and each section by its title."""
    opening, *sections = ModelCard.load("out/export/README.md").text.split("\n## ")
    return {"": opening} | dict(section.split("\n", 1) for section in sections)


def test_the_advised_step_is_exported_and_one_that_is_ruled_out_says_so(export, model):
    scored_run("out", model, math=(20, 60, 90), facts=(80, 79, 40), verse=(50,))
    assert "no checkpoint is scored on every task" in export(status=2)
    export("export.step=2")
    assert "`verse`: the run has this task, but no result at this step" in card()["Not checked"]
    shutil.rmtree("out")

    scored_run("out", model, math=(20, 60, 90), facts=(80, 79, 40))
    assert "warning" not in export()
    assert exported_step() == 2
    assert "**Best candidate.** For `math`, it is the best" in card()[""]
    assert "`facts` changed by -1.0 points, but -4.4 points is not excluded" in card()[""]
    assert "`math` rose from 20.0% to 60.0% (+40.0 points" in card()["Gained"]
    assert "No loss is established" in card()["Lost"]
    assert "Whether it still answers ordinary prompts" in card()["Not checked"]
    assert "SFT on `math_train.jsonl`, 2 of 4 steps" in card()["Training"]

    assert "warning: Fail. Step 4 is ruled out" in export("export.step=4")
    assert "**Fail.** This checkpoint is ruled out" in card()[""]
    assert "`facts` fell from 80.0% to 40.0% (-40.0 points" in card()["Lost"]
    assert "already holds this model" in export("report.margin=0.55")
    assert "**Ship.**" in card()[""]


def test_with_no_advice_it_says_why_and_how_to_name_a_step(export, model):
    make_run("unscored", model, steps=[2])
    scored_run("out", model, math=(20, 60, 90), facts=(80, 50, 40))
    scored_run("aimless", model, facts=(80, 80, 80))
    causes = {"out": "falls past the margin", "unscored": "not scored yet", "aimless": "report.target="}
    for out, cause in causes.items():
        said = export(f"out={out}", status=2)
        assert cause in said
        assert "export.step=N" in said


def test_imported_results_have_no_weights(export, computed):
    Path("table.csv").write_text("task,step,problem_id,correct\nt,0,a,0\nt,1,a,1\n")
    tf_train("import", "source=table.csv", "out=out")
    for keys in ([], ["export.step=1"]):
        assert "holds imported results, and no weights" in export(*keys, status=2)


def test_the_advice_covers_every_run_of_the_study(export, model):
    scored_run("out", model, math=(20, 30, 90), facts=(80, 80, 40))
    scored_run("out/runs/gentle", model, replace(SFT, lr=1e-5, replay=0.25), math=(20, 50, 80), facts=(80, 80, 80))
    (advice,) = Run("out").table("ship").itertuples()
    assert (advice.run, advice.step) == ("runs/gentle", 4)
    export()
    assert "rose from 20.0% to 80.0%" in card()["Gained"]
    assert "learning rate 1e-05" in card()["Training"]
    assert "25% of each batch was the base model's own responses" in card()["Training"]


def test_a_run_of_the_study_is_named_in_any_way_and_judged_for_the_studys_target(export, model):
    scored_run("out", model, math=(20, 70, 90), facts=(80, 80, 40))
    other = scored_run("out/runs/other", model, replace(SFT, data={"x": 1.0}), math=(20, 50, 80), facts=(80, 80, 9))
    for run in ("other", "runs/other", "out/runs/other"):
        assert f"step 2 of {other.path}, the checkpoint to ship of that run" in export(
            f"export.run={run}", "dry_run=true"
        )
    assert "Step 4 is ruled out" in export("export.run=other", "export.step=4", "dry_run=true")
    assert "Did you mean other?" in export("export.run=othre", status=2)


def test_an_unscored_branch_tells_its_whole_line_and_gives_away_nothing(export, model):
    run = make_run("out", model, steps=[4])
    secret = {"verl": {"trainer.key": "SECRET"}, "reward": "/home/me/score.py:reward"}
    data = {"https://me:SECRET@example.org/rows.jsonl?key=SECRET": 3.0, "/home/me/<b>`x`.jsonl": 1.0}
    own = PhaseRecord("<script>", "grpo", 2, 2, parent=2, data=data, **secret)
    origin = OriginRecord("/home/me/first", 2, "w", [2], {"sft": 2}, [SFT], run.state.base, 4, 8)
    run.save_training(TrainingState(origin, trained=[own]))
    assert "nothing about it was checked" in export("export.step=4")
    assert "nothing was checked" in card()[""]
    first, second, *_ = card()["Training"].strip().splitlines()
    assert "2 of 4 steps" in first
    assert "GRPO on `rows.jsonl` (75%)" in second
    whole = ModelCard.load("out/export/README.md")
    assert whole.data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["tf-train"],
    }
    page = MarkdownIt().render(whole.text)
    assert [each for each in ("SECRET", "/home", str(model.parent), "<script>", "<b>") if each in page] == []


def test_the_card_leaves_out_problems_that_were_trained_on(export, model):
    run = scored_run("out", model, math=(20, 60, 90))
    overlap = Overlap(phase="sft", task="math", rows=9, of=90, problems=20, problem_ids=list(map(str, range(20, 40))))
    run.save_training(TrainingState(trained=[SFT], overlap=[overlap]))
    export()
    assert "`math` rose from 25.0% to 87.5%" in card()["Gained"]
    assert "the 80 problems that do not overlap the training data" in card()["Gained"]


def test_likelihood_and_drift_of_a_real_sweep(export, model, computed):
    make_run("out", model, steps=[2])
    write_rows(Path("texts.jsonl"), [{"text": f"Text number {n} is here."} for n in range(8)])
    write_rows(Path("sums.jsonl"), sums((n, 1) for n in range(3)))
    tf_train("eval", "out=out", "tasks=[texts.jsonl,sums.jsonl,drift]", "eval.limit=8", "eval.max_tokens=4")
    export("export.step=2")
    base, tuned = Run("out").table("likelihood")["bits_per_byte"]
    whole = "".join(card().values())
    assert f" from {base:.3f} to {tuned:.3f} (" in whole
    assert f"from 0.000 to {Run('out').table('drift')['kl'].iloc[-1]:z.3f} (" in whole


@given(st.text("ab `*_[]()<>&#!\\|~$:/", min_size=1).filter(lambda words: words == words.strip()))
@example("[link](https://example.org) <img src=x> &amp;")
def test_a_users_words_stay_text(words):
    (inline,) = MarkdownIt().enable("strikethrough").parseInline(f"A {text(words)} B {code(words)}")
    assert [(each.type, each.content) for each in inline.children] == [
        ("text", f"A {words} B "),
        ("code_inline", words),
    ]


def test_a_name_keeps_a_hub_id_whole():
    assert name("openai/gsm8k:main") == "`openai/gsm8k:main`"
    assert name("~/data/rows/") == "`rows`"
    assert name("line\n# Heading") == "`line\\n# Heading`"
