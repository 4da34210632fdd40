"""SFT, GRPO, evaluation and sampling against each other, and against the tokenizer's own chat template."""

import asyncio
import json
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import TEMPLATE, make_model, make_run, write_rows
from transformers import AutoTokenizer

from tf_train import TemporalSampler
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.config.compose import compose_config
from tf_train.config.schema import Eval
from tf_train.engines.hf.engine import TransformersEngine
from tf_train.engines.hf.token_sampling import Draft
from tf_train.errors import UserError
from tf_train.grading.user_function import UserFunction
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.supervised import conversation_rows
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.competitions import MATH_STOP
from tf_train.tasks.measurements import prepare_task
from tf_train.training.data.phase_data import PhaseData
from tf_train.training.data.schedule import Schedule, ScheduledRows
from tf_train.training.data.study_data import StudyData
from tf_train.training.plan import plan_phases
from tf_train.training.reward import RolloutReward
from tf_train.training.trainers.verl_datasets import GrpoDataset

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPLATES = {
    "chatml": CHATML,
    "llama3": TEMPLATE.replace("m.content", "m.content | trim"),
    "default_system": "{% if messages[0].role != 'system' %}<|im_start|>system\nHelp.<|im_end|>\n{% endif %}" + CHATML,
    # As DeepSeek-R1's: no finished turn keeps its thought.
    "opens_think": CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
        "assistant\n{%", "assistant\n<think>\n{%"
    ),
    # As Qwen3's: only the last does.
    "rewrites_turns": CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]"),
    # As Phi-3's: a finished conversation has one more token.
    "closes_the_text": TEMPLATE.replace("{% endif %}", "{% else %}</s>{% endif %}"),
    "none": None,
}
BASE = Checkpoint(0, "base", "base", "base", Path(), "")
RECORDER = """
import json, pathlib

def score(response):
    pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(response))
    return 0
"""

texts = st.text("ab1 \n", min_size=1, max_size=6).filter(str.strip)
answers = texts | texts.map("<think>hm</think>{}".format)
PIECES = ["<think>", "</think>", "Problem:", "\\boxed{21}", "\\boxed{3}", "so", " ", "\n", "<user>"]


@st.composite
def conversations(draw):
    turns = [("system", draw(texts))] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(0, 2))):
        turns += [("user", draw(texts)), ("assistant", draw(answers))]
    return [{"role": role, "content": text} for role, text in [*turns, ("user", draw(texts))]]


@dataclass
class Family:
    name: str
    folder: Path

    def __post_init__(self):
        model = make_model(self.folder / "model", template=TEMPLATES[self.name])
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.end = "<end>"
        if "<|im_end|>" in (TEMPLATES[self.name] or ""):  # like Qwen's, it has no BOS
            self.tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"], special_tokens=True)
            self.tokenizer.save_pretrained(model)
            saved = json.loads((model / "tokenizer.json").read_text())
            make_model(model, template=TEMPLATES[self.name], vocab_size=len(self.tokenizer))
            (model / "tokenizer.json").write_text(json.dumps(saved | {"post_processor": None}))
            self.tokenizer, self.end = AutoTokenizer.from_pretrained(model), "<|im_end|>"
        self.renderer, self.run = Renderer(model), make_run(self.folder / "run", model, steps=[1])
        keys = ["study=sft", "train.data=x", "train.steps=1", "train.batch_size=1", "train.max_tokens=500"]
        (self._plan,) = plan_phases(compose_config(keys)[0])
        (self.folder / "recorder.py").write_text(RECORDER)
        self.writer = f"{self.folder}/recorder.py:score"

    def __repr__(self):
        return self.name

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def expected_prompt(self, messages, chat):
        if chat:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        return self.tokenizer.encode("\n\n".join(message["content"] for message in messages))

    def schedule(self, row, method, chat, stop=(), **more):
        path = str(write_rows(self.folder / "train.jsonl", [row]))
        plan = replace(self._plan, method=method, data={path: 1.0}, chat_template=chat, **more)
        examples = [replace(example, stop=stop) for example in StudyData(None).examples(path, plan)]
        data = PhaseData(plan, {path: examples}, None)
        Schedule.of(data, self.renderer).write(self.folder)
        return ScheduledRows(self.folder)[-1] if method == "sft" else GrpoDataset(str(self.folder))[0]

    def prepared(self, row, chat, stop=()):
        own = Eval(chat_template=chat, stop=list(stop), max_tokens=512)  # a rollout always has a set limit
        (task,) = load_tasks([str(write_rows(self.folder / "test.jsonl", [row]))], None, own)
        return prepare_task(task, own, 0, self.renderer, "transformers", "float32"), [(task.problems[0], 0)]

    def evaluate(self, row, chat, tokens, stop=()):
        """The graded outcome of a model that writes `tokens`, for as long as the engine lets it."""
        prepared, slots = self.prepared(row, chat, stop)
        draft = Draft(prepared.requests(BASE, slots)[0], self.renderer.tokenizer, prepared.decoding)
        for token in tokens:
            if not draft.ended:
                draft.add(token, -1.0)
        (outcome,) = prepared.responses(BASE, slots, [draft.finish()])
        return prepared.grader.grade(outcome, slots[0][0])

    def reward(self, row, chat, tokens, stop=(), function=None):
        reward = RolloutReward(self.tokenizer, self.renderer.stop_tokens(chat), function)
        return asyncio.run(reward.parts(self.schedule(row, "grpo", chat, stop), tokens))["score"]


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return {name: Family(name, tmp_path_factory.mktemp(name)) for name in TEMPLATES}


