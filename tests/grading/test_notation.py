"""Each kind of notation, with a right answer and a near miss. None of these rows is from a benchmark."""

import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tf_train import is_correct
from tf_train.config.schema import Eval
from tf_train.grading.grader import Grade, canonical, grade
from tf_train.grading.rules import pool
from tf_train.tasks.catalog import load_tasks

KINDS = [
    ("$5$,$-3$", r"-3 \text{ and } 5", r"-3 \text{ and } 5 \text{ and } 7"),
    ("(1,8),(2,9)", r"(2, 9),\ (1, 8)", r"(9, 2),\ (1, 8)"),
    ("4,9", "Smallest = 4, Largest = 9", "Smallest = 4, Largest = 8"),
    ("x=1, y=7", "y = 7, x = 1", "x = 7, y = 1"),
    ("x=1, y=7", "(1, 7)", "7, 1"),
    ("x_1=5, x_2=-6", "-6, 5", "-6"),
    ("3,1,8", "(a, b, c) = (3, 1, 8)", "(a, b, c) = (3, 1, 9)"),
    ("g(t)=3t+1", r"g(x) = 3x + 1 \text{ for all } x \in \mathbb{R}", "g(x) = 3t + 1"),
    (r"2 \pm \sqrt{7}", r"2-\sqrt{7}, 2+\sqrt{7}", r"2+\sqrt{7}"),
    (r"k \geqslant -4", r"[-4, +\infty)", r"(-4, \infty)"),
    (r"(-\infty,1) \cup [6,9)", r"x<1 \text{ or } 6 \le x < 9", r"x<1 \text{ and } 6 \le x < 9"),
    (r"\{t \mid 1 \le t < 5\}", "[1, 5)", "[1, 5]"),
    ("(-\u221e, \u03c0/3]", r"\left(-\infty, \dfrac{\pi}{3}\right]", r"\left(-\infty, \dfrac{\pi}{4}\right]"),
    ("7 \u00d7 10^(-8)", r"7 \cdot 10^{-8}", r"7 \cdot 10^{-9}"),
    (r"\frac{5\pi}{6}", r"150^\circ", r"120^\circ"),
    (r"\frac{\pi}{5}+2k\pi", r"2n\pi + \frac{\pi}{5}, n \in \mathbb{Z}", r"n\pi + \frac{\pi}{5}"),
    ("37.5%", r"\frac{3}{8}", r"0.375\%"),
    ("40", r"40\%", r"0.4\%"),
    ("14.29", r"\frac{100}{7}", r"\frac{101}{7}"),
    ("0.125", r"\frac{1}{8}", r"\frac{32}{255}"),
    (r"\frac{1}{3}", "0.333333", "0.33"),
    (r"\sqrt{11} \approx 3.32", r"\sqrt{11}", r"\sqrt{12} \approx 3.32"),
    (r"9 \text{ cm}", r"9\,\text{centimeters}", r"9 \text{ km}"),
    ("9", r"9 \text{ apples}", r"9 \text{ or more}"),
    ("3", "3 m", "3m"),
    ("21", r"21^{\text{st}}", r"22^{\text{nd}}"),
    ("12500", r"\$12{,}500", "12, 500"),
    ("3", r"\frac{\log 8}{\log 2}", r"\frac{\log 8}{\log 3}"),
    ("x=3", "3", "y=3"),
    ("y=2x+1", "2x-y+1=0", "2x+y+1=0"),
    ("2x-y+3=0", "y=2x+3", "y=2x-3"),
    ("x=3", "x = 6/2", "x+y=3"),
    ("a>1", "1<a", "b>1"),
    ("x_1=3,x_2=2,x_3=1", "x_3=1, x_2=2, x_1=3", "x_1=1, x_2=2, x_3=3"),
    ("N", "N", "N-1"),
    ("A", r"\text{(A) 12}", r"A \text{ and } C"),
    ("1100", "1 100", "(1,100)"),
    ("2.5", "2 1/2", "2 5"),
    (r"\frac{7}{6}", r"1.1\overline{6}", r"1.\overline{16}"),
    (r"\frac12", r"\sin 30^\circ", r"\sin 30"),
    ("12", r"\textbf{(C)}\ 12", r"\textbf{(C)}\ 13"),
    (r"10\% \text{ increase}", r"10\%", r"10\% \text{ decrease}"),
    ("R-r", "-r+R", "r-R"),
    ("52_8", "52_{8}", "52_7"),
    ("4:30", "04:30", "2:15"),
    ("xyz", r"z \cdot y \cdot x", "xy"),
    ("mn", r"n \cdot m", "m+n"),
]


