"""A task's protocol: all that can change a response, other than the weights and the problem, and nothing else."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from tf_train.config.schema import Eval
from tf_train.digest import fingerprint
from tf_train.engines.interface import Decoding
from tf_train.errors import UserError
from tf_train.tasks.problem import Task
from tf_train.tasks.renderer import Renderer

_MAX_TOKENS = 512
_SAMPLING_TEMPERATURE = 0.6


@dataclass(frozen=True)
class Protocol:
    engine: str
    dtype: str
    tokenizer: str
    context_length: int
    chat_template: str | None  # a question as the template wraps it, or None for plain text
    decoding: Decoding | None  # None for multiple choice
    seed: int | None  # None where nothing is drawn

    @classmethod
    def of(cls, task: Task, settings: Eval, seed: int, renderer: Renderer, engine: str, dtype: str) -> "Protocol":
        chat = renderer.uses_chat(settings.chat_template, task.multiple_choice)
        decoding = None if task.multiple_choice else _decoding(task, settings, renderer, chat)
        return cls(
            engine=engine,
            dtype=dtype,
            tokenizer=renderer.vocabulary,
            context_length=renderer.context_length,
            chat_template=renderer.prompt_text("{question}", chat=True) if chat else None,
            decoding=decoding,
            seed=seed if decoding and decoding.temperature else None,
        )

    def record(self) -> dict[str, Any]:
        return asdict(self)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.record())


def _decoding(task: Task, settings: Eval, renderer: Renderer, chat: bool) -> Decoding:
    context = renderer.context_length
    max_tokens = settings.max_tokens or min(_MAX_TOKENS, context // 2)
    if max_tokens >= context:
        raise UserError(f"eval.max_tokens={max_tokens} leaves no room for a prompt in the model's {context}.")
    temperature = settings.temperature
    if temperature is None:
        temperature = _SAMPLING_TEMPERATURE if settings.samples > 1 else 0
    return Decoding(
        max_tokens=max_tokens,
        temperature=float(temperature),
        top_p=float(settings.top_p) if temperature else 1.0,
        stop_tokens=renderer.stop_tokens(chat),
        stop_texts=task.stop,
    )
