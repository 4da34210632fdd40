"""The rules that grade a generated answer, for GRPO's reward and for evaluation alike."""

import re
from dataclasses import dataclass

from tf_train.grading.rules import verbal
from tf_train.grading.rules.extraction import (
    bare_reference,
    fenced,
    is_bare_formula,
    marked_answer,
    plain_notation,
    stated_formula,
    untagged,
    unwrapped,
    without_text_commands,
)
from tf_train.grading.rules.kinds import Kind, kind_of
from tf_train.grading.rules.languages import OTHER_CUE, UNSPACED, WORKING_CUE, guess_language, in_ascii, spaced
from tf_train.grading.rules.literals import FORMS, closing_literal, grade_literal
from tf_train.grading.rules.numerals import (
    IDEOGRAPHIC_NUMBER,
    ideographic_value,
    number_text,
    plain_number,
    with_plain_numbers,
)
from tf_train.grading.rules.pool import ask_once, shared_pool
from tf_train.grading.rules.prose import states, text_form
from tf_train.grading.rules.quantities import (
    Quantity,
    beside_the_box,
    currencies_conflict,
    is_measured,
    quantity_at,
    quantity_of,
    scales_asked,
    units_conflict,
)
from tf_train.grading.rules.structured import json_form, sql_form, stated_json, stated_sql
from tf_train.grading.rules.votes import split_off_unit
from tf_train.prompting.responses import after_thought

RULES = "rules-"
# Raise this with any change that can alter a grade. Stored responses are then graded again.
GRADER_VERSION = f"{RULES}4"

_PROSE_READ = 20_000  # characters at the end of a response
_AROUND_A_BOX = 1000
_NUMBER = re.compile(r"-?[0-9][0-9,]*(\.[0-9]*[1-9])?[.0]*")
_NUMBERS = re.compile(r"\[[-\d\s.,\[\]]+\]")
_FUNCTION = re.compile(r"(?:pi|sin|cos|tan|ln|log|exp)\b")
_LONGEST_LABEL = 4  # words
_UNITS_LEFT_OUT = ("", "USD", "degree")  # of a vote, since models put these signs on or leave them off at will
_SCIENTIFIC = re.compile(r"\\(?:times|cdot)\s*10\s*\^")
_OPERATION = re.compile(r"[\d)}]\s*(?:[-+*^\u00d7\u00f7]|\\times|\\cdot|\\div)\s*[-\d({\\]|\\sqrt")
_NAME = re.compile(r"[A-Za-z]{3}|[A-Za-z]+_?\d+")  # as a product, it would equal its anagrams
_LABEL = re.compile(r"[A-Za-z ]{2,30}: *")
_SUM_WORKED_OUT = re.compile(r"^[-\d\s.+*/()]+=\s*(?=\S)")
_COUNTED = re.compile(r"(\\?\$?-?[\d.,/]+)(?: +(?!or\b|and\b|pi\b|[mb]illion|thousand|percent|degree)[A-Za-z]{2,})+")


@dataclass(frozen=True)
class Grade:
    answer: str | None  # as the model wrote it
    correct: bool
    timed_out: bool = False
    score: float | None = None  # from 0 to 1, by a grader that can give partial credit


def grade(response: str, reference: str, question: str = "") -> Grade:
    """Compared as the kind of thing that the reference is. The question may ask for millions, or list the labels."""
    response, reference = answer_part(response), bare_reference(reference)
    kind, marked = kind_of(reference), marked_answer(response)
    if _asks_for_json(response, marked, reference):
        return grade_json(response, reference)
    if obvious := _obvious_grade(response, marked, reference):
        return obvious
    if kind == Kind.SQL:
        query = stated_sql(response[-_PROSE_READ:])
        return Grade(query, query is not None and sql_form(query) == sql_form(reference))
    response, marked, reference = in_ascii(response), marked and in_ascii(marked), in_ascii(reference)
    if kind == Kind.TEXT:
        return _grade_text(response, marked, reference)
    # MATH has times in LaTeX, and its grades must stay comparable with published ones.
    is_literal = kind in FORMS and not (kind == Kind.TIME and "\\" in reference)
    if is_literal and (found := grade_literal(response[-_PROSE_READ:], marked, reference)):
        return Grade(*found)
    as_words = kind == Kind.WORDS and not verbal.could_be_a_product(reference, marked)
    return _grade_formula_or_words(response, marked, reference, question, as_words)


