"""`train`, `eval` and `report` in one."""

from tf_train.commands import dry_run, report, train
from tf_train.commands import eval as evaluate
from tf_train.config.schema import Config
from tf_train.evaluation.companion import scoring_alongside
from tf_train.evaluation.subject import Subject
from tf_train.evaluation.workers.crew import Crew
from tf_train.run_folder import RunFolder


def main(config: Config, given: set[str]) -> None:
    if config.checkpoints and not config.phases:  # a study that trains nothing
        return evaluate.main(config, given)
    if config.dry_run:
        return dry_run.main(config, given, train=True, evaluate=True)
    runs, checks = list[RunFolder](), []
    for ready in train.prepare(config, given, evaluate=True):
        study, scoring = ready.study, ready.scoring
        assert scoring
        if runs and not study.is_done():  # the study's other runs may take days
            report.refresh(runs[-1])
        if scoring.aside and not study.is_done():
            with scoring_alongside(
                study.config, scoring.tasks, Subject.of_base(ready.base), scoring.aside, report.refresh
            ):
                study.train(ready.base)
        else:
            study.train(ready.base)
        with Crew(scoring.staffing) as crew:
            scoring.sweep.run(crew)
        runs.append(study.run)
        checks.append(scoring.sweep.raise_if_incomplete)
        scorers = scoring.scorers
    return report.after_scoring(runs, scorers, checks, config, given)
