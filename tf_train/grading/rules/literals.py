"""Finding a date, a time, a phone number or an identifier in a response, and comparing it as what it is."""

import re
from itertools import pairwise

from tf_train.grading.rules import verbal
from tf_train.grading.rules.dates import DATE, TIME, could_be_a_ratio, date_form, same_date, same_time, time_form
from tf_train.grading.rules.extraction import unwrapped
from tf_train.grading.rules.identifiers import PHONE, TOKEN, code_form, could_be_a_formula, is_code, phone_form, shape
from tf_train.grading.rules.kinds import Kind, kind_of

FORMS = {Kind.DATE: date_form, Kind.TIME: time_form, Kind.PHONE: phone_form, Kind.CODE: code_form}

_PATTERNS = {Kind.DATE: DATE, Kind.TIME: TIME, Kind.PHONE: PHONE, Kind.CODE: TOKEN}
_DENIAL = re.compile(r"(?:\bnot|n['\u2019]t|\bnever|\binstead of|\brather than)(?: (?:be|on|at|in|the))*\W*$", re.I)
_ALTERNATIVE = re.compile(r"\W*or(?: (?:maybe|perhaps|on|at))*\W*", re.I)
_NEXT_IN_A_LIST = re.compile(r"\s*[,;/|]?\s*")
_NAME = re.compile(r"(?:(?!(?:So|Thus|Hence|About|Answer|Total)\b)[A-Z][A-Za-z]+ ){1,3}\d[\d.]*(?: [A-Z][A-Za-z]+)*")


def grade_literal(response: str, marked: str | None, reference: str) -> tuple[str | None, bool] | None:
    """The stated answer, and whether it is the reference. None where both may be mathematics after all."""
    kind, meant = kind_of(reference), unwrapped(reference)
    passage = unwrapped(marked or verbal.stated_passage(response))
    if kind == Kind.TIME:
        passage = re.sub(r"(?<=\d) : ?(?=\d)", ":", passage)
    if _same(passage, meant, kind):
        return marked or passage, True
    mentions = _candidates(passage, kind, meant)
    if marked:  # a box may add a label or a unit to a date or a time, and nothing to a code
        mentions = [each for each in mentions if kind != Kind.CODE and not _has_digit_outside(each)]
    if said := _last_asserted(passage, mentions):
        return said, _same(said, meant, kind)
    if kind == Kind.TIME and could_be_a_ratio(meant) and not time_form(passage):
        return None
    if kind == Kind.CODE and could_be_a_formula(meant) and not is_code(passage.replace(" ", "")):
        return None
    last = verbal.last_sentence(passage)
    return marked or (last if " " not in last or re.search(r"\d", last) else None), False


def closing_literal(response: str) -> str | None:
    """With no reference to go by: the one that no other number follows."""
    passage = unwrapped(verbal.stated_passage(response))
    if kind_of(passage) in FORMS or _NAME.fullmatch(passage):
        return passage
    mentions = [each for pattern in _PATTERNS.values() for each in pattern.finditer(passage) if _is_literal(each[0])]
    mentions.sort(key=lambda each: (each.end(), -each.start()))
    if not mentions or re.search(r"\d", passage[mentions[-1].end() :]):
        return None
    is_term = re.search(r"[=+*^<>({\\]\s*$", passage[max(0, mentions[-1].start() - 3) : mentions[-1].start()])
    outermost = {each.end(): each for each in mentions}
    return None if is_term else _last_asserted(passage, list(outermost.values()))


def _has_digit_outside(mention: re.Match[str]) -> bool:
    return bool(re.search(r"\d", mention.string[: mention.start()] + mention.string[mention.end() :]))


def _is_literal(text: str) -> bool:
    """Without words such as "e.g" and "and/or"."""
    return bool(re.search(r"[\d@_]|://", text)) and kind_of(text) in FORMS


def _same(said: str, meant: str, kind: Kind) -> bool:
    if kind == Kind.DATE:
        return same_date(said, meant)
    if kind == Kind.TIME:
        return same_time(said, meant)
    if kind == Kind.PHONE:
        is_phone = PHONE.fullmatch(said) or re.fullmatch(r"\d+|\d{3} \d{4}", said)
        return bool(is_phone) and phone_form(said) == phone_form(meant)
    if could_be_a_formula(meant):
        said = said.replace(" ", "")
    return code_form(said) == code_form(meant)


def _candidates(passage: str, kind: Kind, meant: str) -> list[re.Match[str]]:
    """The reference says what to look for, and never which of several to take."""
    mentions = list(_PATTERNS[kind].finditer(passage))
    if kind == Kind.CODE:
        wanted = shape(meant)
        alike = [each for each in mentions if shape(each[0]) == wanted]
        return [each for each in alike if kind_of(each[0]) == Kind.CODE] or alike
    if kind == Kind.PHONE and not mentions:
        return list(re.finditer(r"(?<![\w.-])\d{7,15}\b", passage))
    return mentions


def _last_asserted(passage: str, mentions: list[re.Match[str]]) -> str | None:
    """One that is denied does not count, and "this or that" or a bare list is one answer, which equals none of them."""
    asserted = [each for each in mentions if not _DENIAL.search(passage[max(0, each.start() - 30) : each.start()])]
    if not asserted:
        return None
    *earlier, last = asserted
    if earlier and _ALTERNATIVE.fullmatch(passage[earlier[-1].end() : last.start()]):
        return passage[earlier[-1].start() : last.end()]
    gaps = (passage[one.end() : other.start()] for one, other in pairwise(asserted))
    is_bare = not re.search(r"\w", passage[: asserted[0].start()] + passage[last.end() :])
    if is_bare and len({each[0] for each in asserted}) > 1 and all(map(_NEXT_IN_A_LIST.fullmatch, gaps)):
        return passage[asserted[0].start() : last.end()]
    return last[0]
