"""What a repair trains on, and how. Where its data has no responses, the fine-tune gives its own."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tf_train import atomic
from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.locations import Location, trainer_state
from tf_train.config.compose import Request
from tf_train.config.schema import Config, Train, VerlKeys
from tf_train.data.conversations import Message
from tf_train.digest import fingerprint
from tf_train.engines.resources import WorkerResources
from tf_train.errors import UserError
from tf_train.evaluation.workers.dispatch import ScoringJob
from tf_train.pipeline.settings.settle import stored_config
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.requests import Decoding, Prompt
from tf_train.prompting.responses import parse_response
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import PhaseRecord
from tf_train.tasks.protocol import THOUGHT_TOKENS
from tf_train.terminal import number_of, say, warn
from tf_train.training.data.encoding import encode_prompt
from tf_train.training.data.example import Example
from tf_train.training.data.examples import load_examples, random_subset
from tf_train.training.data.holdout import as_record
from tf_train.training.outside_checkpoint import stays_an_adapter

_ANCHOR = 1.0
_FEWEST_STEPS, _MOST_STEPS, _OUTSIDE_STEPS, _OUTSIDE_BATCH = 24, 200, 48, 8
_MOST_PROMPTS, _ANSWER_TOKENS = 2000, 1024


def settle_repair_training(request: Request, repair: RunFolder, phases: list[PhaseRecord], location: Location) -> Train:
    """What the command says counts first, then what the repair has begun with, then how the fine-tune was trained.

    `phases` led to the checkpoint, and are empty where another trainer made it.
    """
    train = _as_trained(phases) if phases else _as_logged(location)
    if repair.state.training.trained:
        train = stored_config(repair).train
    named = {name: value for name, value in vars(request.config.train).items() if request.names(f"train.{name}")}
    if "data" in named and phases and _sources(named["data"]) != _sources(_as_trained(phases).data):
        train = replace(train, holdout=None, drop_overlap=True, max_rows=None, columns={})
    return replace(replace(train, epochs=None) if "steps" in named else train, **named)


def _sources(data: Any) -> set[Path]:
    return {Path(source).expanduser().resolve() for source in ([data] if isinstance(data, str) else data or ())}


def _as_trained(phases: list[PhaseRecord]) -> Train:
    """On the data of all phases, so that what each taught is kept."""
    last, shares = phases[-1], Counter[str]()
    for phase in phases:
        shares.update(phase.data)
    train = Train(
        data=dict(shares) or None,
        columns={name: column for phase in phases for name, column in phase.columns.items()},
        holdout=last.holdout,
        drop_overlap=last.drop_overlap,
        max_rows=last.max_rows,
        chat_template=last.chat_template,
        template_args=last.template_args,
        original=last.original,
        anchor=_ANCHOR,
        steps=min(max(sum(phase.steps for phase in phases) // 2, _FEWEST_STEPS), _MOST_STEPS),
        save_every=None,
        batch_size=_OUTSIDE_BATCH,
    )
    if last.method != "sft":
        return train
    own: dict[str, Any] = {"batch_size": last.batch_size, "lr": last.lr, "max_tokens": last.max_tokens}
    return replace(train, verl=VerlKeys(sft=last.verl), **own)


def _as_logged(location: Location) -> Train:
    """Trainer and TRL keep their learning rates in each checkpoint. An adapter's is too high once it is merged."""
    state, rate = trainer_state(location.place) if isinstance(location.place, Path) else {}, None
    with suppress(KeyError, TypeError, ValueError):
        rate = max(float(line["learning_rate"]) for line in state["log_history"] if "learning_rate" in line) or None
    usual = Train(holdout="auto", anchor=_ANCHOR, steps=_OUTSIDE_STEPS, save_every=None, batch_size=_OUTSIDE_BATCH)
    layout = location.layout(allow_pickle=True) if rate else None  # which loads nothing
    return usual if layout and layout.rank and not stays_an_adapter(layout) else replace(usual, lr=rate)


def lacks_responses(source: str, train: Train, data_dir: str | None) -> bool:
    """A bare answer is no response either: the fine-tune may have learned to reason its way there."""
    load = partial(load_examples, columns=train.columns, warn=lambda _: None)
    try:
        rows = load(source, "sft", data_dir, random_subset(100, 0))
    except UserError as error:
        try:
            prompts = load(source, "grpo", data_dir, own_reward=True)
        except UserError:
            raise error from None
        if any(each.reference for each in prompts):
            raise
        return True
    return all(each.bare_question and not each.answer and not each.multiple_choice for each in rows)


def write_own_answers(
    prompts: Sequence[Example],
    checkpoint: Checkpoint,
    base: BaseModel,
    config: Config,
    resources: WorkerResources,
    run: RunFolder,
) -> Path:
    """Greedy, to at most `_MOST_PROMPTS` of them. A file that is already there is kept."""
    train, settings = config.train, config.eval
    prompts = [prompts[number] for number in random_subset(_MOST_PROMPTS, 0)(len(prompts))]
    renderer = Renderer(base.folder).styled(None, train.template_args, thinking=True)
    chat = renderer.uses_chat(train.chat_template, False)
    asked = [encode_prompt(each, renderer, chat) for each in prompts]
    cap = settings.max_tokens or (THOUGHT_TOKENS if chat and renderer.may_think else _ANSWER_TOKENS)
    cap = min(cap, renderer.context_length // 2)
    path = run.answers / f"{fingerprint(checkpoint.weights, cap, [(e.tokens, e.reference) for e in asked])}.jsonl"
    if path.exists():
        return path

    fitting = [
        pair for pair in zip(prompts, asked, strict=True) if len(pair[1].tokens) + cap <= renderer.context_length
    ]
    say(f"Asking {checkpoint.name} for its own answers to {number_of(len(fitting), 'prompt')}, to train on those.")
    longest, stops = max((len(each.tokens) for _, each in fitting), default=0) + cap, renderer.stop_tokens(chat)
    job = ScoringJob(
        "own answers", base, resources.checked(), run, settings.stall_minutes, longest, settings.vllm, checkpoint
    )
    with job.generating() as generate:
        replies = generate([Prompt(each.tokens, 0) for _, each in fitting], Decoding(cap, stop_tokens=stops))
    rows = []
    for (example, encoded), reply in zip(fitting, replies, strict=True):
        turn = _as_turn(encoded.response_format.read(renderer.tokenizer, reply.tokens, stops))
        if turn and not reply.cut_off:
            rows.append(as_record(Example((*example.messages, turn), answer=example.reference)))
    cause = f"too long, or the fine-tune's answer is empty or does not end within {cap:,} tokens (eval.max_tokens)"
    if not rows:
        raise UserError(f"no prompt of train.data is usable: each is {cause}.")
    if len(rows) < len(prompts):
        warn(f"{len(prompts) - len(rows):,} of the {len(prompts):,} prompts are left out: each is {cause}.")
    atomic.write_json_lines(path, rows)
    say(f"They are in {path}")
    return path


def _as_turn(stored: str) -> Message | None:
    response = parse_response(stored)
    turn: dict[str, Any] = {"role": "assistant", "content": response.content}
    if response.thought:
        turn["content"] = f"<think>\n{response.thought}\n</think>\n\n{response.content}"
    if calls := [{"name": call.name, "arguments": call.arguments} for call in response.tool_calls]:
        turn["tool_calls"] = [{"type": "function", "function": each} for each in calls]
    return turn if (response.content or calls) and not response.broken_calls else None
