"""A conversation as an SFT row: the tokens of its prompt, exactly as evaluation gives them, and then the answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from tf_train.data.conversations import Message, Turns, as_plain_text, as_turns
from tf_train.prompting.renderer import Renderer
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
    if chat:
        prompt = renderer.chat_text(history, open_turn=True)
        answer = _last_answer(renderer, messages, prompt)
    else:
        prompt = renderer.prompt_text(as_plain_text(as_turns(history)), chat=False)
        answer = answer if prompt[-1:].isspace() else f" {answer}"
    tokens = renderer.encode(prompt)
    learn = [False] * len(tokens)

    earlier = [number for number, message in enumerate(history) if number and message["role"] == "assistant"]
    spans = [_earlier_answer(renderer, history[: number + 1], prompt, tokens) for number in earlier] if chat else []
    for place in (place for span in spans for place in span):
        # Later turns must follow the template's own end of turn, but it is taught only if the row ends so too.
        learn[place] = tokens[place] != renderer.end_of_turn or tokens[place] == end

    response = _tokens_after(renderer, prompt, tokens, answer) + ([] if end is None else [end])
    return SupervisedRow(tokens + response, learn + [True] * len(response), len(earlier) - sum(map(bool, spans)))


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
    # The message may itself spell that token.
    return end.join(written.split(end)[: content.count(end) + 1])


def _end_of_turn_text(renderer: Renderer) -> str:
    return "" if renderer.end_of_turn is None else renderer.token_text(renderer.end_of_turn)


def _last_answer(renderer: Renderer, messages: Sequence[Message], prompt: str) -> str:
    """Many templates of reasoning models remove the thought from a finished turn. Here it is what must be learned."""
    written = _as_written(renderer, messages, prompt)
    answer = messages[-1]["content"] if written is None else written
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
    if written is None or not prompt.startswith(through := before + written + _end_of_turn_text(renderer)):
        return range(0)
    return range(_shared_length(renderer.encode(before), tokens), _shared_length(renderer.encode(through), tokens))


def _shared_length(one: list[int], other: list[int]) -> int:
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _tokens_after(renderer: Renderer, prompt: str, tokens: list[int], answer: str) -> list[int]:
    """Alone, a text may gain a leading space. After the prompt, it may merge with the prompt's last token."""
    whole = renderer.encode(prompt + answer)
    return whole[len(tokens) :] if whole[: len(tokens)] == tokens else renderer.encode_more(answer)
