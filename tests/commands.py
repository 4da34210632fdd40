"""Running the product in tests."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tf_train.cli import execute
from tf_train.runtime.ray_session import PRIVATE_ENVIRONMENT

TF_TRAIN = [sys.executable, "-m", "tf_train"]
CHECKOUT = Path(__file__).parents[1]
# The launch scripts look for tf-train and ray on PATH.
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
_OWN_USER = [] if os.geteuid() == 0 else ["--map-root-user"]


def tf_train(*arguments, status=0):
    """In this process, which saves importing torch again."""
    assert execute([str(argument) for argument in arguments]) == status


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def wait_until(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None, "the command ended first"
        assert time.monotonic() < deadline
        time.sleep(0.005)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def in_namespace(kind, script):
    """The start of a command line that runs `script`, and then its arguments, in a new Linux namespace."""
    prefix = ["unshare", *_OWN_USER, kind, "sh", "-ec", f'{script}; exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip(f"cannot make a namespace with unshare {kind}")
    return prefix


def run_watched(command, folder):
    """Run with no network and none of the settings that keep Ray quiet. Return every address that it tried."""
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    helping = {*PRIVATE_ENVIRONMENT, "RAY_AUTH_TOKEN", "DO_NOT_TRACK", "WANDB_MODE"}
    environment = {k: v for k, v in os.environ.items() if k not in helping and not k.endswith("_OFFLINE")}
    environment["HOME"] = str(folder / "home")
    trace = folder / "trace"
    watch = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-s0", "-o", trace]
    isolated = in_namespace("--net", "ip link set lo up")
    subprocess.run([*isolated, *watch, *map(str, command)], env=environment, cwd=folder, check=True)
    found = re.findall(r'sin6?_port=htons\((\d+)\).*?"([0-9a-f.:]+)"', trace.read_text())
    return {(address, int(port)) for port, address in found}


def beyond_loopback(addresses):
    """A resolver may listen on loopback, but what it is asked goes further."""
    assert addresses, "the trace saw nothing, not even Ray's own connections"
    return {(host, port) for host, port in addresses if port == 53 or not re.fullmatch(r"(::ffff:)?127\..*|::1", host)}
