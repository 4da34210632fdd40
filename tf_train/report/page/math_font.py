"""The part of STIX Two Math that a page's formulas need. Without a math font, brackets and roots cannot grow."""

import base64
import io
import re
from collections.abc import Iterable
from html import unescape
from importlib.metadata import distribution

from tf_train.report.page.formulas import styled

MOST_BYTES = 600_000  # with every character, as the page holds it
_ADDED_BY_BROWSERS = "√ xϵϑϕϖϱϰ𝜖𝜗𝜙𝜛𝜚𝜘𝜕𝛻"  # noqa: RUF001


def math_font(drawings: Iterable[str]) -> str:
    """As WOFF in base64, or empty if there are no formulas."""
    formulas = "".join(formula for html in drawings for formula in re.findall("<math.*?</math>", html, re.DOTALL))
    if not formulas:
        return ""
    from fontTools import subset, ttLib

    characters = set(unescape(re.sub("<[^>]*>", "", formulas)))
    characters |= {styled(character, "italic") for character in characters} | set(_ADDED_BY_BROWSERS)
    path = distribution("ziamath").locate_file("ziamath/fonts/STIXTwoMath-Regular.ttf")
    font = ttLib.TTFont(str(path), recalcTimestamp=False, recalcBBoxes=False)
    # Names 0, 13 and 14 are the copyright and the licence.
    options = subset.Options(layout_features=["ssty", "dtls"], hinting=False, name_IDs=[*range(7), 13, 14])
    subsetter = subset.Subsetter(options)
    subsetter.populate(unicodes=map(ord, characters))
    subsetter.subset(font)
    font.flavor = "woff"
    font.save(saved := io.BytesIO())
    return base64.b64encode(saved.getvalue()).decode()