@pytest.mark.parametrize(("reference", "right", "wrong"), KINDS)
def test_a_kind_of_notation(reference, right, wrong):
    assert is_correct(f"So \\boxed{{{right}}}.", reference)
    assert not is_correct(f"So \\boxed{{{wrong}}}.", reference)


def test_neighbouring_boxes_are_one_answer_and_no_hedge():
    assert is_correct(r"The roots are $\boxed{2}$ and $\boxed{5}$.", "5, 2")
    assert not is_correct(r"It is \boxed{2} or \boxed{5}.", "5")
    assert is_correct(r"x = \boxed{2} or x = \boxed{3}", "2,3")
    assert is_correct("\\boxed{x = 5}\n\\boxed{y = 6}", "x=5,y=6")
    assert is_correct(r"\boxed{0.5} or \boxed{\frac12}", "1/2")


def test_a_stated_formula_is_read_whole():
    assert not is_correct(r"The answer is 2\sqrt{3}.", "2")
    assert is_correct("The answer is $2^{10}$.", "1024")


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (r"<think>Maybe \boxed{4}.</think> It is 5.", "5"),
        (r"Maybe \boxed{4}.</think>", None),
        (r"<think>It must be \boxed{4}", None),
    ],
)
def test_only_what_follows_the_thought_counts(response, answer):
    assert grade(response, "4") == Grade(answer, False)


VOTES = [
    ["0.5", r"\frac12", "1/2", r"\dfrac{2}{4}", "x = .50", r"50\%", r"\sin(\pi/6)"],
    [r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt2}", r"2^{-1/2}"],
    ["073", "73.0", r"\text{73}", "73 eggs", "m+n=73"],
    [r"73 \text{ cm}", "73 centimetres"],
    ["(3,331)", "(3, 331)"],
    ["1,000", "10^3", "1e3"],
    ["(x+1)^2", "x^2+2x+1"],
    ["2, 1", r"\{1,2\}", r"1 \text{ and } 2"],
    ["(2,1)", "y=1, x=2"],
    ["(1,2)", "1 < x < 2"],
    ["Paris", r"\text{paris}", r"\displaystyle \text{Paris}"],
    ["B", "(B)", r"\text{(B)}"],
]


def test_equivalent_answers_and_no_others_share_a_canonical_form():
    forms = [{canonical(answer) for answer in group} for group in VOTES]
    assert [each for each in forms if len(each) > 1] == []
    assert len(set.union(*forms)) == len(VOTES)


@given(st.fractions(-99, 99, max_denominator=200))
def test_a_canonical_number_keeps_its_value(value):
    assert Fraction(canonical(f"{value.numerator * 3}/{value.denominator * 3}")) == value


def test_each_distinct_pair_is_graded_once():
    before = pool._memo.cache_info().misses
    assert all(is_correct(f"Try {n}: \\boxed{{\\sqrt{{1331}}}}", r"11\sqrt{11}") for n in range(50))
    assert pool._memo.cache_info().misses == before + 1


@pytest.mark.parametrize("wrapping", ["{}", r"\boxed{{{}}}", r"\boxed{{\text{{{}}}+1}}", r"$\variable{{{}}}$"])
def test_a_response_is_never_run(tmp_path, wrapping):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    assert not is_correct(wrapping.format(code), "x^2")
    canonical(wrapping.format(code))
    assert not any(tmp_path.iterdir())


def test_every_reference_of_the_competitions_is_read_as_mathematics(real_data):
    tasks = load_tasks(["AIME24", "AIME25", "AMC", "Olympiad", "hendrycks_math_500"], str(real_data), Eval())
    assert {task.name: len(task.problems) for task in tasks} == {
        "aime24": 30,
        "aime25": 30,
        "amc": 40,
        "olympiad": 675,
        "math500": 500,
    }
    references = [problem.reference for task in tasks for problem in task.problems]
    # Spelt differently, or the grader would accept the equal texts without reading them.
    assert [
        each for each in references if not is_correct(f"Final Answer: \\boxed{{\\displaystyle {each}}}", each)
    ] == []
    whole = sorted({each for each in references if each.isdigit()})
    assert len(whole) > 200
    assert [each for each in whole if is_correct(f"\\boxed{{{int(each) + 1}}}", each)] == []


@pytest.mark.parametrize(("name", "least", "most"), [("hardverify_math", 118, 0), ("math_qwen", 448, 0)])
def test_labelled_responses(real_data, name, least, most):
    """The figures that docs/benchmarks.md gives."""
    rows = map(json.loads, (real_data / f"graded_responses/{name}.jsonl").read_text().splitlines())
    accepted = [row["correct"] for row in rows if is_correct(row["response"], row["answer"])]
    assert accepted.count(True) >= least
    assert accepted.count(False) <= most
