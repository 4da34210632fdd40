"""What a row asks and what it answers, in any of the forms that people keep. Training and tasks both read it here."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from tf_train.data.columns import ANSWER, QUESTION, as_list, as_text, nested, structured, text
from tf_train.data.conversations import TOOLS, Message, Turns, answered, as_turns, is_message, read_messages
from tf_train.data.table import Row, is_blank, parsed
from tf_train.errors import UserError

CONVERSATIONS = ("messages", "conversations", "conversation")
_ALPACA = ("instruction", "input")
RESPONSES = ("response", "completion", "output")
_SYSTEM = ("system", "system_prompt")
_GROUND_TRUTH = "reward_model.ground_truth"
_NEVER_SHOWN = {"id", "problem_id", "", "unnamed: 0", "__index_level_0__"}

# Where a row has its prompt twice, the first of these counts. Beside a question, `messages` is a worked answer.
AS_PROBLEM = (*QUESTION, "messages", "prompt", *CONVERSATIONS[1:], *_ALPACA)
AS_PROMPT = (*QUESTION, "prompt", *CONVERSATIONS, *_ALPACA)
_WITH_RESPONSE = ("messages", "prompt", *QUESTION, *CONVERSATIONS[1:], *_ALPACA)
_AS_CONVERSATION = (*CONVERSATIONS, "prompt", *QUESTION, *_ALPACA)

FORMS = (
    "'problem' (or 'question') and 'answer', 'prompt' and 'response' (or 'completion'), "
    "'instruction' and 'output', 'conversations', or 'messages'"
)


@dataclass
class Exchange:
    prompt: tuple[Message, ...]
    response: Message | None  # the assistant's last turn
    column: str  # of the prompt
    is_text: bool  # the prompt is one text, with nothing around it
    used: set[str]  # the columns that were read
    unread_fields: set[str]  # of its messages
    given_turns: int = 0  # those of a `prompt` beside its completion, which SFT only reads

    @property
    def turns(self) -> Turns:
        return () if self.is_text else as_turns(self.prompt)


def filled(row: Row, names: Sequence[str]) -> str | None:
    """The first of these columns that the row fills. Those that the user has named come first."""
    if row.named:
        names = [name for name in names if name in row.named and name != "input"] or names
    return next((name for name in names if name in row.cells and not is_blank(row.cells[name])), None)


def has_prompt_column(row: Row) -> bool:
    return not row.cells.keys().isdisjoint(AS_PROBLEM)


def answer_column(row: Row) -> str | None:
    if name := filled(row, ANSWER):
        return name
    return None if is_blank(nested(row.cells, _GROUND_TRUTH)) else _GROUND_TRUTH


def read_answer(row: Row, any_value: bool = False) -> str:
    """With `any_value`, VERL's ground truth may be a list or an object, and is given as JSON."""
    if answer_column(row) != _GROUND_TRUTH:
        return text(row, *ANSWER)
    truth = nested(row.cells, _GROUND_TRUTH)
    if isinstance(truth, list | dict) and any_value:
        return json.dumps(truth, ensure_ascii=False, default=str)
    return as_text(row, _GROUND_TRUTH, truth[0] if isinstance(truth, list) and len(truth) == 1 else truth)


def read_worked(row: Row) -> Exchange:
    """The row as SFT reads it, with the whole response wherever it has one."""
    has_more = answer_column(row) or filled(row, RESPONSES)
    return read_exchange(row, _WITH_RESPONSE if has_more else _AS_CONVERSATION)


def rejection_column(row: Row, response: Message) -> str | None:
    """Where KTO's data marks a response as bad.

    A label of 0 may be a class, and so may one that the user names, or that the response spells.
    """
    if response["content"].strip(". \n").lower() == "false" and "kto_tag" not in row.cells:
        return None
    named = {theirs for names in row.named.values() for theirs in names}
    spellings = {"label": ("false",), "kto_tag": ("false", "0")}
    return next((n for n, no in spellings.items() if n not in named and str(row.cells.get(n)).lower() in no), None)


def read_exchange(row: Row, order: Sequence[str], with_response: bool = True) -> Exchange:
    """Without `with_response`, no column of responses is read, though a conversation may still end with one."""
    column = filled(row, order)
    if column is None:
        text(row, *QUESTION, *order)  # says whether the column is missing or empty
        raise UserError(f"{row.where}: the column that is named as the prompt is empty.")
    reader = _RowReader(row, used={column})
    response_column = _response_column(row) if with_response else None
    # A completion may go on from the middle of a line, so the space around it counts.
    verbatim = column in _ALPACA or (column == "prompt" and response_column in RESPONSES[1:])
    listed = reader.messages(column)
    messages = listed or reader.from_text(column, verbatim)
    is_finished = column in CONVERSATIONS and messages[-1]["role"] == "assistant"
    if is_finished and response_column in row.named:
        messages, is_finished = messages[:-1], False
    if response_column and messages and not is_finished:
        messages, is_finished = reader.with_response(messages, response_column, verbatim), True
    response = messages.pop() if is_finished and messages[-1]["role"] == "assistant" else None
    if not messages:
        raise UserError(f"{row.where}: '{column}' must start with a prompt and end with the assistant's response.")
    prompt = reader.with_tools(reader.with_system(messages))
    is_text = not listed and len(prompt) == 1 and TOOLS not in prompt[0]
    given = min(len(prompt), len(listed) + len(prompt) - len(messages)) if column == "prompt" else 0
    return Exchange(tuple(prompt), response, column, is_text, reader.used, reader.unread_fields, given)


