"""References that are no mathematics are compared as what they are, in grades, rewards and votes."""

import asyncio
import datetime
import json
import random
import string
import uuid

import pytest

from tf_train import is_correct
from tf_train.grading.grader import canonical, final_answer, grade
from tf_train.grading.rules.kinds import Kind, kind_of
from tf_train.grading.rules.prose import contains
from tf_train.training.reward import RolloutReward

# A reference, other ways to write it, and near misses.
VALUES = [
    ("2024-03-05", ["March 5, 2024", "5 Mar 2024", "2024/3/5", "Tuesday, the 5th of March, 2024"], ["2024-05-03"]),
    ("2024-03-25", ["25/03/2024", "3/25/2024", "25.03.2024", "Mar. 25, 2024"], ["2023-03-24", "1996", "March 25"]),
    ("03/05/2024", ["3/5/2024"], ["05/03/2024", "06/10/2024", "2024-03-05", "2024-05-03"]),
    ("July 4, 1776", ["1776-07-04", "4 July 1776"], ["July 4, 1777", "June 4, 1776"]),
    ("2024-03-05T14:30:00Z", ["2024-03-05 14:30 UTC"], ["2024-03-05T14:30:00+01:00", "2024-03-05"]),
    ("2024-03", [], ["2025-04", "2021"]),
    ("14:30", ["2:30 PM", "2:30pm", "14:30:00"], ["7:15", "2:30 AM", "14:30:01"]),
    ("9 am", ["09:00", "9:00 A.M."], ["9 pm", "21:00"]),
    ("5:11", ["05:11"], ["10:22"]),
    ("12:00 AM", ["00:00"], ["12:00 PM"]),
    ("SKU-123", ["sku-123", "SKU\u2011123"], ["KUS-123", "SKU-1234", "SKU-0123", "SKU-123-B", "XSKU-123"]),
    ("AB-12", ["ab-12"], ["BA-12", "AB-012"]),
    ("12A", ["12a"], ["A12", "21A", "12"]),
    ("A1B2", [], ["B2A1", "A2B1"]),
    ("aB3xZ", [], ["Ab3Xz"]),
    ("0x1F", [], ["0x2F", "0"]),
    ("#FF0000", ["#ff0000"], ["#00FF00"]),
    ("E11.9", [], ["E11.90"]),
    ("02134", [], ["2134"]),
    ("3-1", [], ["4-2", "2"]),
    ("1.2.3", ["v1.2.3"], ["1.3.2", "1.2.30", "1.2", "1.2.3-rc1", "1.2.3.4"]),
    ("v1.10", ["V1.10"], ["v1.1"]),
    ("192.168.0.1", [], ["192.168.0.10", "192.168.1.0"]),
    ("555-1234", ["555-1234"], ["556-1235", "-679", "555-12345"]),
    ("(415) 555-0132", ["415-555-0132", "415.555.0132", "4155550132"], ["(415) 555-0123", "(514) 555-0132"]),
    ("+44 20 7946 0958", ["+442079460958"], ["+44 20 7946 0985"]),
    ("ann@example.com", ["Ann@Example.com"], ["nan@example.com", "ann@example.com.au"]),
    ("not_spam", ["NOT_SPAM"], ["spam", "ton_spam"]),
    ("LABEL_1", ["label_1"], ["LABEL_10"]),
    ("C++", ["c++"], ["C#", "C"]),
    ("A+", [], ["A-"]),
    ("AL", ["al"], ["LA"]),
    ("abc", ["ABC"], ["cba"]),
    ("BILLING", ["Billing"], ["OUTAGE"]),
    ("Windows 10", ["windows 10"], ["Windows 10 Pro", "Room 10", "10"]),
    ("10 Downing Street", ["10 downing street"], ["10 Baker Street", "10"]),
    ("SW1A 1AA", ["sw1a 1aa"], ["WS1A 1AA"]),
    ("4111 1111 1111 1234", [], ["4111 1111 1234 1111"]),
    ('{"queue": "BILLING"}', ['{"queue":"BILLING"}'], ['{"queue": "OUTAGE"}', '{"queue": "billing"}']),
    ('{"a": 1, "b": [true, null]}', ['{"b":[true,null],"a":1.0}'], ['{"a": 1, "b": [1, null]}', '{"a": 1}']),
    ('{"id": 12345678901234567890123456789012}', [], ['{"id": 12345678901234567890123456789013}']),
    ('["a", "b"]', ['["a","b"]'], ['["b", "a"]']),
    ("[1, 2, 3]", ["[1,2,3]"], ["[3, 2, 1]"]),
    (
        "SELECT a FROM t WHERE x = 1",
        ["select a from t where x=1;"],
        ["SELECT b FROM u WHERE y = 1", "SELECT a FROM t WHERE x > 1", "SELECT a FROM t WHERE x = 1 AND y = 2"],
    ),
    ("SELECT a FROM t", ["SELECT  a FROM T;"], ["SELECT a FROM t WHERE b", "SELECT t FROM a"]),
    ("DELETE FROM t WHERE n = 'Ann'", ["delete from t where n='Ann'"], ["DELETE FROM t WHERE n = 'ann'"]),
    ("The meeting moved to room 4.", ["the meeting moved to room 4"], ["The party is in room 4.", "4"]),
    ("return max(a, b) == 1", ["return max(a,b)==1"], ["return min(a, b) == 1"]),
    ("\u6771\u4eac 23", [], ["\u4eac\u6771 23"]),
]
FORMS = ["{}", "\\boxed{{{}}}", "The answer is {}", "<think>12</think>\n{}\n"]


