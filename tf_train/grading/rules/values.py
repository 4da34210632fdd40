"""A tidy formula as a SymPy object, and one spelling for each value, so that equivalent answers vote together."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse

from tf_train.grading.rules.notation import Part, inside, readings, split, tidy
from tf_train.grading.rules.numerals import number_text

# Its own removal of units takes the m from "3m" too.
_FORMULA = [LatexExtractionConfig(normalization_config=NormalizationConfig(True, False, True, True, "all", False))]
_LETTER = re.compile(r"\\[A-Za-z]+(?:\{[A-Za-z ]{2,}\})?|[A-Za-z](?!_)")
_SET_BUILDER = re.compile(r"\\\{\s*[a-z](?:\s*\\in\s*\\math[a-z]+\{R\})?\s*(?:\||\\mid|:)(.*)\\\}")
_RELATIONS = {"<": sympy.Lt, ">": sympy.Gt, "\\le": sympy.Le, "\\ge": sympy.Ge, "\\ne": sympy.Ne, "=": sympy.Eq}
_RELATION = re.compile(r"([<>=]|\\[lgn]e(?![A-Za-z]))")
_DIGITS = 12  # that are kept of an irrational number


@lru_cache(maxsize=4096)
def value_of(formula: str) -> Any:
    """None where it cannot be parsed."""
    formula = formula.replace("\\%", " \\cdot \\frac{1}{100}")  # the parser for antlr4 4.9 knows no percent sign
    if re.fullmatch(r"\d+(?: \d+)+", formula):  # the parser would add them up
        return None
    # It also reads R as r.
    small = set(_LETTER.findall(formula))
    formula = _LETTER.sub(
        lambda m: f"{m[0]}_{{0}}" if m[0].isupper() and len(m[0]) == 1 and m[0].lower() in small else m[0], formula
    )
    found = parse(f"\\boxed{{{formula}}}", _FORMULA, fallback_mode="no_fallback", parsing_timeout=None)
    return found[0] if found else None


def exact(value: Any) -> Any:
    """Worked out, with each decimal as the fraction that it spells."""
    return value.xreplace({each: sympy.Rational(str(each)) for each in value.atoms(sympy.Float)}).doit()


def is_number(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not value.is_Matrix and not value.free_symbols


def as_set(formula: str) -> Any:
    """The real numbers that intervals, or inequalities in one letter, describe. None for anything else."""
    if builder := _SET_BUILDER.fullmatch(formula):
        formula = builder[1]
    pieces = [_piece(each.strip()) for each in re.split(r"\bor\b|\\cup(?![A-Za-z])", formula)]
    return None if any(each is None for each in pieces) else sympy.Union(*pieces)


def _piece(formula: str) -> Any:
    formula = re.sub(r"^[A-Za-z]\s*\\in\b", "", formula).strip()
    if builder := _SET_BUILDER.fullmatch(formula):
        formula = builder[1]
    if formula == "\\mathbb{R}":
        return sympy.Interval(-sympy.oo, sympy.oo)
    if not _RELATION.search(formula):
        value = value_of(formula)
        return exact(value) if isinstance(value, sympy.Set) else None
    conditions = []
    for chain in map(_RELATION.split, re.split(r"\band\b", formula)):
        sides = [value_of(side) for side in chain[::2]]
        if len(sides) < 2 or not all(isinstance(side, sympy.Expr) for side in sides):
            return None
        conditions += [_RELATIONS[sign](*map(exact, sides[n : n + 2])) for n, sign in enumerate(chain[1::2])]
    # The letter must stand alone: "2x < 4" has not been solved, and "x^2 = 4" is no list of roots.
    solved = all(each.is_Relational and (each.lhs.is_Symbol or each.rhs.is_Symbol) for each in conditions)
    whole = sympy.And(*conditions)
    return whole.as_set() if solved and len(whole.free_symbols) == 1 else None


def canonical_form(answer: str) -> str:
    """It never sees the reference. Otherwise right answers would be merged more readily than wrong ones in a vote."""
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