def _response_column(row: Row) -> str | None:
    """Beside a question and its answer, an `output` is more often some model's than the one to learn."""
    if "answer" in row.named and "response" not in row.named:
        return None
    is_problem = filled(row, ANSWER) and filled(row, (*QUESTION, "messages"))
    return filled(row, RESPONSES[:1] if is_problem else RESPONSES)


@dataclass
class _RowReader:
    row: Row
    used: set[str]
    unread_fields: set[str] = field(default_factory=set)

    def messages(self, column: str) -> list[Message]:
        """Empty if the column holds a text."""
        cell = self.row.cells[column]
        if column in CONVERSATIONS:
            cell = as_list(self.row, column)
            if not cell:
                raise UserError(f"{self.row.where}: '{column}' is empty.")
        elif isinstance(cell, str):
            cell = _listed(cell) if column in ("prompt", *RESPONSES) else None
            if not cell or not all(map(is_message, cell)):
                return []
        elif is_message(cell):
            cell = [cell]
        if not isinstance(cell, list):
            return []
        messages, unread = read_messages(self._unpadded(cell), self.row.where)
        self.unread_fields |= unread
        return messages

    def from_text(self, column: str, verbatim: bool) -> list[Message]:
        asked, history = self._text(column, verbatim), list[Message]()
        takes_input = column == "instruction" or ("input" in self.row.named and column != "input")
        if takes_input and (more := filled(self.row, ("input", "context"))):
            asked += f"\n\n{self._text(more, verbatim)}"
        elif self._has_context() and (context := self._text("context", verbatim)).strip() not in asked:
            asked += f"\n\n{context}"
        if column == "instruction" and filled(self.row, ("history",)):
            history = self._history()
        return [*history, {"role": "user", "content": asked}]

    def _has_context(self) -> bool:
        """A question about a passage cannot be answered without it."""
        is_renamed = any("context" in theirs for theirs in self.row.named.values())
        return isinstance(cell := self.row.cells.get("context"), str) and not (is_blank(cell) or is_renamed)

    def _history(self) -> list[Message]:
        self.used.add("history")
        pairs = as_list(self.row, "history")
        if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
            raise UserError(f"{self.row.where}: 'history' must be a list of pairs: [[instruction, response], ...].")
        roles = ("user", "assistant")
        return [{"role": role, "content": said} for pair in pairs for role, said in zip(roles, pair, strict=True)]

    def with_response(self, prompt: list[Message], column: str, verbatim: bool) -> list[Message]:
        self.used.add(column)
        listed = self.messages(column)
        if not listed:
            return list(answered(prompt, self._text(column, verbatim)))
        repeats_the_prompt = listed[: len(prompt)] == prompt
        return listed if repeats_the_prompt else prompt + listed

    def with_system(self, messages: list[Message]) -> list[Message]:
        """A conversation's own system turn comes before the column."""
        column = filled(self.row, _SYSTEM)
        if not column or not isinstance(system := self.row.cells[column], str):
            return messages
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        if messages[0]["content"].strip() == system.strip():
            self.used.add(column)
        return messages

    def with_tools(self, messages: list[Message]) -> list[Message]:
        if not filled(self.row, ("tools",)):
            return messages
        cell = self.row.cells["tools"]
        listed = _listed(cell) if isinstance(cell, str) else self._unpadded(cell)
        tools = list(map(parsed, listed)) if isinstance(listed, list) else None
        if tools is None or not all(isinstance(tool, dict) for tool in tools):
            return messages
        self.used.add("tools")
        return [messages[0] | {TOOLS: tools}, *messages[1:]] if tools else messages

    def _text(self, column: str, verbatim: bool) -> str:
        self.used.add(column)
        cell = self.row.cells[column]
        return cell if verbatim and isinstance(cell, str) else as_text(self.row, column, cell)

    def _unpadded(self, cell: Any) -> Any:
        return _without_nulls(cell) if self.row.padded else cell


def _listed(cell: str) -> list[Any] | None:
    """The list that a text spells, as a CSV file has it."""
    value = structured(cell) if cell.lstrip().startswith("[") else None
    return value if isinstance(value, list) else None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return list(map(_without_nulls, value))
    return value if value is None or isinstance(value, str | int | float) else str(value)


class UnusedColumns:
    """Gathers what the rows of one file hold and the model never gets, to name it once."""

    def __init__(self, key: str, learns_responses: bool = False) -> None:
        self._key, self._learns_responses, self._where = key, learns_responses, ""
        self._names: dict[str, None] = {}

    def note(self, row: Row, exchange: Exchange, also_used: Collection[str] = ()) -> None:
        used = {*exchange.used, *also_used, *_NEVER_SHOWN}
        used.update(theirs for ours in used & row.named.keys() for theirs in row.named[ours])
        if _GROUND_TRUTH in used:
            used.add("reward_model")
        if "answer" in row.cells and _response_column(row) == "response":  # graded against, and learned
            used |= {"answer", "response"}
        names = [f"'{name}'" for name, cell in row.cells.items() if name not in used and not is_blank(cell)]
        self.add(row, [*names, *(f"the messages' '{name}'" for name in sorted(exchange.unread_fields))])

    def add(self, row: Row, names: Sequence[str]) -> None:
        if names:
            self._where = self._where or row.where.rpartition(", ")[0]
            self._names.update(dict.fromkeys(names))

    def report(self, warn: Callable[[str], None]) -> None:
        if self._names:
            solution = f" For a worked solution to learn, set {self._key}.response=NAME." * self._learns_responses
            warn(
                f"{self._where}: the model will not see {', '.join(self._names)}. "
                f"For a part of the question, set {self._key}.input=NAME.{solution}"
            )