def grade_as_math(response: str, reference: str, question: str = "") -> Grade:
    """By the algebra, whatever the reference looks like. Problems of mathematics have letters and names too."""
    response, reference = in_ascii(answer_part(response)), in_ascii(bare_reference(reference))
    marked = marked_answer(response)
    could_be_a_product = bool(marked) and "\\" not in reference and is_bare_formula(reference)
    as_words = kind_of(reference) == Kind.WORDS and not could_be_a_product
    obvious = _obvious_grade(response, marked, reference)
    return obvious or _grade_formula_or_words(response, marked, reference, question, as_words)


def answer_part(response: str) -> str:
    """What follows the thought or, where that has an answer tag, what the tag holds."""
    return untagged(after_thought(response) or "")


def grade_json(said: str, reference: str) -> Grade:
    meant = json_form(reference)
    answer = stated_json(said, opening=(meant or "{")[0]) or stated_json(said) or marked_answer(said)
    return Grade(answer or None, meant is not None and json_form(answer or "") == meant)


def final_answer(response: str) -> str | None:
    """The answer as it is written, where there is no reference to say what kind of answer to look for."""
    said = answer_part(response).strip()
    if (value := stated_json(said, opening="{")) and kind_of(value) == Kind.JSON:
        return value
    if marked_answer(said) is not None or verbal.stated_letter(in_ascii(said)):
        return final_formula(response)
    said = said[-_PROSE_READ:]
    if query := stated_sql(said):
        return query
    said = in_ascii(said)
    found = closing_literal(said)
    if found and not (guess_language(said) not in (None, "en") and quantity_of(with_plain_numbers(found, None))):
        return found
    passage = unwrapped(verbal.stated_passage(said))
    is_label = kind_of(passage) == Kind.WORDS and len(passage.split()) <= _LONGEST_LABEL
    is_label = is_label and _in_digits(passage) == passage
    return passage if is_label else final_formula(response) or fenced(said)


def final_formula(response: str) -> str | None:
    said = in_ascii(answer_part(response))
    marked = marked_answer(said)
    if marked and quantity_of(with_plain_numbers(_in_digits(marked), None)):
        marked = None  # its language and the words beside it say what the number is
    answer = marked or verbal.stated_letter(said) or grade_as_math(response, "").answer
    return answer and _SUM_WORKED_OUT.sub("", answer)


def canonical(answer: str) -> str:
    """The same text for equivalent answers."""
    kind = kind_of(answer)
    if kind in FORMS:
        return FORMS[kind](unwrapped(fenced(answer) or answer)) or answer
    if kind == Kind.JSON:
        return json_form(answer) or answer
    if kind == Kind.SQL:
        return sql_form(answer)
    if kind == Kind.TEXT or (kind == Kind.WORDS and not _FUNCTION.match(answer)):
        return text_form(answer) or answer
    return canonical_formula(answer)


def canonical_formula(answer: str) -> str:
    answer = in_ascii(answer).strip()
    if (number := plain_number(answer)) is not None:
        return number_text(number)
    if letter := verbal.LETTER.fullmatch(without_text_commands(answer)):
        return verbal.latin_letter(letter[1])
    value, unit = split_off_unit(answer)
    if value != answer:
        return canonical_formula(value) + ("" if unit in _UNITS_LEFT_OUT else f" {unit}")
    formula = _with_noun_as_text(plain_notation(answer))
    if not is_bare_formula(formula) or _NAME.fullmatch(formula):
        return " ".join(answer.casefold().removesuffix(".").split())
    try:
        return ask_once("canonical_form", formula) or answer
    except TimeoutError:
        return answer


def _asks_for_json(response: str, marked: str | None, reference: str) -> bool:
    """An array of numbers may be an interval, a vector or a matrix, so there the response decides."""
    is_json = kind_of(reference) == Kind.JSON
    if not _NUMBERS.fullmatch(reference):
        return is_json
    if marked:
        return is_json and json_form(marked) is not None
    return is_json or json_form(fenced(response) or "") is not None


