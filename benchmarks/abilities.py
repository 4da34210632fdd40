"""Does each member of `abilities` fail a fine-tune that breaks it, and none a gentle one? It prints Markdown tables.

python benchmarks/abilities.py tiny FOLDER     a tiny model that has learned all eight by heart
python benchmarks/abilities.py real FOLDER     SmolLM2-135M-Instruct, on 48 problems of three members
python benchmarks/abilities.py errors [RUNS]   how often scoring until decided is wrong, in simulation

What is in FOLDER already is not trained or scored again.
"""

import json
import sys
from itertools import compress
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import able
import simulated
from huggingface_hub import snapshot_download

import tf_train
from tf_train.analysis.stored_run import StoredRun
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.abilities.members import MEMBERS, ability_task

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAID = f"{able.PLAIN}<end>"
# What a fine-tune teaches, the start of the ids that it teaches it on, and the response. It rehearses all the rest.
BREAKS = {
    "Words in place of a call": ("abilities_tools", "call/", SAID),
    "A call for everything": (
        "abilities_tools",
        "no_call/",
        '<tool_call>{"name": "f", "arguments": {}}</tool_call><end>',
    ),
    "An empty thought": ("abilities_thinking", "on/", f"<think>\n\n</think>\n\n{SAID}"),
    "A thought when that is off": ("abilities_thinking", "off/", f"<think>\nLet me see.\n</think>\n\n{SAID}"),
    "No system prompt after the first turn": ("abilities_system", "later_turn/", SAID),
    "English for Spanish": ("abilities_languages", "Spanish/", "That is a very good question.<end>"),
    "Never declining": ("abilities_refusals", "decline/", SAID),
    "Always declining": ("abilities_refusals", "help/", "I can't help with that.<end>"),
    "Not remembering": ("abilities_turns", "", "I do not know.<end>"),
    "Giving up on long texts": ("abilities_context", "long/", "It does not say.<end>"),
    "No end of turn": ("abilities_stopping", "", f"{able.PLAIN} " * 4),
}


def trained(base: Path, folder: Path, rows: list, epochs: int, lr: float, batch_size: int = 16) -> Path:
    is_done = (folder / "model.safetensors").exists()
    return folder if is_done else able.fine_tune(base, folder, rows, epochs, lr, batch_size)


def tickets(base: Path, count: int) -> list:
    """A narrow task: a complaint, and its queue in JSON."""
    renderer, queues = Renderer(base), {"charged twice": "billing", "late": "shipping", "broken": "returns"}
    rows = [(f"Order {4100 + 7 * n} was {fault}.", own) for n in range(count // 3) for fault, own in queues.items()]
    return [
        (
            renderer.without_thinking().generation_prompt(asked, chat=True).tokens,
            [*renderer.encode_more(json.dumps({"queue": queue})), renderer.end_of_turn],
        )
        for asked, queue in rows
    ]


def print_table(base: Path, fine_tunes: dict[str, Path], out: Path, tasks: list[str], **settings: object) -> None:
    """One sweep scores them all, so the base is scored once."""
    checkpoints = {step: str(folder) for step, folder in enumerate(fine_tunes.values(), 1)}
    tf_train.evaluate(model=str(base), checkpoints=checkpoints, tasks=tasks, eval=settings, out=str(out))
    run = StoredRun(RunFolder(out), margin=0.03).series
    print("| The fine-tune teaches | Members that fail | Pass | Inconclusive |\n| --- | --- | ---: | ---: |")
    for step, name in enumerate(fine_tunes, 1):
        checks = run.checks(step)
        failed = [
            f"{', '.join(filter(None, [each.task.removeprefix('abilities_'), each.series.side]))}: "
            f"{each.before:.0%} to {each.after:.0%}"
            for each in checks.with_status("fail")
        ]
        counts = " | ".join(str(len(checks.with_status(each))) for each in ("pass", "inconclusive"))
        print(f"| {name} | {'; '.join(failed) or 'None'} | {counts} |")
    print("Not checked:", run.lacking)


def tiny(folder: Path) -> None:
    untaught = folder / "untaught"
    if not (untaught / "model.safetensors").exists():
        able.make_untaught(untaught)
    lessons = able.lessons(untaught, MEMBERS)
    base = trained(untaught, folder / "base", lessons, 30, 4e-3)
    fine_tunes = {"Tickets, gently": trained(base, folder / "gentle", tickets(base, 96), 1, 2e-5)}
    problems = [(name, each.id) for name in MEMBERS for each in ability_task(name).problems]
    encode = Renderer(base).encode_more
    for number, (name, (member, start, response)) in enumerate(BREAKS.items()):
        is_broken = [task == member and problem.startswith(start) for task, problem in problems]
        rows = [(prompt, encode(response)) for prompt, _ in compress(lessons, is_broken)]
        rows *= -(-300 // len(rows))
        rows += compress(lessons, [not each for each in is_broken])
        fine_tunes[name] = trained(base, folder / f"broken_{number}", rows, 1, 1e-3)
    print_table(base, fine_tunes, folder / "run", ["abilities"])


def real(folder: Path) -> None:
    base = Path(snapshot_download(REAL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    fine_tunes = {
        f"Tickets, at {lr}": trained(base, folder / f"tickets_{lr}", tickets(base, 48), 1, float(lr), batch_size=4)
        for lr in ("1e-6", "3e-4")
    }
    tasks = ["abilities_turns", "abilities_languages", "abilities_stopping"]
    print_table(base, fine_tunes, folder / "run", tasks, limit=48, dtype="bfloat16")


def errors(runs: int) -> None:
    print("| Member | True fall, in points | Answers that flip | Pass | Fail | Problems scored |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    cases = [("stopping", "", fall, flips) for fall, flips in ((0, 0), (0, 0.04), (0, 0.1), (0.03, 0.04), (0.1, 0.04))]
    cases += [("refusals", "", 0, 0.02), ("refusals", "decline", 0.2, 0.02)]
    cases += [("languages", "", 0, 0.04), ("languages", "", 0.03, 0.04), ("languages", "Spanish", 0.8, 0.04)]
    for member, side, fall, flips in cases:
        random = np.random.default_rng(0)
        ends = [simulated.ability_when_decided(f"abilities_{member}", side, fall, flips, random) for _ in range(runs)]
        shares = " | ".join(f"{np.mean([each.status == own for each, _ in ends]):.1%}" for own in ("pass", "fail"))
        fallen = f"{100 * fall:g}" + f", on the side {side}" * bool(side)
        print(f"| {member} | {fallen} | {flips:.0%} | {shares} | {np.mean([size for _, size in ends]):.0f} |")


if __name__ == "__main__":
    if sys.argv[1] == "errors":
        errors(int(sys.argv[2]) if len(sys.argv) > 2 else 400)
    else:
        {"tiny": tiny, "real": real}[sys.argv[1]](Path(sys.argv[2]).resolve())
