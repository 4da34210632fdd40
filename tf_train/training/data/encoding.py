"""An example as the tokens that a trainer sees."""

from dataclasses import dataclass, field, replace

from tf_train.data.conversations import as_plain_text, as_turns
from tf_train.digest import fingerprint
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.responses import ResponseFormat
from tf_train.prompting.supervised import choice_row, conversation_rows
from tf_train.training.data.example import Example
from tf_train.training.plan import TrainingPlan


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    learn: list[bool]  # SFT's loss falls on these tokens
    reference: str = ""
    response_format: ResponseFormat = field(default_factory=ResponseFormat)  # of GRPO's rollouts
    likeliest: bytes = b""  # of a row of the anchor, as in `ReplayRow`
    likeliest_log_probs: bytes = b""
    problem_id: str = ""  # in GRPO, as are the next two
    question: str = ""
    columns: str = ""  # as in `Example`


def encode_example(example: Example, renderer: Renderer, plan: TrainingPlan, limit: int) -> tuple[list[Encoded], int]:
    """The sequences that the phase trains on, and how many answers are left out because they need more tokens."""
    chat = renderer.uses_chat(plan.chat_template, example.multiple_choice)
    if plan.method == "grpo":
        whole = encode_prompt(example, renderer, chat)
    elif example.multiple_choice:
        context, option = (message["content"] for message in example.messages)
        whole = Encoded(**vars(choice_row(renderer, context, option, chat, example.turns)))
    else:
        rows, too_long = conversation_rows(
            renderer, example.messages, chat, plan.lora_rank > 0, limit, example.given_turns
        )
        return [Encoded(row.tokens, row.learn) for row in rows], too_long
    return ([whole], 0) if len(whole.tokens) <= limit else ([], 1)


def encode_prompt(example: Example, renderer: Renderer, chat: bool) -> Encoded:
    turns = as_turns(example.messages)
    prompt = renderer.generation_prompt(as_plain_text(turns), chat, example.turns or turns, example.stop)
    row = Encoded(prompt.tokens, [False] * len(prompt.tokens), example.reference, prompt.response_format)
    name = fingerprint(prompt.tokens, example.reference, example.columns)
    return replace(row, problem_id=name, question=example.statement, columns=example.columns)
