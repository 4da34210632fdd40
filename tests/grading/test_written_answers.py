"""Answers as models write them: in tags, in other languages, with units, and hedged. The rows are model-written."""
# ruff: noqa: RUF001

import asyncio
import random
from decimal import Decimal

import pyarrow.parquet as pq
import pytest
from babel.numbers import format_compact_decimal, format_decimal
from commands import tf_train
from stored_outcomes import store_responses

from tf_train import is_correct, load_outcomes, temporal_sampling
from tf_train.grading.built_in import NAMED
from tf_train.grading.grader import canonical, final_answer, grade
from tf_train.grading.rules.votes import pooled
from tf_train.tasks.outcome_grader import OutcomeGrader
from tf_train.tasks.problem import Problem, Task
from tf_train.training.reward import RolloutReward

# A response, the references that it equals, and near misses.
TAGS = [
    ("<think>3+15</think><answer>18</answer>", ["18", "<answer>18</answer>"], ["15", "3"]),
    ("<answer>Paris</answer>", ["Paris"], ["answer"]),
    ("Not Rome.\n<ANSWER>\nThe capital is Paris.\n</ANSWER>\nAsk me about Rome", ["Paris"], ["Rome"]),
    ("<answer>18</answer> I checked it 2 times.", ["18"], ["2"]),
    ("<answer>17</answer> No, wait. <answer>18</answer>", ["18"], ["17"]),
    ("<answer>17</answer> or <answer>18</answer>", [], ["17", "18"]),
    ("<answer>17 or 18</answer>", [], ["17", "18"]),
    ("It is 18. <answer></answer>", [], ["18"]),
    ("9 twice. <answer>18", ["18"], ["9"]),
    ("I will use <answer></answer> tags. It is 18.", ["18"], []),
    (r"<answer>17</answer> On second thoughts, \boxed{18}", ["18"], ["17"]),
    (r"<answer>So $\boxed{\frac12}$, in 3 steps</answer>", ["0.5"], ["3"]),
    ("<answer>2^{10}</answer>", ["1024"], ["2"]),
    ("<answer>(C)</answer>", ["C"], ["A"]),
    ("<final_answer>2024-03-05</final_answer>", ["March 5, 2024"], ["2024-05-03"]),
    ('<answer>{"a": 1}</answer>', ['{"a":1}'], ['{"a":2}']),
    ("<answer>SELECT a FROM t</answer>", ["select a from t"], ["select b from t"]),
    ("<|begin_of_box|>18<|end_of_box|>", ["18"], []),
    ("<solution>Add 3 and 4.</solution>\nThe answer is 7.", ["7"], ["4"]),
    ("<solution>Add 3 and 4.</solution>\n#### 7", ["7"], ["4"]),
    ("<answer>7</answer><solution>Add 3 and 4.</solution>", ["7"], ["4"]),
    ("<solution>7</solution> I checked it 2 times.", ["7"], ["2"]),
    ("<output>Paris</output>", ["Paris"], []),
    ("<output>17</output> That is one short, so 18.", ["18"], ["17"]),
    ("<think><answer>18</answer>", [], ["18"]),
    ('{"a": "<answer>1</answer>"}', ['{"a":"<answer>1</answer>"}'], ['{"b":"<answer>1</answer>"}']),
]
SCRIPTS = [
    ("答案是18。", ["18", "１８", "18个"], ["1", "8"]),
    (r"\boxed{18个}", ["18"], ["17"]),
    (r"\boxed{18\text{个苹果}}", ["18", "18个"], []),
    (r"\boxed{18个以上}", [], ["18"]),
    (r"\boxed{2\sqrt{3}厘米}", [r"\sqrt{12}", r"\sqrt{12}\text{ cm}"], ["2", r"\sqrt{12}\text{ km}"]),
    ("答えは18個です。", ["18"], []),
    ("答えは１２，５００円です。", ["12500", "¥12500"], ["500", "$12500"]),
    ("3 + 15 = 18，再减去2个，还剩16个。", ["16"], ["18", "2"]),
    ("计算结果为18，再减去2个，还剩16个。", ["16"], ["18"]),
    ("共18人", ["18"], []),
    ("答：3个人一共有18个苹果。", ["18"], ["3"]),
    ("答案是18，其中2个是红的。", ["18"], ["2"]),
    ("先得到18，200是总数", ["200"], ["18200"]),
    ("答案是－3．5。", ["-3.5"], ["3.5"]),
    ("答案是负5", ["-5"], ["5"]),
    ("答案是十八。", ["18"], ["10", "8"]),
    ("答案是三百零五个。", ["305"], ["350"]),
    ("答案是25％。", ["25%", "0.25"], []),
    ("答案是3/4。", ["0.75"], ["4"]),
    ("答案是2√3。", [r"2\sqrt{3}"], ["2", "3"]),
    ("정답은 18개입니다.", ["18"], []),
    ("คำตอบคือ๑๘บาท", ["18"], []),
    ("الإجابة هي ١٨", ["18"], ["81"]),
    ("उत्तर १८ है।", ["18"], []),
    ("答案是北京。", ["北京"], ["南京"]),
    ("中国的首都是北京。", ["北京"], ["中国"]),
    ("答案不是北京。", [], ["北京"]),
    ("答案是北京大学。", [], ["北京"]),
    ("答案是北京或上海。", [], ["北京", "上海"]),
    ("答えは東京です。", ["東京"], ["京都"]),
    ("정답은 서울입니다.", ["서울"], []),
    ("答案是Paris。", ["Paris"], []),
    ("会议在2024年3月5日举行。", ["2024-03-05"], ["2024-05-03"]),
]
CUES = [
    *(
        (each, ["C"], ["A", "B"])
        for each in ("答案：C", "答案是Ｃ。", "A不对，故选C。", "正确答案为（C）", "答案是C选项")
    ),
    *(
        (each, ["C"], ["A"])
        for each in ("Antwort: C", "Die richtige Antwort ist C, weil A falsch ist.", "**Réponse :** C")
    ),
    *((each, ["C"], ["A"]) for each in ("La respuesta correcta es la C.", "A resposta é C", "La risposta è (C).")),
    *(
        (each, ["C"], ["A"])
        for each in ("正解はCです。", "정답은 C입니다.", "Ответ: C", "Ответ: С", "Cevap: C", "Đáp án là C")
    ),
    *(
        (each, ["C"], ["A"])
        for each in ("الإجابة: ج", "答えはウです。", "सही उत्तर C है", "Jawaban: C", "La réponse est C car")
    ),
    *((each, [], ["C", "D"]) for each in ("答案：C或D", "答案：C、D", "Antwort: C oder D", "Réponse : C ou D", "C D")),
    *((each, ["C"], ["A"]) for each in ("Réponse\u202f: C", "Vastaus: C", "Lösung: C")),
    ("Lösung: 3 Kinder haben je 6, zusammen also 18.", ["18"], ["3"]),
    *(
        (each, ["C"], ["A", "D", "I"])
        for each in (
            *("The answer is (C) I and II", "(C) X = 5", "(C) U.S. Congress", "C) X-rays", "Answer: C) O(n)"),
            *("The answer is (C) A, B, and D", "The answer is C, A is wrong.", "(C) Both (A) and (B)"),
            *("(C) Paris, not (D) Rome", "The answer is C) Paris. D) Rome is wrong.", "(C) Paris as (D) Rome is south"),
        )
    ),
    *((each, [], ["C", "D"]) for each in ("C) Paris D) Rome", "The answer is (C) Paris or (D) Rome.", "(C) (D)")),
    ("不选C", [], ["C"]),
    ("答えはCではありません。", [], ["C"]),
    ("Ответ: Б", ["Б", "B"], ["А", "В"]),
    ("Ответ: В Москве", [], ["B", "В"]),
    ("Respuesta: A veces llueve", [], ["A"]),
    ("Die Antwort ist Berlin. Ich hoffe, das hilft.", ["Berlin"], []),
    ("Die Antwort ist nicht Berlin.", [], ["Berlin"]),
    ("Die Antwort ist 18, also 2 mehr.", ["18"], ["2"]),
]
LOCALES = [
    ("La réponse est 12\u202f500 euros.", ["12500", "12\u202f500", "€12,500"], ["500", "12", "$12500"]),
    ("La réponse est 12 500,75 €.", ["12500.75"], ["12500", "75"]),
    ("Die Antwort ist 12.500 Euro.", ["12500", "12.500"], ["12.5", "500"]),
    ("Die Antwort ist 1.234,56.", ["1234.56", "1.234,56"], ["1.234"]),
    ("Die Antwort ist 3,5.", ["3.5", "3,5"], ["35", "5"]),
    ("Die Antwort ist 3,125.", ["3.125"], ["3125"]),
    ("Die Antwort ist 0.125.", ["0.125"], ["125"]),
    ("Die Hälfte von 6.25 ist 3.125.", ["3.125"], ["3125"]),
    (r"Die Antwort ist \boxed{3,5}.", ["3.5"], ["35"]),
    (r"Die Antwort ist \boxed{12.500}.", ["12500"], ["12.5"]),
    (r"Die Lösungen sind \boxed{3,5}.", ["5, 3"], []),
    (r"\boxed{3{,}5}", ["3.5"], ["35"]),
    (r"The roots are \boxed{3,5}.", ["5,3"], ["3.5"]),
    ("The answer is 12.500.", ["12.5"], ["12500"]),
    ("The answer is 12,500.", ["12500"], ["12.5"]),
    ("La respuesta es 12,500 pesos.", ["12500"], ["12.5"]),
    ("It costs CHF 12'500.", ["12500"], ["12", "500"]),
    ("The answer is ₹1,25,000.", ["125000"], ["1.25", "25000"]),
    ("Ответ: 1\xa0250\xa0000 рублей", ["1250000"], ["250", "0"]),
]
SCALES = [
    ("The answer is 3 million.", ["3000000", "3,000,000", "3 million", r"3 \times 10^6"], ["3", "3 billion"]),
    ("It made $2.5 billion in all.", ["2500000000", "2500 million"], ["2.5"]),
    (r"\boxed{3 \text{ million}}", ["3000000"], ["3"]),
    (r"\boxed{3 million people}", ["3000000"], ["3"]),
    (r"It is $\boxed{3}$ million.", ["3000000"], ["3"]),
    ("It is $3$ million.", ["3000000"], ["3"]),
    ("It is 2 million 500 thousand.", ["2500000"], ["500", "500000"]),
    ("It is 3 hundred thousand.", ["300000"], ["300"]),
    ("It costs $3M.", ["3000000"], ["3"]),
    ("3000000", ["3 million", "300万"], ["3 thousand"]),
    ("答案是3万。", ["30000", "3万"], ["3"]),
    ("一共有1亿2000万人。", ["120000000"], ["2000", "20000000"]),
    ("答えは1万2500円です。", ["12500"], ["2500", "10000"]),
    ("정답은 3만 5천 원입니다.", ["35000"], ["5000"]),
    ("答案是3千米。", ["3", "3 km"], ["3 m"]),
    ("The answer is 5 lakh.", ["500000"], ["5"]),
    ("It is Rs. 1.2 crore.", ["12000000"], ["1.2"]),
    ("Die Antwort ist 2,5 Millionen.", ["2500000"], ["2.5"]),
    ("Die Antwort ist 1 Billion.", ["1000000000000"], ["1000000000"]),
    ("La respuesta es 3 mil millones.", ["3000000000"], ["3000"]),
    ("Ответ: 3 млн", ["3000000"], ["3"]),
    ("There are 3 millionaires.", ["3"], ["3000000"]),
    ("Of 2 million people, the winners number 3.", ["3"], ["3000000"]),
    (r"\boxed{2k}", [r"k \cdot 2"], ["2000"]),
]
UNITS = [
    ("The answer is 3 hours.", ["3", "3 hours", "3 h", r"3\text{ hrs}"], ["3 minutes", "3 days", "3 km"]),
    ("$5", ["5", "5 dollars", "5 USD", r"\$5.00"], ["€5", "5 euros", "£5", "5 cents"]),
    ("It costs 5 €.", ["€5", "EUR 5"], ["$5"]),
    ("It is $5$.", ["€5"], []),
    ("The answer is 5%.", ["5"], ["$5", "5 kg"]),
    ("It is 5BM.", ["5"], ["5MB"]),
    ("It is 5 pounds.", ["£5", "5 lb"], ["5 kg", "$5"]),
    ("The file is 5 MB.", ["5 megabytes", "5MB", "5"], ["5 GB", "5 Mb"]),
    ("It is 20°C.", ["20 degrees Celsius", "20 degrees", "20"], ["20°F"]),
    ("It goes at 60 km/h.", ["60 kilometres per hour"], ["60 mph", "60 km"]),
    ("It goes at 60 miles an hour.", ["60 mph", "60"], ["60 km/h"]),
    ("It goes 60 miles every hour.", ["60 miles per hour", "60"], ["60 km/h"]),
    ("The answer is 200 calories.", ["200 kcal", "200 cal"], ["200 joules"]),
    ("The answer is 2 hours 30 minutes.", ["2 hours 30 minutes"], ["2 hours", "2", "30 minutes"]),
    ("He is 5 feet and 3 inches tall.", [], ["5 feet", "3 inches", "3"]),
    ("The answer is 2 hours 0 minutes.", ["2 hours"], []),
    ("The answer is 150 minutes, or 2 hours 30 minutes.", ["150 minutes"], []),
    ("It is 9 square meters.", [r"9 \text{ m}^2", "9 m²"], ["9 meters"]),
    ("She drinks 2 liters per day.", ["2 liters"], ["2 gallons"]),
    ("There are 18 in total.", ["18 cm", "18 eggs"], []),
    ("The answer is 3 hours. We waited for 3 days", ["3 hours"], ["3 days"]),
    (r"It takes \boxed{3} hours.", ["3", "3 hours"], ["3 minutes"]),
    (r"\boxed{\frac{\sqrt2}{2}\text{ MB}}", [r"\frac{1}{\sqrt2}\text{ megabytes}"], [r"\frac{1}{\sqrt2}\text{ GB}"]),
    (r"It is $2 \cdot 21=\boxed{42}$ inches.", ["42 inches"], ["42 feet", "$42"]),
    (r"It costs €\(\boxed{5}\).", ["5 euros", "5"], ["$5"]),
    ("Die Antwort ist 3 Stunden.", ["3 hours", "3 Stunden"], ["3 Minuten"]),
    ("答案是3小时。", ["3 hours", "3"], ["3分钟"]),
    (r"\boxed{2}", ["2 meters"], ["2 m", "2m"]),
]
HEDGES = [
    *(
        (each, [], ["positive", "negative"])
        for each in ("positive negative", "Positive, Negative", "positive/negative")
    ),
    *(
        (each, [], ["positive", "negative"])
        for each in ("positive\nnegative", "Positive. Negative.", "- positive\n- negative")
    ),
    *(
        (each, [], ["positive", "negative"])
        for each in ("It is positive and negative.", "Sentiment: positive negative")
    ),
    *((each, [], ["billing", "outage"]) for each in ("billing outage", "billing, outage", "billing | outage")),
    *((each, [], ["billing", "outage"]) for each in ("billing sales outage", "billing and outage", "billing\noutage")),
    *((each, [], ["yes", "no"]) for each in ("yes no", "Yes/No", "yes\nno")),
    *(
        (each, ["positive"], ["negative"])
        for each in ("Positive sentiment", "Positive, not negative.", "positive positive")
    ),
    *((each, ["positive"], ["negative"]) for each in ("Positive or negative? It is positive.", "Sentiment:\npositive")),
    ("Positive, negative remarks are few here.", ["positive"], []),
    ("Positive\n\nThe writer loved it.", ["positive"], []),
    ("this seems positive", ["positive"], []),
    ("Yes, no doubt.", ["yes"], ["no"]),
    ("Shakespeare wrote Hamlet.", ["Shakespeare"], []),
    *((each, ["Paris"], []) for each in ("Sure\nParis", "Okay.\nParis.", "**Final answer**\nParis", "Answer\nParis")),
    ("**Sentiment**\nPositive", ["positive"], []),
    ("Pacific Ocean", ["Pacific"], []),
    ("carbon dioxide gas", ["carbon dioxide"], []),
    ("Virginia Beach", [], ["Virginia"]),
]


