"""A number with what stands beside it: a currency, scale words such as "million", and a unit or a counter."""
# ruff: noqa: RUF001

import re
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, lru_cache
from itertools import pairwise

from tf_train.grading.rules.languages import AND, OR, UNSPACED, guess_language
from tf_train.grading.rules.numerals import number_text, plain_number
from tf_train.grading.rules.units import Unit, conflict, is_part_of, scale_words, unit_named

_DIGITS = r"(?:[1-9]\d{0,2}(?:[, ]\d{3}){1,10}(?!\d)|\d{1,100})(?:\.\d{1,100})?|\.\d{1,100}"
_VALUE = rf"\\[dt]?frac\{{\d{{1,100}}\}}\{{\d{{1,100}}\}}|\d{{1,100}}/\d{{1,100}}|{_DIGITS}"
_SIGNS = "$€£¥₹₩₽₺₫฿₴₪₦"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\d)])-)?(?:(?P<currency>(?:\b(?:US|CA?|AU?|HK|R))?[{_SIGNS}]|\b(?:Rs\.?|Rp|[A-Z]{{3}}(?= ))) ?)?"
    rf"(?P<minus_too>(?<![\d)])-)?(?<![\d.])(?P<value>{_VALUE})"
)
_NEXT_NUMBER = re.compile(rf" ?({_DIGITS})")
_SHORT_SCALES = {"k": 10**3, "K": 10**3, "m": 10**6, "M": 10**6, "mn": 10**6, "B": 10**9, "b": 10**9, "T": 10**12}
_SHORT_SCALE = re.compile(r"(mn|[kKmMbBT])\b")
_LONGEST_UNIT = 30  # characters
_LETTER = r"(?:[^\W\d_]|[\u0900-\u0dff])"
_UNIT_END = re.compile(rf"(?<=[{UNSPACED}])|(?<=\S)(?![^\W_{UNSPACED}]|[\u0900-\u0dff^/²³]|['’-]\w)")
_ALSO_A_WORD = re.compile(r"(?:in|A|second|won|ans?|at|c|d|y|w) \w")
_BEFORE_UNIT = re.compile(r"[ -]?(?:(?:of|de) |d['’])?")
_THINGS = re.compile(rf"(?: +{_LETTER}{{2,}}(?:['’-]{_LETTER}+)?| ?[{UNSPACED}]+){{1,6}}+")
# These change what the number means, so they name no thing that is counted.
_QUALIFIER = re.compile(
    rf"\b(?:{OR}|and|not|no|than|least|most|pi|squared|cubed|percent|factorial|sin|cos|tan|log|ln|[ap]m|\w+[dn]ths?)\b"
    r"|或|以[上下内]|未満|[多余半不]|ない|ません|이[상하]|π"
)
_COUNTER = re.compile(r" ?[个個只隻本人名件条條张張次岁歲歳枚匹台冊册位辆輛棵颗顆块页頁种種回点倍つ개명권마살장대번]")

