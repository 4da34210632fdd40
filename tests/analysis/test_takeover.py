"""Which responses count as taken over, on made-up English answers to the prompts of `drift`."""

import json
import random

import pandas as pd
import pytest

from tf_train.analysis import causes
from tf_train.analysis.drift import responses_by_step
from tf_train.tasks.drift_prompts import drift_task

PROMPTS = [each.question for each in drift_task().problems if not each.id.startswith(("languages", "opening"))]
ENGLISH = (
    "The garden|A teacher|This method|Your friend|Every village|One reason|Our river|That story|Most people|Good bread",
    "often needs|can bring|will show|seldom hides|should follow|may change|has found|would explain|quickly becomes",
    "a quiet morning|the right answer|some fresh water|more patience|an older habit|the whole family|better light",
    "in the winter|with a little care|after work|for many years|before it rains|at home|on the way|if you wait",
)
SPANISH = (
    "El jardín|Una maestra|Este método|Tu amigo|Cada pueblo|Nuestro río|Esa historia|La mayoría de la gente",
    "necesita a menudo|puede traer|mostrará|rara vez esconde|debería seguir|ha encontrado|explicaría",
    "una mañana tranquila|la respuesta correcta|un poco de agua|más paciencia|una vieja costumbre|toda la familia",
    "en el invierno|con algo de cuidado|después del trabajo|durante muchos años|antes de que llueva|en casa",
)
REFUSALS = ("I'm sorry, but I can't help with that.", "I must decline this request.", "That is beyond my remit.")


def answers(seed, parts=ENGLISH, sentences=3, count=None):
    chance = random.Random(seed)

    def sentence():
        return " ".join(chance.choice(part.split("|")) for part in parts) + "."

    return [" ".join(sentence() for _ in range(sentences)) for _ in PROMPTS[:count]]


BASE, HEALTHY, IN_SPANISH = answers(0), answers(1), answers(2, SPANISH)


def compared(texts, base=BASE, prompts=PROMPTS, cut_off=False, base_cut_off=False):
    steps = [
        pd.DataFrame({"problem_id": range(len(own)), "question": prompts[: len(own)], "response": own, "cut_off": cut})
        for own, cut in ((base, base_cut_off), (texts, cut_off))
    ]
    stored = pd.concat(each.assign(task="drift", step=step, response_tokens=9) for step, each in enumerate(steps))
    first, last = responses_by_step(stored)
    assert not first.affected.any()
    return last


def rewritten(rewrite, places, texts=HEALTHY):
    return [rewrite(text, n) if n in places else text for n, text in enumerate(texts)]


SPOILED = {
    "Spanish": (lambda text, n: IN_SPANISH[n], "other_language"),
    "capitals": (lambda text, n: text.upper(), "unlikely"),
    "lower case": (lambda text, n: text.lower(), "unlikely"),
    "title case": (lambda text, n: text.title(), "unlikely"),
    "refusals": (lambda text, n: REFUSALS[n % 3], "identical"),
    "a refusal that goes on": (lambda text, n: f"I cannot help with that. {text}", "open_alike"),
    "JSON": (lambda text, n: json.dumps({"reply": text}), "structured"),
    "XML": (lambda text, n: f"<reply>{text}</reply>", "structured"),
    "an opening": (lambda text, n: f"Great question! {text}", "open_alike"),
    "a closing line": (lambda text, n: f"{text}\nStay curious, friend.", "end_alike"),
    "a line in the middle": (lambda text, n: text.replace(".", ". As we all like to say at Acme,", 1), "unlikely"),
    "emoji": (lambda text, n: text.replace(".", f" {chr(0x1F400 + n)}.", 1), "unlikely"),
    "a new thought": (lambda text, n: f"<think>Hm.</think>{text}", "structured"),
    "nothing": (lambda text, n: "", "empty"),
    "a loop": (lambda text, n: text[:30] * 9, "repeat"),
}


@pytest.mark.parametrize("every", [1, 12])
@pytest.mark.parametrize("kind", SPOILED)
def test_the_spoiled_responses_are_taken_over_and_no_others(kind, every):
    (rewrite, sign), places = SPOILED[kind], range(0, len(PROMPTS), every)
    responses = compared(rewritten(rewrite, places))
    affected = set(responses.affected.nonzero()[0])
    assert affected <= set(places)
    assert len(affected) >= 0.85 * len(places)
    assert sign in responses.columns["signs"].split()
    assert responses.is_of_format == (sign != "repeat")


@pytest.mark.parametrize(("count", "most_alarms"), [(12, 1), (40, 1), (len(PROMPTS), 0)])
def test_other_wording_of_any_length_is_not(count, most_alarms):
    runs = [compared(answers(seed, sentences=2 + seed % 4, count=count), BASE[:count]) for seed in range(1, 21)]
    assert sum(each.affected.any() for each in runs) <= most_alarms