@pytest.mark.parametrize(("response", "right", "wrong"), TAGS + SCRIPTS + CUES + LOCALES + SCALES + UNITS + HEDGES)
def test_an_answer_and_its_near_misses(response, right, wrong):
    assert [each for each in right + wrong if is_correct(response, each)] == right


@pytest.mark.parametrize(
    ("response", "reference", "question", "correct"),
    [
        ("The answer is 3 million.", "3", "How many millions of people live there?", True),
        ("The answer is $3 million.", "3", "What is the profit (in millions of dollars)?", True),
        ("The answer is 3 million.", "3000000", "Give the profit in millions.", True),
        ("The answer is 3.", "3 million", "Give the profit in millions.", True),
        ("The answer is 3 billion.", "3", "Give the profit in millions.", False),
        ("The answer is 3 million.", "3", "Of 6 million people, half left. How many stayed?", False),
        ("The answer is 3 million.", "3", "Millions of people watch. How many hosts are there?", False),
        ("答案是3万元。", "3", "利润是多少万元？", True),
        ("答案是3万元。", "3", "收入5万元，成本2万元，利润是多少元？", False),
        ("Es sind 3 Millionen.", "3", "Wie viele Millionen sind es?", True),
        ("$4 million is left.", "4", "Of $32 million, $28 million is spent. How much is left?", True),
        ("$4 million is left.", "4", "Of $32 million, $14 million is spent in each of 2 years. What is left?", True),
        ("Ming vase", "Ming", "Which vase sold for most?", True),
        ("It is 8 dozen.", "8", "She has 2 dozen of 120. How many more dozen does she need?", True),
        (r"\boxed{1.125}", "9/8", r"$\int_0^{3/2} u \, du$ = ?", True),
        ("It is 5 lakh.", "5", "Find the cost in lakhs.", True),
        ("She has 7 dozen eggs.", "7", "How many dozens of eggs has she?", True),
        ("12.500", "12500", "Wie viel kostet das Auto?", True),
        ("Billing, Outage", "Billing", "Route it to Billing, Outage or Sales.", False),
        ("Paris, France", "Paris", "Which is it: Paris, Rome or Oslo?", True),
        ("Ответ: В", "C", "Выберите:\nА) 1\nБ) 2\nВ) 3", True),
        ("Ответ: В", "B", "Выберите:\nA) 1\nB) 2\nC) 3", True),
    ],
)
def test_what_the_question_settles(response, reference, question, correct):
    assert is_correct(response, reference, question) is correct


