"""The real chat templates in the `trl` wheel, each with a tokenizer that has its marks as special tokens."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

from tiny import make_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_MARK = re.compile(
    r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</?(?:think|tool_call|assistant)>"
)


def save_tokenizer(folder, name):
    """A token for each byte. It declares no end but </s>, so that all others must come from the template."""
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(["<unk>", "<s>", "</s>", *alphabet])}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    roles = ["<|user|>", "<|assistant|>", "<|system|>"]  # some templates spell these in parts
    marks = sorted({mark for mark in _MARK.findall(template) if not re.search(r"['{+~]", mark)} | set(roles))
    backend.add_special_tokens(["<unk>", "<s>", "</s>", *marks])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<unk>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    if not (folder / "config.json").exists():
        config = {"model_type": "llama", "max_position_embeddings": 16_384, "eos_token_id": 2}
        (folder / "config.json").write_text(json.dumps(config))
    return tokenizer


def model_with_template(folder, name):
    """The tokenizer is saved twice, since the model needs its size and comes with one of its own."""
    make_model(folder, vocab_size=len(save_tokenizer(folder, name)))
    save_tokenizer(folder, name)
    return folder
