"""A small JSON file, such as a model's config, with an error that names it."""

import json
from pathlib import Path
from typing import Any

from tf_train.errors import UserError, first_line


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {first_line(error)}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value


def read_json_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