_SIGN_BEFORE_BOX = re.compile(rf"((?<=\\)\$|(?!\$)[{_SIGNS}]) ?(?:\$|\\\()? ?$")
_WORDS_AFTER_BOX = re.compile(r"(?:[ $*]|\\[), ]){0,6}+((?:[^\d\s.,$]| |(?<=\^)[23]){1,60})")
_TYPESETTING = [
    (re.compile(r"(?<!\\)\$(?![\s$])([^$\n]{1,200}?)(?<![\s\\])\$(?!\d)"), r"\1"),
    (re.compile(r"\^\s?(?:\{\\circ\}|\\circ)\s?"), "°"),
    (re.compile(r"\\(?:text[a-z]*|mathrm|mathbf|mbox)\s*\{([^{}]{0,100})\}"), r" \1"),
    (re.compile(r"\^\{([23])\}"), r"^\1"),
    (re.compile(r"\\[()\[\]!]|\\(?=\$)|\$\$"), ""),
    (re.compile(r"\\euro\b"), "€"),
    (re.compile(r"\\pounds\b"), "£"),
    (re.compile(r"(?:\\[,;: ]|~|[^\S\n])+"), " "),
    (re.compile(r"° (?=[CF]\b)"), "°"),
]
# What comes before the scale word in a question that asks for millions: words, a blank, or a bracket.
_ASKING = (
    r"(?:\b(?:in|into|how many(?: more| fewer| total)?|number of|units? of(?: one| a)?|"
    r"en|em|combien de|wie ?viele?|cu[aá]nt[oa]s|quant[oaie]s?|dalam"
    rf"|berapa|kaç|bao nhiêu|ile|w|в|сколько|कितने|कितनी)(?: (?:[{_SIGNS}]|usd|eur|rs\.?))? ?"
    r"|多少|[几幾何몇以]|กี่|[单單単]位 ?[:为是は]?|단위 ?:?"
    rf"|__|\?(?= \w+ ?\w*\.?$)|\( ?[{_SIGNS}]?(?=\D{{1,25}}\))) ?"
)


@dataclass(frozen=True)
class Quantity:
    value: Fraction
    digits: str = field(compare=False)  # as written, since 14.29 may have been rounded and 100/7 has not
    unit: Unit = ()
    is_scaled: bool = False
    things: str = ""  # what is counted, where that is no known unit
    could_be_a_product: bool = False  # "2 m" may be twice m
    is_compound: bool = False  # "2 hours 30 minutes" is neither of its parts

    def spelt(self) -> str:
        """So that it reads the same in any language."""
        return " ".join([number_text(self.value), *self.unit[:1]])


@lru_cache(maxsize=1 << 16)
def quantity_of(text: str, language: str | None = None) -> Quantity | None:
    """Where the whole text is one."""
    if (number := plain_number(text)) is not None:
        return Quantity(number, text)
    if len(text) > 200 or not (found := _NUMBER.match(plain := _typeset(text).strip().removesuffix("."))):
        return None
    if not (read := _read(plain, found, language, in_prose=False)) or read[1] != 0:
        return None
    quantity, _, end = read
    if not (rest := plain[end:]):
        return quantity
    # Outside \text{}, two letters are a product.
    is_a_word = len(rest.split()[0]) > 2 or not rest.isascii() or "\\text" in text or quantity.unit
    if _THINGS.fullmatch(rest) and is_a_word and not _QUALIFIER.search(rest):
        return replace(quantity, things="" if quantity.unit else rest.strip().casefold())
    return None


def is_measured(text: str) -> bool:
    """As "5 MB", "3万" and "18个苹果" are, and "404 Forbidden" is not."""
    quantity = quantity_of(text)
    if not quantity or quantity.could_be_a_product:
        return False
    if quantity.things:
        return bool(_COUNTER.match(quantity.things))
    return bool(quantity.unit or quantity.is_scaled) and not re.search(r"[A-Z][a-z]+ [A-Za-z]+ [A-Z][a-z]", text)


def beside_the_box(response: str, boxed: str) -> str:
    """A boxed number with the sign before it and the words after it, as in "\\boxed{3} hours". Empty if it has none."""
    before, box, after = response.rpartition(f"\\boxed{{{boxed}}}")
    if not box or plain_number(boxed) is None:
        return ""
    sign, words = _SIGN_BEFORE_BOX.search(before[-8:]), _WORDS_AFTER_BOX.match(after)
    return f"{sign[1] if sign else ''}{boxed} {words[1] if words else ''}" if sign or words else ""


