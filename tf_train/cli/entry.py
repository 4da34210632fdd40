"""`tf-train COMMAND key=value ...`"""

import atexit
import gc
import keyword
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from pathlib import Path

from tf_train.cli.help import COMMANDS, command_help, overview
from tf_train.config.compose import compose_config
from tf_train.errors import RunError, UserError, did_you_mean, disk_full_message
from tf_train.runtime import stop_request
from tf_train.terminal import say, warn

_QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
}


def main() -> None:
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    stop_request.listen()
    # Importing torch and transformers makes millions of lasting objects. Scanning them takes seconds, again at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    sys.exit(execute(sys.argv[1:]))


def execute(arguments: Sequence[str]) -> int:
    """The exit status: 2 for a mistake in what was asked, 1 for work that failed, 75 after a warning signal."""
    try:
        _dispatch(*arguments)
    except (UserError, RunError, OSError) as error:
        say(f"error: {error}")
        return 2 if isinstance(error, UserError) else 1
    except stop_request.Stopped:
        say("Stopped as asked, with all work saved. Repeat the command to go on.")
        return stop_request.EXIT_STATUS
    except KeyboardInterrupt:
        say("Interrupted. Repeat the command to go on from what was saved.")
        return 128 + signal.SIGINT
    return 0


def _dispatch(command: str = "--help", *arguments: str) -> None:
    if command in ("--help", "-h", "help"):
        print(overview())
    elif command == "--version":
        print(f"tf-train {metadata.version('tf-train')}")
    elif command not in COMMANDS:
        raise UserError(f"unknown command {command}.{did_you_mean(command, COMMANDS)} See tf-train --help.")
    elif {"--help", "-h"} & set(arguments):
        print(command_help(command))
    else:
        _run(command, arguments)


def _run(command: str, arguments: Sequence[str]) -> None:
    from tf_train.training.verl_config import check_user_keys

    config, given = compose_config(["study=demo", *arguments] if command == "demo" else arguments)
    check_user_keys(config)
    reads = COMMANDS[command][2]
    ignored = sorted(key for key in given if not any(f"{key}.".startswith(f"{each}.") for each in reads))
    if command in ("report", "status", "import", "doctor") and ignored:
        warn(f"{command} has no use for {', '.join(ignored)}, and ignores {'it' if len(ignored) == 1 else 'them'}.")
    try:
        import_module(f"tf_train.pipeline.{command}{'_' * keyword.iskeyword(command)}").main(config, given)
    except OSError as error:
        if message := disk_full_message(str(error), Path(config.out or ".")):
            raise RunError(message) from None
        raise
