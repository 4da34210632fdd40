"""The judge and the reward model, which read stored responses once the sweep has freed the GPUs."""

import math
from dataclasses import replace

from tf_train.checkpoints.base_model import folder_without_download, size_without_download
from tf_train.config.schema import Judge, Reward
from tf_train.config.stages import GradingConfig
from tf_train.engines.memory import gpus_to_serve
from tf_train.engines.registry import REWARD_ENGINE
from tf_train.engines.resources import WorkerResources
from tf_train.errors import RunError, UserError
from tf_train.evaluation.grades.judging import judge_run, remove_verdicts, restore_cached_verdicts
from tf_train.evaluation.grades.rewarding import reward_by_log_prob, reward_by_model
from tf_train.grading.rewards import OWN_LOG_PROB
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.machine import Machine
from tf_train.runtime.preflight import gpu_memory
from tf_train.terminal import number_of, warn

_USUAL_TOKENS = 4096  # of a problem and its response


class Scorers:
    """With `judge_is_off`, an earlier judge's verdicts are taken back."""

    def __init__(self, config: GradingConfig, machine: Machine, judge_is_off: bool = False) -> None:
        self._config, self._machine, self._judge_is_off = config, machine, judge_is_off
        judge, reward = config.judge, config.reward
        self._judges = self._resources_for("judge", judge) if judge.model and not judge.url else None
        rewarders = self._resources_for("reward", reward) if reward.model not in (None, OWN_LOG_PROB) else None
        self._rewarders = rewarders and replace(rewarders, engine=REWARD_ENGINE)

    def check(self) -> None:
        """Whether this machine can run them. That is asked before any training or generation."""
        for resources in filter(None, [self._judges, self._rewarders]):
            resources.checked()

    def describe(self) -> list[str]:
        judge, reward, lines = self._config.judge, self._config.reward, []
        if judge.model:
            where = f"at {judge.url}" if judge.url else _describe_place(self._judges)
            lines.append(f"Judge: {judge.model}, {where}")
        if reward.model == OWN_LOG_PROB:
            lines.append("Reward: each response's own log-probability")
        elif reward.model:
            lines.append(f"Reward: {reward.model}, {_describe_place(self._rewarders)}")
        return lines

    def apply(self, run: RunFolder) -> None:
        """The caller holds the run's "eval" lock."""
        try:
            self._judge(run)
        except (RunError, UserError) as failure:
            # Rewards do not depend on verdicts, so they need not wait until the judge is mended.
            try:
                self._reward(run)
            except (RunError, UserError) as second:
                raise RunError(f"{failure} The reward model failed too: {second}") from second
            raise
        self._reward(run)

    def _judge(self, run: RunFolder) -> None:
        if self._judge_is_off:
            remove_verdicts(run)
        elif self._config.judge.model and (self._judges or self._config.judge.url):
            judge_run(self._config, self._judges, run)
        elif self._config.judge.model:
            restore_cached_verdicts(self._config.judge.model, run)

    def _reward(self, run: RunFolder) -> None:
        if self._config.reward.model == OWN_LOG_PROB:
            reward_by_log_prob(run)
        elif self._rewarders:
            reward_by_model(self._config, self._rewarders, run)

    def _resources_for(self, key: str, own: Judge | Reward) -> WorkerResources | None:
        machine, gpu_bytes = self._machine, gpu_memory(self._machine)
        size = size_without_download(str(own.model)) if gpu_bytes else None
        enough = gpus_to_serve(size, _USUAL_TOKENS, "bfloat16", gpu_bytes) if size and gpu_bytes else 1
        needs = enough if own.gpus is None else own.gpus
        if own.optional and machine.gpus < max(needs, 1):
            warn(f"{key}.model={own.model} is left out: it needs {number_of(needs, 'GPU')} on one node.")
            return None
        try:
            folder_without_download(str(own.model))
        except UserError as error:
            raise UserError(f"{key}.{error}") from None
        gpus = own.gpus
        if gpus is None and machine.gpus:
            gpus = min(enough, 2 ** int(math.log2(machine.gpus)))
        resources = WorkerResources.of(
            replace(self._config.eval, workers=None, gpus_per_worker=gpus, dtype=None), machine
        )
        if own.gpus and own.gpus > (has := machine.gpus or machine.ray_gpus):
            return replace(resources, obstacle=f"{key}.gpus={own.gpus}, and a node here has {has}.")
        if (estimate := resources.estimate(size, _USUAL_TOKENS, f"{key}.gpus")) and not estimate.fits:
            warn(f"{key}.model={own.model}: {estimate.warning()}")
        return resources


def _describe_place(resources: WorkerResources | None) -> str:
    return f"on {resources.describe_devices()}" if resources else "left out on this machine"
