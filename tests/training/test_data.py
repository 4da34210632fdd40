from collections import Counter
from dataclasses import replace

import pandas as pd
import pytest
from tiny import TEMPLATE, make_model, sums, write_rows

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.config.compose import compose_config
from tf_train.config.schema import Eval
from tf_train.errors import UserError
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.supervised import conversation_rows
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.measurements import prepare_task
from tf_train.training.data.encoding import encode_example, encode_prompt
from tf_train.training.data.example import Example
from tf_train.training.data.examples import load_examples, random_subset
from tf_train.training.data.phase_data import PhaseData
from tf_train.training.data.schedule import Schedule, ScheduledRows
from tf_train.training.plan import plan_phases


def turns(*texts):
    return Example(tuple({"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)))


def encode_conversation(example, renderer, chat):
    (row,), _ = conversation_rows(renderer, example.messages, chat)
    return row


def texts(encoded, renderer):
    """All of a row, and the part that the loss falls on."""
    learned = [token for token, learn in zip(encoded.tokens, encoded.learn, strict=True) if learn]
    return renderer.tokenizer.decode(encoded.tokens), renderer.tokenizer.decode(learned)


def test_the_loss_is_on_the_responses_only(renderer):
    assert texts(encode_conversation(turns("a", "b", "c", "d"), renderer, chat=True), renderer) == (
        "<s><user>a<end>\n<assistant>b<end>\n<user>c<end>\n<assistant>d<end>",
        "b<end>d<end>",
    )
    assert texts(encode_conversation(turns("a", "b"), renderer, chat=False), renderer) == ("<s>a b</s>", " b</s>")


def test_a_template_that_opens_the_thought_does_not_lose_it(tmp_path):
    template = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]").replace("t>{% e", "t><think>{% e")
    renderer = Renderer(make_model(tmp_path, template=template))
    assert texts(encode_conversation(turns("a", "<think>hm</think>b"), renderer, chat=True), renderer) == (
        "<s><user>a<end>\n<assistant><think>hm</think>b<end>",
        "hm</think>b<end>",
    )


def test_a_turns_end_stops_generation_though_it_is_not_the_eos(renderer):
    assert renderer.tokenizer.convert_ids_to_tokens(list(renderer.stop_tokens(chat=True))) == ["</s>", "<end>"]


def test_a_template_does_not_see_todays_date(tmp_path):
    assert Renderer(make_model(tmp_path, template="{{ strftime_now('%Y') }}")).prompt_text("q", chat=True) == "2025"


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("named", [True, False])
def test_training_rollout_and_evaluation_see_the_same_tokens(plan, renderer, model, tmp_path, chat, named):
    for split in ("train", "test"):
        path = write_rows(tmp_path / f"gsm8k/{split}.jsonl", [{"question": "1+1?", "answer": "<<1+1=2>>2\n#### 2"}])
    source, data_dir = "gsm8k" if named else str(path), str(tmp_path)
    (task,) = load_tasks([source], data_dir, Eval())
    prepared = prepare_task(task, Eval(chat_template=chat), 0, renderer, "transformers", "float32")
    base = Checkpoint(0, "base", "base", "base", model, "")
    (prompt,) = prepared.requests(base, [(task.problems[0], 0)])
    (sft,), _ = encode_example(
        load_examples(source, "sft", data_dir)[0], renderer, replace(plan, chat_template=chat), 9999
    )
    rollout = encode_prompt(load_examples(source, "grpo", data_dir)[0], renderer, chat)
    # lm-eval's prompt for GSM8K, and the template of `tiny`, written out.
    asked = "Q: 1+1?\nA: Let's think step by step." if named else "1+1?"
    text = f"<s><user>{asked}<end>\n<assistant>" if chat else f"<s>{asked}"
    assert renderer.tokenizer.decode(prompt.tokens) == text
    assert prompt.tokens == rollout.tokens == sft.tokens[: sft.learn.index(True)]
    assert rollout.response_format.stop_texts == prepared.decoding.stop_texts
    assert prompt.tokens.count(renderer.tokenizer.bos_token_id) == 1


@pytest.mark.parametrize(
    "row",
    [
        {"problem": "a", "answer": "b"},
        {"Prompt": "a", "Response": "b"},
        {"messages": [{"role": "User", "content": "a"}, {"role": "assistant", "content": "b"}]},
    ],
)
def test_the_forms_of_an_sft_file(tmp_path, row):
    assert list(load_examples(str(write_rows(tmp_path / "t.jsonl", [row])), "sft", None)) == [turns("a", "b")]


def test_a_hub_id_is_read_from_data_dir(tmp_path):
    write_rows(tmp_path / "name/dev.jsonl", sums([(1, 2)]))
    assert list(load_examples("org/name::dev", "sft", str(tmp_path))) == [turns("1+2=", "3")]


@pytest.mark.parametrize(
    ("method", "row", "said"),
    [
        ("grpo", {"prompt": "a", "response": "b"}, "GRPO needs the columns 'problem'"),
        ("sft", {"text": "a"}, "or 'messages'. It has: text"),
        ("sft", {"messages": [{"role": "user", "content": "a"}]}, "end with the assistant's response"),
        ("sft", {"messages": [{"speaker": "human", "says": "a"}]}, "needs a 'role' and a text 'content'"),
    ],
)
def test_rows_that_cannot_train(tmp_path, method, row, said):
    with pytest.raises(UserError, match=said):
        load_examples(str(write_rows(tmp_path / "t.jsonl", [row])), method, None)


def test_the_named_data_sets(real_data):
    def first(name, method):
        example = load_examples(name, method, str(real_data))[0]
        return example.messages[-1]["content"], example.reference

    assert first("gsm8k", "sft")[0].endswith("48+24 = 72 clips altogether in April and May.\nThe answer is 72.")
    assert first("gsm8k", "grpo")[1] == "72"
    assert first("deepscaler", "sft")[0] == "Final Answer: \\boxed{6}"
    assert first("deepscaler", "grpo")[1] == "6"
    for name in ("arc_easy", "arc_challenge"):
        prompt, letter = first(name, "grpo")
        assert f"\n{letter}. {first(name, 'sft')[0]}\n" in prompt


@pytest.fixture
def plan():
    return plan_phases(compose_config(["study=sft", "train.data=x", "train.steps=5", "train.batch_size=4"])[0])[0]


@pytest.fixture
def scheduled(renderer, tmp_path, capsys):
    def schedule(plan, examples):
        Schedule.of(PhaseData(plan, examples if isinstance(examples, dict) else {"x": examples}, None), renderer).write(
            tmp_path
        )
        rows = ScheduledRows(tmp_path)
        return [texts(rows[n], renderer)[1] for n in range(len(rows))], capsys.readouterr().err.splitlines()

    return schedule


def test_every_batch_has_the_mixture(plan, scheduled):
    mixed = replace(plan, data={"new": 0.75, "old": 0.25})
    order, _ = scheduled(mixed, {"new": [turns("q", "n")], "old": [turns("q", "o")] * 50})
    assert [order[start : start + 4].count("o<end>") for start in range(0, 20, 4)] == [1] * 5


def test_max_rows_takes_the_same_random_rows_in_every_phase(tmp_path):
    path = str(write_rows(tmp_path / "t.jsonl", sums((n, 0) for n in range(50))))
    chosen = [
        [row.statement for row in load_examples(path, m, None, random_subset(5, seed))]
        for m, seed in [("sft", 0), ("grpo", 0), ("sft", 1)]
    ]
    assert len(set(chosen[0])) == 5
    assert chosen[0] == chosen[1] != chosen[2]


def test_each_epoch_has_every_row_once_in_an_order_that_the_seed_decides(plan, scheduled):
    examples = [turns("q", str(n)) for n in range(10)]
    order, _ = scheduled(plan, examples)
    assert Counter(order[:10]) == Counter(order[10:]) == {f"{n}<end>": 1 for n in range(10)}
    assert order[:10] != order[10:]
    assert order == scheduled(plan, examples)[0]
    assert order != scheduled(replace(plan, seed=1), examples)[0]


def test_a_long_row_is_whole_by_default(plan, tmp_path):
    renderer = Renderer(make_model(tmp_path / "model", max_position_embeddings=4096))
    examples = [turns("q", "x" * 3000), turns("q", "y" * 5000)]
    Schedule.of(PhaseData(plan, {"x": examples}, None), renderer).write(tmp_path)
    rows = ScheduledRows(tmp_path)
    assert {texts(rows[n], renderer)[1] for n in range(len(rows))} == {"x" * 3000 + "<end>"}


def test_memory_is_planned_for_the_longest_row(plan):
    examples = {"x": [turns("q", "a"), turns("q", "word " * 20_000)]}
    assert 20_000 < PhaseData(plan, examples, None).expected_longest < 40_000
    assert PhaseData(replace(plan, max_tokens=100), examples, None).expected_longest == 100


def test_a_phase_that_has_begun_keeps_its_limit(plan):
    config = compose_config(["study=sft", "train.data=x"])[0]
    assert plan_phases(config, started=[replace(plan.record(), max_tokens=2048)])[0].max_tokens == 2048


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_what_the_data_marks_as_not_to_learn(plan, scheduled, tmp_path, suffix):
    def chat(*flags):
        answers = ({"role": "assistant", "content": text, **flag} for text, flag in flags)
        return {"messages": [turn for answer in answers for turn in ({"role": "user", "content": "q"}, answer)]}

    chats = [chat(("bad", {"weight": 0}), ("a", {"weight": 1})), chat(("b", {}), ("bad", {"loss": False}))]
    chats += [chat(("bad", {"weight": 0.0})), chat(("bad", {})) | {"label": False}]
    rated = [{"prompt": "q", "completion": text, "label": text != "bad"} for text in ("bad", "c")]
    examples = []
    for rows in (chats, rated):
        table, path = pd.DataFrame(rows), tmp_path / f"rows.{suffix}"
        write_rows(path, rows) if suffix == "jsonl" else getattr(table, f"to_{suffix}")(path)
        examples += load_examples(str(path), "sft", None)
    assert set(scheduled(plan, examples)[0]) == {"a<end>", "b<end>", "c<end>"}
    assert len(examples) == 3


def test_an_answer_that_does_not_fit_is_left_out_whole(plan, scheduled):
    examples = [turns("q", "short"), turns("q", "x" * 50), turns("q", "first", "q" * 50, "never")]
    order, warnings = scheduled(replace(plan, max_tokens=16), examples)
    assert set(order) == {"short<end>", "first<end>"}
    assert [warning[:19] for warning in warnings] == ["warning: 1 of the 3"] * 2
    with pytest.raises(UserError, match=r"no row is usable.*train.max_tokens"):
        scheduled(replace(plan, max_tokens=3), examples)
