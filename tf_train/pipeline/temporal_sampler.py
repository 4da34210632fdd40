"""`TemporalSampler`: Temporal Sampling from Python."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tf_train.checkpoints.locations import source_run
from tf_train.config.compose import compose_keywords
from tf_train.config.keys import KEYS_READ, refuse_unread_keys
from tf_train.config.schema import Sample
from tf_train.config.stages import SamplingConfig
from tf_train.data.conversations import as_plain_text, read_turns
from tf_train.pipeline.api import plain_values
from tf_train.pipeline.settings.sampling import settle_sampling
from tf_train.run_folder.folder import RunFolder
from tf_train.sampling.answers import Answer
from tf_train.sampling.session import SamplingSession
from tf_train.tasks.problem import Problem, Task

TextOrMessages = str | Sequence[Mapping[str, str]]


class TemporalSampler:
    """Answer prompts from several checkpoints of one training run.

    `checkpoints` is a run, a trainer's folder, or a list of folders or hub ids. `select` is "vote" or "reward", and
    `reward_model` a PRM, a sequence classifier, or "log_prob". `steps` names the checkpoints instead of `t`. Further
    keywords are the `eval.*` keys that shape a response, such as `max_tokens`, `temperature`, `top_p` and `engine`.
    Where `checkpoints` is a run, the seed and the keys that shape a prompt or a response are by default its own.
    """

    def __init__(
        self,
        checkpoints: Any,
        *,
        k: int = Sample.k,
        t: int | None = None,
        model: str | os.PathLike[str] | None = None,
        steps: Sequence[int] = (),
        include_base: bool = False,
        select: str = "vote",
        reward_model: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        sample = {"k": k, "t": t, "steps": list(steps), "include_base": include_base, "select": select}
        keys = {"checkpoints": checkpoints, "model": model, "sample": sample, "reward": {"model": reward_model}}
        request = compose_keywords(plain_values(keys | {"eval": settings} | ({} if seed is None else {"seed": seed})))
        refuse_unread_keys("TemporalSampler", request.given, KEYS_READ["sample"])
        run = source_run(request.config.checkpoints, RunFolder(".")) if checkpoints else None
        self._session = SamplingSession(SamplingConfig.of(settle_sampling(request, run)))

    @property
    def budget(self) -> dict[int, int]:
        """The samples that each step gives, newest first."""
        return self._session.budget

    def sample(self, prompts: TextOrMessages | Sequence[TextOrMessages]) -> list[Answer]:
        """An `Answer` for each prompt, which is a text or a list of messages. Each checkpoint loads once a call."""
        listed: Sequence[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
        listed = [listed] if listed and isinstance(listed[0], Mapping) else listed
        problems = []
        for number, prompt in enumerate(listed):
            turns = () if isinstance(prompt, str) else read_turns(list(prompt), f"prompt {number}")
            problems.append(Problem(str(number), as_plain_text(turns) if turns else prompt, "", turns=turns))
        return self._session.answer(Task("prompts", tuple(problems))) if problems else []

    def close(self) -> None:
        """Let go of the models, and remove checkpoints that were downloaded or converted."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
