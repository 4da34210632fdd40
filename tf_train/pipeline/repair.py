"""`repair`: search the blends of a checkpoint and its base and, if none is a cure, train on with the anchor.

The repair is a branch inside the run, so the run's report compares the two and `export` takes the advised checkpoint.
"""

import math
from dataclasses import replace
from pathlib import Path

from tf_train.analysis.change import PASS
from tf_train.analysis.early_stopping import is_cure
from tf_train.analysis.remedies import seed_of
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.locations import locate
from tf_train.config.arguments import argument
from tf_train.config.compose import Request
from tf_train.config.schema import ABILITIES, HOLDOUT, Config, Guard, Phase
from tf_train.config.stages import TrainingConfig
from tf_train.data.sources import absolute_if_file
from tf_train.errors import UserError
from tf_train.evaluation.sweep import Sweep
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline.check import checked_step, with_step
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.evaluate import Evaluation, settle_eval_command
from tf_train.pipeline.prepared_study import PreparedStudy, Repaired, StudySettings
from tf_train.pipeline.repair_training import lacks_responses, settle_repair_training, write_own_answers
from tf_train.pipeline.report import load_comparison, text_of
from tf_train.pipeline.run import StudyRunner
from tf_train.pipeline.scoring import Scoring, finish_scoring
from tf_train.pipeline.settings.settle import Settings
from tf_train.pipeline.settings.trust import require_trust, training_risks
from tf_train.pipeline.until_decided import score_until_decided
from tf_train.report.before_and_after import repair_text
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime import extras
from tf_train.tasks.catalog import absolute_task, distinct_sources, held_out_of, name_of
from tf_train.tasks.drift_prompts import DRIFT
from tf_train.terminal import listed, say
from tf_train.training.data.overlap_record import training_run
from tf_train.training.data.study_data import StudyData
from tf_train.training.identity import DifferentRun
from tf_train.training.outside_checkpoint import examined
from tf_train.training.plan import TrainingPlan, plan_phases
from tf_train.training.run_trainer import check_trainable

_SEARCH = Phase("blend", search=True)


def main(request: Request, show: ShowReport) -> None:
    Repair(settle_eval_command(request, [DRIFT, ABILITIES])).run(show)


def _on_every_task(settings: Settings) -> Config:
    """The repair is compared with the run, so it needs all that the run is judged on, and scored in the same way."""
    config, evaluated = settings.config, settings.run.state.evaluation.evaluated
    named = {absolute_task(source) for source in distinct_sources(config.tasks, config.eval)}
    own = [] if settings.run.state.training.all_phases else [HOLDOUT]  # which a repair made, and adds again
    if others := list(dict.fromkeys(each.source for each in evaluated.values() if each.source not in {*named, *own})):
        everything = argument("tasks", [*config.tasks, *others])
        raise UserError(
            f"{settings.run.path} is also judged on {listed([name_of(each) for each in others])}, so its repair "
            f"must be too. Add {everything}, with the eval.* keys that they were scored with."
        )
    has_drift = DRIFT in named or settings.request.names("tasks")
    return config if has_drift else replace(config, tasks=[*config.tasks, DRIFT])


def _repair_folder(run: RunFolder, step: int) -> RunFolder:
    """The repair of another step keeps its own."""
    usual = RunFolder(run.runs / "repair")
    origin = usual.state.training.origin
    is_free = origin.step == step if origin else not usual.state.training.trained
    return usual if is_free else RunFolder(run.runs / f"repair_{step}")


