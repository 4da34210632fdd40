"""Plain numbers, which are most answers and need no algebra."""

import re
from decimal import Context
from fractions import Fraction

_DECIMAL = re.compile(r"-?(?:[0-9]{1,100}(?:\.[0-9]{1,100})?|\.[0-9]{1,100})")
_FRACTION = re.compile(r"(-?)(?:\\[dt]?frac\{([0-9]{1,100})\}\{([0-9]{1,100})\}|([0-9]{1,100})/([0-9]{1,100}))")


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
