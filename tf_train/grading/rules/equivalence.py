"""Whether two formulas say the same: math-verify on each part, and rules for the notation that it does not know."""

import math
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from itertools import product
from typing import Any

import sympy
from math_verify import verify

from tf_train.grading.rules.notation import Part, inside, readings, split, tidy
from tf_train.grading.rules.values import as_set, exact, is_number, value_of

_SMALL = 1e-3
_ROUNDED = re.compile(r"(-?\d*\.(\d{2,}))\s*(\\%)?")
_DEGREES = re.compile(r"\^\s*\\circ")
_ORDER = re.compile(r"[<>]|\\[lgn]e(?![A-Za-z])")
_UNKNOWN = re.compile(r"(?<![\\A-Za-z])[A-Za-z](?![A-Za-z])")
_CLOCK = re.compile(r"(\d{1,2}):([0-5]\d)")
_BASE = re.compile(r"\d+_\s*\{?(\d+)\}?")
_FUNCTION = re.compile(r"(\w)\(([a-z])\)")


def equivalent(answer: str, reference: str) -> bool:
    # "a \approx b" gives two forms of one value. An answer is held to its first.
    said, meant = tidy(answer).partition("\\approx")[0].strip(), tidy(reference)
    if said.rstrip("= ").isalpha() and "\\approx" in tidy(answer):
        said = tidy(answer).replace("\\approx", "=", 1).partition("\\approx")[0]
    forms = [each.strip() for each in meant.split("\\approx")]
    return any(_same(said, each) for each in (forms[1:] if forms[1:] and forms[0].isalpha() else forms))


def _same(said: str, meant: str) -> bool:
    if not said or not meant:
        return False
    if said.replace(" ", "") == meant.replace(" ", ""):
        return True
    if _ORDER.search(said + meant) and _attempt(_same_set, said, meant):
        return True
    if _ORDER.search(said) and ("and" in said.split()) != ("and" in meant.split()) and " or " in said + meant:
        return False
    return any(_same_list(*pair) for pair in product(readings(said), readings(meant)))


def _attempt(rule: Callable[..., Any], *arguments: Any) -> bool:
    with suppress(Exception):  # SymPy has no one error for what it cannot do
        return bool(rule(*arguments))
    return False


def _same_set(said: str, meant: str) -> bool:
    letters = [set(_UNKNOWN.findall(each)) for each in (said, meant) if "\\{" not in each and _ORDER.search(each)]
    if len(letters) == 2 and letters[0] != letters[1]:
        return False
    one, other = as_set(said), as_set(meant)
    return one is not None and other is not None and (one == other or _verified(one, other))


def _same_list(said: list[Part], meant: list[Part]) -> bool:
    if len(meant) == 1 < len(said) and all(_same_part(part, meant[0]) for part in said):
        return True  # one value, in several forms
    if len(said) != len(meant):
        return _is_tuple_of(said, meant) or _is_tuple_of(meant, said, swapped=True)
    if _names_unknowns(meant) and {part.label for part in said} != {part.label for part in meant}:
        renamed = {part.label for part in said} & {part.label for part in meant}
        return not renamed and all(map(_same_value, said, meant))  # only the order says which is which
    by_label, left = _names_unknowns(meant), list(meant)
    for part in said:
        fits = (each for each in left if (not by_label or each.label == part.label) and _same_part(part, each))
        if (match := next(fits, None)) is None:
            return False
        left.remove(match)
    return True


def _names_unknowns(parts: list[Part]) -> bool:
    """As x=1, y=2 does. The two roots x_1=1, x_2=2 may come in either order."""
    names = {part.label.partition("_")[0] if len(parts) == 2 else part.label for part in parts}
    return all(part.label for part in parts) and len(names) > 1


def _is_tuple_of(whole: list[Part], parts: list[Part], swapped: bool = False) -> bool:
    """(1, 2) beside "x=1, y=2", or beside "1, 2"."""
    members = [_bare(each) for each in split(inside(whole[0].value, "(", ")") or "")] if len(whole) == 1 else []
    if len(members) != len(parts) or len(parts) < 2 or (parts[0].label and not _names_unknowns(parts)):
        return False
    if _names_unknowns(parts):
        order = split(inside(whole[0].label, "(", ")") or "") or sorted(part.label for part in parts)
        in_order = all(len(part.label) == 1 and part.label in order for part in parts)
        parts = sorted(parts, key=lambda part: order.index(part.label)) if in_order else parts
    return all(map(_same_value, *((parts, members) if swapped else (members, parts))))


def _bare(value: str) -> Part:
    return Part(value, value)