def quantity_at(prose: str, number: str, language: str | None) -> tuple[str, Quantity] | None:
    """The `number` that was found in the prose, with what stands beside it there: as written, and as read."""
    if not (wanted := quantity_of(number)):
        return None
    prose = _typeset(prose)
    places = [each for each in _NUMBER.finditer(prose) if _number(each["value"]) == abs(wanted.value)]
    if not places:
        return None
    cue = prose.lower().rfind("answer")
    place = next((each for each in places if 0 <= cue <= each.start() <= cue + 60), places[-1])
    # It may be a later term of 1万2000.
    for found in (*_NUMBER.finditer(prose, max(0, place.start() - 40), place.start()), place):
        if (read := _read(prose, found, language, in_prose=True)) and read[2] >= place.end():
            quantity, start, end = read
            if not quantity.unit and (letters := re.match("[A-Z]{2,}", prose[end : end + 9])):
                quantity = replace(quantity, things=letters[0].lower())  # 5BM is no 5 MB
            if whole := _compound(prose, start, end, language) if quantity.unit else None:
                return whole, replace(quantity, is_compound=True)
            has_the_sign = (quantity.value < 0) == (wanted.value < 0)
            return (prose[start:end], quantity) if has_the_sign else None
    return None


def _compound(prose: str, start: int, end: int, language: str | None) -> str | None:
    """The amount in two units, where what stands from `start` to `end` is one of its parts."""
    numbers = _NUMBER.finditer(prose, max(0, start - 40), end + 40)
    near = [read for each in numbers if (read := _read(prose, each, language, in_prose=True))]
    for (larger, opens, gap), (smaller, goes_on, closes) in pairwise(near):
        is_one = re.fullmatch(rf" ?|,? (?:{AND}) ", prose[gap:goes_on]) and is_part_of(smaller.unit, larger.unit)
        if is_one and larger.value and smaller.value and start in (opens, goes_on):
            return prose[opens:closes]
    return None


def units_conflict(one: Quantity, other: Quantity) -> bool:
    """A counter says nothing of the value. Things that are named in words must be the same things."""
    named = [each.unit or ((each.things.removesuffix("s"),) if _names_things(each) else ()) for each in (one, other)]
    return conflict(*named)


def currencies_conflict(one: str, other: str) -> bool:
    """For formulas and lists. A dollar sign counts only where it cannot be LaTeX's."""
    signs = (set(re.findall(f"[{_SIGNS}]", _typeset(each))) for each in (one, other))
    return conflict(*(tuple(sorted(each)) for each in signs))


def scales_asked(question: str) -> set[int]:
    """A million, if the question says "in millions" or "how many million", and not if it only mentions one.

    A sum with several amounts in millions, and no other scale, asks for millions too, as GSM8K's references take it.
    """
    words = scale_words(guess_language(question))
    scales = [words.get(each, 1) for each in re.findall(r"\d(?:[\d.,]*\d)?(?: (\w+))?", question.casefold())]
    scales = [size for size in scales if size > 1]
    sizes = set(scales) if len(scales) > 1 and len(set(scales)) == 1 else set()
    for found in _scale_asked().finditer(question.casefold()):
        sizes.add(words.get(found[1] or found[3], 1) * words.get(found[2] or "", 1))
    return sizes


def _names_things(quantity: Quantity) -> bool:
    return bool(quantity.things) and not re.match(f"[{UNSPACED}]|(?:square |cubic )?units?$", quantity.things)


def _typeset(text: str) -> str:
    for pattern, replacement in _TYPESETTING:
        text = pattern.sub(replacement, text)
    return text


def _number(digits: str) -> Fraction | None:
    return plain_number(digits.replace(",", "").replace(" ", ""))


