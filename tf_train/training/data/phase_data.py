"""A phase with its rows loaded, and the record that says what the phase is."""

from dataclasses import dataclass, replace

from tf_train.data.sources import absolute_if_file
from tf_train.digest import fingerprint
from tf_train.grading.user_function import UserFunction
from tf_train.run_folder.state import PhaseRecord
from tf_train.training.data.examples import Example, load_examples, random_subset
from tf_train.training.plan import TrainingPlan


@dataclass(frozen=True)
class PhaseData:
    plan: TrainingPlan
    examples: dict[str, list[Example]]  # for each source
    reward: UserFunction | None

    @classmethod
    def load(cls, plan: TrainingPlan, data_dir: str | None) -> "PhaseData":
        reward = UserFunction.find(plan.reward, "train.reward") if plan.reward else None
        subset = random_subset(plan.max_rows, plan.seed)
        examples = {s: load_examples(s, plan.method, data_dir, subset, own_reward=bool(reward)) for s in plan.data}
        return cls(plan, examples, reward)

    def record(self) -> PhaseRecord:
        contents = [
            [self.plan.data[source], [fingerprint(row.messages, row.reference) for row in rows]]
            for source, rows in self.examples.items()
        ]
        return replace(
            self.plan.record(),
            data={absolute_if_file(source): share for source, share in self.plan.data.items()},
            rows=sum(map(len, self.examples.values())),
            data_fingerprint=fingerprint(contents),
            reward_fingerprint=self.reward.fingerprint if self.reward else None,
            kl_reference=self.plan.kl_reference,
        )
