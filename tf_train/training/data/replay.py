"""The original model's responses to general prompts, for self-replay and the anchor: drawn once, and kept with the run.

They are drawn at temperature 1 with no top-p or top-k, so that training on them lowers the KL divergence from it. With
no prompts of the user's, a chat model writes its own. A model with no chat template writes plain text from nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from tf_train import atomic
from tf_train.digest import derive_seed, fingerprint
from tf_train.errors import UserError
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.requests import Decoding, Generation, Prompt
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.own_file import prompts_task
from tf_train.tasks.problem import Problem
from tf_train.training.data.varied_prompts import MOST_TOKENS, GeneralPrompt, Generate, write_prompts

_A_ROUND = 4096  # what an interruption can lose
_FRUITLESS_TRIES = 64
# A takeover is decided in a response's first tokens, so most of the anchor's rows have no more.
_OPENING_TOKENS, _ONE_LONG_IN = 6, 13
_LIKELIEST = 64  # tokens whose probabilities the anchor keeps, at each place


class ReplayRow(msgspec.Struct, frozen=True, omit_defaults=True):
    number: int  # of the try that gave it, which decides its seeds
    prompt: str
    response: str
    prompt_tokens: list[int]
    response_tokens: list[int]  # with the token that ended it. One that reached the cap has none, and teaches no end
    # For the anchor: at each of those, the model's likeliest tokens in int32, and their log-probabilities in float32.
    likeliest: bytes = b""
    likeliest_log_probs: bytes = b""


@dataclass(frozen=True)
class DrawnRows:
    """Those of one phase."""

    replay: Sequence[ReplayRow] = ()
    anchor: Sequence[ReplayRow] = ()


@dataclass(frozen=True)
class ReplayPrompts:
    path: str
    problems: tuple[Problem, ...]

    @classmethod
    def read(cls, path: str) -> "ReplayPrompts":
        if not (file := Path(path).expanduser()).is_file():
            raise UserError(f"train.replay_prompts={path}: no such file.")
        if not (problems := prompts_task(file, {}).problems):
            raise UserError(f"train.replay_prompts={path} holds no prompt.")
        return cls(path, problems)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([problem.content for problem in self.problems])


@dataclass
class ReplayStore:
    """One file for each model and way of asking it. More rows only ever extend it, so a run can resume."""

    run: RunFolder
    model: str  # its fingerprint
    renderer: Renderer
    chat: bool
    tokens: int  # in a response, at most
    prompts: ReplayPrompts | None
    for_anchor: bool = False

    @property
    def purpose(self) -> str:
        return "the anchor" if self.for_anchor else "self-replay"

    @cached_property
    def _name(self) -> str:
        template = self.renderer.tokenizer.chat_template if self.chat else None
        name = fingerprint(self.model, template, self.tokens, self.prompts and self.prompts.fingerprint)
        return f"anchor_{name}" if self.for_anchor else name

    @property
    def path(self) -> Path:
        return self.run.replay / f"{self._name}.jsonl"

    @property
    def _cap(self) -> int:
        return min(self.tokens, self.renderer.context_length // 2)

    def rows(self) -> list[ReplayRow]:
        return read_replay(self.path) if self.path.exists() else []

    @cached_property
    def longest(self) -> int:
        """The most tokens that a prompt and its response can have."""
        if self.prompts:
            asked = max(len(self._posed(problem).tokens) for problem in self.prompts.problems)
        else:
            asked = len(self._posed(Problem("", "Q", "")).tokens) + MOST_TOKENS
        return min(asked + self._cap, self.renderer.context_length)

    def count_too_long(self) -> int:
        room = self.longest - self._cap
        return sum(len(self._posed(each).tokens) > room for each in (self.prompts.problems if self.prompts else ()))

    def extend(
        self, count: int, generate: Generate, is_tested: Callable[[str], bool], on_rows: Callable[[int], None]
    ) -> None:
        """Draw until it has `count` rows. A prompt that `is_tested` never gets a response."""
        rows, room = self.rows(), self.longest - self._cap
        start = tried = rows[-1].number + 1 if rows else 0
        written = {row.prompt for row in rows}
        while len(rows) < count:
            if tried - start >= _FRUITLESS_TRIES + len(self.prompts.problems if self.prompts else ()):
                raise UserError(self._no_prompts())
            # A second round for the few prompts that are left out would take nearly as long as the first.
            wanted = (count - len(rows)) + (count - len(rows)) // 16
            numbers, asked = range(tried, tried := tried + min(_A_ROUND, wanted)), []
            for number, prompt in zip(numbers, self._prompts(numbers, generate), strict=True):
                if prompt is None:
                    asked.append(ReplayRow(number, "", "", [self.renderer.start_token], []))
                elif prompt.text and len(prompt.tokens) <= room and not is_tested(prompt.text):
                    if self.prompts or prompt.text not in written:
                        asked.append(ReplayRow(number, prompt.text, "", prompt.tokens, []))
                    written.add(prompt.text)
            if asked:
                rows, start = rows + self._answered(asked, generate), tried
                atomic.write_text(self.path, msgspec.json.Encoder().encode_lines(rows).decode())
                on_rows(min(count, len(rows)))

    def _prompts(self, numbers: range, generate: Generate) -> Sequence[GeneralPrompt | None]:
        if self.prompts:
            problems = self.prompts.problems
            # In a fixed random order, since a file's first rows are often of one kind.
            order = sorted(range(len(problems)), key=lambda place: derive_seed("replay", place))
            return [self._posed(problems[order[number % len(order)]]) for number in numbers]
        return write_prompts(numbers, self.renderer, generate, self._name) if self.chat else [None] * len(numbers)

    def _posed(self, problem: Problem) -> GeneralPrompt:
        tokens = self.renderer.generation_prompt(problem.question, self.chat, problem.turns).tokens
        return GeneralPrompt(problem.statement or problem.question, tokens)

    def _answered(self, asked: Sequence[ReplayRow], generate: Generate) -> list[ReplayRow]:
        by_cap: dict[int, list[ReplayRow]] = {}
        for row in asked:
            is_opening = self.for_anchor and row.prompt and row.number % _ONE_LONG_IN < _ONE_LONG_IN - 1
            by_cap.setdefault(min(self._cap, _OPENING_TOKENS) if is_opening else self._cap, []).append(row)
        answered, likeliest = list[ReplayRow](), min(_LIKELIEST, len(self.renderer.tokenizer)) * self.for_anchor
        for cap, rows in by_cap.items():
            seeds = (derive_seed(self._name, "response", row.number) for row in rows)
            requests = [Prompt(row.prompt_tokens, seed, likeliest) for row, seed in zip(rows, seeds, strict=True)]
            decoding = Decoding(cap, temperature=1.0, stop_tokens=self.renderer.stop_tokens(self.chat))
            answered += map(_with_response, rows, generate(requests, decoding))
        return sorted(answered, key=lambda row: row.number)

    def _no_prompts(self) -> str:
        if self.prompts:
            return (
                f"train.replay_prompts={self.prompts.path} has no usable prompt: each is too long for the model, or is "
                "one that a task or drift asks. Training on those would hide a loss on them. Give other prompts."
            )
        return f"the model writes no usable prompts for {self.purpose}. Give a file of them: train.replay_prompts=FILE."


def _with_response(row: ReplayRow, reply: Generation) -> ReplayRow:
    return msgspec.structs.replace(
        row,
        response=reply.text,
        response_tokens=reply.tokens,
        likeliest=np.array([list(each) for each in reply.likeliest], "<i4").tobytes(),
        likeliest_log_probs=np.array([list(each.values()) for each in reply.likeliest], "<f4").tobytes(),
    )


def read_replay(path: Path) -> list[ReplayRow]:
    try:
        return msgspec.json.Decoder(ReplayRow).decode_lines(path.read_bytes())
    except msgspec.DecodeError:
        raise UserError(f"{path} is damaged. Move it away, and the responses are drawn again.") from None
