"""Numbers that need no algebra, plain or as other places write them: 12 500, 12.500,5, 1,25,000, 12'500 and 十八."""
# ruff: noqa: RUF001

import re
from decimal import Context
from fractions import Fraction

from babel.numbers import get_decimal_symbol, parse_decimal

_DECIMAL = re.compile(r"-?(?:[0-9]{1,100}(?:\.[0-9]{1,100})?|\.[0-9]{1,100})")
_FRACTION = re.compile(r"(-?)(?:\\[dt]?frac\{([0-9]{1,100})\}\{([0-9]{1,100})\}|([0-9]{1,100})/([0-9]{1,100}))")

_NUMERAL = re.compile(r"(?<![\d.,])\d{1,30}(?:(?:[.,]|[ \xa0\u2009\u202f'’](?=\d{3}(?!\d)))\d{1,30}){1,10}(?![.,]?\d)")
_GAPS = re.compile(r"[ \xa0\u2009\u202f'’]")
_WITH_GAPS = re.compile(r"[1-9]\d{0,2}(?:[ \xa0\u2009\u202f'’]\d{3})+(?:[.,]\d+)?")
_INDIAN = re.compile(r"[1-9]\d?(?:,\d\d)+,\d{3}(?:\.\d+)?")
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_DOTS = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")
_DECIMAL_COMMA = re.compile(r"\d+,\d+")
_DECIMAL_POINT = re.compile(r"\d+\.\d+|[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_TYPESET_GAP = re.compile(r"(?<=\d)(?:\\[, ]|~)(?=\d{3}(?!\d))")
_TYPESET_COMMA = re.compile(r"(?<=\d)\{,\}(?=\d)")

_IDEOGRAPHS = {digit: value for value, row in enumerate("〇零 一 二两兩 三 四 五 六 七 八 九".split()) for digit in row}  # noqa: SIM905
_SIZES = {"十": 10, "百": 100, "千": 1000, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
IDEOGRAPHIC_NUMBER = re.compile(f"[{''.join(_IDEOGRAPHS)}十][{''.join(_IDEOGRAPHS | _SIZES)}]{{0,30}}")
_IDIOMS = [
    (re.compile(r"百分之 ?(\d{1,30}(?:\.\d{1,30})?)"), r"\1%"),
    (re.compile(r"(?<!\d)(\d{1,30})分[之の](\d{1,30})"), r"\2/\1"),
    (re.compile(r"(?:[负負]|零下|マイナス)(?=\d)"), "-"),
]


def plain_number(text: str) -> Fraction | None:
    """The value of 073, 36.0, 1/2 or \\frac{1}{2}."""
    if _DECIMAL.fullmatch(text):
        return Fraction(text)
    if (match := _FRACTION.fullmatch(text)) and (below := int(match[3] or match[5])):
        return Fraction(int(match[1] + (match[2] or match[4])), below)
    return None


def number_text(value: Fraction) -> str:
    """One spelling for each value: a decimal where a short one is exact, and else the lowest terms."""
    if value.denominator == 1 or 10**6 % value.denominator:
        return str(value)
    return format(Context(prec=300).divide(value.numerator, value.denominator), "f")


def with_plain_numbers(text: str, language: str | None, lists: bool = False) -> str:
    """Each number without another locale's marks. With `lists`, 3,5 stays: it may be two numbers."""
    for idiom, replacement in () if text.isascii() else _IDIOMS:
        text = idiom.sub(replacement, text)
    text = _TYPESET_COMMA.sub(",", _TYPESET_GAP.sub("\u202f", text))
    has_comma = bool(language) and get_decimal_symbol(language) == "," and not _shows_a_decimal_point(text)

    def plain(found: re.Match[str]) -> str:
        numeral, in_brackets = found[0], text[found.start() - 1 : found.start()] in ("(", "[")
        if _WITH_GAPS.fullmatch(numeral) and (" " not in numeral or "," in numeral):
            return _GAPS.sub("", numeral).replace(",", ".")
        if _INDIAN.fullmatch(numeral) and not in_brackets:
            return numeral.replace(",", "")
        if _EITHER.fullmatch(numeral):
            # Spain writes 12.500 and Mexico 12,500.
            is_kept = not has_comma or in_brackets or (language == "es" and "," in numeral)
            return numeral if is_kept else format(parse_decimal(numeral, "de"), "f")
        if _DOTS.fullmatch(numeral) or (_DECIMAL_COMMA.fullmatch(numeral) and not lists and not in_brackets):
            return numeral.replace(".", "").replace(",", ".")
        return numeral

    return _NUMERAL.sub(plain, text)


def _shows_a_decimal_point(text: str) -> bool:
    """Models often keep to English numbers in another language. A 2.5 elsewhere in the text gives that away."""
    return any(_DECIMAL_POINT.fullmatch(each) and not _EITHER.fullmatch(each) for each in _NUMERAL.findall(text))


def ideographic_value(numeral: str) -> int:
    """Of 十八, 三百零五 or 二〇二四. A last digit straight after 百, 千 or 万 counts the next size down."""
    if not _SIZES.keys() & set(numeral):
        return int("".join(str(_IDEOGRAPHS[each]) for each in numeral))
    terms: list[int] = []
    for each in numeral:
        if size := _SIZES.get(each):
            terms = [*(term for term in terms if term > size), (sum(term for term in terms if term < size) or 1) * size]
        else:
            terms.append(_IDEOGRAPHS[each])
    if numeral[-1] in _IDEOGRAPHS and numeral[-2] in _SIZES:
        terms[-1] *= _SIZES[numeral[-2]] // 10
    return sum(terms)
