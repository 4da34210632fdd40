"""`tf-train COMMAND key=value ...`"""

import signal
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import TYPE_CHECKING

from tf_train.cli.help import COMMANDS, command_help, overview
from tf_train.config.compose import compose_config
from tf_train.config.keys import GENERATING, KEYS_READ, refuse_unread_keys
from tf_train.errors import RunError, UserError, did_you_mean
from tf_train.pipeline.commands import run_command
from tf_train.runtime import stop_request
from tf_train.runtime.environment import prepare_command
from tf_train.terminal import say

if TYPE_CHECKING:
    from tf_train.report.report_text import ReportText

_ONLY_LOOKING = {"status": "tf_train.pipeline.status", "doctor": "tf_train.cli.doctor"}


def main() -> None:
    prepare_command()
    sys.exit(execute(sys.argv[1:]))


def execute(arguments: Sequence[str]) -> int:
    """The exit status: 2 for a mistake in what was asked, 1 for work that failed, 75 after a warning signal.

    `check` also gives 3 and 4, for its verdict.
    """
    try:
        return _dispatch(*arguments)
    except (UserError, RunError, OSError) as error:
        say(f"error: {error}")
        return 2 if isinstance(error, UserError) else 1
    except stop_request.Stopped:
        say("Stopped as asked, with all work saved. Repeat the command to go on.")
        return stop_request.EXIT_STATUS
    except KeyboardInterrupt:
        say("Interrupted. Repeat the command to go on from what was saved.")
        return 128 + signal.SIGINT


def _dispatch(command: str = "--help", *arguments: str) -> int:
    if command in ("--help", "-h", "help"):
        print(overview())
    elif command == "--version":
        print(f"tf-train {metadata.version('tf-train')}")
    elif command not in COMMANDS:
        raise UserError(f"unknown command {command}.{did_you_mean(command, COMMANDS)} See tf-train --help.")
    elif {"--help", "-h"} & set(arguments):
        print(command_help(command))
    else:
        return _run(command, arguments)
    return 0


def _run(command: str, arguments: Sequence[str]) -> int:
    request = compose_config([f"study={command}", *arguments] if command in GENERATING else arguments)
    if command in _ONLY_LOOKING:
        refuse_unread_keys(command, request.given, KEYS_READ[command])
        import_module(_ONLY_LOOKING[command]).main(request)
        return 0
    return run_command(command, request, _print_summary)


def _print_summary(text: "ReportText") -> None:
    from tf_train.cli.summary import print_summary

    print_summary(text)
