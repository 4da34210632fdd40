"""Units in a vote. 5 MB and 5 GB are two answers, and a bare 5 is no third one."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from tf_train.grading.rules.languages import in_ascii
from tf_train.grading.rules.numerals import number_text, with_plain_numbers
from tf_train.grading.rules.quantities import quantity_of
from tf_train.grading.rules.units import unit_named

_FORMULA_WITH_UNIT = re.compile(r"([^,=]{1,200}?)\\(?:text[a-z]*|mathrm)\s*\{([^{}]{1,30})\}(\^\{?[23]\}?)?")


@lru_cache(maxsize=1 << 16)
def split_off_unit(answer: str) -> tuple[str, str]:
    """An answer without its unit or the things that it counts, and the unit's name."""
    quantity = quantity_of(with_plain_numbers(in_ascii(answer), None, lists=True))
    if quantity and not (quantity.could_be_a_product and " " not in answer):
        return number_text(quantity.value), next(iter(quantity.unit), "")
    found = _FORMULA_WITH_UNIT.fullmatch(answer)
    if found and (unit := unit_named(found[2].strip() + re.sub("[{}]", "", found[3] or ""))):
        return found[1].strip(), unit[0]
    return answer, ""


def pooled(written: Sequence[str], forms: Sequence[str]) -> list[str]:
    """The vote of each of one problem's answers. One with no unit sides with the commonest unit of its value."""
    units = [split_off_unit(each)[1] for each in written]
    counts = Counter((form, unit) for form, unit in zip(forms, units, strict=True) if unit)
    rarest_first = sorted(counts, key=lambda each: (counts[each], each))
    usual = {split_off_unit(form.removesuffix(f" {unit}"))[0]: form for form, unit in rarest_first}
    return [form if unit else usual.get(form, form) for form, unit in zip(forms, units, strict=True)]