@pytest.fixture(
    scope="module",
    params=[*((name, True) for name in TEMPLATES if name != "none"), ("none", False), ("chatml", False)],
    ids=str,
)
def case(request, families):
    name, chat = request.param
    return families[name], chat


@pytest.fixture(scope="module")
def sampled_prompt(case):
    """What `TemporalSampler` hands its engine. Probes have negative keys."""
    family, chat = case
    family.run.save_settings({"eval": {"chat_template": chat}})
    jobs, submit = [], TransformersEngine.submit
    with pytest.MonkeyPatch.context() as patch, TemporalSampler(family.run.path, k=1, max_tokens=1) as sampler:
        patch.setattr(TransformersEngine, "submit", lambda engine, job: jobs.append(job) or submit(engine, job))
        yield lambda messages: sampler.sample(messages) and [j for j in jobs if j.key >= 0][-1].requests[0].tokens


def learned(row):
    return [token for token, learn in zip(row.tokens, row.learn, strict=True) if learn]


@settings(max_examples=20)
@given(messages=conversations())
def test_all_four_give_the_templates_own_prompt(case, sampled_prompt, messages):
    family, chat = case
    row, expected = {"messages": messages, "answer": "21"}, family.expected_prompt(messages, chat)
    prepared, slots = family.prepared(row, chat)
    assert prepared.requests(BASE, slots)[0].tokens == expected
    assert sampled_prompt(messages) == expected
    assert family.schedule(row, "grpo", chat)["raw_prompt"]["tokens"] == expected
    unanswered = family.schedule({"messages": messages}, "grpo", chat, reward=family.writer)
    assert unanswered["raw_prompt"]["tokens"] == expected

    finished = {"messages": [*messages, {"role": "assistant", "content": "21"}]}
    for form in (row, finished, {"messages": messages, "response": "21"}):
        for rank in (0, 4):
            sft = family.schedule(form, "sft", chat, lora_rank=rank)
            assert sft.tokens[: len(expected)] == expected
            assert sft.learn[len(expected) - 1 :] == [False] + [True] * (len(sft.tokens) - len(expected))
    outcome = family.evaluate(row, chat, sft.tokens[len(expected) :])
    assert (outcome["correct"], outcome["cut_off"]) == (True, False), "a model that has learned the row is right"


@settings(max_examples=20)
@given(messages=conversations(), answer=answers, rank=st.sampled_from([0, 4]))
def test_sft_learns_each_answer_once(case, messages, answer, rank):
    family, chat = case
    messages, expected = [*messages, {"role": "assistant", "content": answer}], ""
    for asked, text in ((a["content"], b["content"]) for a, b in pairwise(messages) if b["role"] == "assistant"):
        if not chat:
            text = text if asked[-1].isspace() else f" {text}"
        elif family.name == "opens_think":
            text = text.removeprefix("<think>") if "<think>" in text else f"\n</think>\n\n{text}"
        # The tiny base models stop at </s> alone.
        expected += (text.strip() if family.name == "llama3" else text) + (family.end if chat and not rank else "</s>")
    family.schedule({"messages": messages}, "sft", chat, lora_rank=rank)
    rows = ScheduledRows(family.folder)
    assert [token for n in range(len(rows)) for token in learned(rows[n])] == family.encode(expected)


