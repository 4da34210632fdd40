"""One GRPO rollout: our prompt tokens, a seed of its own, and its reward."""

import time
from functools import cache
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput

from tf_train import atomic
from tf_train.digest import derive_seed
from tf_train.errors import root_cause
from tf_train.grading.user_function import UserFunction
from tf_train.training.job import TrainerJob
from tf_train.training.reward import RolloutReward, with_length_penalty

_read_job = cache(TrainerJob.read)
_reward_function = cache(UserFunction)


class GradedRollout(AgentLoopBase):
    def __init__(self, trainer_config: Any, server_manager: Any, tokenizer: Any, **_: Any) -> None:
        # VERL makes one of these a rollout. Its own set-up prepares a chat template, which we have applied already.
        self.server_manager, self.tokenizer = server_manager, tokenizer
        self._job = _read_job(trainer_config.config.data.train_files)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        try:
            return await self._roll_out(sampling_params, row)
        except Exception as error:
            atomic.write_text(self._job.rollout_error, f"a rollout or its reward raised {root_cause(error)}")
            raise

    async def _roll_out(self, sampling_params: dict[str, Any], row: dict[str, Any]) -> AgentLoopOutput:
        job = self._job
        prompt, name = list(row["raw_prompt"]["tokens"]), f"{row['uid']}-{row['session_id']}"
        ours = {
            "seed": derive_seed(job.plan.seed, job.plan.name, name),
            "max_tokens": job.plan.max_tokens,
            "stop_token_ids": job.stop_tokens,
        }
        started = time.monotonic()
        output = await self.server_manager.generate(
            request_id=name, prompt_ids=prompt, sampling_params=sampling_params | ours
        )
        generated = time.monotonic()
        function = _reward_function(job.plan.reward, job.working_folder) if job.plan.reward else None
        parts = await RolloutReward(self.tokenizer, job.stop_tokens, function).parts(row, output.token_ids)
        parts = with_length_penalty(parts, len(output.token_ids), job.plan)
        problem = row["reward_model"]["problem_id"]
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=output.token_ids,
            response_mask=[1] * len(output.token_ids),
            response_logprobs=output.log_probs,
            reward_score=parts["total"],
            num_turns=2,
            metrics=AgentLoopMetrics(
                generate_sequences=generated - started, compute_score=time.monotonic() - generated
            ),
            extra_fields=output.extra_fields | {"reward_extra_info": parts, "problem": problem},
        )
