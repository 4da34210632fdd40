"""A conversation as SFT learns it: each turn of the assistant's, after the very tokens that inference would give it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tf_train.data.conversations import (
    REASONING,
    Message,
    Turns,
    as_plain_text,
    as_turns,
    learned_turns,
    without_thought,
)
from tf_train.errors import UserError
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.responses import THOUGHT_CLOSES, THOUGHT_OPENS, Marks, after_thought

_THINKING = "train.template_args.enable_thinking"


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
    answer = _turn_text(renderer, messages, prompt, chat, whole)
    # Alone, a text may gain a leading space. After the prompt, it may merge with the prompt's last token.
    tokens, both = renderer.encode(prompt), renderer.encode(prompt + answer)
    return tokens, both[len(tokens) :] if both[: len(tokens)] == tokens else renderer.encode_more(answer)


def _turn_text(renderer: Renderer, messages: Sequence[Message], prompt: str, chat: bool, whole: bool) -> str:
    """What a model would have to generate after `prompt` to have said the last message, without the token that ends it.

    Unless it must be `whole`, the template may drop parts.
    """
    *history, turn = messages
    if not chat:
        if "tool_calls" in turn and (whole or not turn["content"].strip()):
            raise UserError(
                "the data has 'tool_calls', but no chat template is used, so the model would not learn them. "
                "Use a model whose template has tool calls, or write them into the turn's 'content'."
            )
        return turn["content"] if prompt[-1:].isspace() else f" {turn['content']}"
    turn = _for_thinking_mode(renderer, turn, prompt, whole)
    text = _as_rendered(renderer, [*history, turn], prompt)
    if text is None or renderer.features.repeats_the_header(text) or _missing_part(renderer, turn, prompt, text):
        text = _built_from_marks(renderer, turn, prompt)
    if (lost := _missing_part(renderer, turn, prompt, text)) and (whole or not text.strip()):
        raise UserError(
            f"the chat template of {renderer.name} has no place for {lost}, so the model would not learn that turn as "
            "it stands. Use a model whose template has one, or write all of the turn into its 'content'."
        )
    return text


def _field_thought(turn: Message) -> str:
    return next((turn[name] for name in REASONING if name in turn), "").strip()


def _written_thought(content: str, opens: str, closes: str) -> tuple[str, str]:
    """A thought that stands in a turn's text, and the rest. Its opening may be missing, as a prompt often has that."""
    thought, found, said = content.partition(closes)
    if not found or (opens in thought and not thought.lstrip().startswith(opens)):
        return "", content
    return thought.lstrip().removeprefix(opens).strip(), said.lstrip()


def _thought_and_answer(turn: Message, marks: Marks) -> tuple[str, str]:
    """Its thought, wherever and in whichever marks it has that, and what it says."""
    thought, said = _written_thought(turn["content"], THOUGHT_OPENS, THOUGHT_CLOSES)
    if said == turn["content"] and said.lstrip().startswith(marks.opens.strip()):
        thought, said = _written_thought(said, marks.opens.strip(), marks.closes.strip())
    return _field_thought(turn) or thought, said


def _for_thinking_mode(renderer: Renderer, turn: Message, prompt: str, whole: bool) -> Message:
    """Without its thought if thinking is off, and else with that where the template looks for it."""
    features = renderer.features
    thought, said = _thought_and_answer(turn, features.marks)
    bare, has_field = without_thought(turn) | {"content": said}, bool(_field_thought(turn))
    if not has_field and said == turn["content"]:
        return bare
    if renderer.is_told_not_to_think or features.marks.closes_a_thought(prompt):
        if thought and whole and not renderer.is_told_not_to_think:
            keys = (f"train.template_args.{k}={str(v).lower()}" for k, v in (features.thinking_on or {}).items())
            way_out = "".join(f" To learn them, set {key}." for key in keys)
            renderer.warn_once(f"the data's thoughts are not learned, since the template has thinking off.{way_out}")
        return bare
    if features.thinking:
        is_spelt_right = not has_field and features.marks.closes.strip() in turn["content"]
        return turn if is_spelt_right else bare | ({REASONING[0]: thought} if thought else {})
    if has_field and whole:
        raise UserError(
            f"the chat template of {renderer.name} has no place for a thought, and the data has 'reasoning_content'. "
            f"To learn only the answers, set {_THINKING}=false. To teach thinking, write each thought into the turn's "
            f"'content', between {THOUGHT_OPENS} and {THOUGHT_CLOSES}."
        )
    return without_thought(turn)


def _as_rendered(renderer: Renderer, messages: Sequence[Message], prompt: str) -> str | None:
    """As the template writes the last turn. None if a finished conversation does not begin with that turn's prompt."""
    with suppress(UserError):
        if (finished := renderer.chat_text(messages, open_turn=False)).startswith(prompt):
            return renderer.features.without_ending(finished.removeprefix(prompt), messages[-1])
    return None


def _built_from_marks(renderer: Renderer, turn: Message, prompt: str) -> str:
    """From the template's marks. Many templates remove a finished turn's thought, which here must be learned."""
    marks = renderer.features.marks
    opens, is_open = marks.opens.strip(), marks.opens_a_thought(prompt)
    thought, said = _thought_and_answer(turn, marks) if renderer.features.thinking else ("", turn["content"])
    if "tool_calls" in turn:
        text = renderer.features.calling_text(without_thought(turn) | {"content": said})
    else:
        text = marks.lead + said + marks.trail
    if said != turn["content"] and not marks.respells_text:  # the data has spelt its thought
        spelt = turn["content"].removesuffix(said)
        spelt = spelt.lstrip().removeprefix(opens).lstrip() if is_open or opens not in spelt else spelt
        return (spelt if is_open or opens in spelt else marks.opens + spelt) + text.lstrip()
    if is_open:  # even with no thought. Otherwise the model would learn to answer inside one
        closed = marks.with_empty_thought(prompt).removesuffix(marks.closes)
        return (closed.removeprefix(prompt) if closed.startswith(prompt) else "") + thought + marks.closes + text
    return marks.opens + thought + marks.closes + text if thought else text


def _missing_part(renderer: Renderer, turn: Message, prompt: str, text: str) -> str | None:
    """The part of the turn that is not where it belongs in that text."""
    marks = replace(renderer.features.marks, calls=None)
    names = [call["function"]["name"] for call in turn.get("tool_calls", ())]
    if missing := [name for name in names if text.count(name) < names.count(name)]:
        return "several 'tool_calls' in one turn" if len(names) > 1 and missing[0] != names[0] else "'tool_calls'"
    thought, said = _thought_and_answer(turn, marks) if renderer.features.thinking else ("", turn["content"])
    if marks.opens_a_thought(prompt):
        if text.lstrip().startswith(marks.opens.strip()) or marks.closes.strip() not in text:
            return "the end of the thought that it opens"
        text = marks.opens + text
    if not thought and not names:
        return None if _without_spaces(said) in _without_spaces(text) else "a turn's text"
    stored = marks.as_stored(text)
    outside = stored if THOUGHT_CLOSES in said else after_thought(stored) or ""
    if _without_spaces(thought) not in _without_spaces(text) or (thought and THOUGHT_OPENS not in stored):
        return "a thought"
    return (
        None
        if _without_spaces(said) in _without_spaces(outside)
        else f"text beside {'a tool call' if names else 'a thought'}"
    )


def _without_spaces(text: str) -> str:
    return "".join(text.split())
