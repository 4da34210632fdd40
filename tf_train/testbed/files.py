"""The testbed's files: its problems, and its models with random weights and a token for each word of the problems.

A problem is a lesson, a training problem or a test problem, and never two of these.
"""

import string
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from tf_train import atomic
from tf_train.testbed.skills import SKILLS, Problem, problems

# For each skill: to teach the base models, to train on in a study, and to test.
_LESSONS, _TRAINING_PROBLEMS, _TEST_PROBLEMS = 9600, 4096, 500
# Each skill's share of the files that have all of them.
_MIXED_TRAINING_PROBLEMS, _MIXED_TEST_PROBLEMS = 1000, 80
# Narrower models with five layers learn these skills far more slowly.
SHAPES = {
    "three_layers": {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 8},
    "two_layers": {"hidden_size": 320, "intermediate_size": 640, "num_hidden_layers": 2, "num_attention_heads": 10},
}
_SPECIAL = ["<pad>", "<unknown>", "<end>", "<system>", "<user>", "<assistant>"]
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_CONTEXT = 512


def write_testbed(folder: Path) -> None:
    """The same on every call. A model that is there already stays, since a run knows it by its weights."""
    lessons, training, tests = list[Problem](), list[list[Problem]](), list[list[Problem]]()
    for skill in SKILLS:
        unused = problems(skill, "train")
        lessons += islice(unused, _LESSONS)
        training.append(list(islice(unused, _TRAINING_PROBLEMS)))
        tests.append(list(islice(problems(skill, "test"), _TEST_PROBLEMS)))
        _write(folder / f"{skill}_train.jsonl", training[-1])
        _write(folder / f"{skill}.jsonl", tests[-1])
    _write(folder / "lessons.jsonl", lessons)
    _write(folder / "mixed_train.jsonl", _in_turns(training, _MIXED_TRAINING_PROBLEMS))
    _write(folder / "mixed.jsonl", _in_turns(tests, _MIXED_TEST_PROBLEMS))
    if missing := [name for name in SHAPES if not (folder / name).exists()]:
        tokenizer = make_tokenizer(chain.from_iterable((each.question, each.solution) for each in lessons))
        for name in missing:
            write_untrained(staged := folder / f".{name}.partial", name, tokenizer)
            atomic.move(staged, folder / name)


def _in_turns(by_skill: list[list[Problem]], each: int) -> Iterable[Problem]:
    return chain.from_iterable(islice(zip(*by_skill, strict=True), each))


def _write(path: Path, some: Iterable[Problem]) -> None:
    rows = ({"question": each.question, "response": each.solution, "answer": each.answer} for each in some)
    atomic.write_json_lines(path, rows)


def make_tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    """A word takes its leading space along. Any other text is spelt out in characters."""
    split = pre_tokenizers.Split(Regex(r" ?\S+"), "isolated")
    words = {word for text in texts for word, _ in split.pre_tokenize_str(text)}
    vocabulary = {token: number for number, token in enumerate([*_SPECIAL, *sorted(words | set(string.printable))])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="<unknown>", continuing_subword_prefix=""))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.Fuse()
    tokenizer.add_special_tokens(_SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unknown>", eos_token="<end>", chat_template=_TEMPLATE
    )


def write_untrained(folder: Path, name: str, tokenizer: PreTrainedTokenizerFast) -> None:
    shape = SHAPES[name]
    config = Qwen3Config(
        **shape,
        num_key_value_heads=shape["num_attention_heads"],
        head_dim=shape["hidden_size"] // shape["num_attention_heads"],
        vocab_size=len(tokenizer),
        max_position_embeddings=_CONTEXT,
        tie_word_embeddings=True,
        bos_token_id=None,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    Qwen3ForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