@pytest.mark.parametrize(("reference", "right", "wrong"), VALUES, ids=[ascii(each[0]) for each in VALUES])
def test_a_kind_of_value(reference, right, wrong):
    for form in FORMS:
        accepted = [each for each in (reference, *right, *wrong) if is_correct(form.format(each), reference)]
        assert accepted == [reference, *right], form
    assert [each for each in wrong if canonical(each) == canonical(reference)] == []
    # With no reference, 12a is a product and "10 downing street" a count.
    spellings = [each for each in right if each not in ("12a", "10 downing street")]
    assert {canonical(each) for each in (reference, *spellings)} == {canonical(reference)}


@pytest.mark.parametrize(
    ("response", "reference", "correct"),
    [
        ("It shipped on March 5, 2024, in 3 boxes.", "2024-03-05", True),
        ("It was ordered on 2024-03-05 and shipped on 2024-03-07.", "2024-03-05", False),
        ("It was 2024-03-05, not 2024-05-03.", "2024-03-05", True),
        ("It was not on 2024-03-05.", "2024-03-05", False),
        ("Either 2024-05-03 or 2024-03-05.", "2024-03-05", False),
        ("On March 5, 2024.", "March 5", True),
        ("The train leaves at 2:30 p.m. from gate 4.", "14:30", True),
        ("\\boxed{4:30}", "4:30 p.m.", True),
        ("\\boxed{4:30 \\text{ a.m.}}", "4:30 p.m.", False),
        ("\\boxed{t = 05 : 54 \\text{ hours}}", "05:54", True),
        ("\\boxed{\\frac{3}{16}}", "3:16", True),
        ("Order **SKU-123**, e.g. by 2024-03-05, for v1.2.", "SKU-123", True),
        ("\\boxed{\\text{SKU-123}}", "SKU-123", True),
        ("\\boxed{\\texttt{not\\_spam}}", "not_spam", True),
        ("\\boxed{KUS - 123}", "SKU-123", False),
        ("\\boxed{BA - 12}", "AB-12", False),
        ("\\boxed{2 \\cdot C \\cdot R}", "2RC", True),
        ("Upgrade to version 1.10 today.", "v1.10", True),
        ("Call (415) 555-0132 before 5.", "415-555-0132", True),
        ("\\boxed{\\displaystyle \\text{Evelyn}}", "\\text{Evelyn}", True),
        ("The system is Windows 10.", "Windows 10", True),
        ("The system is not Windows 10.", "Windows 10", False),
        ("404 forbidden", "404 not found", False),
        ('Here:\n```json\n{\n  "queue": "BILLING"\n}\n```\nSee [1].', '{"queue": "BILLING"}', True),
        ('I route it as {"queue": "BILLING"}, see [1].', '{"queue": "BILLING"}', True),
        ('{"queue": "BILLING"}', '```json\n{"queue":"BILLING"}\n```', True),
        ('\\boxed{\\{"queue": "BILLING"\\}}', '{"queue": "BILLING"}', True),
        ('{"ticket": {"queue": "BILLING"}}', '{"queue": "BILLING"}', False),
        ('{"ticket": {"queue": "BILLING"}, "cut', '{"queue": "BILLING"}', False),
        ('{"text":"```a``` b"}', '{"text": "```a``` b"}', True),
        ("\\boxed{[0.5, 2]}", "[\\frac12, 2]", True),
        ("\\boxed{0 \\le x \\le 4}", "[0, 4]", True),
        ("```json\n[\n  0,\n  4\n]\n```", "[0, 4]", True),
        ("We select from t:\n```sql\nSELECT a -- one\nFROM t\nWHERE x = 1;\n```", "SELECT a FROM t WHERE x = 1", True),
        ("Use `SELECT a FROM t` here.", "select a from t", True),
        ("SELECT a\nFROM t;\n\nThis lists all 3.", "SELECT a FROM t", True),
        ("SELECT a FROM t\n\nWHERE x = 1", "SELECT a FROM t", False),
        ("select a\n\nfrom t\n\nwhere x=1", "SELECT a FROM t WHERE x = 1", True),
        ("SELECT a FROM t\n\nFrom there it is easy.", "SELECT a FROM t", True),
        ("SELECT a FROM t\nThis query lists all 3.", "SELECT a FROM t", True),
        ("SKU-124, SKU-125, SKU-123", "SKU-123", False),
        ("2024-03-04\n2024-03-05", "2024-03-05", False),
        ("After SKU-124, SKU-123.", "SKU-123", True),
        ('{"text":"a #### 1"}', '{"text": "a #### 1"}', True),
        ('{"text":"\\\\boxed{1}"}', '{"text": "\\\\boxed{1}"}', True),
        ("1991 - 1996", "1990 - 1995", False),
        ("\u662f\u3002", "\u662f", True),
        ("C#", "C", False),
        ("West Virginia", "Virginia", False),
        ("very positive", "positive", False),
        ("positive, negative, neutral", "positive", False),
        ("Sentiment: positive", "positive", True),
        ("It's Paris.", "Paris", True),
        ("Definitely Paris.", "Paris", True),
        ("Paris, France", "Paris", True),
    ],
)
def test_finding_the_answer(response, reference, correct):
    assert is_correct(response, reference) is correct


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("SKU-123", "Take SKU-123.", "Take SKU-123-B."),
        ("ann@example.com", "Ask ann@example.com.", "Ask jo.ann@example.com."),
        ("toxic", "It is toxic.", "It is non-toxic."),
        ("C", "Use C, then.", "Use C++ or C#."),
        ("5", "A 5-year plan.", ".5"),
        ("Tokyo", "A Tokyo-based firm.", "Tokyoite"),
    ],
)
def test_contains_finds_no_part_of_a_longer_name(reference, right, wrong):
    assert (contains(right, reference), contains(wrong, reference)) == (True, False)


