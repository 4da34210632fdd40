"""One spelling for all the ways to write a value, so that equivalent answers vote together.

It never sees the reference. Otherwise right answers would be merged more readily than wrong ones, and win more votes.
"""

import re
from fractions import Fraction
from typing import Any

import sympy

from tf_train.grading.rules.notation import tidy
from tf_train.grading.rules.numerals import number_text
from tf_train.grading.rules.parts import Part, inside, readings, split
from tf_train.grading.rules.values import as_set, exact, value_of

_DIGITS = 12


def canonical_form(answer: str) -> str:
    formula = tidy(answer).partition("\\approx")[0].strip() or tidy(answer)
    try:
        if re.search(r"[<>]|\\[lgn]e\b|\\cup", formula) and (numbers := as_set(formula)) is not None:
            return _spelt(numbers)
        parts = readings(formula)[0]
        if len({part.label.partition("_")[0] for part in parts if part.label}) > 1:
            return f"({', '.join(_of_part(part) for part in sorted(parts, key=lambda part: part.label))})"
        return ", ".join(sorted(map(_of_part, parts))) or formula
    except Exception:  # SymPy has no one error for what it cannot do
        return formula


def _of_part(part: Part) -> str:
    if len(members := split(inside(part.value, "(", ")") or "")) > 1:
        return f"({', '.join(_of_part(Part(each, each)) for each in members)})"
    if re.fullmatch(r"\d{1,2}:[0-5]\d|\d+_\{?\d+\}?", part.value) or part.unit in ("am", "pm"):  # a time, or a base
        return f"{re.sub('[{}]', '', part.value)} {part.unit}".strip()
    words = re.fullmatch(r"(?:\\text[a-z]*\s*\{([^{}]*)\}|([^\W\d_]{3,}(?: [^\W\d_]+)*))", part.value)
    if words:
        return (words[1] or words[2] or "").strip().casefold()
    value = value_of(part.value)
    return part.value.replace(" ", "") if value is None else _spelt(value)


def _spelt(value: Any) -> str:
    if isinstance(value, sympy.MatrixBase):
        return f"[{'; '.join(', '.join(map(_spelt, row)) for row in value.tolist())}]"
    if isinstance(value, sympy.Interval):
        return f"{'[('[bool(value.left_open)]}{_spelt(value.start)}, {_spelt(value.end)}{'])'[bool(value.right_open)]}"
    if isinstance(value, sympy.Union):
        return " U ".join(sorted(map(_spelt, value.args)))
    if isinstance(value, sympy.Eq):
        zero = sympy.expand(exact(value.lhs) - exact(value.rhs))
        # "m + n = 25" names what was asked for, and "x + y = 25" is a line.
        names_it = not value.lhs.atoms(sympy.Number) and not {"x", "y", "z"} & set(map(str, zero.free_symbols))
        if zero.is_number or (names_it and not value.rhs.free_symbols):
            return _spelt(value.rhs)
        return f"{_spelt(zero / zero.as_ordered_terms()[0].as_coeff_Mul()[0])} = 0"
    if not isinstance(value, sympy.Expr):
        return str(value)
    value = exact(value)
    if not value.is_number:
        return str(sympy.cancel(sympy.expand(value)))
    if value.is_finite and not value.is_Rational:
        close = value.evalf(40, chop=True)
        simple = sympy.Rational(close).limit_denominator(10**6) if close.is_real else None
        if simple is None or abs(close - simple) > abs(close) * 1e-35:
            return str(close.evalf(_DIGITS))
        value = simple
    return number_text(Fraction(value.p, value.q)) if value.is_Rational else str(value)
