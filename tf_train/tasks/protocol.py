"""A task's protocol: all that can change a response, other than the weights and the problem, and nothing else."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from tf_train.config.schema import Eval
from tf_train.data.conversations import has_tools
from tf_train.data.json_file import read_json
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.requests import Decoding
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.migration import migrated_protocol, protocol_identity
from tf_train.tasks.known_faults import lost_its_marks
from tf_train.tasks.problem import Measure, Task

_MAX_TOKENS = 512
THOUGHT_TOKENS = 16_000  # the most for a response that thinks, where the user sets no limit
_COMPLETION_TOKENS = 16
SAMPLING_TEMPERATURE = 0.6
# Left out of the record while they are empty, so that responses from before these fields keep their identity.
_OPTIONAL = ("system_prompt", "template_args", "stops_after_thought", "marks", "mended")


@dataclass(frozen=True)
class Protocol:
    engine: str
    dtype: str
    tokenizer: str
    context_length: int
    chat_template: str | None  # a question as the template wraps it, or None for plain text
    decoding: Decoding | None  # None for multiple choice
    seed: int | None  # None where nothing is drawn
    system_prompt: str | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    stops_after_thought: tuple[str, ...] = ()  # a reasoning model may write the task's stop texts while it thinks
    marks: str | None = None  # a fingerprint of the model's own, where responses are respelt from them
    engine_version: str | None = None  # a sweep sets this and the next, in `evaluation.engine_versions`
    mended: bool = False  # whether results without this mark may have a fault of `known_faults`

    @classmethod
    def of(cls, task: Task, settings: Eval, seed: int, renderer: Renderer, engine: str, dtype: str) -> "Protocol":
        """`settings` and `renderer` are the task's own."""
        chat = renderer.uses_chat(settings.chat_template, is_plain_by_default(task))
        if settings.template_args and not chat and not is_plain_by_default(task):
            raise UserError(f"eval.template_args has no effect on {task.name}, which uses no chat template.")
        stops = task.stop if settings.stop is None else tuple(settings.stop)
        anywhere, after_thought = renderer.split_stops(stops, chat)
        decoding = None if task.multiple_choice else _decoding(task, settings, renderer, chat, anywhere)
        template = renderer.prompt_text("{question}", chat=True) if chat else None
        marks = renderer.own_marks(any(has_tools(each.turns) for each in task.problems)) if chat else None
        return cls(
            engine=engine,
            dtype=dtype,
            tokenizer=renderer.vocabulary,
            context_length=renderer.context_length,
            chat_template=template,
            decoding=decoding,
            seed=seed if decoding and decoding.temperature else None,
            system_prompt=settings.system_prompt,
            template_args=settings.template_args if chat else {},
            stops_after_thought=after_thought if decoding else (),
            marks=fingerprint(repr(marks)) if decoding and (marks or lost_its_marks(template)) else None,
        )

    @classmethod
    def of_likelihood(cls, task: Task, settings: Eval, renderer: Renderer, engine: str, dtype: str) -> "Protocol":
        plain = cls(engine, dtype, renderer.vocabulary, renderer.context_length, None, None, None)
        if Measure.DOCUMENTS in task.measures:
            return plain
        if not renderer.uses_chat(settings.chat_template, is_plain_by_default(task)):
            return replace(plain, system_prompt=settings.system_prompt)
        template, arguments = renderer.prompt_text("{question}", chat=True), settings.template_args
        return replace(plain, chat_template=template, system_prompt=settings.system_prompt, template_args=arguments)

    def record(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key not in _OPTIONAL}

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(protocol_identity(self.record()))

    @cached_property
    def seed_source(self) -> str:
        """Another version of an engine draws from the same seeds."""
        return replace(self, engine_version=None, mended=False).fingerprint


def stored_protocol(run: RunFolder, name: str) -> dict[str, Any]:
    """The record with this fingerprint. It is empty if the file is missing or damaged: a sweep writes it anew."""
    with suppress(UserError):
        return migrated_protocol(read_json(run.protocols / f"{name}.json"))
    return {}


def scores_given_text(task: Task) -> bool:
    """Multiple choice or a fixed completion: nothing is sampled, and the model does not think."""
    return task.multiple_choice or task.problems[0].completion is not None


def is_plain_by_default(task: Task) -> bool:
    """Whether it gets no chat template unless the user asks for one."""
    return scores_given_text(task) or task.is_completion


def _decoding(task: Task, settings: Eval, renderer: Renderer, chat: bool, stops: tuple[str, ...]) -> Decoding:
    context, own = renderer.context_length, task.sampling
    if scores_given_text(task):
        return Decoding(_COMPLETION_TOKENS)
    max_tokens = settings.max_tokens or min(own.max_tokens or _MAX_TOKENS, context // 2)
    if max_tokens >= context:
        raise UserError(f"eval.max_tokens={max_tokens} leaves no room for a prompt in the model's {context}.")
    temperature = settings.temperature
    if temperature is None:
        temperature = own.temperature or (SAMPLING_TEMPERATURE if settings.samples > 1 else 0)
    top_p = own.top_p if settings.top_p is None else settings.top_p
    top_k = own.top_k if settings.top_k is None else settings.top_k
    return Decoding(
        max_tokens=max_tokens,
        temperature=float(temperature),
        top_p=float(top_p) if temperature else 1.0,
        top_k=top_k if temperature else 0,
        stop_tokens=renderer.stop_tokens(chat),
        stop_texts=stops,
    )
