"""`train`, `eval` and `report` in one."""

from tf_train.commands import dry_run, report, train
from tf_train.config.schema import Config


def main(config: Config, given: set[str]) -> None:
    if config.dry_run:
        return dry_run.main(config, given, train=True, evaluate=True)
    for ready in train.prepare(config, given, evaluate=True):
        ready.study.train(ready.base)
        assert ready.sweep
        ready.sweep.run(ready.study.run)
    return report.main(config, given)
