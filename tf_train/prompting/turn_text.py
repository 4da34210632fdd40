"""The text that a model would have to generate, after its prompt, to have said a given turn."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tf_train.data.conversations import REASONING, Message, without_thought
from tf_train.errors import UserError
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.responses import THOUGHT_CLOSES, THOUGHT_OPENS, Marks, after_thought

_THINKING = "train.template_args.enable_thinking"


def turn_text(renderer: Renderer, messages: Sequence[Message], prompt: str, chat: bool, whole: bool) -> str:
    """Of the last message, without the token that ends it. Unless it must be `whole`, the template may drop parts."""
    *history, turn = messages
    if not chat:
        if "tool_calls" in turn and (whole or not turn["content"].strip()):
            raise UserError(
                "the data has 'tool_calls', but no chat template is used, so the model would not learn them. "
                "Use a model whose template has tool calls, or write them into the turn's 'content'."
            )
        return turn["content"] if prompt[-1:].isspace() else f" {turn['content']}"
    turn = _in_this_mode(renderer, turn, prompt, whole)
    text = _in_place(renderer, [*history, turn], prompt)
    if text is None or renderer.features.repeats_the_header(text) or _left_out(renderer, turn, prompt, text):
        text = _put_together(renderer, turn, prompt)
    if (lost := _left_out(renderer, turn, prompt, text)) and (whole or not text.strip()):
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


def _parts(turn: Message, marks: Marks) -> tuple[str, str]:
    """Its thought, wherever and in whichever marks it has that, and what it says."""
    thought, said = _written_thought(turn["content"], THOUGHT_OPENS, THOUGHT_CLOSES)
    if said == turn["content"] and said.lstrip().startswith(marks.opens.strip()):
        thought, said = _written_thought(said, marks.opens.strip(), marks.closes.strip())
    return _field_thought(turn) or thought, said


def _in_this_mode(renderer: Renderer, turn: Message, prompt: str, whole: bool) -> Message:
    """Without its thought if thinking is off, and else with that where the template looks for it."""
    features = renderer.features
    thought, said = _parts(turn, features.marks)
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


def _in_place(renderer: Renderer, messages: Sequence[Message], prompt: str) -> str | None:
    """As the template writes the last turn. None if a finished conversation does not begin with that turn's prompt."""
    with suppress(UserError):
        if (finished := renderer.chat_text(messages, open_turn=False)).startswith(prompt):
            return renderer.features.without_ending(finished.removeprefix(prompt), messages[-1])
    return None


def _put_together(renderer: Renderer, turn: Message, prompt: str) -> str:
    """From the template's marks. Many templates remove a finished turn's thought, which here must be learned."""
    marks = renderer.features.marks
    opens, is_open = marks.opens.strip(), marks.opens_a_thought(prompt)
    thought, said = _parts(turn, marks) if renderer.features.thinking else ("", turn["content"])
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


def _left_out(renderer: Renderer, turn: Message, prompt: str, text: str) -> str | None:
    """The part of the turn that is not where it belongs in that text."""
    marks = replace(renderer.features.marks, calls=None)
    names = [call["function"]["name"] for call in turn.get("tool_calls", ())]
    if missing := [name for name in names if text.count(name) < names.count(name)]:
        return "several 'tool_calls' in one turn" if len(names) > 1 and missing[0] != names[0] else "'tool_calls'"
    thought, said = _parts(turn, marks) if renderer.features.thinking else ("", turn["content"])
    if marks.opens_a_thought(prompt):
        if text.lstrip().startswith(marks.opens.strip()) or marks.closes.strip() not in text:
            return "the end of the thought that it opens"
        text = marks.opens + text
    if not thought and not names:
        return None if _bare(said) in _bare(text) else "a turn's text"
    stored = marks.as_stored(text)
    outside = stored if THOUGHT_CLOSES in said else after_thought(stored) or ""
    if _bare(thought) not in _bare(text) or (thought and THOUGHT_OPENS not in stored):
        return "a thought"
    return None if _bare(said) in _bare(outside) else f"text beside {'a tool call' if names else 'a thought'}"


def _bare(text: str) -> str:
    return "".join(text.split())
