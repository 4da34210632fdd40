"""Self-replay: the base model's own responses, drawn once and kept with the run.

They are drawn at temperature 1 with no top-p or top-k, so that training on them lowers the KL divergence from the base.
With no prompts of the user's, a chat model writes its own: it is given a conversation that stops where the user would
speak (Magpie, Xu et al. 2024). A model with no chat template writes plain text from nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec

from tf_train import atomic
from tf_train.digest import derive_seed, fingerprint
from tf_train.errors import UserError
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.requests import Decoding, Generation, Prompt
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.own_file import prompts_task
from tf_train.tasks.problem import Problem

MOST_RESPONSES = 50_000  # a longer training goes through them again
_A_ROUND = 4096  # what an interruption can lose
_PROMPT_TOKENS = 128  # of one that the model writes
_FRUITLESS_TRIES = 64

Generate = Callable[[Sequence[Prompt], Decoding], list[Generation]]


@dataclass(frozen=True)
class ReplayRow:
    number: int  # of the try that gave it, which decides its seeds
    prompt: str
    response: str
    prompt_tokens: list[int]
    response_tokens: list[int]  # with the token that ended it. One that reached the cap has none, and teaches no end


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


class ReplayStore:
    """One file for each base model and way of asking it. More rows only ever extend it, so a run can resume."""

    def __init__(
        self, run: RunFolder, base: str, renderer: Renderer, chat: bool, tokens: int, prompts: ReplayPrompts | None
    ) -> None:
        """`base` is that model's fingerprint."""
        self._renderer, self._chat, self.prompts = renderer, chat, prompts
        template = renderer.tokenizer.chat_template if chat else None
        self._name = fingerprint(base, template, tokens, prompts and prompts.fingerprint)
        self.path = run.replay / f"{self._name}.jsonl"
        cap = min(tokens, renderer.context_length // 2)
        self._decoding = Decoding(cap, temperature=1.0, stop_tokens=renderer.stop_tokens(chat))

    def rows(self) -> list[ReplayRow]:
        return read_replay(self.path) if self.path.exists() else []

    @cached_property
    def longest(self) -> int:
        """The most tokens that a prompt and its response can have."""
        if self.prompts:
            asked = max(len(self._prompt_tokens(problem)) for problem in self.prompts.problems)
        else:  # a prompt's text may take more tokens than the model wrote it in
            asked = len(self._prompt_tokens(Problem("", "Q", ""))) + 2 * _PROMPT_TOKENS
        return min(asked + self._decoding.max_tokens, self._renderer.context_length)

    def count_too_long(self) -> int:
        room = self.longest - self._decoding.max_tokens
        return sum(len(self._prompt_tokens(each)) > room for each in (self.prompts.problems if self.prompts else ()))

    def extend(
        self, count: int, generate: Generate, is_tested: Callable[[str], bool], on_rows: Callable[[int], None]
    ) -> None:
        """Draw until it has `count` rows. A prompt that `is_tested` never gets a response."""
        rows, longest = self.rows(), self.longest
        start = tried = rows[-1].number + 1 if rows else 0
        written = {row.prompt for row in rows}
        while len(rows) < count:
            if tried - start >= _FRUITLESS_TRIES + len(self.prompts.problems if self.prompts else ()):
                raise UserError(self._no_prompts())
            numbers, asked = range(tried, tried := tried + min(_A_ROUND, count - len(rows))), []
            for number, problem in zip(numbers, self._problems(numbers, generate), strict=True):
                if problem is None:
                    asked.append(ReplayRow(number, "", "", [self._renderer.start_token], []))
                    continue
                text, tokens = problem.statement or problem.question, self._prompt_tokens(problem)
                fits = len(tokens) + self._decoding.max_tokens <= longest
                if text and fits and not is_tested(text) and (self.prompts or text not in written):
                    asked.append(ReplayRow(number, text, "", tokens, []))
                    written.add(text)
            if asked:
                rows, start = rows + self._answered(asked, generate), tried
                atomic.write_text(self.path, "".join(msgspec.json.encode(row).decode() + "\n" for row in rows))
                on_rows(len(rows))

    def _problems(self, numbers: range, generate: Generate) -> Sequence[Problem | None]:
        if self.prompts:
            problems = self.prompts.problems
            # In a fixed random order, since a file's first rows are often of one kind.
            order = sorted(range(len(problems)), key=lambda place: derive_seed("replay", place))
            return [problems[order[number % len(order)]] for number in numbers]
        if not self._chat:
            return [None] * len(numbers)
        before, _, after = self._renderer.prompt_text("MARK", chat=True).partition("MARK")
        # A turn ends with a special token or, as Llama 2's [/INST] does, with plain text.
        added = self._renderer.tokenizer.added_tokens_decoder
        decoding = replace(
            self._decoding,
            max_tokens=min(_PROMPT_TOKENS, self._renderer.context_length // 4),
            stop_tokens=(*self._decoding.stop_tokens, *(t for t in self._renderer.encode_more(after) if t in added)),
            stop_texts=tuple(after.strip().splitlines()[:1]),
        )
        opening = self._renderer.encode(before.rstrip(" "))
        requests = [Prompt(opening, derive_seed(self._name, "prompt", number)) for number in numbers]
        return [Problem("", self._renderer.as_data(each.text.strip()), "") for each in generate(requests, decoding)]

    def _prompt_tokens(self, problem: Problem) -> list[int]:
        return self._renderer.generation_prompt(problem.question, self._chat, problem.turns).tokens

    def _answered(self, asked: Sequence[ReplayRow], generate: Generate) -> list[ReplayRow]:
        requests = [Prompt(row.prompt_tokens, derive_seed(self._name, "response", row.number)) for row in asked]
        pairs = zip(asked, generate(requests, self._decoding), strict=True)
        return [replace(row, response=reply.text, response_tokens=reply.tokens) for row, reply in pairs]

    def _no_prompts(self) -> str:
        if self.prompts:
            return (
                f"train.replay_prompts={self.prompts.path} has no usable prompt: each is too long for the model, or is "
                "one that a task or drift asks. Replaying those would hide a loss on them. Give other prompts."
            )
        return "the model writes no usable prompts for self-replay. Give a file of them: train.replay_prompts=FILE."


def read_replay(path: Path) -> list[ReplayRow]:
    try:
        return msgspec.json.Decoder(ReplayRow).decode_lines(path.read_bytes())
    except msgspec.DecodeError:
        raise UserError(f"{path} is damaged. Move it away, and the responses are drawn again.") from None
