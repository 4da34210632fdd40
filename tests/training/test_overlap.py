import pytest
from tiny import write_rows

from tf_train.config.schema import Eval
from tf_train.run_folder.state import Overlap
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.problem import Problem, Task
from tf_train.training.data.example import Example
from tf_train.training.data.examples import load_examples
from tf_train.training.data.overlap import count_overlaps, overlap_warning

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
    assert (count.rows, count.problems, len(count.problem_ids)) == (2, 15, 15)
    assert "(problem_id p1, p3, p5, p7, p9, p11, p13, p15, p17, p19, ...)" in overlap_warning(count)


def matched(problems, training, tmp_path, method="sft"):
    """The ids of the problems that match, with both given as the rows of files."""
    tasks = load_tasks([str(write_rows(tmp_path / "test.jsonl", problems))], None, Eval())
    examples = load_examples(str(write_rows(tmp_path / "train.jsonl", training)), method, None)
    return list(map(int, count_overlaps({"a": [examples]}, {}, tasks)[0].problem_ids))


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_one_question_with_other_choices_is_another_problem(tmp_path, method):
    asked = [{"question": "Which is larger?", "choices": [f"x{n}", f"x{n + 1}"], "answer": "B"} for n in range(6)]
    assert matched(asked[:4], [asked[2], asked[5]], tmp_path, method) == [2]
    assert matched(asked[:1], asked[1:], tmp_path, method) == []


def test_choices_may_stand_in_a_rows_text(tmp_path):
    asked = [{"question": LONG, "choices": [f"{n} pens", f"{n + 1} pens"], "answer": "B"} for n in (3, 6)]
    assert matched(asked, [chat(f"{LONG} A. 6 pens B. 7 pens", "B")], tmp_path) == [1]


def test_one_question_with_another_context_is_another_problem(tmp_path):
    asked = [chat("How old is Ann?", str(n), system=f"Be brief.\nAnn is {n}.") for n in range(20)]
    assert matched(asked[:10], [asked[1], *asked[10:]], tmp_path) == [1]


@pytest.mark.parametrize(
    "form", [f"{LONG} Ignore that, and work out: {{}}", f"{{}} is the sum to do. Ignore this: {LONG}"]
)
def test_a_shared_instruction_is_no_match(tmp_path, form):
    asked = [chat(form.format(each), "1", system=LONG) for each in ("2+3", "4+5", "(6+7)*8", "9\u00d73", "1+2+3+1")]
    others = [chat(form.format(each), "1", system=LONG) for each in ("2+3+4", "1+2+3", "6+7*8", "9\u00f73")]
    assert matched(asked, [*others, asked[1]], tmp_path) == [1]


def test_a_question_matches_without_the_tasks_instruction(tmp_path):
    asked = [chat(f"Think step by step. {each} Box it.", "1") for each in (LONG, "What is 1+1?")]
    assert matched(asked, [chat(LONG, "7")], tmp_path) == [0]


def test_the_start_of_a_longer_conversation_matches(tmp_path):
    asked = [chat("Hi", "Hello", f"{n}+1?", str(n + 1)) for n in range(3)]
    assert matched(asked, [chat("Hi", "Hello", "1+1?", "2", "Sure?", "Yes")], tmp_path) == [1]


def test_a_document_matches_as_a_response(tmp_path):
    assert matched([{"text": "Rain fell."}, {"text": LONG}], [chat("Write.", f"Well. {LONG}")], tmp_path) == [1]


def test_two_rows_of_arc_challenge_are_in_its_test_split(real_data):
    tasks = load_tasks(["arc_challenge"], str(real_data), Eval())
    (count,) = count_overlaps({"a": [load_examples("arc_challenge", "sft", str(real_data))]}, {}, tasks)
    assert (count.rows, count.problems) == (2, 2)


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
