"""Every command, as the command line and the Python functions both run it."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from tf_train.config.compose import Request
from tf_train.config.keys import KEYS_READ, refuse_unread_keys
from tf_train.config.stages import TrainingConfig
from tf_train.engines.registry import check_engine
from tf_train.errors import RunError, UserError, disk_full_message, unwritable_message

if TYPE_CHECKING:
    from tf_train.report.report_text import ReportText

ShowReport = Callable[["ReportText"], None]

# Any other command is `main` in the module of its name. Only the module that is needed is imported.
_FUNCTIONS = {
    "eval": "evaluate:main",
    "grade": "evaluate:grade",
    "import": "import_results:main",
    "train": "run:train",
    "testbed": "demo:testbed",
}


def run_command(command: str, request: Request, show: ShowReport) -> int:
    """Returns the exit status. `show` gets the report's text, which may be written even though some work fails."""
    refuse_unread_keys(command, request.given, KEYS_READ[command])
    if command == "run" and request.config.checkpoints and not request.config.phases:  # a study that trains nothing
        refuse_unread_keys(command, request.given, KEYS_READ["eval"], "with checkpoints= and no phases")
        command = "eval"
    if request.names("plan") and not request.config.dry_run:
        raise UserError("only a dry run reads plan.*. Add dry_run=true, or leave those keys out.")
    check_engine(request.config.eval.engine)
    if request.config.phases or request.chooses("train.verl"):
        from tf_train.training.verl_config import check_user_keys

        check_user_keys(TrainingConfig.of(request.config))
    if command not in ("report", "import", "export"):
        from tf_train.pipeline.settings.trust import note_named

        note_named(request)
    function = _FUNCTIONS.get(command, f"{command}:main")
    try:
        return resolve_name(f"tf_train.pipeline.{function}")(request, show) or 0
    except OSError as error:
        out = Path(request.config.out or ".")
        if message := unwritable_message(error, out) or disk_full_message(str(error), out):
            raise RunError(message) from None
        raise
