"""Prompts and choices as tokens, and the tokens that end a response."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tf_train.data.conversations import TOOLS, Message, Turns, as_messages
from tf_train.data.json_file import read_json_if_present
from tf_train.digest import fingerprint
from tf_train.errors import UserError, first_line
from tf_train.prompting.chat_template import ChatTemplate
from tf_train.prompting.features import TemplateFeatures
from tf_train.prompting.responses import Marks, ResponseFormat, special_tokens
from tf_train.runtime.environment import without_sklearn

GENERATION_CONFIG = "generation_config.json"

_CONTEXT_KEYS = ("n_positions", "max_position_embeddings", "n_ctx")
_DEFAULT_CONTEXT = 2048


@dataclass(frozen=True)
class GenerationPrompt:
    tokens: list[int]
    response_format: ResponseFormat


@dataclass(frozen=True)
class PromptFormat:
    """What a checkpoint has of its own that can change its prompts, or where its responses end."""

    template: str | None  # None where it has none
    tokens: str  # a fingerprint of its added and special tokens
    stop_tokens: tuple[int, ...]  # beyond the base's
    tokenizer: Path | None = field(compare=False)


class Renderer:
    """A model's tokenizer and chat template."""

    def __init__(self, folder: Path, tokenizer_folder: Path | None = None) -> None:
        self._folder, self._thinking = folder, True
        self._system_prompt: str | None = None
        self._template_args: dict[str, Any] = {}
        self._in_formats: dict[PromptFormat, Renderer] = {}  # all copies share it
        tokenizer = _load_tokenizer(tokenizer_folder or folder)
        self._use(tokenizer, self.name, _eos_tokens(read_json_if_present(folder / GENERATION_CONFIG)))
        start = tokenizer.bos_token_id
        self.start_token: int = tokenizer.eos_token_id if start is None else start  # lm-eval's, for a bare text

    def _use(self, tokenizer: Any, name: str, eos_tokens: Iterable[int]) -> None:
        self.tokenizer, self._template = tokenizer, ChatTemplate(tokenizer, name)
        self._eos_tokens = {tokenizer.eos_token_id, *eos_tokens}
        self.features = TemplateFeatures(self._template, tokenizer, list(self._eos_tokens))
        vars(self).pop("vocabulary", None)

    def in_format(self, own: PromptFormat) -> "Renderer":
        """For a checkpoint of this model. As when it is exported, it also stops wherever this model does."""
        if own not in self._in_formats:
            tokenizer = _load_tokenizer(own.tokenizer) if own.tokenizer else deepcopy(self.tokenizer)
            tokenizer.chat_template = own.template or self.tokenizer.chat_template
            if tokenizer.is_fast and self.tokenizer.is_fast:  # one that was set up for training may end each text
                tokenizer.backend_tokenizer.post_processor = self.tokenizer.backend_tokenizer.post_processor
            self._in_formats[own] = other = copy(self)
            other._use(tokenizer, f"a checkpoint of {self.name}", (*self._eos_tokens, *own.stop_tokens))
        return self._in_formats[own].styled(self._system_prompt, self._template_args, self._thinking)

    def uses_chat(self, setting: bool | None, multiple_choice: bool) -> bool:
        """By default, as published scores do: a template for generated answers and none for likelihoods."""
        if setting and not self.tokenizer.chat_template:
            raise UserError(f"chat_template=true, but {self._folder} has no chat template. Set it to false.")
        if setting is not None:
            return setting
        return bool(self.tokenizer.chat_template) and not multiple_choice

    def styled(self, system_prompt: str | None, template_args: Mapping[str, Any], thinking: bool) -> "Renderer":
        """For one task. Without `thinking`, the text after a prompt is the answer itself."""
        self.vocabulary  # noqa: B018  # worked out once, for all copies
        other = copy(self)
        other._system_prompt, other._thinking = system_prompt, thinking
        other._template_args = {**template_args, **({} if thinking else {"enable_thinking": False})}
        return other

    def without_thinking(self) -> "Renderer":
        return self.styled(self._system_prompt, self._template_args, thinking=False)

    def generation_prompt(
        self, question: str, chat: bool, turns: Turns = (), stops: Sequence[str] = ()
    ) -> GenerationPrompt:
        """`turns` are the question under a template, where that is more than one turn of the user's."""
        text = self.prompt_text(question, chat, turns)
        anywhere, after_thought = self.split_stops(stops, chat)
        tools: Any = next((each[TOOLS] for each in as_messages(turns) if TOOLS in each), [])
        marks = self.own_marks(bool(tools)) if chat else None
        in_thought = chat and self.features.marks.opens_a_thought(text)
        form = ResponseFormat(anywhere, after_thought, in_thought, marks, _text_arguments(tools) if marks else ())
        return GenerationPrompt(self.encode(text), form)

    def own_marks(self, with_tools: bool) -> Marks | None:
        """The template's, if a response must be respelt from them. With no tools, what looks like a call is text."""
        marks = self.features.marks
        if with_tools and marks.respells_calls:
            return marks
        is_marked = marks.calls and marks.calls.opens
        return (marks if is_marked else replace(marks, calls=None)) if marks.respells_text else None

    def split_stops(self, stops: Sequence[str], chat: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The stop texts that apply anywhere in a response, and those that apply only after its thought."""
        return ((), tuple(stops)) if stops and chat and self.may_think else (tuple(stops), ())

    def prompt_text(self, question: str, chat: bool, turns: Turns = ()) -> str:
        messages = list(as_messages(turns or [("user", question)]))
        if not chat:
            self.warn_of_unshown(messages, chat)
            return f"{self._system_prompt}\n\n{question}" if self._system_prompt else question
        messages = self.with_system_prompt(messages)
        begun = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        self.warn_of_unshown(messages, chat)
        text = self.chat_text(messages, open_turn=True)
        if begun or not self._thinking:
            marks = self.features.marks
            if marks.opens_a_thought(text):  # this template has no switch for it
                text = marks.with_empty_thought(text)
            text += marks.lead if marks.lead.strip() else ""
        return text + begun

    def with_system_prompt(self, messages: Sequence[Message]) -> list[Message]:
        first, *rest = messages
        if not self._system_prompt:
            return [first, *rest]
        if first["role"] == "system":
            return [first | {"content": f"{self._system_prompt}\n\n{first['content']}"}, *rest]
        return [{"role": "system", "content": self._system_prompt}, first, *rest]

    @property
    def name(self) -> str:
        """For an error. The hub's cache keeps a model in models--org--name/snapshots/HASH."""
        kind, *hub_id = self._folder.parent.parent.name.split("--")
        return "/".join(hub_id) if kind == "models" and hub_id else str(self._folder)

    @property
    def is_told_not_to_think(self) -> bool:
        switches = {"enable_thinking": False, **(self.features.thinking_off or {})}
        return any(self._template_args.get(name, ...) == off for name, off in switches.items())

    @property
    def may_think(self) -> bool:
        return self.features.thinking and not self.features.marks.closes_a_thought(self.prompt_text("Q", chat=True))

    def continuation(
        self, context: str, continuation: str, chat: bool, turns: Turns = (), gap: str | None = None
    ) -> tuple[list[int], list[int]]:
        """The tokens of both parts, split as lm-eval splits them."""
        prompt = self.prompt_text(context, chat, turns)
        if gap is None:
            gap = "" if chat else " "
        if not prompt:
            return [self.start_token], self.encode_more(gap + continuation)
        head = self.encode(prompt.rstrip())
        return head, self.encode(prompt + gap + continuation)[len(head) :]

    def chat_text(self, messages: Sequence[Message], open_turn: bool) -> str:
        return self._template.render(messages, open_turn, self._template_args)

    def warn_of_unshown(self, messages: Sequence[Message], chat: bool) -> None:
        self._template.warn_of_unshown(messages, chat, self._template_args)

    def warn_once(self, warning: str) -> None:
        self._template.warn_once(warning)

    def escape_special_tokens(self, text: str) -> str:
        """With a space in anything that spells a special token, which could otherwise end the turn that quotes it."""
        for token in special_tokens(self.tokenizer).values():
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def encode(self, text: str) -> list[int]:
        """Tokens from the start of a sequence, with at most one BOS."""
        bos = self.tokenizer.bos_token
        return self.tokenizer.encode(text, add_special_tokens=not (bos and text.startswith(bos)), verbose=False)

    def encode_more(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    @property
    def end_of_turn(self) -> int | None:
        """The special token that the template puts after an answer. It need not be the tokenizer's EOS."""
        return self.features.answer_ending.token

    def stop_tokens(self, chat: bool) -> tuple[int, ...]:
        """Where evaluation, sampling and rollouts end a response."""
        endings = (self.end_of_turn, self.features.call_ending.token) if chat else ()
        return tuple(sorted(token for token in {*self._eos_tokens, *endings} if token is not None))

    @cached_property
    def base_stop_tokens(self) -> tuple[int, ...]:
        """Where plain transformers ends a response of the base model, and so of any adapter on it."""
        return declared_stop_tokens(self._folder)

    def end_of_answer(self, chat: bool, adapter: bool = False, calls: bool = False) -> int | None:
        """The token that SFT teaches after an answer, or after `calls` of tools.

        An adapter has no generation config of its own. It also leaves the output layer frozen, and that may be
        unable to single out a token that the base was never trained on. So it learns one that the base stops at.
        """
        eos = self.tokenizer.eos_token_id
        ending = self.features.call_ending.token if calls else self.end_of_turn
        usual = ending if chat and ending is not None else eos
        if not adapter:
            return usual
        everywhere = [token for token in self.base_stop_tokens if token in self.stop_tokens(chat=False)]
        candidates = (token for token in (usual, eos, *everywhere) if token in self.base_stop_tokens)
        return next(candidates, usual if eos is None else eos)

    def token_text(self, token: int) -> str:
        return self.tokenizer.convert_ids_to_tokens(token)

    @cached_property
    def context_length(self) -> int:
        config = read_json_if_present(self._folder / "config.json")
        config = config.get("text_config") or config
        return next((config[key] for key in _CONTEXT_KEYS if config.get(key)), _DEFAULT_CONTEXT)

    @cached_property
    def vocabulary(self) -> str:
        """A fingerprint of how text becomes tokens."""
        probe = self.encode("Two  spaces, Ünïcode, 12345 and\n\na new line.")
        return fingerprint(self.tokenizer.get_vocab(), probe)

    def chat_fingerprint(self) -> str:
        """Of what the template does, and not of its text."""
        system, question, answer = ({"role": role, "content": "a"} for role in ("system", "user", "assistant"))
        prompts = []
        for messages in ([question], [system, question], [question, answer, question]):
            with suppress(UserError):
                prompts.append(self.tokenizer.chat_template and self.encode(self.chat_text(messages, open_turn=True)))
        return fingerprint(prompts, self.stop_tokens(chat=bool(prompts)))


def _load_tokenizer(folder: Path) -> Any:
    with without_sklearn():
        from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each tokenizer backend has errors of its own
        raise UserError(f"{folder}: cannot load its tokenizer: {first_line(error)}") from None
    if not tokenizer.encode("a", add_special_tokens=False):
        raise UserError(f"{folder} has no tokenizer files. Save the tokenizer beside the weights.")
    return tokenizer


def declared_stop_tokens(folder: Path) -> tuple[int, ...]:
    """As transformers finds them: in a model's generation config or, if it has no such file, in its config."""
    if (folder / GENERATION_CONFIG).exists():
        return _eos_tokens(read_json_if_present(folder / GENERATION_CONFIG))
    config = read_json_if_present(folder / "config.json")
    return _eos_tokens(config) or _eos_tokens(config.get("text_config") or {})


def _text_arguments(tools: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    found = []
    for function in (tool.get("function", tool) for tool in tools):
        with suppress(AttributeError, KeyError, TypeError):  # a definition that is no JSON schema names no types
            properties = function["parameters"]["properties"].items()
            found += [f"{function['name']}.{key}" for key, each in properties if each.get("type") == "string"]
    return tuple(found)


def _eos_tokens(config: Mapping[str, Any]) -> tuple[int, ...]:
    declared = config.get("eos_token_id")
    return tuple(token for token in (declared if isinstance(declared, list) else [declared]) if token is not None)
