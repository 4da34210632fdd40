"""A full checkpoint's generation_config.json, which tells transformers and vLLM where a response ends."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from tf_train.data.json_file import read_json
from tf_train.prompting.renderer import GENERATION_CONFIG, declared_stop_tokens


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
