import subprocess
import sys

import pytest

from tf_train.cli import execute
from tf_train.config.compose import compose_config
from tf_train.config.keys import walk
from tf_train.config.schema import Config
from tf_train.pipeline.settings.remember import remember_evaluation
from tf_train.pipeline.settings.settle import settle_evaluation
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import PhaseRecord, TrainingState


@pytest.mark.parametrize(
    ("argument", "said"),
    [
        ("train.stpes=3", "unknown key train.stpes. Did you mean train.steps?"),
        ("+train.stpes=3", "unknown key train.stpes"),
        ("hydra.run.dir=x", "unknown key hydra.run.dir"),
        ("train.steps=many", "train.steps"),
        ("train.steps=0", "train.steps=0"),
        ("train.steps=1000000000", "past the limit"),
        ("train.lr=nan", "train.lr=nan"),
        ("train.lora_alpha=8", "train.lora_rank=0"),
        ("train=3", "train"),
        ("eval.dtype=fp99", "float32, bfloat16"),
        ("eval.chat_template=maybe", "eval.chat_template"),
        ("study=dpo", "grpo, remedies, sft, temporal_forgetting"),
        ("tasks=a,b", "'tasks=[a,b]'"),
        ("tasks=[[a]]", "tasks"),
        ("eval.per_task.a.stop=['']", "eval.per_task.a.stop= is empty"),
        ("seeds=[0,-1]", "seeds=-1"),
        ("train.loggers=[mlflow]", "tensorboard, wandb"),
        ("phases.a={method:sft,columns:{mine:prompt}}", "phases.a.columns.mine: the key is our name"),
        ("tasks=[a", "cannot read"),
        ("out=", "out= is empty"),
        ("--model", "key=value"),
        ("train.verl.sft.optim.lr=1", "Use train.lr= instead"),
        ("train.verl.sft.optim={lr:1}", "Use train.lr= instead"),
        ("train.verl.grpo.data.train_batch_size=4", "Use train.batch_size= instead"),
        pytest.param("train.verl.sft.optim.weight_decya=1", "optim.weight_decay?", marks=pytest.mark.verl),
        pytest.param("train.verl.sft.model.use_liger=nope", "true or false", marks=pytest.mark.verl),
        ("train.verl.dpo.x=1", "unknown key train.verl.dpo.x"),
    ],
)
def test_a_mistake_is_named_in_one_line(refused, argument, said):
    assert said in refused("run", argument)


def test_repeating_a_greedy_answer_is_refused(refused):
    assert "Raise the temperature" in refused("eval", "eval.samples=4", "eval.temperature=0")


def test_verl_keys_need_no_plus():
    config = compose_config(["train.verl.sft.optim.betas=[0.8,0.9]", "+train.verl.grpo.algorithm.gamma=0.5"]).config
    assert config.train.verl.sft == {"optim": {"betas": [0.8, 0.9]}}
    assert config.train.verl.grpo == {"algorithm": {"gamma": 0.5}}


def test_help_lists_every_key(capsys):
    assert {execute([command, "--help"]) for command in ("run", "check", "import", "sample", "export")} == {0}
    text = capsys.readouterr().out
    assert [key for key, _, _ in walk(Config()) if f"  {key}" not in text] == []


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import tf_train", "torch ray verl pandas sympy hydra"),
        ("from tf_train.cli import execute; execute(['run', 'train.verl.sft.optim.x=1'])", "torch ray verl"),
        ("import tf_train.pipeline.report", "torch ray verl transformers"),
        ("import tf_train.pipeline.import_results, tf_train.analysis.api", "torch ray verl transformers"),
        ("import tf_train.pipeline.run, tf_train.pipeline.demo", "torch ray verl transformers"),
    ],
)
def test_heavy_libraries_load_only_when_used(code, absent):
    script = f"{code}; import sys; print(*set({absent.split()}) & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"


def test_eval_continues_the_last_evaluation_only_if_it_names_no_tasks(tmp_path):
    first = compose_config(["model=m/n", "tasks=[gsm8k]", "eval.temperature=0.7", "eval.limit=5", "seed=3"]).config
    remember_evaluation(first, run := RunFolder(tmp_path))
    run.save_training(TrainingState(trained=[PhaseRecord("sft", "sft", 0, 1, seed=9)]))

    more = settle_evaluation(compose_config(["eval.limit=10"]), run)
    assert (more.model, more.tasks, more.eval.temperature, more.eval.limit, more.seed) == ("m/n", ["gsm8k"], 0.7, 10, 3)
    other = settle_evaluation(compose_config(["tasks=arc_easy"]), run)
    assert (other.model, other.tasks, other.eval.temperature, other.seed) == ("m/n", ["arc_easy"], None, 9)


def test_the_released_study_trains_nothing(capsys):
    assert execute(["run", "study=temporal_forgetting_released", "dry_run=true"]) == 0
    plan = capsys.readouterr().out
    assert "Step 256: UWNSL/Qwen2.5-7B-deepscaler_4k_step_256" in plan
    assert f"Generations in all: {9 * 64 * (30 + 30 + 40 + 674 + 500):,}" in plan
    assert "Judge: Qwen/Qwen2.5-32B-Instruct" in plan


def test_a_judge_that_the_user_names_is_not_left_out_like_the_presets(tmp_path):
    config = settle_evaluation(
        compose_config(["study=temporal_forgetting_released", "judge.model=a/small"]), RunFolder(tmp_path)
    )
    assert (config.judge.optional, config.judge.gpus, config.reward.optional) == (False, None, True)