def test_other_json_is_a_wrong_answer_and_none_is_no_answer():
    assert grade('{"queue": "OUTAGE"}', '{"queue": "BILLING"}').answer == '{"queue": "OUTAGE"}'
    assert grade("I cannot say.", '{"queue": "BILLING"}').answer is None


@pytest.mark.parametrize(
    "formula",
    [
        *(
            "x-1",
            "2n-2",
            "mn-1",
            "2ab",
            "1-2x",
            "2-3i",
            "1/2-1/3",
            "52_8",
            "x_1",
            "1e-05",
            "073",
            "5km",
            "121st",
            "1 100",
        ),
        *(
            "sin2x",
            "2pi",
            "3:2",
            "[0,4]",
            "(1, 2)",
            "18 eggs",
            "$5 per hour",
            "x = 3 square metres",
            "Max = 5",
            "1,000",
        ),
    ],
)
def test_what_stays_mathematics(formula):
    assert kind_of(formula) == Kind.MATH


@pytest.mark.parametrize(
    ("response", "vote"),
    [
        ("It shipped on March 5, 2024.", "2024-03-05"),
        ("2024-05-03", "2024-05-03"),
        ("The part is SKU-123.", "sku-123"),
        ("Call 555-1234.", "5551234"),
        ("It leaves at 2:30 PM.", "14:30"),
        ('Sure:\n```json\n{"b":1,"a":2}\n```', '{"a": 2, "b": 1}'),
        ("SELECT a FROM t WHERE x = 1;", "select a from t where x = 1"),
        ("BILLING", "billing"),
        ("The answer is New York.", "new york"),
        ("Apollo 11", "apollo 11"),
        ("On 2024-03-05 she had 16-3 = 13 eggs.", "13"),
        ("She is left with 14.", "14"),
    ],
)
def test_a_vote_needs_no_reference(response, vote):
    assert canonical(final_answer(response)) == vote


