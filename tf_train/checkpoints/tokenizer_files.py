"""A folder's vocabulary, chat template and stop tokens, straight from its files. No tokenizer is loaded."""

import json
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from tf_train.data.json_file import read_json, read_json_if_present
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.prompting.renderer import GENERATION_CONFIG, PromptFormat, declared_stop_tokens


def has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*"))


def chat_template(folder: Path) -> Any:
    if (own_file := folder / "chat_template.jinja").exists():
        return own_file.read_text("utf-8")
    return read_json_if_present(folder / "tokenizer_config.json").get("chat_template")


def own_format(folder: Path, reference: Path, stop_tokens: Collection[int]) -> PromptFormat | None:
    """None where the files show that prompts would be those of `reference`. Otherwise only their tokens can tell."""
    has_vocabulary = any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
    template = _default_template(folder)
    stops = tuple(sorted(set(stop_tokens) - set(declared_stop_tokens(reference))))
    has_own_tokens = has_vocabulary and _own_tokens(folder) != _own_tokens(reference)
    if template in (None, _default_template(reference)) and not (has_own_tokens or stops):
        return None
    tokens = _own_tokens(folder if has_vocabulary else reference)
    return PromptFormat(template, tokens, stops, folder if has_vocabulary else None)


def _default_template(folder: Path) -> str | None:
    """tokenizer_config.json may list several by name."""
    if isinstance(template := chat_template(folder), list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template


def _own_tokens(folder: Path) -> str:
    config = read_json_if_present(folder / "tokenizer_config.json")
    marks = (config.get(name) for name in ("bos_token", "eos_token"))
    tokens = vocabulary(folder) or read_json_if_present(folder / "added_tokens.json")
    return fingerprint([mark.get("content") if isinstance(mark, dict) else mark for mark in marks], sorted(tokens))


def adds_tokens(folder: Path, reference: Path) -> bool:
    known = vocabulary(reference)
    return bool(known and vocabulary(folder).keys() - known.keys())


def vocabulary(folder: Path) -> dict[str, int]:
    path = folder / "tokenizer.json"
    try:
        return _tokens_in(path.read_bytes()) if path.exists() else {}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged.") from None


@lru_cache(maxsize=4)
def _tokens_in(content: bytes) -> dict[str, int]:
    tokenizer = json.loads(content)
    listed = tokenizer["model"]["vocab"]
    tokens = listed if isinstance(listed, dict) else {token: number for number, (token, _) in enumerate(listed)}
    return tokens | {each["content"]: each["id"] for each in tokenizer.get("added_tokens", [])}


def write_generation_config(folder: Path, sources: Sequence[Path], taught: Iterable[int]) -> None:
    """The first source's settings. It stops at the tokens that were `taught`, and wherever any source does.

    `folder` holds a saved model, whose own file serves where that source has none.
    """
    existing = [path for each in (sources[0], folder) if (path := each / GENERATION_CONFIG).exists()]
    settings = read_json(existing[0]) if existing else {}
    declared = [token for source in sources for token in declared_stop_tokens(source)]
    stops = list(dict.fromkeys([*declared, *taught]))
    if stops not in ([], [settings.get("eos_token_id")], settings.get("eos_token_id")):
        settings["eos_token_id"] = stops
        settings.pop("_from_model_config", None)  # that would mark the file as a mere copy of config.json
    (folder / GENERATION_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
