"""Draw the rows of self-replay and the anchor on the sweep's engine, and keep them apart from what measures drift."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tf_train.checkpoints.base_model import BaseModel
from tf_train.config.arguments import argument
from tf_train.config.schema import Eval
from tf_train.engines.resources import WorkerResources
from tf_train.errors import UserError
from tf_train.evaluation.workers.dispatch import ScoringJob
from tf_train.exporting.original import original_model
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.abilities.members import MEMBERS, ability_task
from tf_train.tasks.drift_prompts import drift_task
from tf_train.tasks.problem import Measure, Task
from tf_train.terminal import number_of, progress, say, warn
from tf_train.training.data.overlap import asks_a_problem_of
from tf_train.training.data.phase_data import PhaseData
from tf_train.training.data.replay import DrawnRows, ReplayStore, read_replay

_MOST_REPLAYED = 0.01  # of a task. So few problems move its accuracy by a point at most


@dataclass
class StudyReplay:
    run: RunFolder  # the study's main one
    tasks: Sequence[Task]
    settings: Eval
    resources: Callable[[], WorkerResources]  # asked for only if there is something to draw

    def rows(self, phase: PhaseData, base: BaseModel, renderer: Renderer) -> DrawnRows:
        plan, home, original = phase.plan, _home_of(self.run), original_model(base, phase.plan.original)
        if original is not base and Renderer(original.folder).vocabulary != renderer.vocabulary:
            raise UserError(
                f"{original.name} has another tokenizer than model={base.name}, so that cannot learn from it. "
                f"To hold the model to what it is now, add {argument('train.original', base.name)}."
            )
        chat, tokens, drawn = renderer.uses_chat(plan.chat_template, False), plan.replay_tokens or 0, []
        for count, for_anchor in ((plan.replay_responses, False), (plan.anchor_responses, True)):
            store = ReplayStore(home, original.fingerprint, renderer, chat, tokens, phase.replay_prompts, for_anchor)
            if count and len(store.rows()) < count:
                with home.working("replay"):
                    self._draw(store, count, original, home)
            drawn.append(store.rows()[:count] if count else [])
        return DrawnRows(*drawn)

    @cached_property
    def _is_tested(self) -> Callable[[str], bool]:
        """The prompts of `drift` and `abilities` count even where those are no tasks yet."""
        return asks_a_problem_of([*self.tasks, drift_task(), *map(ability_task, MEMBERS)])

    def _draw(self, store: ReplayStore, count: int, base: BaseModel, home: RunFolder) -> None:
        resources, settings, have = self.resources().checked(), self.settings, len(store.rows())
        if prompts := store.prompts:
            tested = sum(self._is_tested(each.statement or each.question) for each in prompts.problems)
            reasons = {"a task or drift asks them": tested, "they are too long for the model": store.count_too_long()}
            for reason, left_out in reasons.items():
                if left_out:
                    warn(f"{store.purpose} leaves out {left_out:,} of the prompts in {prompts.path}: {reason}.")
        responses = number_of(count - have, "response")
        say(f"Drawing {responses} of {base.name} for {store.purpose}, with {resources.engine}.")
        job = ScoringJob(store.purpose, base, resources, home, settings.stall_minutes, store.longest, settings.vllm)
        with job.generating() as generate, progress("replay", count, have) as update:
            store.extend(count, generate, self._is_tested, lambda rows: update(rows, ""))
        say(f"They are in {store.path}")


def check_not_replayed(tasks: Sequence[Task], run: RunFolder) -> None:
    """For tasks that were named after the responses were drawn."""
    paths = (path for each in (_home_of(run), *run.runs_inside()) for path in each.replay.glob("*.jsonl"))
    prompts = {row.prompt for path in paths for row in read_replay(path)}
    for task in tasks if prompts else ():
        if shared := sorted(filter(asks_a_problem_of([task]), prompts)):
            found = f"{task.name} has {number_of(len(shared), 'prompt')} that self-replay or the anchor drew "
            found += f"responses to, such as {shared[0][:80]!r}"
            if Measure.BEHAVIOUR in task.measures:
                raise UserError(
                    f"{found}. It would show too little drift. Take those out of it, or use the task drift."
                )
            if len(shared) > _MOST_REPLAYED * len(task.problems):
                raise UserError(f"{found}. It would show too little loss. Take those out of it, or leave it out.")
            warn(f"{found}. That is at most {_MOST_REPLAYED:.0%} of it.")


def _home_of(run: RunFolder) -> RunFolder:
    """A variant shares its study's responses even in a command that names the variant's own folder."""
    is_inside = run.path.parent.name == run.runs.name and not run.replay.exists()
    study = RunFolder(run.path.parents[1]) if is_inside else run
    return study if study.replay.exists() and study.state_file.path.exists() else run
