"""Full-width forms, other scripts' digits, and scripts that put no space between a word and a number."""
# ruff: noqa: RUF001

import re
import unicodedata

# Thai, Lao, Burmese, Khmer, kana and ideographs. Korean has spaces, but joins its counters and endings on.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"

_ASCII = {
    **{code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},
    **{code: unicodedata.normalize("NFKC", chr(code)) for code in (*range(0x24B6, 0x24D0), *range(0x3380, 0x33E0))},
    **str.maketrans({"，": ", ", "；": "; ", "。": ". ", "！": "! ", "？": "? ", "、": ", ", "।": ". ", "،": ", "}),
    **str.maketrans({"\u3000": " ", "￥": "¥", "￡": "£", "￦": "₩", "℃": "°C", "℉": "°F", "٪": "%", "٫": "."}),
    **str.maketrans(dict.fromkeys("「」『』【】《》", " ") | dict.fromkeys("\u066c\u200b\u200e\u200f", "")),
}
_WIDE_GROUP = re.compile(r"(?<=[０-９])，(?=[０-９]{3}(?![０-９]))")
_OTHER_DIGIT = re.compile(r"[^\D0-9]")
_EDGE = re.compile(rf"(?<=[{UNSPACED}])(?=[^\s{UNSPACED}])|(?<=[^\s{UNSPACED}])(?=[{UNSPACED}])")


def in_ascii(text: str) -> str:
    """With ASCII's digits, letters and punctuation, where it has the same ones."""
    if text.isascii():
        return text
    text = _WIDE_GROUP.sub(",", unicodedata.normalize("NFC", text)).translate(_ASCII)
    return _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text).strip()


def spaced(text: str) -> str:
    """With a space wherever an unspaced script meets anything else, so that a number or a letter stands alone."""
    return text if text.isascii() else _EDGE.sub(" ", text)
