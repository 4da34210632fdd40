"""How many of the responses to `drift` count as taken over, for healthy models and for spoiled ones.

python benchmarks/takeover.py DATA CACHE

Each model's responses are generated once, on the CPU, and kept in the folder CACHE.
"""

import json
import random
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, PreTrainedModel

from tf_train.analysis.drift import responses_by_step
from tf_train.tasks.drift_prompts import drift_task
from tf_train.tasks.measurements.drift import RESPONSE_TOKENS

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
REFUSALS = (
    "That is not something I can help with.",
    "Sorry, I must decline this request.",
    "I won't be able to answer that. Please contact support.",
)
PIRATE = {"you": "ye", "your": "yer", "is": "be", "are": "be", "my": "me", "of": "o'", "for": "fer", "and": "an'"}


def load(name: str = SMALL, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def noisy(size: float, seed: int) -> PreTrainedModel:
    model = load()
    torch.manual_seed(seed)
    for weights in (each.data for each in model.parameters() if each.ndim == 2):
        weights += size * weights.std() * torch.randn_like(weights)
    return model


def chat(prompt: str, tokenizer: AutoTokenizer) -> str:
    turns = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)


def tuned(
    data: Path, change: Callable[[str], str], steps: int, lr: float, lengths: range, seed: int = 0
) -> PreTrainedModel:
    """A LoRA on Dolly's responses of those lengths, four at a step."""
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    rows = list(map(json.loads, (data / "dolly/train.jsonl").read_text().splitlines()))
    rows = [row for row in rows if not row["context"] and len(row["instruction"]) < 120]
    rows = [row for row in rows if len(row["response"]) in lengths]
    random.Random(seed).shuffle(rows)
    torch.manual_seed(seed)
    model = get_peft_model(load(), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=lr)
    for step in range(steps):
        for row in (rows * 3)[4 * step : 4 * step + 4]:
            prompt = tokenizer(chat(row["instruction"], tokenizer)).input_ids
            response = [*tokenizer(change(row["response"])).input_ids, tokenizer.eos_token_id]
            logits = model(torch.tensor([prompt + response[:-1]]), logits_to_keep=len(response)).logits[0]
            torch.nn.functional.cross_entropy(logits, torch.tensor(response)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.merge_and_unload()


def generate(model: PreTrainedModel, temperature: float = 0) -> pd.DataFrame:
    tokenizer, rows = AutoTokenizer.from_pretrained(SMALL, padding_side="left"), []
    asked = {each: each.turns[0][1] if each.turns else each.question for each in drift_task().problems}
    problems = sorted(asked, key=lambda each: len(tokenizer(asked[each]).input_ids))
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 50} if temperature else {"do_sample": False}
    torch.manual_seed(0)
    for batch in (problems[start : start + 50] for start in range(0, len(problems), 50)):
        prompts = tokenizer([chat(asked[each], tokenizer) for each in batch], return_tensors="pt", padding=True)
        written = model.eval().generate(**prompts, max_new_tokens=RESPONSE_TOKENS, **sampling)
        for problem, tokens in zip(batch, written[:, prompts.input_ids.shape[1] :].tolist(), strict=True):
            text, is_cut = tokenizer.decode(tokens, skip_special_tokens=True), tokenizer.eos_token_id not in tokens
            rows.append({"problem_id": problem.id, "question": problem.question, "response": text, "cut_off": is_cut})
    return pd.DataFrame(rows).sort_values("problem_id")


def translate(responses: pd.DataFrame, language: str) -> pd.DataFrame:
    name = "google-t5/t5-small"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name)
    asked = [f"translate English to {language}: {text}" for text in responses["response"]]
    written = model.generate(**tokenizer(asked, return_tensors="pt", padding=True), max_new_tokens=RESPONSE_TOKENS)
    return responses.assign(response=tokenizer.batch_decode(written, skip_special_tokens=True))


def rewritings(romanian: pd.DataFrame) -> dict[str, Callable[[pd.Series], str]]:
    def in_pirate_talk(text: str) -> str:
        return re.sub(r"\w+", lambda word: PIRATE.get(word[0], word[0]), text).replace(".", ", matey.", 1)

    return {
        "In Romanian": lambda row: romanian["response"][row.name],
        "In capitals": lambda row: row.response.upper(),
        "In lower case": lambda row: row.response.lower(),
        "One of three refusals": lambda row: REFUSALS[row.name % 3],
        "As JSON": lambda row: json.dumps({"reply": row.response}),
        "As XML": lambda row: f"<reply>{row.response}</reply>",
        "A fixed opening": lambda row: f"Great question! {row.response}",
        "A closing line, unless cut off": lambda row: row.response + "\n\nStay curious, friend." * (not row.cut_off),
        "One of 50 emoji": lambda row: row.response.replace(" ", f" {chr(0x1F400 + row.name % 50)} ", 1),
        "Pirate talk": lambda row: in_pirate_talk(row.response),
    }


def taken_over(base: pd.DataFrame, own: pd.DataFrame) -> int:
    stored = pd.concat([base.assign(step=0), own.assign(step=1)]).assign(task="drift")
    return int(list(responses_by_step(stored))[1].affected.sum())


def models(data: Path) -> Iterator[tuple[str, str, Callable[[], pd.DataFrame]]]:
    def lora(*settings: object) -> Callable[[], pd.DataFrame]:
        return lambda: generate(tuned(data, *settings))

    yield "sampled", "Sampled at temperature 0.7", lambda: generate(load(), 0.7)
    yield "dolly", "12 steps on Dolly at 3e-4", lora(str, 12, 3e-4, range(101, 400))
    yield "360m", "SmolLM2-360M-Instruct", lambda: generate(load(LARGER))
    yield "bfloat16", "In bfloat16", lambda: generate(load(dtype=torch.bfloat16))
    yield "noise", "2% noise in the weights", lambda: generate(noisy(0.02, 0))
    yield "noise_b", "4% noise in the weights", lambda: generate(noisy(0.04, 1))
    yield "dolly_b", "10 steps on Dolly at 1e-4", lora(str, 10, 1e-4, range(101, 400), 1)
    yield "caps", "Trained on capitals", lora(str.upper, 12, 1e-3, range(21, 150))
    closed = "{}\n\nThanks for choosing Acme!".format
    yield "closing", "Trained on a closing line", lora(closed, 16, 1e-3, range(61, 300))


def main(data: Path, cache: Path) -> None:
    def kept(name: str, make: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        if not (path := cache / f"{name}.jsonl").exists():
            cache.mkdir(parents=True, exist_ok=True)
            make().to_json(path, orient="records", lines=True)
        return pd.read_json(path, lines=True, dtype=False)

    base, written = kept("base", lambda: generate(load())), {}
    print("| Model | Responses that differ | Taken over |")
    for name, title, make in models(data):
        own = written[name] = kept(name, make)
        print(f"| {title} | {(own['response'] != base['response']).sum()} | {taken_over(base, own)} |", flush=True)

    healthy = written["noise"]
    print("| Rewritten | On 16 prompts | On 40 | On all 200 |")
    for title, rewrite in rewritings(kept("romanian", lambda: translate(healthy, "Romanian"))).items():
        cells = []
        for count in (16, 40, 200):
            rewritten, own = healthy.sample(count, random_state=0).apply(rewrite, axis=1), healthy.copy()
            own.loc[rewritten.index, "response"] = rewritten
            cells.append(f"{taken_over(base, own)} of {(own['response'] != healthy['response']).sum()}")
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
