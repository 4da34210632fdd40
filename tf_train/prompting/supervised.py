"""A conversation as an SFT row: the tokens of its prompt, exactly as evaluation gives them, and then the answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from tf_train.data.conversations import REASONING, Message, Turns, as_plain_text, as_turns
from tf_train.errors import UserError
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.requests import shared_prefix_length
from tf_train.prompting.responses import THOUGHT_CLOSES, THOUGHT_OPENS, opens_a_thought, with_empty_thought


@dataclass(frozen=True)
class SupervisedRow:
    tokens: list[int]
    learn: list[bool]  # the loss falls on these tokens
    unlearned_turns: int = 0  # of the assistant's, which are only part of the prompt


def choice_row(renderer: Renderer, context: str, option: str, chat: bool, turns: Turns = ()) -> SupervisedRow:
    """The right option of a multiple-choice problem, in the tokens whose likelihood evaluation takes."""
    prompt, answer = renderer.without_thinking().continuation(context, option, chat, turns)
    return SupervisedRow(prompt + answer, [False] * len(prompt) + [True] * len(answer))


def conversation_row(renderer: Renderer, messages: Sequence[Message], chat: bool, end: int | None) -> SupervisedRow:
    """`messages` end with the assistant's answer, and the token `end` follows it."""
    history, answer = messages[:-1], messages[-1]["content"]
    _check_shows_tool_calls(renderer, messages, chat)
    if chat:
        prompt = renderer.chat_text(history, open_turn=True)
        messages = _with_thought_in_content(renderer, messages, prompt)
        answer = _last_answer(renderer, messages, prompt)
    else:
        prompt = renderer.prompt_text(as_plain_text(as_turns(history)), chat=False)
        answer = answer if prompt[-1:].isspace() else f" {answer}"
    renderer.warn_of_unshown(messages, chat)
    tokens = renderer.encode(prompt)
    learn = [False] * len(tokens)

    earlier = [number for number, message in enumerate(history) if number and message["role"] == "assistant"]
    spans = [_earlier_answer(renderer, history[: number + 1], prompt, tokens) for number in earlier] if chat else []
    for place in (place for span in spans for place in span):
        # Later turns must follow the template's own end of turn, but it is taught only if the row ends so too.
        learn[place] = tokens[place] != renderer.end_of_turn or tokens[place] == end

    response = _tokens_after(renderer, prompt, tokens, answer) + ([] if end is None else [end])
    return SupervisedRow(tokens + response, learn + [True] * len(response), len(earlier) - sum(map(bool, spans)))


def last_response(renderer: Renderer, messages: Sequence[Message], chat: bool) -> tuple[list[int], list[int]]:
    """The tokens before the assistant's last turn, and those of that turn as SFT learns it, without its end."""
    row = conversation_row(renderer, renderer.with_system_prompt(messages) if chat else messages, chat, end=None)
    start = len(row.learn) - row.learn[::-1].index(False)
    return row.tokens[:start], row.tokens[start:]


def _check_shows_tool_calls(renderer: Renderer, messages: Sequence[Message], chat: bool) -> None:
    only_calls = any("tool_calls" in each and not each["content"].strip() for each in messages)
    if only_calls and not (chat and renderer.shows("tool_calls", messages)):
        cause = "the model's chat template leaves them out" if chat else "no chat template is used"
        raise UserError(
            f"the training data has 'tool_calls', but {cause}, so the model would learn an empty turn. "
            "Use a model whose template has tool calls, or write them into the turn's 'content'."
        )


def _with_thought_in_content(renderer: Renderer, messages: Sequence[Message], prompt: str) -> Sequence[Message]:
    """A template may open a thought for the model to write, and yet have no place for one in a finished turn."""
    last = dict(messages[-1])
    field = next((name for name in REASONING if name in last), None)
    if not field or not opens_a_thought(prompt) or THOUGHT_CLOSES in last["content"]:
        return messages
    if renderer.shows(field, messages):
        return messages
    last["content"] = f"{last.pop(field).strip()}\n{THOUGHT_CLOSES}\n\n{last['content']}"
    return [*messages[:-1], last]