class Repair:
    def __init__(self, settings: Settings) -> None:
        run, config, request = settings.run, settings.config, settings.request
        if run.state.imported:
            raise UserError(
                f"{run.path} holds imported results, and no weights. Name them with checkpoints=, in another out=."
            )
        config = _on_every_task(settings)
        self._step = checked_step(settings)
        if not (location := locate(config.checkpoints, run).get(self._step)):
            raise UserError(f"the weights of step {self._step} are gone. Name another step with check.step=.")
        self._location, self._folder = location, _repair_folder(run, self._step)
        self._trained_in = training_run(config.checkpoints, run)
        phases = self._trained_in.state.training.all_phases if self._trained_in else []
        self._phases = [each for each in phases if each.method != "blend" and each.start < self._step]
        train = settle_repair_training(request, self._folder, self._phases, location)
        if not train.anchor:
            raise UserError("a repair trains with the anchor, so train.anchor must be above 0.")
        self._holds_out = not self._trained_in and config.report.target in (None, HOLDOUT)
        if self._holds_out and not (train.data and train.holdout):
            raise UserError(
                "a repair must know what the fine-tune was for, so as to keep it. Add train.data=FILE with its "
                "training rows or only their prompts, or name a task that measures it with tasks= and report.target=."
            )
        if not (self._holds_out or self._trained_in):  # the user's own task measures the gain
            train = replace(train, holdout=None, drop_overlap=True)
        require_trust(training_risks(Config(train=train)), request, run)
        tasks = config.tasks
        if self._holds_out:
            tasks = [HOLDOUT, *([task for task in tasks if task != HOLDOUT] or [DRIFT])]
        self._settings, self._run = settings, run
        self._config = replace(config, train=train, tasks=tasks)  # `_settle_data` may change its train.data

    def run(self, show: ShowReport) -> None:
        config, run = self._config, self._run
        evaluation = self._evaluation(config.tasks[1:] if self._holds_out else config.tasks)  # no row is held out yet
        if config.dry_run:
            evaluation.show_plan()
            self._show_plan()
            return
        if not (base := evaluation.base):
            raise UserError("a repair needs the model that training started from. Set model=.")
        check_trainable(base)
        examined(self._location, base, config.eval.allow_pickle)
        if self._holds_out:
            self._settle_data(base, evaluation.scoring)
            self._hold_out()
            evaluation = self._evaluation(config.tasks)
        sweeps = {each: sweep for each, sweep in evaluation.score().items() if each.path != self._folder.path}
        scoring = evaluation.scoring
        scoring.complete(sweeps[run])
        before = RunAnalysis(run, config.report)
        if before.series.checks(self._step).status == PASS and not self._folder.holds_results:
            say(f"Step {self._step} passes every check, so there is nothing to repair.")
            finish_scoring(sweeps, scoring.scorers, self._settings, show, self._step)
            return
        if not (target := before.target):
            raise UserError(
                "no task says what training was for. Name one with report.target=, and score it with tasks=."
            )

        obstacle = self._cure(base, target, scoring, sweeps)
        with WorkerPool(scoring.resources) as pool:  # on the same problems
            score_until_decided(sweeps.values(), pool, config.report)
        finish_scoring(sweeps, scoring.scorers, self._settings, lambda _: None, self._step)
        comparison = load_comparison(run, config.report, self._settings.compared, self._step)
        show(repair_text(comparison, text_of(comparison), self._folder))
        if obstacle:
            raise UserError(f"no blend is a cure, and {obstacle}")

    def _evaluation(self, tasks: list[str]) -> Evaluation:
        """Of another trainer's checkpoints, no more are scored than have been."""
        config = replace(self._config, tasks=tasks)
        if self._trained_in:
            for_now = with_step(config.eval, self._step)
        else:
            for_now = replace(config.eval, steps=[*self._run.state.evaluation.sweep.steps, self._step], every=None)
        return Evaluation(replace(self._settings, config=config), for_now)

    def _cure(self, base: BaseModel, target: str, scoring: Scoring, sweeps: dict[RunFolder, Sweep]) -> str | None:
        """Adds the repair's sweep to `sweeps`. Returns what keeps it from training, if it needs to."""
        phases = {"blend": _SEARCH}
        if len(self._folder.state.training.trained) <= len(phases):
            sweeps[self._folder] = self._train(phases, base, target)
            if self._has_cure(target):
                return None
        if not self._config.train.data:
            return "training with the anchor needs the task's rows or prompts. Add train.data=FILE."
        if not extras.can_train():
            return f"training with the anchor needs VERL. {extras.INSTALL_TRAINING} Then repeat this command."
        if not self._holds_out:
            self._settle_data(base, scoring)
        train = self._config.train
        begun = (each.save_every for each in self._folder.state.training.trained if each.anchor)
        halfway = None if train.save_every or train.epochs else next(begun, math.ceil(train.steps / 2))
        phases["anchor"] = Phase("sft", save_every=halfway)
        if len(self._folder.state.training.trained) <= len(phases):
            say("No blend passes with the gain kept, so the repair trains on with the anchor.")
            sweeps[self._folder] = self._train(phases, base, target)
            if self._has_cure(target):
                return None
        sweeps[self._folder] = self._train(phases | {"anchor_blend": _SEARCH}, base, target)
        return None

    def _has_cure(self, target: str) -> bool:
        analysis = RunAnalysis(self._folder, replace(self._config.report, trained_on={}))
        return any(is_cure(analysis.series, target, self._step, step) for step in analysis.steps if step > self._step)

    def _train(self, phases: dict[str, Phase], base: BaseModel, target: str) -> Sweep:
        run, config, request, seed = self._run, self._config, self._settings.request, seed_of(self._phases)
        config = replace(
            config,
            out=str(self._folder.path),
            model=base.name,
            checkpoints=None,
            branch_from=self._location.pinned_name,
            study=None,
            phases=phases,
            seeds=[config.seed if seed is None or request.names("seed") else seed],
            variants={},
            control=[],
            other_models=[],
            guard=Guard(),
            eval=replace(config.eval, steps=[], every=None, watch=False),
            report=replace(config.report, target=target, trained_on={}),
        )
        settings = StudySettings(request, self._folder, config, {}, config, scores=True)
        try:
            study = PreparedStudy(settings, Repaired(run, self._location, held_out_of(self._trained_in or run)))
        except DifferentRun as error:
            raise UserError(
                f"{self._folder.path} holds a repair with other settings: {error.change}. Move it out of {run.path} to "
                "start anew, or repeat its settings."
            ) from None
        assert study.scoring
        (sweep,) = StudyRunner(study).train_and_score(study.scoring).values()
        study.scoring.complete(sweep)
        return sweep

    def _plan(self) -> TrainingPlan:
        config = replace(self._config, phases={"anchor": Phase("sft")}, branch_from=None)
        (plan,) = plan_phases(TrainingConfig.of(config))
        assert isinstance(plan, TrainingPlan)
        return plan

    def _settle_data(self, base: BaseModel, scoring: Scoring) -> None:
        """Where the rows have no responses, or the fine-tune was not taught theirs, it gives its own."""
        config, plan = self._config, self._plan()
        if {*map(absolute_if_file, plan.data)} <= {source for each in self._phases for source in each.data}:
            needs_answers = any(each.method == "grpo" for each in self._phases)
        else:
            needs_answers = any(lacks_responses(source, config.train, config.data_dir) for source in plan.data)
        if needs_answers:
            asked = replace(plan, method="grpo", reward="none", holdout=None if self._holds_out else plan.holdout)
            data = StudyData(config.data_dir)
            prompts = [example for source in plan.data for example in data.examples(source, asked)]
            checkpoint = examined(self._location, base, config.eval.allow_pickle)
            answers = write_own_answers(prompts, checkpoint, base, config, scoring.resources, self._run)
        elif self._trains_on_own_answers(plan):  # as an earlier command left it
            answers = Path(*plan.data)
        else:
            return
        holdout = config.train.holdout if self._holds_out else None
        train = replace(config.train, data=str(answers), columns={}, max_rows=None, holdout=holdout)
        self._config = replace(config, train=train)

    def _trains_on_own_answers(self, plan: TrainingPlan) -> bool:
        return all(Path(source).parent == self._run.answers for source in plan.data)

    def _hold_out(self) -> None:
        holdout = StudyData(self._config.data_dir).hold_out([plan := self._plan()])
        holdout.write(self._run)
        has_key = all("answer" in row for row in holdout.tasks[HOLDOUT])
        self._run.note_agreement(not has_key and self._trains_on_own_answers(plan))

    def _show_plan(self) -> None:
        train, where = self._config.train, self._folder.path
        print(f"Would repair step {self._step}, in {where}: first by a search among its blends with the base.")
        if train.data:
            length = f"{train.epochs:g} epochs" if train.epochs else f"{train.steps} steps"
            data, anchor = ", ".join(self._plan().data), f"train.anchor={train.anchor:g}"
            print(f"If none is a cure: {length} of {train.batch_size} rows of {data}, with {anchor}.")
