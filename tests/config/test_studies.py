import re

import pytest
from commands import tf_train

from tf_train.config.compose import compose_config
from tf_train.pipeline.prepared_study import settle_study_command
from tf_train.pipeline.study_runs import study_runs
from tf_train.run_folder.folder import RunFolder
from tf_train.training.origin import Origin
from tf_train.training.plan import plan_phases

STUDY = """\
train: {steps: 10, save_every: 4, lr: 1e-5, data: gsm8k}
phases:
  math: {method: sft}
  mix: {method: blend, toward: 4, weights: [0.5]}
  recovery:
    method: grpo
    steps: 3
    data: {arc_easy: 3, gsm8k: 1}
    verl: {grpo: {algorithm: {gamma: 0.5}}}
"""


@pytest.fixture
def study(tmp_path):
    def saved(text):
        (tmp_path / "study.yaml").write_text(text, encoding="utf-8", newline="")
        return f"study={tmp_path / 'study.yaml'}"

    return saved


def plans(*keys):
    return plan_phases(compose_config(keys)[0])


def test_steps_count_on_and_phases_override_the_defaults(study):
    math, mix, recovery = plans(study(STUDY), "train.batch_size=8", "phases.recovery.lr=0.5")
    assert [plan.saved_steps for plan in (math, mix, recovery)] == [[4, 8, 10], [11], [14]]
    assert (mix.parent, mix.toward) == (10, 4)
    assert recovery.parent == recovery.parent_of(14) == recovery.kl_reference == 10, "a blend is never trained on"
    assert (math.lr, recovery.lr, recovery.batch_size) == (1e-5, 0.5, 8)
    assert (recovery.data, recovery.verl) == ({"arc_easy": 0.75, "gsm8k": 0.25}, {"algorithm.gamma": 0.5})
    assert plans(study(STUDY), "train.lora_rank=4")[2].kl_reference == 0


def test_phases_as_a_list_in_a_file_from_windows(study):
    listed = "\ufeffphases:\r\n- name: a\r\n  method: sft\r\n  data: gsm8k\r\n- {name: b, method: blend}\r\n"
    assert plans(study(listed)) == plans(study("phases: {a: {method: sft, data: gsm8k}, b: {method: blend}}"))


def test_the_command_line_adds_removes_and_replaces(study):
    changed = plans(study(STUDY), "~phases.mix", "phases.recovery.data={a/b:1}", "phases.more={method:sft,steps:2}")
    assert [(plan.name, plan.end) for plan in changed] == [("math", 10), ("recovery", 13), ("more", 15)]
    assert changed[1].data == plans(study(STUDY), "phases.recovery={data:{a/b:1}}")[2].data == {"a/b": 1}


def test_in_a_branch_toward_means_the_studys_own_phase(study):
    origin = Origin("r", 4, "w", [4], {"math": 4}, [], {}, 0, 0)
    text = "train: {data: x, steps: 2}\n"
    text += "phases: {math: {method: sft}, more: {method: sft}, mix: {method: blend, toward: math}}"
    math, _, blend = plan_phases(compose_config([study(text)])[0], origin)
    assert (math.name, math.parent, blend.toward) == ("math_2", 4, 6)


def test_a_file_can_build_on_a_shipped_study(study):
    extended = plans(study("defaults: [three_phase]\ntrain: {steps: 5}\nphases: {mix: {method: blend, toward: base}}"))
    assert [(plan.name, plan.end) for plan in extended] == [("math", 5), ("recovery", 10), ("mix", 13)]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "must hold keys and values"),
        ("phases: [", "is not valid YAML"),
        ("seed: 1\nseed: 2", "duplicate key seed"),
        ("seed: ${nothing}", "nothing"),
        ("a: &a [*a]", "expands to more than"),
        ("seed: 1", "has no phases"),
        ("tasks: [[a]]", "tasks= takes a flat list"),
        ("report: {tasks: [{a: 1}]}", "report.tasks= takes a flat list"),
        ("train: {steps: 2, epochs: 1}", "both train.steps and train.epochs"),
        ("defaults: [three_phase]\ntrain: {data: deepscaler}", "train.data has no effect"),
        ("trian: {steps: 1}", "unknown key trian.steps. Did you mean train.steps?"),
        ("phases: {a: {method: sft, stpes: 1}}", "Did you mean phases.a.steps?"),
        ("phases: {a: {method: sft, steps: many}}", "steps"),
        ("phases: {a: {method: sft, steps: 0}}", "phases.a.steps=0"),
        ("phases: {a: {method: dpo}}", "must be one of sft, grpo, blend"),
        ("phases: {a: null}", "phases.a"),
        ("phases: {base: {method: sft}}", "is not 'base'"),
        ("phases: [{method: sft}]", "phase 1 has no name"),
        ("phases: [{name: a}, {name: a}]", "two phases are named a"),
        ("phases: {a: {method: sft, lora_rank: 4}}", "all phases train one adapter"),
        ("phases: {a: {method: sft, reward: x.y}}", "no meaning when the method is sft"),
        ("phases: {a: {method: sft, verl: {sft: {optim: {lr: 1}}}}}", "phases.a.verl.sft.optim.lr is set by tf-train"),
        ("phases: {a: {method: sft, data: {gsm8k: -1}}}", "must be a number above 0"),
        ("phases: {a: {method: blend}}", "has nothing to blend"),
        ("phases: {a: {method: sft, data: gsm8k}, b: {method: blend, toward: 7}}", "phases.b.toward=7"),
        ("phases: {a: {method: sft, data: gsm8k}, b: {method: blend, weights: [2]}}", "between 0 and 1"),
        ("phases: {a: {method: sft}}\ncontrol: [b]", "has no phase b"),
    ],
)
def test_a_bad_study_file_is_named(refused, study, tmp_path, text, said):
    assert said in refused("train", study(text), "model=a/b", f"out={tmp_path / 'out'}")


def test_an_argument_that_would_change_nothing_is_refused(refused):
    assert "Use phases.math.data=" in refused("train", "study=three_phase", "train.data=gsm8k")
    assert "Did you mean math?" in refused("train", "study=three_phase", "phases.maths.steps=1")


def test_three_phase_has_both_models_and_a_control_for_each(tmp_path):
    def runs(*keys):
        parts = study_runs(
            settle_study_command(compose_config(["study=three_phase", f"out={tmp_path}", *keys]), scores=False).study
        )
        return {str(p.folder.path.relative_to(tmp_path)): (p.config.model, list(p.config.phases)) for p in parts}

    hermes, llama = "NousResearch/Nous-Hermes-llama-2-7b", "meta-llama/Llama-2-7b-chat-hf"
    assert runs() == {
        ".": (hermes, ["math", "recovery"]),
        "runs/control": (hermes, ["recovery"]),
        "runs/Llama-2-7b-chat-hf": (llama, ["math", "recovery"]),
        "runs/Llama-2-7b-chat-hf-control": (llama, ["recovery"]),
    }
    assert {model for model, _ in runs("model=my/own").values()} == {"my/own"}


def test_status_names_the_runs_that_have_not_started(tmp_path, capsys):
    RunFolder(tmp_path).save_settings({"model": "a/one", "control": ["recovery"], "other_models": ["b/two"]})
    tf_train("status", f"out={tmp_path}")
    assert re.findall(r"runs/(\S+): not started", capsys.readouterr().out) == ["control", "two", "two-control"]
