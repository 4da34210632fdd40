"""The judge and the reward model, which read stored responses once the sweep has freed the GPUs."""

from dataclasses import asdict, replace
from pathlib import Path

from tf_train.config.schema import Config, Judge, Reward
from tf_train.errors import RunError, UserError
from tf_train.evaluation.grades.judging import dismiss_judge, judge_run
from tf_train.evaluation.grades.rewarding import reward_by_log_prob, reward_by_model
from tf_train.evaluation.workers.staffing import Staffing
from tf_train.grading.rewards import OWN_LOG_PROB
from tf_train.run_folder import RunFolder
from tf_train.runtime.machine import Machine
from tf_train.terminal import number_of, warn
from tf_train.trajectory.base_model import folder_without_download


class Scorers:
    """Building one checks its settings, so that happens before any training or generation."""

    def __init__(self, config: Config, given: set[str], machine: Machine) -> None:
        self._config, self._machine, judge, reward = config, machine, config.judge, config.reward
        if judge.url and not judge.model and "judge.model" not in given:
            raise UserError("judge.url is set, but judge.model is not. Give the name that the server knows it by.")
        self._dismissed = "judge.model" in given and not judge.model
        self._judges = self._staff("judge", judge) if judge.model and not judge.url else None
        rewarders = self._staff("reward", reward) if reward.model not in (None, OWN_LOG_PROB) else None
        self._rewarders = rewarders and replace(rewarders, engine="reward")

    def apply(self, run: RunFolder) -> None:
        config = self._config
        with run.working("eval"):
            run.update_record({"judge": _record(config.judge), "reward": _record(config.reward)})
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
        if self._dismissed:
            dismiss_judge(run)
        elif self._config.judge.model and (self._judges or self._config.judge.url):
            judge_run(self._config, self._judges, run)

    def _reward(self, run: RunFolder) -> None:
        if self._config.reward.model == OWN_LOG_PROB:
            reward_by_log_prob(run)
        elif self._rewarders:
            reward_by_model(self._config, self._rewarders, run)

    def _staff(self, key: str, own: Judge | Reward) -> Staffing | None:
        machine, needs = self._machine, 1 if own.gpus is None else own.gpus
        if own.optional and machine.gpus < max(needs, 1):
            warn(f"{key}.model={own.model} is left out: it needs {number_of(needs, 'GPU')} on one node.")
            return None
        if own.gpus and own.gpus > (has := machine.gpus or machine.ray_gpus):
            raise UserError(f"{key}.gpus={own.gpus}, and a node here has {has}.")
        try:
            folder_without_download(str(own.model))
        except UserError as error:
            raise UserError(f"{key}.{error}") from None
        return Staffing.of(replace(self._config.eval, workers=None, gpus_per_worker=own.gpus, dtype=None), machine)


def _record(settings: Judge | Reward) -> dict[str, object]:
    folder = Path(settings.model or "").expanduser()
    is_folder = settings.model not in (None, OWN_LOG_PROB) and not getattr(settings, "url", None) and folder.is_dir()
    return asdict(settings) | ({"model": str(folder.resolve())} if is_folder else {})
