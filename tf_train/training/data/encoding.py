"""An example as the tokens that a trainer sees."""

from dataclasses import dataclass, field

from tf_train.data.conversations import as_plain_text, as_turns
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.responses import ResponseFormat
from tf_train.prompting.supervised import choice_row, conversation_row
from tf_train.training.data.example import Example
from tf_train.training.plan import TrainingPlan


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    learn: list[bool]  # SFT's loss falls on these tokens
    reference: str = ""
    response_format: ResponseFormat = field(default_factory=ResponseFormat)  # of GRPO's rollouts
    unlearned_turns: int = 0


def encode_example(example: Example, renderer: Renderer, plan: TrainingPlan) -> Encoded:
    """The row that the phase trains on, before it is cut to length."""
    chat = renderer.uses_chat(plan.chat_template, example.multiple_choice)
    if plan.method == "grpo":
        return encode_prompt(example, renderer, chat)
    return encode_conversation(example, renderer, chat, adapter=plan.lora_rank > 0)


def encode_prompt(example: Example, renderer: Renderer, chat: bool) -> Encoded:
    turns = as_turns(example.messages)
    prompt = renderer.generation_prompt(as_plain_text(turns), chat, example.turns or turns, example.stop)
    return Encoded(prompt.tokens, [False] * len(prompt.tokens), example.reference, prompt.response_format)


def encode_conversation(example: Example, renderer: Renderer, chat: bool, adapter: bool = False) -> Encoded:
    if example.multiple_choice:
        context, option = (message["content"] for message in example.messages)
        row = choice_row(renderer, context, option, chat, example.turns)
    else:
        row = conversation_row(renderer, example.messages, chat, renderer.end_of_answer(chat, adapter))
    return Encoded(row.tokens, row.learn, unlearned_turns=row.unlearned_turns)
