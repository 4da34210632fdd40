"""A private Ray instance that listens on loopback and contacts nobody."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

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
def local_ray(cpus: int, gpus: int, worker_environment: Mapping[str, str], echo_workers: bool) -> Iterator[None]:
    """Run Ray for the length of the block. `cpus` and `gpus` are what it may hand out, not what exists."""
    os.environ.update(PRIVATE_ENVIRONMENT)
    # Only processes that inherit this token can use the instance. Ray would otherwise keep one in HOME.
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    real_home = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="tf-train-") as home:
        # Even with usage statistics off, Ray asks cloud metadata addresses who hosts it unless it finds this
        # file in HOME. Its daemons get a home of ours, and workers get the real one back.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        os.environ.update(HOME=home, PYTHONUSERBASE=site.getuserbase())
        try:
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                log_to_driver=echo_workers,
                logging_level=logging.INFO if echo_workers else logging.CRITICAL,
                runtime_env={"env_vars": {**worker_environment, "HOME": real_home}},
            )
        finally:
            os.environ["HOME"] = real_home
        try:
            yield
        finally:
            ray.shutdown()
