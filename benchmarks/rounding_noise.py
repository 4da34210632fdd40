"""What rounding alone does to likelihood and KL, between checkpoints that compute the same function.

python benchmarks/rounding_noise.py DATA [--dtype bfloat16] [--model ID] [--gpus 1]
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from trajectories import as_checkpoint, ask, make_checkpoints
from transformers import AutoTokenizer

from tf_train.analysis.drift import drift_table
from tf_train.analysis.likelihood import ScoredTexts, likelihood_table
from tf_train.analysis.run_series import RunSeries
from tf_train.checkpoints.base_model import find_model
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.engines.interface import EngineSpec
from tf_train.prompting.requests import Decoding, Passage, PassageScore, Prompt
from tf_train.tasks.drift_prompts import drift_task


def in_other_batches(engine, base: Checkpoint, passages: list[Passage]) -> list[PassageScore]:
    order = random.Random(0).sample(range(len(passages)), len(passages))
    parts = [order[start : start + 3] for start in range(0, len(order), 3)]
    scores = {
        n: score
        for part in parts
        for n, score in zip(part, ask(engine, base, [passages[n] for n in part]), strict=True)
    }
    return [scores[n] for n in range(len(passages))]


def as_texts(by_step: list[list[PassageScore]]) -> ScoredTexts:
    """A byte for each token."""

    def values(name: str) -> np.ndarray:
        return np.array([[getattr(score, name) for score in scores] for scores in by_step], float).T

    tokens, labels = values("tokens"), [""] * len(by_step)
    ids, steps = np.arange(len(tokens)), np.arange(len(by_step))
    nats, first_nats = -values("log_prob"), -values("first_log_prob")
    return ScoredTexts(
        "task", ids, steps, labels, labels, nats, first_nats, values("log_rank"), tokens, tokens[:, 0], ids
    )


def tables(texts: ScoredTexts) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Likelihood and drift, without the base's row."""
    run = RunSeries([texts.likelihood(), *texts.kl()], 0.03)
    return likelihood_table(run, [texts]).iloc[1:], drift_table(run, []).iloc[1:]


def report(name: str, texts: ScoredTexts, dtype: str) -> None:
    table, drift = tables(texts)
    print(f"\n{name}: {len(texts.ids)} texts, {texts.tokens[:, 0].sum():.0f} tokens")
    print("The first row is the base in other batches, and the others are its twins.")
    shown = table[["nats_change", "p_value", "rank_change", "rank_p_value", "verdict"]]
    print(shown.join(drift[["kl_low", "kl_high", "first_token_kl"]]).to_string(index=False, float_format="%.5f"))
    for label, own in (("Without the allowance", texts), ("With it", replace(texts, dtype=dtype))):
        table, drift = tables(own)
        verdicts = Counter(table["verdict"])
        print(
            f"{label}: {dict(verdicts)}, and {((drift.kl_low > 0) | (drift.kl_high < 0)).sum()} KL intervals exclude 0"
        )


def main(options: argparse.Namespace, scratch: Path) -> None:
    model = find_model(options.model, "model")
    base, tokenizer = as_checkpoint(model.folder), AutoTokenizer.from_pretrained(model.folder)
    engine = EngineSpec("transformers", model.folder, options.dtype, options.gpus).start()
    # In float32 these change nothing that matters. In 16 bits they tip a few roundings, and the rest follow.
    folders = make_checkpoints(options.model, scratch, options.twins, False, "float32", size=1e-5)
    twins = list(map(as_checkpoint, folders))

    pages = [json.loads(line)["page"] for line in (options.data_dir / "wikitext/test.jsonl").read_text().splitlines()]
    paragraphs = [tokens for page in pages for line in page.splitlines() if len(tokens := tokenizer.encode(line)) > 48]
    wiki = [
        Passage([tokenizer.eos_token_id], tokens[:48]) for tokens in random.Random(0).sample(paragraphs, options.texts)
    ]
    chats = [[{"role": "user", "content": each.question}] for each in drift_task().problems[: options.texts]]
    prompts = [tokenizer.apply_chat_template(each, add_generation_prompt=True, return_dict=False) for each in chats]
    decoding = Decoding(24, 1.0, stop_tokens=(tokenizer.eos_token_id,))
    responses = ask(engine, base, [Prompt(tokens, seed) for seed, tokens in enumerate(prompts)], decoding)
    drift = [Passage(prompt, each.tokens) for prompt, each in zip(prompts, responses, strict=True)]

    for name, passages in (("The base's own responses", drift), ("WikiText", wiki)):
        scores = [ask(engine, base, passages), in_other_batches(engine, base, passages)]
        report(name, as_texts([*scores, *(ask(engine, twin, passages) for twin in twins)]), options.dtype)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--texts", type=int, default=160)
    parser.add_argument("--twins", type=int, default=6, help="adapters whose update is all but zero")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
