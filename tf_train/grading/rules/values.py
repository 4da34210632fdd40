"""A tidy formula as a SymPy object, by math-verify's parser. This runs only in the grader's own process."""

import re
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse

# Its own removal of units takes the m from "3m" too.
_FORMULA = [LatexExtractionConfig(normalization_config=NormalizationConfig(True, False, True, True, "all", False))]
_LETTER = re.compile(r"\\[A-Za-z]+(?:\{[A-Za-z ]{2,}\})?|[A-Za-z](?!_)")
_SET_BUILDER = re.compile(r"\\\{\s*[a-z](?:\s*\\in\s*\\math[a-z]+\{R\})?\s*(?:\||\\mid|:)(.*)\\\}")
_RELATIONS = {"<": sympy.Lt, ">": sympy.Gt, "\\le": sympy.Le, "\\ge": sympy.Ge, "\\ne": sympy.Ne, "=": sympy.Eq}
_RELATION = re.compile(r"([<>=]|\\[lgn]e(?![A-Za-z]))")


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
