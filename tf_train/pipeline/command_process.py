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
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import msgspec
import yaml

from tf_train.config.compose import compose_keywords
from tf_train.config.schema import Config
from tf_train.errors import RunError, UserError, first_line
from tf_train.pipeline.commands import run_command
from tf_train.runtime import stop_request
from tf_train.runtime.environment import added_python_paths, prepare_command

_SECONDS_TO_STOP = 60
_SECONDS_FOR_LAST_OUTPUT = 5


def run_in_process(command: str, keys: Mapping[str, Any]) -> Config:
    """Returns the config that was asked for. Only that process may compose a study, since Hydra is global."""
    environment = os.environ | {"PYTHONPATH": added_python_paths(), "PYTHONIOENCODING": "utf-8"}
    environment.pop("MPLBACKEND", None)  # a notebook's, which only its kernel can load
    with tempfile.TemporaryDirectory(prefix="tf-train-") as folder:
        ending = Path(folder, "ending.json")
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", __name__, command, ending],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if sys.stderr.isatty() else subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches it once, through us
        )
        _wait_for(process, json.dumps(yaml.safe_dump(dict(keys), sort_keys=False)))
        if not ending.exists():
            raise RunError(f"{command} ended with status {process.returncode}. Repeat the call to go on.")
        said = json.loads(ending.read_bytes())
    if "error" in said:
        raise (UserError if said["is_mistake"] else RunError)(said["error"])
    return msgspec.convert(said["config"], Config)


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


def _serve(command: str, ending: Path) -> None:
    keys = yaml.safe_load(json.loads(sys.stdin.readline()))
    prepare_command()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller may have been ignoring it
    threading.Thread(target=_end_with_caller, daemon=True).start()

    def end(**said: object) -> None:
        ending.write_text(json.dumps(said))

    try:
        request = compose_keywords(keys)
        run_command(command, request, show=lambda _: None)
        end(config=asdict(request.config))
    except (UserError, RunError, OSError) as error:
        end(error=str(error), is_mistake=isinstance(error, UserError))
    except stop_request.Stopped:
        end(error="stopped as asked, with all work saved. Repeat the call to go on.", is_mistake=False)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        end(error=f"{type(error).__name__}: {first_line(error)}", is_mistake=False)
        raise


def _end_with_caller() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    _serve(sys.argv[1], Path(sys.argv[2]))
