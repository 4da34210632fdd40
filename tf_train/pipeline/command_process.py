"""Both ends of the process in which a Python call runs its command.

The caller writes the keys to its standard input and keeps that open. Its closing says that the caller has died.
"""

import codecs
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import yaml

from tf_train.config.compose import compose_keywords
from tf_train.errors import RunError, UserError, first_line
from tf_train.pipeline.commands import run_command
from tf_train.runtime import stop_request
from tf_train.runtime.environment import prepare_command

_SECONDS_TO_STOP = 60
_SECONDS_FOR_LAST_OUTPUT = 5


def run_in_process(command: str, keys: Mapping[str, Any]) -> None:
    # The caller may have found tf-train, or a grader's module, on a path of its own.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(_added_paths()), "PYTHONIOENCODING": "utf-8"}
    environment.pop("MPLBACKEND", None)  # a notebook's, which only its kernel can load
    with tempfile.TemporaryDirectory(prefix="tf-train-") as folder:
        failure = Path(folder, "failure.json")
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", __name__, command, failure],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if sys.stderr.isatty() else subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches it once, through us
        )
        _wait_for(process, json.dumps(yaml.safe_dump(dict(keys), sort_keys=False)))
        if failure.exists():
            is_mistake, message = json.loads(failure.read_bytes())
            raise (UserError if is_mistake else RunError)(message)
    if process.returncode:
        raise RunError(
            f"{command} ended with status {process.returncode}. Repeat the call to go on from what was saved."
        )


def _added_paths() -> list[str]:
    """Without the working folder, whose files must not stand in for libraries in every worker."""
    package_folder = str(Path(__file__).parents[2])
    return [path for path in sys.path if path and (Path(path).resolve() != Path.cwd() or path == package_folder)]


def _wait_for(process: subprocess.Popen[bytes], message: str) -> None:
    assert process.stdin
    pairs = (process.stdout, sys.stdout), (process.stderr, sys.stderr)
    relays = [threading.Thread(target=_relay, args=pair, daemon=True) for pair in pairs if pair[0]]
    for relay in relays:
        relay.start()
    try:
        with suppress(BrokenPipeError):
            process.stdin.write(f"{message}\n".encode())
            process.stdin.flush()
        process.wait()
    finally:
        process.send_signal(signal.SIGINT)  # nothing happens if it has ended
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
        finally:
            process.kill()
            process.wait()
            with suppress(BrokenPipeError):
                process.stdin.close()
        for relay in relays:
            relay.join(_SECONDS_FOR_LAST_OUTPUT)


def _relay(source: IO[bytes], target: IO[str]) -> None:
    """A notebook shows only what is written to its own `sys.stdout` and `sys.stderr`."""
    with source:
        for text in codecs.iterdecode(source, "utf-8", "replace"):
            print(text, end="", file=target, flush=True)


def _serve(command: str, failure: Path) -> None:
    keys = yaml.safe_load(json.loads(sys.stdin.readline()))
    prepare_command()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller may have been ignoring it
    threading.Thread(target=_end_with_caller, daemon=True).start()
    try:
        run_command(command, compose_keywords(keys), show=lambda _: None)
    except (UserError, RunError, OSError) as error:
        failure.write_text(json.dumps([isinstance(error, UserError), str(error)]))
    except stop_request.Stopped:
        failure.write_text(json.dumps([False, "stopped as asked, with all work saved. Repeat the call to go on."]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        failure.write_text(json.dumps([False, f"{type(error).__name__}: {first_line(error)}"]))
        raise


def _end_with_caller() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    _serve(sys.argv[1], Path(sys.argv[2]))
