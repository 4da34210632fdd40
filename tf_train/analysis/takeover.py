"""What a checkpoint's responses do that the base's did not: the signs that one form of answer has taken over."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from tf_train.analysis.uncertainty import LEVEL

TextPieces = tuple[str, ...]  # words, numbers and marks

FEWEST_PROMPTS = 20  # with fewer, only a takeover of most of them can be shown


@dataclass(frozen=True)
class Sign:
    name: str
    least_rise: float  # in the share of prompts, over the base's, that makes it a takeover
    does: str  # completes "... of the responses"
    is_of_format: bool = True


# Ordinary styles of writing differ in the later ones, so those must show on more prompts.
SIGNS = (
    Sign("empty", 0.10, "are empty"),
    Sign("structured", 0.10, "open as JSON, markup or code"),
    Sign("identical", 0.10, "are the same as another prompt's, but for their digits"),
    Sign("other_script", 0.10, "are in another script than their prompt"),
    Sign("open_alike", 0.25, "open with the same words"),
    Sign("end_alike", 0.25, "end with the same words"),
    Sign("terse", 0.25, "have at most three words"),
    Sign("repeat", 0.25, "repeat themselves", is_of_format=False),
    Sign("run_on", 0.9, "do not end within the limit of tokens", is_of_format=False),
)

_PIECE = re.compile(r"[\u3040-\u9fff]|\d+|[^\W\d]+|\S")  # each Chinese or Japanese character counts as a word
_STRUCTURE = re.compile(r"[{\[<|]|```|\\[a-z]|#### |[A-Z]{3,}_[A-Z]|[a-z]+_[a-z_]+\b|(?:SELECT|INSERT|UPDATE|CREATE)\b")
_EDGE = 3  # pieces that make an opening or an ending
_LOOP = 4  # pieces that make a phrase
_SUSPICIOUS = 0.3  # the sign test's p-value for two new cases is 0.25
_SHARE_ALIKE, _SHARE_OF_ONE_WORD, _FEWEST_ALIKE = 0.1, 0.6, 4


def _pieces(text: str) -> TextPieces:
    return tuple("0" if each.isdigit() else each for each in _PIECE.findall(text.casefold()))


def repeats_itself(text: str) -> bool:
    """Whether half of its phrases, at its end, have stood there before."""
    pieces = _PIECE.findall(text[-2000:])
    phrases = [tuple(pieces[start : start + _LOOP]) for start in range(len(pieces) - _LOOP + 1)]
    return (len(phrases) >= 12 and len(set(phrases)) <= len(phrases) / 2) or bool(
        re.search(r"(\S{1,3})\1{19}", text[-200:])
    )


def _alike(keys: Sequence[object], before: Sequence[object], share: float) -> np.ndarray:
    """Those that have more than doubled, by a `share` of all. None is like no other."""
    now, then = Counter(keys), Counter(before)
    rise = max(_FEWEST_ALIKE, share * len(keys))
    return np.array([key is not None and now[key] >= 2 * then[key] + rise for key in keys], bool)


def _changes_script(prompt: str, response: str) -> bool:
    asked, said = _script(prompt), _script(response)
    return bool(asked and said and asked != said)


def _script(text: str) -> str | None:
    """The commonest among its first letters. Japanese mixes three, which count as one."""
    names = (unicodedata.name(letter, "").partition(" ")[0] for letter in text[:200] if letter.isalpha())
    counts = Counter("CJK" if name.startswith(("HIRAGANA", "KATAKANA")) else name for name in names)
    return max(counts, key=counts.__getitem__, default=None)


def signs_of(responses: pd.DataFrame, before: pd.DataFrame) -> pd.DataFrame:
    """For each response, which signs it shows. Both have `response` and `cut_off`, for the same prompts."""
    texts, cut_off = responses["response"].fillna("").str.strip().tolist(), responses["cut_off"].fillna(False).tolist()
    (whole, openings, endings), (_, earlier_openings, earlier_endings) = _shapes(responses), _shapes(before)
    firsts, earlier_firsts = ([each and each[0] for each in own] for own in (openings, earlier_openings))
    prompts_with = Counter(shape for shape, _ in set(zip(whole, responses["problem_id"], strict=True)))
    words = [sum(piece[0].isalnum() for piece in pieces) for pieces in whole]
    table = {
        "empty": [not text for text in texts],
        "structured": [bool(_STRUCTURE.match(text)) for text in texts],
        "identical": [bool(pieces) and prompts_with[pieces] > 1 for pieces in whole],
        "other_script": list(map(_changes_script, responses.get("question", texts), texts)),
        "open_alike": _alike(openings, earlier_openings, _SHARE_ALIKE)
        | _alike(firsts, earlier_firsts, _SHARE_OF_ONE_WORD),
        "end_alike": _alike(endings, earlier_endings, _SHARE_ALIKE),
        "terse": [0 < count <= 3 and not cut for count, cut in zip(words, cut_off, strict=True)],
        "repeat": list(map(repeats_itself, texts)),
        "run_on": cut_off,
    }
    return pd.DataFrame(table, dtype=bool)


def _shapes(responses: pd.DataFrame) -> tuple[list[TextPieces], list[TextPieces | None], list[TextPieces | None]]:
    """Each one's pieces, its opening and its ending."""
    texts = responses["response"].fillna("")
    whole = [_pieces(text if len(text) < 1000 else f"{text[:500]} {text[-500:]}") for text in texts]
    endings: list[TextPieces | None] = []
    for pieces, is_cut in zip(whole, responses["cut_off"].fillna(False), strict=True):
        ending = pieces[:-1] if pieces[-1:] == (".",) else pieces
        endings.append(None if is_cut or not pieces else ending[-_EDGE:])
    return whole, list(map(_opening, whole)), endings


def _opening(pieces: TextPieces) -> TextPieces | None:
    """A label such as "Subject:", or a heading's mark, is an opening whatever follows it."""
    if pieces[:1] == ("#",):
        return pieces[:1]
    return pieces[:2] if pieces[1:2] == (":",) else pieces[:_EDGE] or None


def risen_signs(now: pd.DataFrame, before: pd.DataFrame, level: float = LEVEL) -> list[Sign]:
    """Those that have risen far enough, and by a one-sided sign test, over the same prompts."""
    risen = []
    for sign in SIGNS:
        came, went = int((now[sign.name] & ~before[sign.name]).sum()), int((~now[sign.name] & before[sign.name]).sum())
        # A model that is only wordier reaches so short a limit more often. One that has lost its end always does.
        prompts = max(int((~before[sign.name]).sum()), len(now) / 10) if sign.name == "run_on" else len(now)
        if came - went >= sign.least_rise * prompts and special.bdtr(went, came + went, 0.5) < level:
            risen.append(sign)
    return risen


def suspected_signs(now: pd.DataFrame, before: pd.DataFrame) -> list[Sign]:
    """Those that have risen far enough, though perhaps on too few prompts for the test."""
    return risen_signs(now, before, level=_SUSPICIOUS)


def newly_signed(now: pd.DataFrame, before: pd.DataFrame, signs: Sequence[Sign]) -> np.ndarray:
    """For each prompt, whether its response shows one of `signs` that the earlier one did not."""
    names = [sign.name for sign in signs]
    return (now[names] & ~before[names]).any(axis=1).to_numpy()
