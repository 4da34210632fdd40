"""What a folder's tokenizer says, read without loading it."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from tf_train.data.json_file import read_json_if_present
from tf_train.errors import UserError


def has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*"))


def chat_template(folder: Path) -> Any:
    if (own_file := folder / "chat_template.jinja").exists():
        return own_file.read_text("utf-8")
    return read_json_if_present(folder / "tokenizer_config.json").get("chat_template")


def has_other_template(folder: Path, reference: Path) -> bool:
    own = chat_template(folder)
    return own is not None and str(own).strip() != str(chat_template(reference)).strip()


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