@pytest.mark.parametrize(
    ("locale", "sentence"),
    [
        ("de", "Die Antwort ist {}."),
        ("de_CH", "Die Antwort ist {}."),
        ("fr", "La réponse est {}."),
        ("pt", "A resposta é {}."),
        ("it", "La risposta è {}."),
        ("ru", "Ответ: {}"),
        ("tr", "Cevap: {}"),
        ("vi", "Đáp án là {}."),
        ("hi", "उत्तर {} है।"),
        ("zh", "答案是{}。"),
        ("ja", "答えは{}です。"),
        ("ko", "정답은 {}입니다."),
    ],
)
def test_numbers_as_babel_writes_them(locale, sentence):
    lot = random.Random(locale)
    for _ in range(8):
        number, round_number = Decimal(lot.randint(1, 10**8)) / 100, lot.randint(11, 99) * 10 ** lot.randint(3, 10)
        short = format_compact_decimal(round_number, format_type="long", locale=locale, fraction_digits=2)
        for value, text in ((number, format_decimal(number, locale=locale)), (round_number, short)):
            assert is_correct(sentence.format(text), str(value)), text
            assert not is_correct(sentence.format(text), str(value * 1000)), text


VOTES = [
    ["5 MB", "It is 5 megabytes.", r"\boxed{5\text{ MB}}", "<answer>5MB</answer>"],
    ["5 GB", "The answer is 5 GB."],
    ["It takes 5 hours.", "答案是5小时。", "Die Antwort ist 5 Stunden."],
    ["It takes 5 minutes."],
    ["€5", "It costs 5 euros."],
    ["5", "$5", "It is 5 apples.", "答案是５个。"],
    ["It is 5 million.", "5,000,000", "答案是500万。", "Die Antwort ist 5.000.000."],
    ["12500", "Die Antwort ist 12.500.", "La réponse est 12\u202f500."],
    ["答案：C", "Antwort: C", "<answer>C</answer>"],
    ["<answer>Paris</answer>", "Die Antwort ist Paris."],
]


