"""An example as the tokens that a trainer sees."""

from collections.abc import Sequence
from dataclasses import dataclass

from tf_train.errors import UserError
from tf_train.tasks.renderer import Renderer
from tf_train.training.data.examples import Example


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    learn: list[bool]  # SFT's loss falls on these tokens
    reference: str = ""
    stop: Sequence[str] = ()


def encode_prompt(example: Example, renderer: Renderer, chat: bool) -> Encoded:
    tokens = renderer.prompt(example.messages[0]["content"], chat)
    return Encoded(tokens, [False] * len(tokens), example.reference, example.stop)


def encode_conversation(example: Example, renderer: Renderer, chat: bool) -> Encoded:
    if chat and not example.multiple_choice:
        return _encode_turns(example, renderer)
    if [message["role"] for message in example.messages] != ["user", "assistant"]:
        raise UserError("a conversation with a system prompt or several turns needs a model with a chat template.")
    prompt, response = renderer.continuation(example.messages[0]["content"], example.messages[1]["content"], chat)
    if not example.multiple_choice and renderer.tokenizer.eos_token_id is not None:
        response.append(renderer.tokenizer.eos_token_id)
    return Encoded(prompt + response, [False] * len(prompt) + [True] * len(response))


def _encode_turns(example: Example, renderer: Renderer) -> Encoded:
    """Each of the assistant's turns follows exactly the tokens that it would be generated from."""
    messages, end = example.messages, renderer.end_of_turn
    whole = renderer.chat_text(messages, open_turn=False)
    tokens: list[int] = []
    learn: list[bool] = []
    done = 0
    for turn, message in enumerate(messages):
        if message["role"] != "assistant" or turn == 0:
            continue
        last = turn == len(messages) - 1
        prompt = renderer.chat_text(messages[:turn], open_turn=True)
        closed = whole if last else renderer.chat_text(messages[: turn + 1], open_turn=False)
        if not closed.startswith(prompt) or not whole.startswith(closed):
            if not last:
                continue  # the template rewrites earlier turns, as when it drops their thinking
            # Such a template opens the thought itself, and removes it from a finished turn.
            opened = prompt.rstrip().endswith("<think>")
            closed = prompt + (message["content"].removeprefix("<think>").lstrip() if opened else message["content"])
        before = renderer.encode_more(prompt[done:]) if done else renderer.encode(prompt)
        response = renderer.encode_more(closed[len(prompt) :])
        if last and end not in response:
            response.append(renderer.tokenizer.eos_token_id if end is None else end)
        learned = response.index(end) + 1 if end in response else len(response)
        response = response[:learned] if last else response
        tokens += before + response
        learn += [False] * len(before) + [True] * learned + [False] * (len(response) - learned)
        done = len(closed)
    return Encoded(tokens, learn)
