"""A random Llama with a token for each character, and its data. Written without torch, which may be what is broken."""

import json
import string
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from tf_train.atomic import write_json_lines

MODEL, TRAINING_ROWS, CHOICES, QUESTIONS = "model", "train.jsonl", "choices.jsonl", "questions.jsonl"
REWARD = "reward.py:score"
LORA_RANK = 8

# Every attention kernel takes heads of 64, and these counts divide among 1, 2, 4 or 8 GPUs.
_HEADS, _KV_HEADS, _HEAD_DIM, _LAYERS, _VOCABULARY = 8, 4, 64, 2, 256
_HIDDEN = _INTERMEDIATE = _HEADS * _HEAD_DIM
_SPECIAL = ("<unk>", "<s>", "</s>")
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# A random model is almost never right, and GRPO learns only where the rewards of a prompt's rollouts differ.
_REWARD_SOURCE = "def score(response):\n    return sum(each.isascii() for each in response)\n"


def write_study(folder: Path, problems: int) -> None:
    _write_model(folder / MODEL)
    _write_tokenizer(folder / MODEL)
    (folder / REWARD.partition(":")[0]).write_text(_REWARD_SOURCE)
    write_json_lines(folder / TRAINING_ROWS, ({"question": f"{n}+{n}=", "answer": f"it is {2 * n}"} for n in range(64)))
    write_json_lines(folder / QUESTIONS, ({"question": f"{n}+1=", "answer": str(n + 1)} for n in range(8)))
    # Engines score a choice of one token and a choice of several in different ways.
    choices = [{"question": f"{n}+2=", "choices": ["it is", "no", "x"], "answer": "A"} for n in range(problems)]
    write_json_lines(folder / CHOICES, choices)


def write_random_adapter(folder: Path) -> None:
    """Gives the sweep a checkpoint where training left none."""
    random, tensors = np.random.default_rng(1), {}
    for layer in range(_LAYERS):
        module = f"base_model.model.model.layers.{layer}.self_attn.o_proj"
        tensors[f"{module}.lora_A.weight"] = _normal(random, (LORA_RANK, _HIDDEN), 0.1)
        tensors[f"{module}.lora_B.weight"] = _normal(random, (_HIDDEN, LORA_RANK), 0.1)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": LORA_RANK, "lora_alpha": LORA_RANK}
    _write_json(folder / "adapter_config.json", config | {"target_modules": ["o_proj"]})
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def _write_model(folder: Path) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": _VOCABULARY,
        "hidden_size": _HIDDEN,
        "intermediate_size": _INTERMEDIATE,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "head_dim": _HEAD_DIM,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
        "bos_token_id": _SPECIAL.index("<s>"),
        "eos_token_id": _SPECIAL.index("</s>"),
    }
    _write_json(folder / "config.json", config)
    in_a_layer = {
        "self_attn.q_proj": (_HIDDEN, _HIDDEN),
        "self_attn.k_proj": (_KV_HEADS * _HEAD_DIM, _HIDDEN),
        "self_attn.v_proj": (_KV_HEADS * _HEAD_DIM, _HIDDEN),
        "self_attn.o_proj": (_HIDDEN, _HIDDEN),
        "mlp.gate_proj": (_INTERMEDIATE, _HIDDEN),
        "mlp.up_proj": (_INTERMEDIATE, _HIDDEN),
        "mlp.down_proj": (_HIDDEN, _INTERMEDIATE),
    }
    matrices = {"model.embed_tokens": (_VOCABULARY, _HIDDEN), "lm_head": (_VOCABULARY, _HIDDEN)}
    norms = ["model.norm"]
    for layer in range(_LAYERS):
        matrices |= {f"model.layers.{layer}.{name}": shape for name, shape in in_a_layer.items()}
        norms += [f"model.layers.{layer}.{name}_layernorm" for name in ("input", "post_attention")]
    random = np.random.default_rng(0)
    tensors = {f"{name}.weight": _normal(random, shape, 0.03) for name, shape in matrices.items()}
    tensors |= {f"{name}.weight": np.ones(_HIDDEN, np.float32) for name in norms}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _write_tokenizer(folder: Path) -> None:
    tokens = [*_SPECIAL, *string.printable]
    tokens += [chr(0x100 + n) for n in range(_VOCABULARY - len(tokens))]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    model = {"type": "BPE", "unk_token": "<unk>", "vocab": {token: n for n, token in enumerate(tokens)}, "merges": []}
    added = [{"id": n, "content": token, **flags} for n, token in enumerate(_SPECIAL)]
    _write_json(
        folder / "tokenizer.json",
        {"version": "1.0", "added_tokens": added, "decoder": {"type": "Fuse"}, "model": model},
    )
    names = {"unk_token": "<unk>", "pad_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    _write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **names})
    (folder / "chat_template.jinja").write_text(_TEMPLATE)


def _normal(random: np.random.Generator, shape: tuple[int, int], deviation: float) -> np.ndarray:
    return random.normal(0, deviation, shape).astype(np.float32)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
