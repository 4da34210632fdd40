"""Which language a text is in."""

from collections.abc import Collection
from functools import cache
from typing import Any

_READ = 300  # characters


def language_of(text: str) -> tuple[str, float]:
    """Its ISO 639-1 code, and the probability of that."""
    return _detector().classify(text[:_READ])


def likeliest_language(text: str, among: Collection[str]) -> str:
    """On a short text, Spanish is otherwise often taken for Galician, and Russian for Bulgarian."""
    return next(code for code, _ in _detector().rank(text[:_READ]) if code in among)


@cache
def _detector() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