def identifier_pairs(lot):
    """Pairs that algebra would confuse: the same characters in another order, or numbers with the same difference."""

    def digits(count):
        return "".join(lot.choices(string.digits, k=count))

    def letters(least, most, alphabet=string.ascii_uppercase):
        return "".join(lot.choices(alphabet, k=lot.randint(least, most)))

    def shuffled(text):
        return "".join(lot.sample(text, len(text)))

    name, small, number, n = letters(2, 4), letters(2, 4, "abcdefgxyz"), digits(3), lot.randint(1, 9)
    yield f"{name}-{number}", f"{shuffled(name)}-{number}"
    yield f"{small}-{number}", f"{shuffled(small)}-{number}"
    yield f"{name}{number}", f"{shuffled(name)}{number}"
    yield f"{number}{name}", f"{number}{shuffled(name)}"
    yield f"{name}-{n}", f"{name}-0{n}"
    yield f"{small}_{number}", f"{shuffled(small)}_{number}"
    yield f"{name[0]}-{n}-{number}", f"{name[0]}-{number}-{n}"
    yield name, shuffled(name)
    first, second = lot.randint(100, 900), lot.randint(1000, 9000)
    yield f"{first}-{second}", f"{first + n}-{second + n}"
    yield f"+1 {first} 555 {second}", f"+1 555 {first} {second}"
    yield f"{n}.{first}.{second}", f"{n}.{first}0.{second}"
    yield f"{n}:{first % 20 + 10}", f"{2 * n}:{2 * (first % 20 + 10)}"
    day = datetime.date(lot.randint(1990, 2030), lot.randint(1, 12), lot.randint(1, 12))
    yield str(day), str(day.replace(month=day.day, day=day.month))
    yield f"{day:%d/%m/%Y}", f"{day:%m/%d/%Y}"
    key = uuid.UUID(int=lot.getrandbits(128))
    yield str(key), str(uuid.UUID(shuffled(key.hex)))
    yield f"a{key.hex[:7]}", f"a{shuffled(key.hex[:7])}"
    yield json.dumps({name: first}), json.dumps({shuffled(name): first})


def test_two_different_identifiers_are_never_equal_and_never_vote_together():
    lot = random.Random(0)
    pairs = [(one, other) for _ in range(100) for one, other in identifier_pairs(lot) if one != other]
    assert len(pairs) > 1400
    for one, other in pairs:
        for form in ("{}", "\\boxed{{{}}}", "The answer is {}."):
            assert is_correct(form.format(one), one), (form, one)
            assert not is_correct(form.format(one), other), (form, one, other)
            assert not is_correct(form.format(other), one), (form, one, other)
            votes = [canonical(final_answer(form.format(each))) for each in (one, other)]
            assert votes[0] != votes[1], (form, one, other)


@pytest.mark.parametrize("unit", ["[", '{"a":', "SELECT ", "1-", "a ", "```", "\\text{", "+1 ", '["\\ud800"]', "'"])
def test_a_response_that_repeats_itself_is_graded(unit):
    response = unit * 5000
    for reference in ("2024-03-05", "SKU-123", '{"a": 1}', "SELECT a FROM t", "Windows 10", "555-1234"):
        result = grade(response, reference)
        assert not result.correct
        canonical(result.answer or "0").encode()


def test_the_reward_of_a_rollout(renderer):
    def reward(response, reference):
        row = {"raw_prompt": {"tokens": [], "response_format": {}}, "reward_model": {"ground_truth": reference}}
        return asyncio.run(RolloutReward(renderer.tokenizer, []).parts(row, renderer.encode_more(response)))["score"]

    assert reward("2024-05-03", "2024-03-05") == 0
    assert reward("5 March 2024", "2024-03-05") == 1
    assert reward('{"queue":"BILLING"}', '{"queue": "BILLING"}') == 1
