"""Imports add up, say what they replace, and are whole or absent."""

import itertools
import shutil
from pathlib import Path

import pandas as pd
import pytest
from commands import snapshot, tf_train
from importing import imported, saved, stored
from released import COMMANDS, copy_released

from tf_train import Run, UserError, atomic, load_outcomes
from tf_train.importers import storing
from tf_train.results import store


def table(name, problems, correct, steps=(0, 10)):
    rows = [f"quiz,{step},{problem},{correct}\n" for step in steps for problem in problems]
    return saved("task,step,problem_id,correct\n" + "".join(rows), name)


def grades(out="run"):
    return load_outcomes(out).correct.tolist()


def test_problems_from_two_files_add_up_and_a_repeat_changes_nothing():
    stored(Path(table("a.csv", range(50), 1)).absolute())
    accuracy = imported(table("b.csv", range(50, 100), 0))
    assert accuracy[["accuracy", "problems"]].values.tolist() == [[0.5, 100]] * 2
    before = snapshot(Path("run"))
    for name in ("a.csv", "b.csv"):
        assert stored(Path(name).absolute()) == storing.ImportSummary(100, [])
    assert snapshot(Path("run")) == before
    assert len(pd.read_parquet("run/outcomes")) == 200


def test_what_is_replaced_or_removed_is_counted_and_kept(capsys):
    stored(table("a.csv", range(5), 1))
    tf_train("import", f"source={table('b.csv', range(3, 7), 0, [10])}", "out=run", "dry_run=true")
    assert "2 outcomes from a.csv replaced, 2 with another grade" in capsys.readouterr().out
    assert grades() == [True] * 10
    imported("b.csv")
    assert "warning: 2 outcomes from a.csv replaced" in capsys.readouterr().err
    assert grades() == [True] * 8 + [False] * 4
    assert pd.read_parquet("run/superseded").problem_id.tolist() == ["3", "4"]
    assert stored("a.csv").already_there == 8
    assert grades() == [True] * 10 + [False] * 2
    (removed,) = stored(table("a.csv", range(5), 1, [10])).losses
    assert removed.startswith("5 outcomes removed")
    assert grades() == [True] * 5 + [False] * 2


def test_equal_answers_from_two_files_vote_together():
    for sample, answer in enumerate(("0.50", "0.5")):
        stored(saved(f"task,step,id,sample,correct,answer\nq,1,a,{sample},1,{answer}\n", f"{sample}.csv"))
    assert load_outcomes("run", ["answer", "written_answer"]).nunique().tolist() == [1, 2]


def test_scores_add_up_and_are_replaced_aloud_and_metrics_are_not_mixed():
    stored(saved("step,task,accuracy,metric\n0,q,0.5,acc\n1,q,0.6,acc\n", "a.csv"))
    (loss,) = stored(saved("step,task,accuracy,metric\n1,q,0.7,acc\n2,q,0.8,acc\n", "b.csv")).losses
    assert "1 score of whole tasks from a.csv replaced (first: q at step 1, which was 60.0%)" in loss
    with pytest.raises(UserError, match="one metric at step 0"):
        stored(saved("step,task,accuracy,metric\n3,q,0.1,acc_norm\n", "c.csv"))
    assert pd.read_parquet("run/scores.parquet").accuracy.tolist() == [0.5, 0.7, 0.8]


def test_an_import_that_dies_at_any_move_is_whole_or_absent(monkeypatch):
    stored(table("a.csv", range(2), 1, [0]), "first")
    table("b.csv", [1], 0, [0, 10])
    move, seen = atomic.move, set()
    for allowed in itertools.count():
        out, moves = shutil.copytree("first", f"run{allowed}"), itertools.count()

        def dying(source, target, moves=moves, allowed=allowed):
            if next(moves) >= allowed:  # and at each later move, so that nothing is cleaned up
                raise KeyboardInterrupt
            move(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(atomic, "move", dying)
            try:
                stored("b.csv", out)
                break
            except KeyboardInterrupt:
                seen.add(tuple(grades(out)))
        stored("a.csv", out)
        assert pd.read_parquet(f"{out}/outcomes").query("step == 0").correct.tolist() == [True, True]
        assert not Path(out, ".staged").exists()
    assert seen == {(True, True), (True, False, False)}


def test_a_report_that_an_import_overtakes_sees_all_of_it(monkeypatch):
    stored(table("a.csv", range(2), 1))
    read, waiting = store.OutcomeStore._read, [table("b.csv", range(2), 0)]

    def read_and_be_overtaken(*arguments):
        rows = read(*arguments)
        if waiting:
            stored(waiting.pop())
        return rows

    monkeypatch.setattr(store.OutcomeStore, "_read", read_and_be_overtaken)
    assert Run("run").table("accuracy").accuracy.tolist() == [0, 0]


def test_a_lost_file_is_named_and_comes_back():
    stored(table("a.csv", range(2), 1))
    next(Path("run/outcomes").glob("step_10-*")).unlink()
    assert any("results from a.csv are missing" in note for note in Run("run").notes)
    assert stored("a.csv") == storing.ImportSummary(2, [])
    assert grades() == [True] * 4
    assert not any("missing here" in note for note in Run("run").notes)


def test_grades_given_since_survive_a_repeat():
    stored(saved("step,id,correct,response,reference\n1,a,0,It is 4.,4\n"))
    tf_train("grade", "out=run")
    assert (stored("t.csv").already_there, grades()) == (1, [True])


def test_a_released_run_is_unchanged_by_a_repeat_and_takes_more(tmp_path):
    run = copy_released(2, tmp_path) / "imported"
    before = snapshot(run)
    for command in COMMANDS[2:]:
        assert stored(tmp_path / command[1].removeprefix("source="), run).losses == []
    assert snapshot(run) == before
    stored(table("more.csv", ["new"], 1, [0]), run)
    lines = Path("results.csv").read_text().splitlines(keepends=True)
    stored(tmp_path / saved("".join(line for line in lines if ",0," not in line[:7]), "results.csv"), run)
    assert load_outcomes(run).groupby("step").size().to_dict() == {0: 1, 50: 20, 100: 20}


def test_long_responses_are_split_over_files_and_can_be_left_unread(monkeypatch):
    monkeypatch.setattr(storing, "_CHARACTERS_A_FILE", 2500)
    rows = [{"task": t, "step": s, "id": n, "correct": n % 2} for t in "ab" for s in (0, 5) for n in range(3)]
    pd.DataFrame(rows).assign(response=[str(n) * 1000 for n in range(12)]).to_parquet("t.parquet")
    stored("t.parquet")
    assert len(list(Path("run/outcomes").iterdir())) >= 6
    assert load_outcomes("run", "response").response.tolist() == [str(n) * 1000 for n in range(12)]
    some = load_outcomes("run", columns=["correct", "problem_id"], tasks=["b"], steps=5)
    assert some.values.tolist() == [[False, "0"], [True, "1"], [False, "2"]]
    for keys, said in (({"columns": ["corect"]}, "Did you mean correct"), ({"steps": [4]}, "They have: 0, 5")):
        with pytest.raises(UserError, match=said):
            load_outcomes("run", **keys)