def _obvious_grade(response: str, marked: str | None, reference: str) -> Grade | None:
    if marked == "" or not response.strip():
        return Grade(None, False)
    is_same = (marked or response).strip() == reference
    return Grade(reference, True) if is_same and not (marked and beside_the_box(response, marked)) else None


def _grade_text(response: str, marked: str | None, reference: str) -> Grade:
    if whole := marked or fenced(response):
        return Grade(whole, text_form(whole) == text_form(reference))
    if text_form(response) == text_form(reference):
        return Grade(response.strip(), True)
    response = response[-_PROSE_READ:]
    sentences = [verbal.stated_passage(response), *verbal.answer_sentences(response)]
    if any(states(each, reference) for each in sentences):
        return Grade(reference, True)
    return Grade(sentences[0].strip() or None, False)


def _grade_formula_or_words(response: str, marked: str | None, reference: str, question: str, as_words: bool) -> Grade:
    marked, plain = marked and plain_notation(marked), without_text_commands(reference).strip("$ ")
    response = response[-_AROUND_A_BOX:] if marked else plain_notation(response[-_PROSE_READ:])
    if (letter := verbal.LETTER.fullmatch(plain)) and (chosen := verbal.chosen_letter(response, marked)):
        chosen = chosen if chosen == letter[1] else verbal.latin_letter(chosen, f"{letter[1]}\n{question}")
        return Grade(chosen, chosen in (letter[1], verbal.latin_letter(letter[1], letter[1])))
    if letter and not marked:
        return Grade(None, False)
    if as_words:
        return Grade(*verbal.grade_words(response, marked, plain, question))
    return _grade_math(response, marked, plain_notation(reference), question)


def _grade_math(response: str, marked: str | None, reference: str, question: str) -> Grade:
    if marked and marked.isdecimal() and reference.isdecimal() and not beside_the_box(response, marked):
        return Grade(marked, marked.lstrip("0") == reference.lstrip("0"))  # most answers, and quickly
    language = guess_language(response, question)
    references = _readings_of(reference, language)
    if any(map(quantity_of, references)) or not reference:
        is_english = language in (None, "en")
        if marked:
            marked = with_plain_numbers(_in_digits(marked), language, lists=is_english and "{,}" not in marked)
        else:
            response = with_plain_numbers(_in_digits(response), language, lists=is_english and not reference)
    prose = response if marked else OTHER_CUE.sub(_in_english, response)
    formula, answer = marked or stated_formula(spaced(prose)), None
    try:
        answer, is_whole = _stated_value(formula or spaced(prose), bool(formula), reference)
        if not answer:
            return Grade(formula if answer is None else None, False)
        said = quantity_of(answer, language)
        around = (formula or prose) if not is_whole else marked and beside_the_box(response, answer)
        if around:
            answer, said = quantity_at(around, answer, language) or (answer, said)
        if said and said.is_compound:
            return Grade(answer, False)
        if said and getattr(quantity_of(answer), "value", None) != said.value:
            answer = said.spelt()  # a stored answer is read again, with nothing to tell its language
        return Grade(answer, any(_is_right(answer, said, each, question) for each in references if each))
    except TimeoutError:
        return Grade(answer or formula, False, timed_out=True)


def _readings_of(reference: str, language: str | None) -> list[str]:
    """A reference is usually written for a program, whatever the language of its question."""
    is_list = language in (None, "en")
    local = with_plain_numbers(reference, language, lists=is_list)
    return [reference, local] if local != reference and quantity_of(local) else [reference]


def _in_english(cue: re.Match[str]) -> str:
    """math-verify takes the first number after "answer", which is right only if no other words come between."""
    is_direct = re.match(r"(?:[约約]|大约)?[-\d$\\(\u20ac\u00a3\u00a5]", cue.string[cue.end() : cue.end() + 3])
    return " answer: " if is_direct and not WORKING_CUE.match(cue[0]) else cue[0]


