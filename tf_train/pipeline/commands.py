"""Every command, as the command line and the Python functions both run it."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from tf_train.config.compose import Request
from tf_train.config.stages import TrainingConfig
from tf_train.errors import RunError, disk_full_message, unwritable_message
from tf_train.terminal import warn

if TYPE_CHECKING:
    from tf_train.report.report_text import ReportText

ShowReport = Callable[["ReportText"], None]

_SHARED = {"out", "description", "model", "tasks", "data_dir", "seed", "dry_run", "ray_address"}
_STUDY = _SHARED | {"study", "phases", "branch_from", "control", "other_models", "variants", "seeds", "train", "plan"}
_SCORING = {"eval", "judge", "reward", "report", "compare", "trust_tasks"}
_GRADING = {"eval.grader", "eval.metric", "eval.filter"}

# The keys, or whole sections, that each command reads.
KEYS_READ = {
    "demo": {"out", "seed", "dry_run"},
    "run": _STUDY | _SCORING | {"guard"},
    "train": _STUDY,
    "eval": _SHARED | _SCORING | {"study", "checkpoints", "plan"},
    "grade": _GRADING | {"out", "tasks", "trust_tasks", "data_dir", "ray_address", "judge", "reward"},
    "import": {"out", "source", "source_columns", "model", "dry_run", "report", "compare", "reward.aggregate"}
    | {"source_threshold", "eval.metric", "eval.filter", "eval.per_task"},
    "report": {"out", "report", "compare"},
    "sample": _SHARED - {"ray_address"} | {"checkpoints", "sample", "eval", "reward"},
    "export": {"out", "export", "dry_run", "report.margin", "report.target", "compare"}
    | {"model", "checkpoints", "eval.allow_pickle"},
}
_MODULES = {"eval": "evaluate", "import": "import_results"}


def run_command(command: str, request: Request, show: ShowReport) -> None:
    """`show` gets the report's text, which a command may write even though some of its work fails."""
    from tf_train.engines.registry import check_engine
    from tf_train.pipeline.settings.trust import note_named
    from tf_train.training.verl_config import check_user_keys

    if command == "run" and request.config.checkpoints and not request.config.phases:
        command = "eval"  # of a study that trains nothing
    check_engine(request.config.eval.engine)
    check_user_keys(TrainingConfig.of(request.config))
    if command in ("report", "import", "export"):
        warn_of_unread_keys(command, request, KEYS_READ[command])
    else:
        note_named(request)
    try:
        import_module(f"tf_train.pipeline.{_MODULES.get(command, command)}").main(request, show)
    except OSError as error:
        out = Path(request.config.out or ".")
        if message := unwritable_message(error, out) or disk_full_message(str(error), out):
            raise RunError(message) from None
        raise


def warn_of_unread_keys(command: str, request: Request, reads: set[str]) -> None:
    unread = sorted(key for key in request.given if not any(f"{key}.".startswith(f"{each}.") for each in reads))
    if unread:
        warn(f"{command} has no use for {', '.join(unread)}, and ignores {'it' if len(unread) == 1 else 'them'}.")
