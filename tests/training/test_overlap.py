from tf_train.config.schema import Eval
from tf_train.run_folder.state import Overlap
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.problem import Problem, Task
from tf_train.training.data.example import Example
from tf_train.training.data.examples import load_examples
from tf_train.training.data.overlap import count_overlaps, overlap_warning, updated_overlaps

LONG = "Ann has 12 pens and gives 5 of them to Bo. How many pens are left?"


def rows(*questions):
    return [[Example(({"role": "user", "content": question},)) for question in questions]]


def test_what_counts_as_a_match():
    task = Task("t", (Problem("0", LONG, "7"), Problem("1", "What is 2+3?", "5")))
    matching = rows(LONG.upper(), f"Solve this. {LONG} Think first.", "what is $2 + 3$")
    others = rows(LONG.replace("12", "13"), "What is 2-3?", "What is 2+3+4?", "")
    (count,) = count_overlaps({"a": matching + others}, {}, [task])
    assert count == Overlap(phase="a", task="t", rows=3, of=7, problems=2, problem_ids=["0", "1"])


def test_one_row_can_match_many_problems():
    task = Task("t", tuple(Problem(f"p{n}", "Which is a metal?" if n % 2 else f"Q{n}", "A") for n in range(30)))
    (count,) = count_overlaps({"a": rows("Which is a metal?", "which is a metal")}, {}, [task])
    assert (count.rows, count.problems) == (2, 15)
    assert "(problem_id p1, p3, p5, p7, p9, p11, p13, p15, p17, p19, ...)" in overlap_warning(count)


def test_counts_of_trained_phases_outlive_a_command_that_names_less():
    stored = [Overlap(phase=phase, task=task, rows=1, of=1) for phase in "ab" for task in "xy"]
    new = Overlap(phase="a", task="x", rows=0, of=1)
    assert updated_overlaps(stored, [new], started=["a"]) == [new, stored[1]]


def test_a_phase_is_compared_with_those_before_it():
    counts = count_overlaps({"b": rows("x", "y"), "c": rows("y", "y", "z")}, {"a": rows("x")}, [])
    assert [(c.phase, c.earlier_phase, c.rows) for c in counts] == [
        ("b", "a", 1),
        ("c", "a", 0),
        ("c", "b", 2),
    ]


def test_two_deepscaler_rows_are_in_math500(real_data):
    tasks = load_tasks(["math500", "aime24", "aime25", "amc", "olympiad"], str(real_data), Eval())
    assert [len(task.problems) for task in tasks] == [500, 30, 30, 40, 675]
    counts = count_overlaps({"rl": [load_examples("deepscaler", "grpo", str(real_data))]}, {}, tasks)
    assert (counts[0].task, counts[0].rows, counts[0].of, counts[0].problems) == ("math500", 2, 4000, 2)