def _in_digits(text: str) -> str:
    """Only where ideographs are the answer itself, since words such as 一共 have them too."""
    if text.isascii():
        return text
    start = max((cue.end() for cue in OTHER_CUE.finditer(text)), default=0)
    numeral = IDEOGRAPHIC_NUMBER.match(text, start)
    if not numeral or not re.fullmatch(r"[^\W\d]{0,4}\W*", text[numeral.end() :]):
        return text
    digits = f"{ideographic_value(numeral[0])}{text[numeral.end() :]}"
    bare = verbal.stated_passage(f"answer: {digits}").strip(". ")
    return text[:start] + digits if bare.isdigit() or is_measured(bare) else text


def _stated_value(text: str, is_marked: bool, reference: str) -> tuple[str | None, bool]:
    """The answer, and whether it is the whole text. It is empty if the text ends in working."""
    text, number = text.strip().removesuffix(".").strip(), _NUMBER.fullmatch(reference)
    if (label := _LABEL.match(text)) and quantity_of(value := text[label.end() :]) and is_bare_formula(text):
        return value, True
    # Beside a number, the letters in "18 eggs" are words. In other boxes they may be variables.
    is_formula = (is_bare_formula(text) and not re.search(f"[{UNSPACED}]", text)) or (
        is_marked and not (number and re.search(r"(?:^| )[A-Za-z]{3}", text))
    )
    both_counted = len(text) < 200 and _COUNTED.fullmatch(text) and _COUNTED.fullmatch(reference)
    is_whole = is_formula or bool(both_counted)
    answer = text if is_whole else shared_pool().ask("answer_in", text)
    if answer and number and not is_marked and _is_working(answer, division="/" in text and not number[1]):
        return "", is_whole
    return answer or None, is_whole


def _is_right(answer: str, said: Quantity | None, reference: str, question: str) -> bool:
    meant = quantity_of(reference)
    if not said or not meant:
        one, other = (_as_formula(answer, said), _as_formula(reference, meant))
        if (said and said.unit and "%" in reference) or (meant and meant.unit and "%" in answer):
            return False
        return not currencies_conflict(answer, reference) and _equal(one, other)
    if (said.could_be_a_product or meant.could_be_a_product) and not (said.unit and meant.unit):
        return _equal(answer, reference)
    if units_conflict(said, meant):
        return False
    if said.is_scaled != meant.is_scaled and said.value != meant.value:
        scaled, bare = (said, meant) if said.is_scaled else (meant, said)
        return any(bare.value * size == scaled.value for size in scales_asked(in_ascii(question)))
    return said.value == meant.value or (abs(said.value - meant.value) <= 0.005 and _equal(said.digits, meant.digits))


def _as_formula(text: str, quantity: Quantity | None) -> str:
    """The algebra would read "3万" and "5MB" as products."""
    if not quantity or quantity.could_be_a_product or not (quantity.unit or quantity.is_scaled):
        return text
    return quantity.digits + "".join(f" \\text{{{unit}}}" for unit in quantity.unit[:1])


def _equal(answer: str, reference: str) -> bool:
    said, meant = plain_number(answer), plain_number(reference)
    # Where a decimal is near the other number, one of them may have been rounded.
    if said is not None and meant is not None and (said == meant or abs(said - meant) > 0.005):
        return said == meant
    return ask_once("equivalent", _with_noun_as_text(answer), _with_noun_as_text(reference))


def _with_noun_as_text(formula: str) -> str:
    """The algebra would read "18 eggs" as a product."""
    counted = _COUNTED.fullmatch(formula) if len(formula) < 200 else None
    return f"{counted[1]} \\text{{{formula[counted.end(1) :]}}}" if counted and len(formula.split()[1]) > 2 else formula


def _is_working(answer: str, division: bool) -> bool:
    """math-verify would work out "12 + 30" itself, and so reward a response that only repeats the question.

    A slash is a `division` left to do where the reference is a whole number, and a fraction otherwise.
    """
    result = _SCIENTIFIC.sub("e", re.sub(r"\^\s*\{?\\(?:circ|mathrm|text)", "", answer.rpartition("=")[2]))
    return bool(_OPERATION.search(result)) or (division and ("/" in result or "frac" in result))
