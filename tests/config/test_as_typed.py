"""Paths and texts work as they are typed, and the commands that we print work as they are pasted."""

import os
import subprocess
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st

from tf_train.config.arguments import argument
from tf_train.config.compose import compose_config
from tf_train.config.overrides import read_override
from tf_train.config.per_task import settings_for
from tf_train.terminal import printable

NAMES = [
    *("é", "実験\u30001", "my run", "a (1)", "data[2]", "[old] x", "[a]", "{a}", "lr=1e-5", "lr=1e-5,bs=8", "a, b"),
    *("l'été", "'s-Bosch", 'a"b', "a&b;c", "50%#1!", "a)", "x[1", "1e-5", "007", "true", "range(1,3)", "10:30", "a~b"),
]


def config_of(*arguments):
    return compose_config(arguments).config


def through_a_shell(words):
    listed = subprocess.run(["bash", "-c", f"printf '%s\\0' {printable(words)}"], capture_output=True, check=True)
    return os.fsdecode(listed.stdout).split("\0")[:-1]


@pytest.mark.parametrize("name", NAMES)
def test_a_path_is_taken_as_typed(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (config_of(f"out={name}").out, config_of(f"out=runs/{name}").out) == (name, f"runs/{name}")
    Path(name).mkdir()
    Path(file := f"{name}/t.jsonl").touch()
    config = config_of(f"tasks=[gsm8k,{file}, {name}]", f"checkpoints={name}", f"compare={name}", f"source={name}/*")
    assert config.tasks == ["gsm8k", file, name]
    assert (config.checkpoints, config.compare, config.source) == (name, [name], f"{name}/*")
    assert config_of(f"checkpoints={{10:{file},20:{name}}}").checkpoints == {10: file, 20: name}


@pytest.mark.parametrize("name", [each for each in NAMES if ":" not in each])
def test_a_path_in_a_mixture_is_taken_as_typed(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).mkdir()
    Path(file := f"{name}/t.jsonl").touch()
    assert config_of(f"train.data={{{file}:3,gsm8k:1}}").train.data == {file: 3, "gsm8k": 1}


@pytest.mark.parametrize(
    "text",
    ["Réponds, s'il te plaît (vite).", r"Put it in \boxed{}.", '{"a": 1}', "[INST] x=1", "What is 1,000?"],
)
def test_a_text_is_taken_as_typed(text):
    config = config_of(f"eval.system_prompt={text}", f"description={text}", f"eval.per_task.a.system_prompt={text}")
    assert (config.eval.system_prompt, config.description) == (text, text)
    assert settings_for(config.eval, "a").system_prompt == text


@pytest.mark.parametrize("name", ["données", "my task", "v1.2", "set[1]", "n=5", "2024"])
def test_a_key_may_hold_any_task_name(name):
    config = config_of(f"eval.per_task.{name}.max_tokens=7", f"eval.per_task.{name}.template_args.mode=é")
    assert config.eval.per_task == {name: {"max_tokens": 7, "template_args": {"mode": "é"}}}


def test_a_runs_name_may_hold_dots():
    assert config_of("report.names.lr_0.5=Taux réduit").report.names == {"lr_0.5": "Taux réduit"}


@pytest.mark.parametrize(
    "text",
    [
        *("out='a (b), c'", r"out=a\,b\ c", "out=null", "out=", r'description="say \"hi\""', "out=${model}/x"),
        *("tasks=[]", "tasks=[ a , 'b,c', \"d]\" ]", r"tasks=[a\,b,c]", "eval.steps=[1,2]", "train.lr=1e-5"),
        *("train.data={a.jsonl:9,org/b:0.5}", "checkpoints={10:org/a@b,20:'c:d'}", "tasks=[${oc.env:A,b},c]"),
        *("phases.a={method:blend,weights:[0.1,0.2],verl:{sft:{x:{y:true}}}}", "eval.stop=[',',' ']", "variants={}"),
        "train.verl.sft.x=[[1,a],{b:null},int(2.5)]",
    ],
)
def test_hydras_grammar_keeps_its_meaning(text):
    assert read_override(text)[1] == OverridesParser.create().parse_overrides([text])[0].value()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*NAMES, *" ,'\"\\`$[]{}:\t\n\xa0", "${x}", "null"]), min_size=1, max_size=4).map("".join)
)
def test_a_printed_argument_reads_back_through_a_shell(text):
    words = [argument("description", text), argument("compare", [text, "b"]), argument("checkpoints", {1: text})]
    config = config_of(*through_a_shell(" ".join(words)))
    assert (config.description, config.compare, config.checkpoints) == (text, [text, "b"], {1: text})
    assert "`" not in "".join(words)
