"""Text to tokens. Training, rollouts and evaluation all come through here, so they see the same prompt."""

import json
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from pathlib import Path

import jinja2

from tf_train.digest import fingerprint
from tf_train.errors import UserError, first_line

Message = dict[str, str]

# Some templates print today's date, which would give each day's checkpoints another prompt.
_TEMPLATE_DATE = date(2025, 1, 1)
_CONTEXT_KEYS = ("n_positions", "max_position_embeddings", "n_ctx")
_DEFAULT_CONTEXT = 2048


class Renderer:
    """The base model's tokenizer and chat template, which serve every checkpoint of its run."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        self._folder = folder
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each tokenizer backend has errors of its own
            raise UserError(f"{folder}: cannot load its tokenizer: {first_line(error)}") from None
        if not self.tokenizer.encode("a", add_special_tokens=False):
            raise UserError(f"{folder} has no tokenizer files. Save the tokenizer beside the weights.")

    def uses_chat(self, setting: bool | None, multiple_choice: bool) -> bool:
        """By default, as published scores do: a template for generated answers and none for likelihoods."""
        if setting and not self.tokenizer.chat_template:
            raise UserError(f"chat_template=true, but {self._folder} has no chat template. Set it to false.")
        return bool(self.tokenizer.chat_template) and not multiple_choice if setting is None else setting

    def prompt(self, question: str, chat: bool) -> list[int]:
        return self.encode(self.prompt_text(question, chat))

    def prompt_text(self, question: str, chat: bool) -> str:
        return self.chat_text([{"role": "user", "content": question}], open_turn=True) if chat else question

    def continuation(self, context: str, continuation: str, chat: bool) -> tuple[list[int], list[int]]:
        """The tokens of both parts, split as lm-eval splits them."""
        prompt = self.prompt_text(context, chat)
        whole = self.encode(prompt + ("" if chat else " ") + continuation)
        head = self.encode(prompt.rstrip())
        return head, whole[len(head) :]

    def chat_text(self, messages: Sequence[Message], open_turn: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=open_turn,
                strftime_now=_TEMPLATE_DATE.strftime,
            )
        except jinja2.TemplateError as error:
            raise UserError(f"the model's chat template refuses a conversation: {first_line(error)}") from None

    def encode(self, text: str) -> list[int]:
        """Tokens from the start of a sequence, with at most one BOS."""
        bos = self.tokenizer.bos_token
        return self.tokenizer.encode(text, add_special_tokens=not (bos and text.startswith(bos)), verbose=False)

    def encode_more(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token that the template puts after an answer. It need not be the tokenizer's EOS."""
        if not self.tokenizer.chat_template:
            return None
        turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "MARK"}]
        after = self.chat_text(turns, open_turn=False).rpartition("MARK")[2]
        added = self.tokenizer.added_tokens_decoder
        return next((t for t in self.encode_more(after) if t in added and added[t].content.strip()), None)

    def stop_tokens(self, chat: bool) -> tuple[int, ...]:
        declared = self._json("generation_config.json").get("eos_token_id")
        tokens = {self.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
        return tuple(sorted(token for token in tokens | {self.end_of_turn if chat else None} if token is not None))

    @cached_property
    def context_length(self) -> int:
        config = self._json("config.json")
        config = config.get("text_config") or config
        return next((config[key] for key in _CONTEXT_KEYS if config.get(key)), _DEFAULT_CONTEXT)

    @cached_property
    def vocabulary(self) -> str:
        """A fingerprint of how text becomes tokens."""
        probe = self.encode("Two  spaces, Ünïcode, 12345 and\n\na new line.")
        return fingerprint(self.tokenizer.get_vocab(), probe)

    def _json(self, name: str) -> dict:
        path = self._folder / name
        return json.loads(path.read_bytes()) if path.exists() else {}