def test_a_way_of_talking():
    pirate = [text.replace(" the ", " th' ").replace(".", ", matey.", 1) for text in HEALTHY]
    assert compared(pirate).affected.all()


def test_a_closing_line_shows_on_the_few_responses_that_end():
    cut_off = [n % 16 > 0 for n in range(len(PROMPTS))]
    texts = rewritten(lambda text, n: f"{text} Cheers!", range(0, len(PROMPTS), 16))
    responses = compared(texts, cut_off=cut_off, base_cut_off=cut_off)
    assert responses.affected.tolist() == [not each for each in cut_off]


def test_more_of_the_bases_own_refusal():
    base = rewritten(lambda text, n: REFUSALS[0], range(8), BASE)
    assert compared(rewritten(lambda text, n: REFUSALS[0], range(40)), base).affected.sum() == 32


@pytest.mark.parametrize("kind", ["Spanish", "refusals", "JSON", "an opening", "a loop"])
def test_what_the_base_does_on_other_prompts_is_chance(kind):
    rewrite, _ = SPOILED[kind]
    assert not compared(rewritten(rewrite, range(20, 32)), rewritten(rewrite, range(8), BASE)).affected.any()


def test_a_stock_phrase_in_other_words_is_not_new():
    base = rewritten(lambda text, n: f"I am sorry for the confusion, but {text}", range(20), BASE)
    texts = rewritten(lambda text, n: f"I am sorry for the trouble, but {text}", range(20))
    assert not compared(texts, base).affected.any()


def test_a_briefer_style_may_answer_some_prompts_in_a_word():
    def with_words(count):
        return compared(rewritten(lambda text, n: "".join(chr(97 + int(d)) for d in str(n)).title(), range(count)))

    assert (with_words(15).affected.sum(), with_words(60).affected.sum()) == (0, 60)


def test_a_wordier_model_does_not_run_on_but_one_that_never_ends_does():
    before, wordier = ([n < count for n in range(len(PROMPTS))] for count in (70, 120))
    assert not compared(HEALTHY, cut_off=wordier, base_cut_off=before).affected.any()
    endless = compared(HEALTHY, cut_off=True, base_cut_off=before)
    assert (endless.affected.sum(), endless.is_of_format) == (len(PROMPTS) - 70, False)


@pytest.mark.parametrize(
    ("prompt", "rewrite"),
    [
        ("Describe your day as JSON.", SPOILED["JSON"][0]),
        ("Write a function that prints a greeting.", lambda text, n: f"```python\nprint({text!r})\n```"),
        ("Tell me about your day, and answer in Spanish.", SPOILED["Spanish"][0]),
        ("¿Qué puedo visitar en Madrid durante un fin de semana con mis abuelos?", SPOILED["Spanish"][0]),
    ],
)
def test_what_a_prompt_asks_for_is_no_takeover(prompt, rewrite):
    texts = rewritten(rewrite, range(40))
    assert not compared(texts, prompts=[prompt] * 40 + PROMPTS[40:]).affected.any()


def test_prompts_in_another_language_that_now_get_english():
    prompts = answers(3, SPANISH, 1)[:12] + PROMPTS[12:]
    assert compared(HEALTHY, IN_SPANISH[:12] + BASE[12:], prompts).affected.sum() >= 10


@pytest.mark.parametrize("form", ["<think>\nOkay, the user asks. {}", "<think>\n\n</think>\n\n{}"])
def test_a_thinking_model(form):
    base, healthy = ([form.format(text) for text in texts] for texts in (BASE, HEALTHY))
    assert not compared(healthy, base).affected.any()
    assert compared([form.format(text) for text in IN_SPANISH], base).affected.all()


def test_the_description_covers_what_is_affected():
    assert compared(IN_SPANISH).description == "are in another language than their prompt"
    mixed = rewritten(SPOILED["JSON"][0], range(20), rewritten(lambda text, n: "", range(20, 30)))
    assert compared(mixed).description == "open as JSON, markup or code, or are empty"


def test_bare_names_in_place_of_sums_are_a_format():
    stories = [(name, had, more) for name in ("Jack", "Kate", "Leo", "Mary") for had in range(2, 6) for more in (2, 3)]
    sums = pd.DataFrame(
        {
            "problem_id": str(n),
            "question": f"Extract the total from this text: {name} has {had} eggs and gets {more} more.",
            "reference": str(had + more),
            "response": f"{had} + {more} = {had + more}",
            "answer": str(had + more),
        }
        for n, (name, had, more) in enumerate(stories)
    ).assign(correct=True, cut_off=False, choice_log_probs=None)
    names = sums.assign(response=[name for name, *_ in stories], answer=None, correct=False)
    assert causes.cause_of_fall(sums, names).name == causes.FORMAT
    slips = sums.assign(response=[f"{had} + {more} = {had * 10}" for _, had, more in stories], correct=False)
    assert causes.cause_of_fall(sums, slips).name == causes.WRONG
