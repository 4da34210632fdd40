"""The commands as Python functions.

Each runs in a process of its own. Training and sweeps start Ray, set environment variables and take signals, and the
caller may have its own of each. The GPUs are also free again when the call returns.
"""

import codecs
import inspect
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
from typing import IO, TYPE_CHECKING, Any

import msgspec
import yaml

from tf_train.config.compose import compose_keywords
from tf_train.config.schema import Config
from tf_train.errors import RunError, UserError, first_line
from tf_train.pipeline.commands import run_command
from tf_train.runtime import stop_request
from tf_train.runtime.environment import added_python_paths, prepare_command

if TYPE_CHECKING:
    from tf_train.pipeline.run_results import Run

_SECONDS_TO_STOP = 60
_SECONDS_FOR_LAST_OUTPUT = 5


def train(**keys: Any) -> "Run":
    """Train and save checkpoints, as `tf-train train` does: `train(study="sft", train={"data": "gsm8k"}, ...)`."""
    return _call("train", keys)


def evaluate(**keys: Any) -> "Run":
    """Score every checkpoint and write the report, as `tf-train eval` does: `evaluate(eval={"limit": 40}, ...)`."""
    return _call("eval", keys)


def check(**keys: Any) -> "Run":
    """Judge one checkpoint, as `tf-train check` does. No verdict raises: read `check(...).verdict["status"]`."""
    return _call("check", keys)


def repair(**keys: Any) -> "Run":
    """Cure one checkpoint, as `tf-train repair` does. The result is in `repair(...).verdict["advice"]`."""
    return _call("repair", keys)


def run(**keys: Any) -> "Run":
    """Train, score and report, as `tf-train run` does."""
    return _call("run", keys)


def import_results(**keys: Any) -> "Run":
    """Read another tool's results and write the report, as `tf-train import` does."""
    return _call("import", keys)


def export(**keys: Any) -> Path:
    """Write one plain model, as `tf-train export` does, and return its folder: `export(out="runs/first")`."""
    from tf_train.exporting.destination import export_folder

    asked = run_in_process("export", plain_values(keys))
    return export_folder(str(asked.out), asked.export.to).resolve()


def _call(command: str, keys: Mapping[str, Any]) -> "Run":
    asked = run_in_process(command, plain_values(keys))
    from tf_train.pipeline.run_results import Run

    if asked.dry_run:
        return Run._planned(asked.out or "OUT")
    return Run(str(asked.out), check={"step": asked.check.step} if asked.check.step else None)


def plain_values(value: Any, key: str = "") -> Any:
    """Paths, tuples, NumPy's numbers and functions, as the config spells them."""
    if isinstance(value, Mapping):
        return {plain_values(name): plain_values(each, f"{key}.{name}".lstrip(".")) for name, each in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain_values(each, key) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if inspect.isfunction(value):
        return _function_name(value, key)
    if hasattr(value, "tolist"):
        return plain_values(value.tolist(), key)
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(f"{key} cannot be a {type(value).__name__}. Give a text, a number, a path, a list or a dict.")


def _function_name(function: Any, key: str) -> str:
    if function.__module__ == "__main__" or not function.__qualname__.isidentifier():
        raise UserError(
            f"{key}: other processes must be able to import {function.__name__}. Define it at the top level of a "
            "module, and not in the script or notebook that makes this call."
        )
    return f"{function.__module__}:{function.__name__}"


def run_in_process(command: str, keys: Mapping[str, Any]) -> Config:
    """Returns the config that was asked for. Only that process may compose a study, since Hydra is global."""
    environment = os.environ | {"PYTHONPATH": added_python_paths(), "PYTHONIOENCODING": "utf-8"}
    environment.pop("MPLBACKEND", None)  # a notebook's, which only its kernel can load
    with tempfile.TemporaryDirectory(prefix="tf-train-") as folder:
        Path(folder, "keys").write_text(yaml.safe_dump(dict(keys), sort_keys=False))  # JSON has no numbers as keys
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", __name__, command, folder],
            stdin=subprocess.PIPE,  # its closing tells the process that we have died
            stdout=subprocess.PIPE,
            stderr=None if sys.stderr.isatty() else subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches it once, through us
        )
        _wait_for(process)
        if not Path(folder, "result").exists():
            raise RunError(f"{command} ended with status {process.returncode}. Repeat the call to go on.")
        result = json.loads(Path(folder, "result").read_text())
    if "error" in result:
        raise (UserError if result["is_mistake"] else RunError)(result["error"])
    return msgspec.convert(result["config"], Config)


def _wait_for(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    pairs = (process.stdout, sys.stdout), (process.stderr, sys.stderr)
    relays = [threading.Thread(target=_relay, args=pair, daemon=True) for pair in pairs if pair[0]]
    for relay in relays:
        relay.start()
    try:
        process.wait()
    finally:
        process.send_signal(signal.SIGINT)  # nothing happens if it has ended
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
        finally:
            process.kill()
            process.wait()
            process.stdin.close()
        for relay in relays:
            relay.join(_SECONDS_FOR_LAST_OUTPUT)


def _relay(source: IO[bytes], target: IO[str]) -> None:
    """A notebook shows only what is written to its own `sys.stdout` and `sys.stderr`."""
    with source:
        for text in codecs.iterdecode(source, "utf-8", "replace"):
            print(text, end="", file=target, flush=True)


def _serve(command: str, folder: Path) -> None:
    """The other end of `run_in_process`."""
    prepare_command()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller may have been ignoring it
    threading.Thread(target=_end_with_caller, daemon=True).start()

    def reply(**result: object) -> None:
        (folder / "result").write_text(json.dumps(result))

    try:
        request = compose_keywords(yaml.safe_load((folder / "keys").read_text()))
        run_command(command, request, show=lambda _: None)
        reply(config=asdict(request.config))
    except (UserError, RunError, OSError) as error:
        reply(error=str(error), is_mistake=isinstance(error, UserError))
    except stop_request.Stopped:
        reply(error="stopped as asked, with all work saved. Repeat the call to go on.", is_mistake=False)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        reply(error=f"{type(error).__name__}: {first_line(error)}", is_mistake=False)
        raise


def _end_with_caller() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    _serve(sys.argv[1], Path(sys.argv[2]))
