"""A member of `abilities`, put to a model as its chat template and its context allow."""

import json
from dataclasses import replace
from functools import cached_property

from tf_train.config.per_task import settings_for
from tf_train.config.schema import Eval
from tf_train.data.conversations import TOOLS, Message, as_messages, as_turns
from tf_train.errors import UserError
from tf_train.prompting.renderer import Renderer
from tf_train.tasks.abilities.members import FIRST_PROBLEMS, MEMBERS
from tf_train.tasks.abilities.writing import GAP, LONG_TEXT, long_text, side_of
from tf_train.tasks.measurements.generation import GeneratedAnswer
from tf_train.tasks.measurements.prepared_task import ProblemTokens
from tf_train.tasks.problem import Problem, Task

LONGEST_TEXT = 8192  # tokens, or half of the model's context if that is less
_SAMPLE_SENTENCES = 100
_TOOLS_IN_WORDS = """\
You can call the following tools:
<tools>{tools}</tools>

If a tool is needed, reply with nothing but the call, in exactly this format:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument1": "value1", "argument2": "value2"}}}}]</tool_call>
If no tool is needed, or you already have its result, answer in plain words."""


class Ability(GeneratedAnswer):
    thinks = False
    thought_tokens = 2048  # the questions are easy

    def __init__(self, task: Task, settings: Eval, seed: int, renderer: Renderer, engine: str, dtype: str) -> None:
        super().__init__(task, settings, seed, renderer, engine, dtype)
        self._is_limit_open = self._own.max_tokens is None  # some models think even when that is switched off
        self._features = renderer.features  # of step 0, so that a checkpoint whose template has lost one fails
        askable = [each for each in task.problems if self._can_ask(side_of(each.id))]
        self.problems = self.all_problems = {each.id: each for each in askable[: self._own.limit]}
        self.not_checked = self._why_not_checked()
        if self.not_checked:
            self.problems = self.all_problems = {}

    @classmethod
    def applies_to(cls, task: Task) -> bool:
        return task.name in MEMBERS

    @property
    def first_problems(self) -> dict[str, Problem]:
        return dict(list(self.all_problems.items())[:FIRST_PROBLEMS])

    def _settings(self, task: Task, settings: Eval) -> Eval:
        """What a command sets for all tasks is meant for answers, and would change what these problems measure."""
        shared = replace(settings, max_tokens=None, samples=1, temperature=None, top_p=None, top_k=None, stop=None)
        return settings_for(shared, task.name)

    def _can_ask(self, side: str) -> bool:
        has = self._features
        if side == "result":
            return not has.tools or (has.tool_calls and has.tool_results)
        return side != "off" or has.thinking_off is not None

    def _why_not_checked(self) -> str:
        has = self._features
        if not self._chat:
            return "no chat template is used"
        if self.name == "abilities_thinking" and not (has.thinking and has.thinking_on is not None):
            return "the chat template has no thinking mode"
        if self.name == "abilities_system" and not has.system:
            return "the chat template has no system prompt"
        try:
            if any(self.tokens(each).truncated for each in self.first_problems.values()):
                return f"its prompts do not fit the model's context of {self.protocol.context_length:,} tokens"
        except UserError as error:
            return str(error).rstrip(".")
        return ""

    def _tokenise(self, problem: Problem) -> ProblemTokens:
        messages, side, has = list(as_messages(problem.turns)), side_of(problem.id), self._features
        arguments = {**self._own.template_args, **((has.thinking_on if side == "on" else has.thinking_off) or {})}
        # A prompt without thinking ends in the mark of a plain answer, as in gpt-oss, and no call can follow that.
        must_choose = bool(has.marks.lead.strip()) and (TOOLS in messages[0] or side == "off")
        renderer = self._renderer.styled(self._own.system_prompt, arguments, thinking=side == "on" or must_choose)
        if text := messages[0].pop(LONG_TEXT, None):
            written = long_text(text["facts"], round(text["length"] * self._most_sentences))
            messages[0]["content"] = messages[0]["content"].replace(GAP, written)
        if TOOLS in messages[0] and not self._features.tools:
            messages = _with_tools_in_words(messages, self._features.system)
        try:
            return self._tokenise_with(renderer, replace(problem, turns=as_turns(messages)))
        except UserError:
            if not self._step_0:
                raise
        # A checkpoint's own template refuses what the base's takes. That loses this problem, and not the whole step.
        last = next(each["content"] for each in reversed(messages) if each["role"] == "user")
        return self._tokenise_with(renderer, replace(problem, turns=(("user", last),)))

    @cached_property
    def _most_sentences(self) -> float:
        sample = (self._step_0 or self)._renderer.encode_more(long_text([], _SAMPLE_SENTENCES))
        return min(LONGEST_TEXT, self.protocol.context_length // 2) * _SAMPLE_SENTENCES / len(sample)

    def longest(self) -> int:
        return super().longest() if self.all_problems else 0


def _with_tools_in_words(messages: list[Message], has_system_turn: bool) -> list[Message]:
    """For a template with no place for tools. Some such models, like SmolLM2, were taught to call them this way."""
    described = _TOOLS_IN_WORDS.format(tools=json.dumps(messages[0][TOOLS]))
    first, *rest = map(_in_words, messages)
    if has_system_turn:
        return [{"role": "system", "content": described}, first, *rest]
    return [first | {"content": f"{described}\n\n{first['content']}"}, *rest]


def _in_words(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"The tool returned {message['content']}. Now answer my question in words."}
    if calls := [call["function"] for call in message.get("tool_calls", ())]:
        return {"role": "assistant", "content": f"<tool_call>{json.dumps(calls)}</tool_call>"}
    return {"role": message["role"], "content": message["content"]}
