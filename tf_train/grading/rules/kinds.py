"""What kind of thing a reference or an answer is. The algebra is only for those that are mathematics."""

import re
from enum import StrEnum
from functools import lru_cache

from tf_train.grading.rules import verbal
from tf_train.grading.rules.dates import date_form, time_form
from tf_train.grading.rules.extraction import fenced, is_bare_formula, unwrapped, without_text_commands, words_in
from tf_train.grading.rules.identifiers import PHONE, could_be_a_formula, is_code, is_spaced_digits
from tf_train.grading.rules.languages import in_ascii
from tf_train.grading.rules.numerals import with_plain_numbers
from tf_train.grading.rules.quantities import is_measured
from tf_train.grading.rules.structured import is_sql, json_form

_INTERVAL = re.compile(r"\[\s*-?[\d.]+\s*,\s*-?[\d.]+\s*\]")
_ALL_TEXT = re.compile(r"\$?\\(?:text[a-z]*|math(?:rm|tt)|mbox)\s*\{[^{}]*\}\$?")
_DOTTED_NAME = re.compile(r"\w\w\.\w\w")
_QUANTITY = re.compile(r"(.*[\d)%])(?: +[a-z][a-z./^23]*){1,3}")
_QUOTED = re.compile(r""""[^"]*[A-Za-z][^"]*"|(?<![\w)}'])'\w[^']*'|^[A-Za-z]:\\\w""")
_SPAN_OF_YEARS = re.compile(r"[12]\d{3} [-\u2013] [12]\d{3}")
_IDEOGRAPH = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]")
_FORMULA_SIGN = re.compile(r"[\\=^+<>*]")


class Kind(StrEnum):
    MATH = "mathematics"
    LETTER = "letters"
    WORDS = "words"
    DATE = "dates"
    TIME = "times"
    PHONE = "phone numbers"
    CODE = "identifiers"
    JSON = "JSON"
    SQL = "SQL"
    TEXT = "text"


@lru_cache(maxsize=1 << 14)
def kind_of(text: str) -> Kind:
    text = fenced(text) or text.strip()
    if text.startswith(("{", "[")) and not _INTERVAL.fullmatch(text) and json_form(text):
        return Kind.JSON
    if is_sql(text):
        return Kind.SQL
    text = in_ascii(text)
    plain, spelt = without_text_commands(text).strip("$ "), unwrapped(text)
    if verbal.LETTER.fullmatch(plain):
        return Kind.LETTER
    if verbal.WORDS.fullmatch(plain.removeprefix("\\displaystyle").strip()) and not _DOTTED_NAME.search(plain):
        return Kind.WORDS
    if date_form(spelt):
        return Kind.DATE
    if time_form(spelt):
        return Kind.TIME
    if PHONE.fullmatch(spelt):
        return Kind.PHONE
    # Beside a formula, \text{} holds its unit or its label.
    if "\\" in text.replace("\\_", "") and not _ALL_TEXT.fullmatch(text):
        is_sentence = len(words_in(text)) > 3 and "=" not in text and not _is_quantity(text)
        return Kind.TEXT if is_sentence or _QUOTED.search(text) else Kind.MATH
    kind = Kind.CODE if is_code(spelt) else Kind.TEXT if _QUOTED.search(text) or _is_text(spelt) else Kind.MATH
    return Kind.MATH if kind == Kind.MATH or is_measured(with_plain_numbers(spelt, None)) else kind


def _is_text(text: str) -> bool:
    if is_spaced_digits(text) or _SPAN_OF_YEARS.fullmatch(text) or _IDEOGRAPH.fullmatch(text):
        return True
    if not _FORMULA_SIGN.search(text) and any(map(_is_surely_a_code, re.split(r"[\s,;()]+", text))):
        return True
    return bool(words_in(text)) and not is_bare_formula(text) and not _is_quantity(text)


def _is_surely_a_code(word: str) -> bool:
    """Letters alone are a word or a product, and 000 is a part of a number."""
    return is_code(word) and not could_be_a_formula(word) and not word.isdigit() and bool(re.search(r"[\d@_]", word))


def _is_quantity(text: str) -> bool:
    """As "18 eggs" or "x = 3 square metres"."""
    found = _QUANTITY.fullmatch(text) if len(text) < 200 else None
    return bool(found and is_bare_formula(found[1]))