def _as_written(renderer: Renderer, messages: Sequence[Message], prompt: str) -> str | None:
    """The last message as the template writes it after `prompt`, before its end of turn. None if it is rewritten."""
    closed, content = renderer.chat_text(messages, open_turn=False), messages[-1]["content"]
    if not closed.startswith(prompt):
        return None
    written = closed.removeprefix(prompt)
    if THOUGHT_CLOSES in content and THOUGHT_CLOSES not in written:
        return None
    end = _end_of_turn_text(renderer)
    if not end:
        return written
    if _has_more_than_text(messages[-1]):  # which a template may write as several turns
        return written.rsplit(end, 1)[0]
    # The message may itself spell that token.
    return end.join(written.split(end)[: content.count(end) + 1])


def _has_more_than_text(message: Message) -> bool:
    return any(field in message for field in ("tool_calls", *REASONING))


def _as_finished(renderer: Renderer, messages: Sequence[Message]) -> str:
    """The last message as the template writes it, where a finished conversation does not begin with its prompt."""
    last = messages[-1]
    thought, closes, content = last["content"].rpartition(THOUGHT_CLOSES)
    marked = renderer.chat_text([*messages[:-1], {"role": "assistant", "content": "MARK"}], open_turn=False)
    head = marked.rpartition("MARK")[0]
    before_thought = head.rpartition(THOUGHT_OPENS)[0] if head.rstrip().endswith(THOUGHT_CLOSES) else head
    for start in (before_thought, head.rstrip()):
        written = _as_written(renderer, [*messages[:-1], last | {"content": content}], start)
        if written is not None:
            return thought + closes + written
    raise UserError(
        "the model's chat template rewrites a conversation that ends with a tool call or with reasoning, so that turn "
        "cannot be told from its prompt. Write those into the turn's 'content'."
    )


def _end_of_turn_text(renderer: Renderer) -> str:
    return "" if renderer.end_of_turn is None else renderer.token_text(renderer.end_of_turn)


def _last_answer(renderer: Renderer, messages: Sequence[Message], prompt: str) -> str:
    """Many templates of reasoning models remove the thought from a finished turn. Here it is what must be learned."""
    written = _as_written(renderer, messages, prompt)
    answer = messages[-1]["content"] if written is None else written
    if written is None and _has_more_than_text(messages[-1]):
        answer = _as_finished(renderer, messages)
    if not opens_a_thought(prompt):
        return answer
    if written is None or answer.lstrip().startswith(THOUGHT_OPENS):
        answer = answer.lstrip().removeprefix(THOUGHT_OPENS).lstrip()
    if THOUGHT_CLOSES in answer:
        return answer
    # Otherwise the model would learn to answer inside its thought, which is graded as no answer.
    closed = with_empty_thought(prompt)
    return (closed.removeprefix(prompt) if closed.startswith(prompt) else f"{THOUGHT_CLOSES}\n\n") + answer


def _earlier_answer(renderer: Renderer, messages: Sequence[Message], prompt: str, tokens: list[int]) -> range:
    """Where the last of `messages` lies in the row's prompt. Empty unless it stands there as it would be generated."""
    before = renderer.chat_text(messages[:-1], open_turn=True)
    written = _as_written(renderer, messages, before)
    end = _end_of_turn_text(renderer)
    if end and _is_a_call_without_thought(messages[-1]) and not prompt.startswith(f"{before}{written}{end}"):
        # Qwen3's template gives only the last turn an empty thought, and a call is hardly ever the last turn.
        written = prompt.removeprefix(before).partition(end)[0]
    if written is None or not prompt.startswith(through := before + written + end):
        return range(0)
    start, stop = (shared_prefix_length(renderer.encode(text), tokens) for text in (before, through))
    return range(start, stop)


def _is_a_call_without_thought(message: Message) -> bool:
    has_thought = THOUGHT_CLOSES in message["content"] or any(field in message for field in REASONING)
    return "tool_calls" in message and not has_thought


def _tokens_after(renderer: Renderer, prompt: str, tokens: list[int], answer: str) -> list[int]:
    """Alone, a text may gain a leading space. After the prompt, it may merge with the prompt's last token."""
    whole = renderer.encode(prompt + answer)
    return whole[len(tokens) :] if whole[: len(tokens)] == tokens else renderer.encode_more(answer)