def _same_part(said: Part, meant: Part) -> bool:
    if said.unit and meant.unit and said.unit != meant.unit:
        return False
    ours, theirs = _FUNCTION.fullmatch(said.label), _FUNCTION.fullmatch(meant.label)
    if ours and theirs and ours[1] == theirs[1] and ours[2] != theirs[2]:
        renamed = _bare(_renamed(said.value, ours[2], theirs[2]))
        return not _has_letter(said.value, theirs[2]) and _same_value(renamed, meant)
    rivals = said.label.lower() != meant.label.lower() and all(len(each.label) == 1 for each in (said, meant))
    if "=" in said.text and "=" in meant.text and _attempt(_same_equation, value_of(said.text), value_of(meant.text)):
        return True
    return not rivals and not (meant.label and "=" in said.value and not said.label) and _same_value(said, meant)


def _same_equation(one: Any, other: Any) -> bool:
    """Each is a multiple of the other."""
    ratio = sympy.cancel((exact(one.lhs) - exact(one.rhs)) / (exact(other.lhs) - exact(other.rhs)))
    return bool(one.free_symbols) and one.is_Equality and other.is_Equality and ratio.is_number and ratio != 0


def _same_value(said: Part, meant: Part) -> bool:
    one, other = said.value, meant.value
    if one.replace(" ", "") == other.replace(" ", ""):
        return True
    if (clock := _CLOCK.fullmatch(other)) and math.gcd(*map(int, clock.groups())) != 1:  # a ratio would be reduced
        return one.lstrip("0") == other.lstrip("0")
    if (ours := _BASE.fullmatch(one)) and (theirs := _BASE.fullmatch(other)) and ours[1] != theirs[1]:
        return False
    tuples = [split(inside(each, "(", ")") or "") for each in (one, other)]
    if min(map(len, tuples)) > 1:
        return len(tuples[0]) == len(tuples[1]) and all(map(_same_value, *(map(_bare, each) for each in tuples)))
    if is_number(value_of(other)):
        one = re.sub(r"(?<=\d) [mgsh]$", "", one)  # beside a number, the letter is a unit
    if ("\\%" in one) != ("\\%" in other) and _same_count_of_percent(one, other):
        return True
    if bool(_DEGREES.search(one)) != bool(_DEGREES.search(other)) and "\\pi" in one + other:
        one, other = (_DEGREES.sub(r" \\cdot \\frac{\\pi}{180}", each) for each in (one, other))
    if "\\pi" in one and "\\pi" in other:  # the whole number in a period may have any name
        one, other = (_renamed(each, "n", "k") if not _has_letter(each, "k") else each for each in (one, other))
    return _verified(value_of(one), value_of(other)) or _attempt(_rounds_to, one, other)


def _same_count_of_percent(*formulas: str) -> bool:
    """Asked "what percent", one may leave the sign out. But 0.5% is not 0.5."""
    one, other = (value_of(each.replace("\\%", "")) for each in formulas)
    return _verified(one, other) and _attempt(lambda: abs(exact(one)) >= 1)


def _has_letter(formula: str, letter: str) -> bool:
    return _renamed(formula, letter, "#") != formula


def _renamed(formula: str, old: str, new: str) -> str:
    return re.sub(r"\\[A-Za-z]+|[A-Za-z]", lambda match: new if match[0] == old else match[0], formula)


def _verified(said: Any, meant: Any) -> bool:
    if said is None or meant is None or _attempt(_far_apart, said, meant):
        return False
    equal = verify(meant, said, timeout_seconds=None) or _attempt(_equal_numbers, said, meant)
    return equal and not _attempt(_small_and_different, said, meant)


def _far_apart(one: Any, other: Any) -> bool:
    """Most answers are plainly wrong, and one evaluation shows it far sooner than simplifying does."""
    point = {
        letter: 1 + zlib.crc32(letter.name.lower().encode()) % 997 / 1009
        for letter in one.free_symbols | other.free_symbols
    }
    a, b = (complex(each.doit().evalf(30, subs=point)) for each in (one, other))
    return abs(a - b) > 0.01 * max(1, abs(a))


def _equal_numbers(one: Any, other: Any) -> bool:
    """math-verify does not simplify what stands beside a plain number, such as log(8)/log(2)."""
    return is_number(one) and is_number(other) and exact(one).equals(exact(other))


def _small_and_different(one: Any, other: Any) -> bool:
    """math-verify's tolerance is absolute, which makes all tiny numbers equal."""
    if not (is_number(one) and is_number(other)):
        return False
    a, b = exact(one), exact(other)
    size = max(abs(a.evalf(30)), abs(b.evalf(30)))
    return size < _SMALL and not a.equals(b) and abs((a - b).evalf(30)) > size * _SMALL


def _rounds_to(said: str, meant: str) -> bool:
    """An exact answer, beside a reference that was rounded to two decimals and three digits or more."""
    rounded, value = _ROUNDED.fullmatch(meant), value_of(said)
    if not rounded or "." in said or not is_number(value) or exact(value).is_Integer:
        return False
    shown, digits = Fraction(rounded[1]), len(rounded[1].replace(".", "").lstrip("-0"))
    if digits < 3 or shown.denominator <= 16:  # 0.125 and 2.75 are exact
        return False
    scale = 100 if rounded[3] else 1
    return abs(float(exact(value)) * scale - float(shown)) <= 0.5 * 10 ** -len(rounded[2])
