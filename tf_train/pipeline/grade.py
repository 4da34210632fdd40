"""`grade`: grade stored responses again, by the rules, a judge and a reward model. Nothing is generated."""

from tf_train.config.arguments import command
from tf_train.config.checks import require
from tf_train.config.compose import Request
from tf_train.config.per_task import refuse_absent_tasks
from tf_train.config.stages import GradingConfig
from tf_train.errors import UserError
from tf_train.evaluation.grades.regrading import Regrading, stored_sources
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.scoring import find_machine, finish_scoring, make_scorers
from tf_train.pipeline.settings.remember import remember_graders
from tf_train.pipeline.settings.settle import Settings, newly_set_tasks, settle_evaluation
from tf_train.pipeline.settings.trust import judge_risks, require_trust, task_risks
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.catalog import distinct_sources


def main(request: Request, show: ShowReport) -> None:
    run = RunFolder.existing(require(request.config.out, "out", "runs/first"))
    if not run.has_outcomes:
        raise UserError(f"{run.path} has no responses to grade. Run {command('eval', out=run.path)} first.")
    if run.has_lost_its_state:
        raise UserError(run.state_file.missing_message())
    settings = Settings.of(request, run, settle_evaluation(request, run, same_settings=True))
    config, named = settings.config, request.config.tasks
    sources = {
        each: distinct_sources(named, config.eval)
        if named
        else stored_sources(config.eval, each, request.names("eval"))
        for each in (run, *run.runs_inside())
        if each.has_outcomes
    }
    graded = {name for each in sources for (name,) in OutcomeStore(each).distinct(["task"])}
    groups = {task.group for each in sources for task in each.state.evaluation.evaluated.values() if task.group}
    refuse_absent_tasks(newly_set_tasks(request, run), graded | groups)
    loaded = [source for own in sources.values() for source in own]
    require_trust([*judge_risks(config.judge), *task_risks(loaded, config.eval)], request, run)
    scorers = make_scorers(settings, find_machine(settings, []), has_work=False)
    if config.dry_run:  # loading the tasks may need a download
        return print(f"Would grade {run.path}. Judge: {config.judge.model}. Reward: {config.reward.model}.")
    regradings = {each: Regrading(GradingConfig.of(config), own, bool(named), each) for each, own in sources.items()}
    for each, regrading in regradings.items():
        with each.working("eval"):
            OutcomeStore(each).prepare_to_write()
            remember_graders(request, config, each)
            regrading.run()
    finish_scoring(regradings, scorers, settings, show)
    return None