def test_only_the_same_value_and_unit_share_a_form():
    forms = [{canonical(final_answer(each)) for each in group} for group in VOTES]
    assert [each for each in forms if len(each) > 1] == []
    assert len(set.union(*forms)) == len(VOTES)


@pytest.mark.parametrize(
    ("written", "groups"),
    [
        (["5 MB", "5 GB"], [0, 1]),
        (["$5", "€5"], [0, 1]),
        (["5 hours", "5", "6"], [0, 0, 2]),
        (["5 GB", "5 MB", "5 MB", "5"], [0, 1, 1, 1]),
    ],
)
def test_a_bare_number_votes_with_its_commonest_unit(written, groups):
    votes = pooled(written, [canonical(each) for each in written])
    assert [votes.index(each) for each in votes] == groups


@pytest.mark.parametrize(
    ("answers", "won"),
    [
        (["5 MB", "5 GB", "6 MB", "6 MB"], 1),
        (["5 MB", "5", "5 MB", "6 MB", "6 MB"], 0),
        (["5 MB", "5", "6", "6 MB"], 0.5),
    ],
)
def test_the_majority_of_stored_responses(tmp_path, answers, won):
    store_responses(tmp_path, [f"The answer is {each}." for each in answers], reference="6 MB")
    tf_train("grade", f"out={tmp_path}")
    table = temporal_sampling(load_outcomes(tmp_path))
    assert table[(table.metric == "maj") & (table.k == len(answers))].value.tolist() == [pytest.approx(won)]


