"""Codes, versions, addresses and phone numbers. As mathematics, SKU-123 would equal KUS-123."""

import re

from tf_train.grading.rules.units import BARE_UNIT

PHONE = re.compile(
    r"(?<![\w+.-])(?:\+\d(?:[ .-]?\(?\d\)?){7,14}|0\d{1,4}(?: \d{2,6}){2,4}"
    r"|(?:1[ .-])?(?:\(\d{2,4}\) ?\d{3,4}[ .-]?|\d{3}[ .-]\d{3}[ .-]|\d{3}-)\d{4})(?!\w|[.-]\d)"
)
TOKEN = re.compile(r"(?:[#@]|[~.]{0,2}/)?[A-Za-z\d_](?:[A-Za-z\d_.:/@#%?&=+~-]*[A-Za-z\d_])?(?:[+#/-]+(?![\w(]))?")

_NUMBER = re.compile(
    rf"(?!0\d{{3,}}$)[\d.]*\d(?:[eE][-+]?\d\d?|st|nd|rd|th|(?:{BARE_UNIT})(?:/[a-z]+)?)?(?<!\.)", re.ASCII
)
_ADDRESS = re.compile(r"@|://|^v?\d+\.\d+\.\d|^[A-Za-z]+[+#-]+$")
_FUNCTION = re.compile(r"(?<![A-Za-z])(?:(?:arc)?(?:sin|cos|tan)|log|ln|sqrt|exp|pi)(?![a-z]{2})")
_NO_FORMULA_HAS = re.compile(
    r"[A-Za-z]\d|[#?&~]|^[_./~]*/|^_"
    r"|[A-Za-z]{4}|(?<!\d)[A-Za-z]{3}|[A-Za-z]{2}_|_[A-Za-z]{2}"  # a word
    r"|\.\d+\.|\.[A-Za-z]|[A-Za-z]\."  # a point that is no decimal point
    r"|(?<![\d.])0\d"
    r"|(?<![\w/.])\d+-\d+(?![a-z\d/.])|\d/\d+/\d"  # arithmetic that nobody would leave undone
    r"|-.*-.*-|[A-Z].*-.*-|-.*[A-Z].*-|-.*-.*[A-Z]"
)
_FEW_FORMULAS_HAVE = re.compile(
    r"[A-Z]{2}|\d[A-Z]|[A-Za-z]{3}|(?:[A-Z]|[a-z]{2})-\d\d|\d{3}[a-z]{2}|\d-[A-Z]|[a-z][A-Z]"
)
_SPACED_DIGITS = re.compile(r"(?!\d{1,3}(?: \d{3})+$)\d+(?: \d+)+")
_VERSION_MARK = re.compile(r"^(?:v|version ?)(?=\d+\.\d)", re.IGNORECASE)
_LONGEST = 500


def is_code(text: str) -> bool:
    return _has(_NO_FORMULA_HAS, text) or could_be_a_formula(text)


def could_be_a_formula(text: str) -> bool:
    """A code such as 12A or AB-12, which in a problem of mathematics is a product or a difference."""
    return _has(_FEW_FORMULAS_HAVE, text) and not _has(_NO_FORMULA_HAS, text)


def code_form(text: str) -> str:
    """Letter case counts only in a code that has both cases, such as a key in base 64."""
    text = _VERSION_MARK.sub("", re.sub(r" *- *", "-", text))
    return text.lower() if text.isupper() or "@" in text else text


def phone_form(text: str) -> str:
    return re.sub(r"[ ().-]", "", text)


def is_spaced_digits(text: str) -> bool:
    """As in a card's number. Groups of three are one number."""
    return bool(_SPACED_DIGITS.fullmatch(text))


def shape(code: str) -> tuple[bool, bool, frozenset[str]]:
    """What tells a product's code from a version or an address in the same sentence."""
    form = code_form(code)
    return any(map(str.isalpha, form)), any(map(str.isdigit, form)), frozenset(re.findall(r"[\W_]", form))


def _has(signs: re.Pattern[str], text: str) -> bool:
    if len(text) > _LONGEST or not TOKEN.fullmatch(text):
        return False
    if _ADDRESS.search(text):
        return True
    if _NUMBER.fullmatch(text) or re.search("[=+%]", text):
        return False
    return bool(signs.search(_FUNCTION.sub("*", text)))
