"""Ray for the length of a block: the user's cluster, or a private instance that contacts nobody."""

import logging
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from tf_train.errors import UserError, first_line

# Ray reads the first of these when it is imported, so they are set before any import of it.
PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@contextmanager
def ray_session(
    address: str | None,
    cpus: int,
    gpus: int,
    worker_environment: Mapping[str, str],
    echo_workers: bool,
    prepare_workers: bool = True,
) -> Iterator[None]:
    """With no `address`, `cpus` and `gpus` are what a new instance may hand out, not what exists."""
    options: dict[str, Any] = {
        "log_to_driver": echo_workers,
        "logging_level": logging.INFO if echo_workers else logging.CRITICAL,
        # Ray's daemons may have been given another home, to keep them quiet.
        "runtime_env": {"env_vars": {**worker_environment, "HOME": str(Path.home())}},
    }
    if prepare_workers:
        options["runtime_env"]["worker_process_setup_hook"] = "tf_train.runtime.environment.prepare_process"
    on_termination = signal.getsignal(signal.SIGTERM)
    with _joined(address, options) if address else _private(cpus, gpus, options):
        import ray

        signal.signal(signal.SIGTERM, on_termination)  # Ray's handler prints a crash report
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def _joined(address: str, options: dict[str, Any]) -> Iterator[None]:
    import ray

    try:
        if address != "auto":  # Ray would try for many minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, **options)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(
            f"ray_address={address}: cannot join that cluster: {first_line(error).rstrip('.')}. "
            "Give auto or the head's host:port, and run this command on one of the cluster's nodes."
        ) from None
    yield


@contextmanager
def _watchdog() -> Iterator[None]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("ray_watchdog.py")), str(os.getpid())]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()  # before its pipe closes


@contextmanager
def _private(cpus: int, gpus: int, options: dict[str, Any]) -> Iterator[None]:
    os.environ.update(PRIVATE_ENVIRONMENT)
    # Only processes that inherit this token can use the instance. Ray would otherwise keep one in HOME.
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    real_home = str(Path.home())
    with _watchdog(), tempfile.TemporaryDirectory(prefix="tf-train-") as home:
        # Even with usage statistics off, Ray asks cloud metadata addresses who hosts it unless it finds this
        # file in HOME. So its daemons get a home of ours.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        os.environ.update(HOME=home, PYTHONUSERBASE=site.getuserbase())
        # Every new instance would give its first job the same id. VERL names the socket in /tmp that carries
        # weights to vLLM after that id, so two runs on one node would receive each other's weights.
        job_id = ray.JobID.from_int(1 + secrets.randbelow(2**31 - 1))
        try:
            with mock.patch("ray._private.state.next_job_id", return_value=job_id):
                ray.init(address="local", num_cpus=cpus, num_gpus=gpus, include_dashboard=False, **options)
        finally:
            os.environ["HOME"] = real_home
        yield