def test_responses_that_earlier_rules_graded_are_graded_again(tmp_path):
    run = store_responses(tmp_path, ["<answer>3</answer>", "It is 3 million."], reference="3")
    (path,) = run.path.glob("outcomes/*.parquet")
    table = pq.read_table(path)
    for name, values in {"grader": ["rules-3"] * 2, "correct": [False, True], "rule_correct": [False, True]}.items():
        table = table.set_column(table.column_names.index(name), table.field(name), [values])
    pq.write_table(table, path)
    assert load_outcomes(tmp_path).correct.tolist() == [False, True]
    tf_train("grade", f"out={tmp_path}")
    assert load_outcomes(tmp_path).correct.tolist() == [True, False]


def test_a_sweep_gives_the_question_to_the_rules():
    problems = [Problem("0", "How many millions?", "3"), Problem("1", "How many?", "3")]
    graded = OutcomeGrader(Task("t", tuple(problems))).grade_all([{"response": "It is 3 million."}] * 2, problems)
    assert [each["correct"] for each in graded] == [True, False]


@pytest.mark.parametrize("name", ["math", "exact", "json"])
def test_the_named_graders_read_tags(name):
    verdicts = [NAMED[name].grade("Not 17. <answer>18</answer>", each, "").correct for each in ("18", "17")]
    assert verdicts == [True, False]


def test_a_rollouts_reward_sees_tags_and_the_question(renderer):
    def reward(question, response, reference):
        prompt = {"tokens": renderer.encode_more(question), "response_format": {}}
        row = {"raw_prompt": prompt, "reward_model": {"ground_truth": reference}}
        return asyncio.run(RolloutReward(renderer.tokenizer, []).parts(row, renderer.encode_more(response)))["score"]

    assert reward("3+15?", "<think>3+15</think><answer>18</answer>", "18") == 1
    assert reward("How many millions?", "It is 3 million.", "3") == 1
    assert reward("How many?", "It is 3 million.", "3") == 0


@pytest.mark.parametrize("unit", ["<answer>", "1万", "答案是", "1.", "3 million ", "$", "yes no ", "十", "\n"])
def test_a_response_that_repeats_itself_is_graded(unit):
    assert [each for each in ("7 hours", "C", "positive") if grade(unit * 3000, each, unit * 3000).correct] == []
