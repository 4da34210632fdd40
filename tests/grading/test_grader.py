import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tf_train import is_correct
from tf_train.grading.grader import Grade, grade


@pytest.mark.parametrize(
    ("response", "reference", "correct"),
    [
        ("3 + 4 = 7 pens, so she has 14.", "She has 7 * 2 = 14.\n#### 14", True),
        ("It is 14.\n#### 15", "14", False),
        ("#### Step 1\nAdd them to get 12.", "12", True),
        ("The answer is $1,200.", 1200, True),
        ("$18.00", "18", True),
        ("x+1", "1+x", True),
        ("\\boxed{5} or rather \\boxed{\\frac{1}{2}}", "0.5", True),
        ("\\boxed{5} or rather \\boxed{\\frac{1}{", "5", False),
        ("\\boxed{\\{1,2\\}}", "\\{2,1\\}", True),
        ("\\boxed{3 \\times 10^{-20}}", "2 \\times 10^{-20}", False),
        ("\\boxed{0.0000001}", "0.0000002", False),
        ("\\boxed{0.0000001}", "10^{-7}", True),
        ("The capital is Paris.", "paris", True),
        ("It is not Paris", "Paris", False),
        ("\\boxed{act}", "cat", False),
        ("\\boxed{\\text{even}}", "even", True),
        ("B. Because plants need light.", "B", True),
        ("I think the answer is (C).", "C", True),
        ("A plant needs light.", "A", False),
        ("\\boxed{D}", "B", False),
        ("", "0", False),
        ("To find 12 + 30, we add the", "42", False),
        ("144/12", "12", False),
        ("12 + 30 = 42", "42", True),
        ("\\boxed{2^{10}}", "1024", True),
        ("It is 1/2.", "0.5", True),
        ("It is $6 \\times 10^{3}$.", "6000", True),
        ("**18**", "18", True),
        ("#### Final Answer: 18", "18", True),
        ("\\boxed{18 eggs}", "18", True),
        ("\\boxed{18 \\text{ eggs}}", "18", True),
        ("It is \u22125 degrees.", "-5", True),
        ("0.00001", "1e-05", True),
        ("Yes, 7 is a prime number.", "Yes", True),
        ("No, it is not.", "No", True),
        ("No, I cannot say yes", "yes", False),
        ("There is no doubt of it.", "No", False),
        ("That isn't true.", "True", False),
        ("Paris is the capital of France.", "Paris", True),
        ("The answer is Paris. I hope this helps!", "Paris", True),
        ("The answer is Rome. Not Paris.", "Paris", False),
        ("It is non-linear", "linear", False),
        ("\\boxed{-ab}", "ab", False),
        ("The answer is B because plants need light.", "B", True),
        ("The correct option is **B**.", "B", True),
        ("Answer: B - photosynthesis", "B", True),
        ("B. Photosynthesis\n\nPlants use light.", "B", True),
        ("A. x\nB. y\nC. z\nD. w", "D", False),
    ],
)
def test_answers(response, reference, correct):
    assert is_correct(response, reference) is correct


@given(st.fractions(-99, 99, max_denominator=50), st.fractions(-99, 99, max_denominator=50), st.integers(1, 9))
def test_fractions_agree_with_exact_arithmetic(one, other, scale):
    def written(value: Fraction, scale):
        return f"\\frac{{{value.numerator * scale}}}{{{value.denominator * scale}}}"

    assert is_correct(f"So \\boxed{{{written(one, scale)}}}.", written(one, 1))
    assert is_correct(f"So \\boxed{{{written(one, scale)}}}.", written(other, 1)) == (one == other)


def test_threads_earn_their_rewards_while_another_runs_out_of_time():
    responses = ["\\boxed{9^{9^{9^{9}}}}", *(f"It is $\\frac{{{n}}}{{2}}$." for n in range(20))]
    with ThreadPoolExecutor(4) as threads:
        endless, *grades = threads.map(lambda response: grade(response, "5"), responses)
    assert endless == Grade("9^{9^{9^{9}}}", correct=False, timed_out=True)
    assert [each.correct for each in grades] == [n == 10 for n in range(20)]


def test_an_unguarded_script_runs_once(tmp_path):
    (tmp_path / "script.py").write_text("import tf_train\nprint(tf_train.is_correct('It is 0.5.', '1/2'))\n")
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True\n", "")


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_known_grading_faults(real_cases):
    cases = lines(real_cases / "grading.jsonl")
    assert [c["kind"] for c in cases if is_correct(c["response"], c["reference"]) != c["correct"]] == []


def test_gsm8k_grades_equal_the_published_labels(real_data):
    rows = lines(real_data / "graded_responses/gsm8k_gpt3.jsonl")[:400]
    assert [is_correct(row["response"], row["answer"]) for row in rows] == [row["correct"] for row in rows]
