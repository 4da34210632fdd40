"""What the schema's types cannot say. Checks refuse; they never rewrite the config."""

import math

from tf_train.config.keys import walk
from tf_train.config.schema import Config
from tf_train.errors import UserError


def check(config: Config) -> None:
    for key, declared, value in walk(config):
        rules = declared.metadata
        if value is None:
            continue
        if value == "":
            raise UserError(f"{key}= is empty. {rules['help']}.")
        if "one_of" in rules and value not in rules["one_of"]:
            raise UserError(f"{key}={value} is not supported. Choose from: {', '.join(rules['one_of'])}.")
        if "least" in rules and not (math.isfinite(value) and value >= rules["least"]):
            raise UserError(f"{key}={value} must be a finite number, {rules['least']} or more.")
        if "most" in rules and value > rules["most"]:
            raise UserError(f"{key}={value} is past the limit of {rules['most']:,}.")
    if not all(isinstance(task, str) for task in config.tasks):
        raise UserError("tasks= takes a flat list of names or files, such as 'tasks=[arc_easy,mine.jsonl]'.")
    if config.eval.samples > 1 and config.eval.temperature == 0:
        raise UserError(
            f"eval.samples={config.eval.samples} at eval.temperature=0 would repeat one greedy answer. "
            "Raise the temperature, or take one sample."
        )
    if config.train.lora_alpha and not config.train.lora_rank:
        raise UserError("train.lora_alpha is set, but train.lora_rank=0 trains all weights. Set a rank.")


def require(value: str | None, key: str, example: str) -> str:
    if value is None:
        raise UserError(f"{key} is not set. Add {key}={example}, for example.")
    return value
