from tf_train.config.schema import Eval
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.problem import Problem, Task
from tf_train.training.data.examples import Example, load_examples
from tf_train.training.data.overlap import count_overlaps

LONG = "Ann has 12 pens and gives 5 of them to Bo. How many pens are left?"


def rows(*questions):
    return [Example(({"role": "user", "content": question},)) for question in questions]


def test_what_counts_as_a_match():
    task = Task("t", (Problem("0", LONG, "7"), Problem("1", "What is 2+3?", "5")))
    matching = rows(LONG.upper(), f"Solve this. {LONG} Think first.", "what is $2 + 3$")
    others = rows(LONG.replace("12", "13"), "What is 2-3?", "What is 2+3+4?", "")
    assert count_overlaps({"a": matching + others}, {}, [task]) == [{"phase": "a", "task": "t", "rows": 3, "of": 7}]


def test_a_phase_is_compared_with_those_before_it():
    counts = count_overlaps({"b": rows("x", "y"), "c": rows("y", "y", "z")}, {"a": rows("x")}, [])
    assert [(c["phase"], c["earlier_phase"], c["rows"]) for c in counts] == [
        ("b", "a", 1),
        ("c", "a", 0),
        ("c", "b", 2),
    ]


def test_two_deepscaler_rows_are_in_math500(real_data):
    tasks = load_tasks(["math500", "aime24", "aime25", "amc", "olympiad"], str(real_data), Eval())
    assert [len(task.problems) for task in tasks] == [500, 30, 30, 40, 675]
    counts = count_overlaps({"rl": load_examples("deepscaler", "grpo", str(real_data))}, {}, tasks)
    assert counts[0] == {"phase": "rl", "task": "math500", "rows": 2, "of": 4000}
