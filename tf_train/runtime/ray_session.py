"""Ray for the length of a block: the user's cluster, or a private instance that contacts nobody."""

import logging
import os
import secrets
import signal
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from tf_train.errors import UserError, first_line
from tf_train.runtime.watchdog import start_watchdog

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
    with ExitStack() as stack:
        if address:
            _join(address, options)
        else:
            _start_private(stack, num_cpus=cpus, num_gpus=gpus, **options)
        import ray

        stack.callback(ray.shutdown)
        signal.signal(signal.SIGTERM, on_termination)  # Ray's handler prints a crash report
        yield


def _join(address: str, options: dict[str, Any]) -> None:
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


def _start_private(stack: ExitStack, **options: Any) -> None:
    os.environ.update(PRIVATE_ENVIRONMENT)
    # Only processes that inherit this token can use the instance. Ray would otherwise keep one in HOME.
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    watchdog = stack.enter_context(start_watchdog(os.getpid()))
    stack.callback(watchdog.kill)  # it is only for a command that is killed
    # Even with usage statistics off, Ray asks cloud metadata addresses who hosts it unless it finds this
    # file in HOME. So its daemons get a home of ours.
    real_home, home = str(Path.home()), stack.enter_context(tempfile.TemporaryDirectory(prefix="tf-train-"))
    Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    os.environ.update(HOME=home, PYTHONUSERBASE=site.getuserbase())
    # Every new instance would give its first job the same id. VERL names the socket in /tmp that carries
    # weights to vLLM after that id, so two runs on one node would receive each other's weights.
    job_id = ray.JobID.from_int(1 + secrets.randbelow(2**31 - 1))
    try:
        with mock.patch("ray._private.state.next_job_id", return_value=job_id):
            ray.init(address="local", include_dashboard=False, **options)
    finally:
        os.environ["HOME"] = real_home
