"""Which keys a VERL trainer has, read from its files: importing VERL takes ten seconds."""

import ast
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from omegaconf import DictConfig, OmegaConf

from tf_train.errors import UserError, did_you_mean
from tf_train.runtime.extras import can_train, require_training

_CONFIG_NAMES = {"sft": "sft_trainer_engine", "grpo": "ppo_trainer"}
_KL_ESTIMATORS = [name + sign for name in ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3") for sign in ("", "+")]
_CHOICES = {
    "actor.loss_agg_mode": [
        *("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
    ],
    "actor.kl_loss_type": _KL_ESTIMATORS,
    "algorithm.kl_penalty": _KL_ESTIMATORS,
    "kl_ctrl.type": ["fixed", "adaptive"],
    "optim.lr_scheduler_type": ["constant", "cosine"],
}
# How VERL's core_algos.py names those that it registers.
_REGISTERED = {
    "policy_loss.loss_mode": r'^@register_policy_loss\("(\w+)"\)',
    "algorithm.adv_estimator": r'^    [A-Z_]+ = "(\w+)"$',
}


def stock_config(method: str) -> DictConfig:
    return OmegaConf.create(_stock_tree(method))


def check_key(method: str, prefix: str, key: str, value: Any) -> None:
    """Refuse a key that the trainer does not have, which VERL would often just ignore."""
    if not can_train():  # a finished run may be repeated, and any other is refused
        return
    node: Any = _stock_tree(method)
    parts = key.split(".")
    for depth, part in enumerate(parts):
        if node is None or node == {}:
            return  # a section for free-form keys
        known = [*node, *_dataclass_fields(node.get("_target_", ""))] if isinstance(node, dict) else []
        if part not in known:
            section = prefix + ".".join([*parts[:depth], ""])
            hint = did_you_mean(section + part, [section + name for name in known])
            raise UserError(f"unknown key {prefix}{key}: VERL has no such setting.{hint}")
        node = node.get(part)
    if isinstance(node, dict) and node:
        raise UserError(f"{prefix}{key} is a section. Set one of its keys: {', '.join(node)}.")
    if isinstance(node, bool) and not isinstance(value, bool):
        raise UserError(f"{prefix}{key}={value} must be true or false.")


def check_choice(prefix: str, key: str, value: Any) -> None:
    """VERL would look these names up only at its first update."""
    setting = ".".join(key.split(".")[-2:])
    choices = _CHOICES.get(setting)
    if setting in _REGISTERED and can_train():
        choices = re.findall(_REGISTERED[setting], (_verl_folder() / "trainer/ppo/core_algos.py").read_text(), re.M)
    if choices and value not in choices:
        hint = did_you_mean(str(value), choices)
        raise UserError(f"{prefix}{key}={value} is unknown to VERL.{hint} Choose from: {', '.join(choices)}.")


def _verl_folder() -> Path:
    require_training()
    spec = find_spec("verl")
    assert spec and spec.origin
    return Path(spec.origin).parent


@cache
def _stock_tree(method: str) -> Any:
    with initialize_config_dir(str(_verl_folder() / "trainer" / "config"), version_base=None):
        return OmegaConf.to_container(compose(_CONFIG_NAMES[method]))


def _dataclass_fields(target: str) -> list[str]:
    """Some settings are only in the dataclass that a section becomes, and not in VERL's YAML."""
    if not (definition := _config_classes().get(target.rpartition(".")[2])):
        return []
    own = [ast.unparse(line.target) for line in definition.body if isinstance(line, ast.AnnAssign)]
    return own + [name for base in definition.bases for name in _dataclass_fields(ast.unparse(base))]


@cache
def _config_classes() -> dict[str, ast.ClassDef]:
    modules = (ast.parse(path.read_bytes()) for path in _verl_folder().glob("*/config/*.py"))
    return {node.name: node for module in modules for node in module.body if isinstance(node, ast.ClassDef)}
