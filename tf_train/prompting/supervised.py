"""A conversation as SFT learns it: each turn of the assistant's, after the very tokens that inference would give it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tf_train.data.conversations import Message, Turns, as_plain_text, as_turns, learned_turns, without_thought
from tf_train.errors import UserError
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.turn_text import turn_text


@dataclass(frozen=True)
class SupervisedRow:
    tokens: list[int]
    learn: list[bool]  # the loss falls on these tokens


def choice_row(renderer: Renderer, context: str, option: str, chat: bool, turns: Turns = ()) -> SupervisedRow:
    """The right option of a multiple-choice problem, in the tokens whose likelihood evaluation takes."""
    prompt, answer = renderer.without_thinking().continuation(context, option, chat, turns)
    return SupervisedRow(prompt + answer, [False] * len(prompt) + [True] * len(answer))


def conversation_rows(
    renderer: Renderer,
    messages: Sequence[Message],
    chat: bool,
    adapter: bool = False,
    limit: int | None = None,
    given: int = 0,
) -> tuple[list[SupervisedRow], int]:
    """Its sequences, and how many turns are left out because they would end past `limit` tokens.

    A turn joins the sequence before it if its prompt begins with that. It does not where the template rewrites
    earlier turns, as most do that have thoughts.
    """
    rows, too_long, numbers = list[SupervisedRow](), 0, learned_turns(messages, given)
    for number in numbers:
        prompt, response = _turn_tokens(renderer, messages[: number + 1], chat, whole=True)
        for stop in map(renderer.token_text, set(response).intersection(renderer.stop_tokens(chat))):
            if stop not in str(messages[number]):
                raise UserError(
                    f"the chat template of {renderer.name} puts {stop} inside a turn, so the model would stop there. "
                    "Write all of the turn into its 'content'."
                )
        end = renderer.end_of_answer(chat, adapter, calls="tool_calls" in messages[number])
        tokens = prompt + response + ([] if end is None else [end])
        if limit and len(tokens) > limit:
            too_long += 1
            continue
        learn = rows.pop().learn if rows and prompt[: len(rows[-1].tokens)] == rows[-1].tokens else []
        learn += [False] * (len(prompt) - len(learn)) + [True] * (len(tokens) - len(prompt))
        rows.append(SupervisedRow(tokens, learn))
    if numbers:
        renderer.warn_of_unshown(list(map(without_thought, messages[: numbers[-1]])) if chat else messages, chat)
    return rows, too_long


def last_response(renderer: Renderer, messages: Sequence[Message], chat: bool) -> tuple[list[int], list[int]]:
    """The tokens before the assistant's last turn, and those of what the template can show of it, without its end."""
    messages = renderer.with_system_prompt(messages) if chat else messages
    renderer.warn_of_unshown(messages[:-1] if chat else messages, chat)
    return _turn_tokens(renderer, messages, chat, whole=False)


def _turn_tokens(
    renderer: Renderer, messages: Sequence[Message], chat: bool, whole: bool
) -> tuple[list[int], list[int]]:
    if chat:
        prompt = renderer.chat_text(messages[:-1], open_turn=True)
    else:
        prompt = renderer.prompt_text(as_plain_text(as_turns(messages[:-1])), chat=False)
    answer = turn_text(renderer, messages, prompt, chat, whole)
    # Alone, a text may gain a leading space. After the prompt, it may merge with the prompt's last token.
    tokens, both = renderer.encode(prompt), renderer.encode(prompt + answer)
    return tokens, both[len(tokens) :] if both[: len(tokens)] == tokens else renderer.encode_more(answer)
