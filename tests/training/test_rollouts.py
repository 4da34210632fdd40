"""The parts of a GRPO rollout, in this process."""

import asyncio
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from tiny import load_plainly, log_likelihood, make_adapter

from tf_train.config.compose import compose_config
from tf_train.training.job import Placement, TrainerJob
from tf_train.training.plan import plan_phases

pytestmark = [pytest.mark.verl, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.3)])
def test_rollouts_on_a_cpu_follow_each_new_adapter(model, renderer, tmp_path, dtype, tolerance):
    from peft import LoraConfig
    from verl.workers.config import HFModelConfig, RolloutConfig

    from tf_train.training.trainers.cpu.rollout import TransformersRollout

    rollout = TransformersRollout(RolloutConfig(name="transformers", dtype=dtype), HFModelConfig(path=str(model)), None)
    prompt = renderer.encode("1+1=")
    sampling = {"max_tokens": 4, "temperature": 1, "top_p": 1, "top_k": -1, "stop_token_ids": [], "logprobs": True}
    before = load_plainly(model, model)
    for step in (1, 2):
        adapter = make_adapter(tmp_path / str(step), model, seed=step, size=0.3)
        weights, config = (
            load_file(adapter / "adapter_model.safetensors"),
            LoraConfig.from_pretrained(adapter).to_dict(),
        )
        asyncio.run(rollout.update_weights(weights.items(), config, base_sync_done=True, global_steps=step))
        (output,) = rollout.generate([(prompt, sampling | {"seed": 0})])
        now = load_plainly(model, adapter)
        current, stale = (log_likelihood(each, prompt, output.token_ids) for each in (now, before))
        assert sum(output.log_probs) == pytest.approx(current, abs=tolerance)
        assert abs(current - stale) > 2 * tolerance
        before = now


def test_a_failed_rollout_leaves_its_cause_for_the_command(tmp_path):
    from tf_train.training.trainers.rollout_loop import GradedRollout

    async def generate(**_):
        raise KeyError("my own fault")

    (plan,) = plan_phases(compose_config(["study=grpo", "train.data=x"])[0])
    job = TrainerJob(str(tmp_path), plan, Placement("cpu", 1, 1), {}, "", 0, 1)
    job.write()
    config = SimpleNamespace(config=SimpleNamespace(data=SimpleNamespace(train_files=str(job.folder))))
    loop = GradedRollout(config, SimpleNamespace(generate=generate), None)
    with pytest.raises(KeyError):
        asyncio.run(loop.run({}, raw_prompt={"tokens": [1]}, uid="1-0", session_id=0))
    assert "KeyError: 'my own fault'" in job.rollout_error.read_text()