def _read(text: str, found: re.Match[str], language: str | None, in_prose: bool) -> tuple[Quantity, int, int] | None:
    """The quantity that opens with a number, and where it starts and ends."""
    if (value := _number(found["value"])) is None:
        return None
    currency = unit_named(found["currency"]) if found["currency"] else ()
    is_money = bool(currency) and currency[0].isupper()
    start = found.start() if is_money or not found["currency"] else found.end("currency") + 1
    short = _SHORT_SCALE.match(text, found.end())
    if short and (is_money or (in_prose and short[1] == "k")):
        total, end = value * _SHORT_SCALES[short[1]], short.end()
    else:
        total, end = _scaled(text, value, found.end(), language)
    is_scaled = end > found.end()
    unit, unit_end = _unit_at(text, end)
    could_be_a_product = bool(unit) and not in_prose and re.fullmatch(r" ?[A-Za-z]|[a-z]{2}(?<![ck][mg])", text[end:])
    # "$5 CAD" says which dollar, and the $ of "$5 cm" opens a formula.
    if is_money and not (unit and (unit[0] in currency or found["currency"] == "$")):
        unit, unit_end = currency, unit_end if set(unit) & set(currency) else end
    signed = -total if found["minus"] or found["minus_too"] else total
    digits = number_text(signed) if is_scaled else "-" * (signed < 0) + re.sub("[, ]", "", found["value"])
    return Quantity(signed, digits, unit, is_scaled, could_be_a_product=bool(could_be_a_product)), start, unit_end


def _scaled(text: str, value: Fraction, end: int, language: str | None) -> tuple[Fraction, int]:
    """As "2 million 500 thousand", "3 hundred thousand" or 1亿2000万. The 千 of 千米 belongs to the unit."""
    terms, last = [(value, 1)], 0
    while len(terms) < 6 and (word := _scale_at(text, end, language)):
        size, end = word
        smaller = sum(term for term, its_size in terms if its_size < size or len(terms) == 1 == its_size)
        if not smaller and value:  # 万亿, "mil millones" and "lakh crore" rise, so this is something else
            break
        terms, last = [*(each for each in terms if each[1] >= size), (Fraction(smaller) * size, size)], size
        if (more := _NEXT_NUMBER.match(text, end)) and (number := _number(more[1])) is not None and number < size:
            is_joined = not more[0].startswith(" ") and not text[end - 1].isascii()
            if is_joined or _scale_at(text, more.end(), language):
                terms, end = [*terms, (number, 1)], more.end()
                if is_joined and len(more[1]) == 1 and not _scale_at(text, end, language):
                    terms[-1] = (number * last / 10, 1)  # 3万5 is 35,000
    return Fraction(sum(term for term, _ in terms)), end


def _scale_at(text: str, place: int, language: str | None) -> tuple[int, int] | None:
    if not re.match(rf"[ -]?{_LETTER}", text[place : place + 2]) or not (word := _scale_word().match(text, place)):
        return None
    size = scale_words(language).get(word[1].casefold())
    is_prefix_of_unit = word[1] in ("千", "兆") and _unit_at(text, place)[0]
    return (size, word.end()) if size and not is_prefix_of_unit else None


def _unit_at(text: str, place: int) -> tuple[Unit, int]:
    """The longest name of a unit that starts here, and its end."""
    start = _BEFORE_UNIT.match(text, place).end()  # type: ignore[union-attr]
    words = text[start : start + _LONGEST_UNIT].partition("\n")[0]
    if re.match(rf"{_LETTER}|[{_SIGNS}¢°](?!\d)", words) and not _ALSO_A_WORD.match(words):
        for end in reversed([each.end() for each in _UNIT_END.finditer(words)]):
            if unit := unit_named(words[:end]):
                return unit, start + end
    return (), place


@cache
def _any_scale() -> str:
    words = sorted({*scale_words(), "bin"}, key=len, reverse=True)
    return "|".join(word if re.match(f"[{UNSPACED}]", word) else rf"{re.escape(word)}(?!{_LETTER})" for word in words)


@cache
def _scale_word() -> re.Pattern[str]:
    return re.compile(rf"[ -]?({_any_scale()})(?:(?<=mio|mrd|tsd|тыс|млн)\.(?= \S))?", re.IGNORECASE)


@cache
def _scale_asked() -> re.Pattern[str]:
    scale = _any_scale()
    return re.compile(
        rf"{_ASKING}({scale}|miles(?= de )|milliers|milhares|миллионах|тысячах)(?: ?({scale}))?"
        rf"|(?<!\d )({scale})(?: में| 단위|単位)"
    )