@settings(max_examples=10)
@given(messages=conversations())
def test_multiple_choice_keeps_its_turns(case, messages):
    family, chat = case
    row = {"messages": messages, "choices": ["x", "yy"], "answer": "B"}
    prepared, slots = family.prepared(row, chat)
    scored, sft = prepared.requests(BASE, slots)[1], family.schedule(row, "sft", chat)
    assert (sft.tokens, learned(sft)) == (scored.context + scored.tokens, scored.tokens)

    request = "\nA. x\nB. yy\nGive the letter of the right choice.\nAnswer:"
    first = len(messages) - 1 if chat else 0
    asked = [dict(message) for message in messages]
    asked[first]["content"] = f"Question: {asked[first]['content']}"
    asked[-1]["content"] += request
    assert family.schedule(row, "grpo", chat)["raw_prompt"]["tokens"] == family.expected_prompt(asked, chat)


@settings(max_examples=40)
@given(pieces=st.lists(st.sampled_from(PIECES), min_size=1, max_size=7), ends=st.booleans())
def test_a_rollout_is_rewarded_as_evaluation_grades_it(case, pieces, ends):
    family, chat = case
    row = {"question": "20+1", "answer": "21"}
    tokens = family.encode("".join(pieces) + (family.end if chat else "</s>") * ends)
    outcome = family.evaluate(row, chat, tokens, MATH_STOP)
    assert family.reward(row, chat, tokens, MATH_STOP) == outcome["correct"]
    family.reward(row, chat, tokens, MATH_STOP, UserFunction(family.writer, "."))
    assert json.loads((family.folder / "seen.json").read_text()) == outcome["response"]


@pytest.mark.parametrize(
    ("name", "response", "right"),
    [
        ("opens_think", "Restate the Problem: add one to twenty.</think>\\boxed{21}", True),
        ("opens_think", "so \\boxed{21}", False),
        ("opens_think", "hm</think>\\boxed{21} Problem: \\boxed{3}", True),
        ("opens_think", "hm</think>Problem: \\boxed{21}", False),
        ("rewrites_turns", "<think>The Problem: hm</think>\\boxed{21}", True),
        ("rewrites_turns", "<think>\\boxed{21}", False),
        ("chatml", "\\boxed{21} Problem: \\boxed{3}", True),
        ("chatml", "Problem: \\boxed{21}", False),
    ],
)
def test_stop_texts_apply_only_after_the_thought(families, name, response, right):
    family, row = families[name], {"question": "20+1", "answer": "21"}
    tokens = family.encode(response + family.end)
    assert family.reward(row, True, tokens, MATH_STOP) == right
    assert family.evaluate(row, True, tokens, MATH_STOP)["correct"] == right


def test_an_answer_that_spells_the_end_of_turn_is_learned_whole(families):
    family = families["chatml"]
    row = family.schedule({"prompt": "q", "response": "a<|im_end|>b"}, "sft", True)
    assert learned(row) == family.encode("a<|im_end|>b<|im_end|>")


def test_a_row_of_a_real_tokenizer(real_model):
    renderer = Renderer(Path(snapshot_download(real_model, local_files_only=True, allow_patterns="*.json")))
    said = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello there."), ("user", "2+2?")]
    messages = [{"role": role, "content": text} for role, text in [*said, ("assistant", "It is 4.")]]
    (row,), _ = conversation_rows(renderer, messages, True)
    assert row.tokens == renderer.tokenizer.apply_chat_template(messages)["input_ids"][: len(row.tokens)]
    assert renderer.tokenizer.decode(learned(row)) == "Hello there.<|im_end|>It is 4.<|im_end|>"


def test_a_damaged_generation_config_is_named(tmp_path):
    model = make_model(tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": ')
    with pytest.raises(UserError, match=r"generation_config\.json is not valid JSON"):
        Renderer(model).stop_tokens(chat=False)
