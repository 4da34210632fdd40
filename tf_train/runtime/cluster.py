"""Look at every node of an existing Ray cluster before any work is sent there."""

import os
import socket
import tempfile
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from tf_train.errors import UserError, root_cause
from tf_train.runtime.machine import Machine
from tf_train.runtime.node_facts import gather
from tf_train.runtime.ray_session import ray_session

_ANSWER_SECONDS = 180
# Ray may otherwise hide every GPU from a task that reserves none.
_SEE_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


def survey(address: str | None, out: Path, shared: Sequence[Path]) -> Machine:
    """Every node must have this release of tf-train, write to `out` and read `shared`, all at the same paths."""
    if address is None:
        return Machine.here()
    # Unprepared workers, since a node may lack tf-train.
    with ray_session(address, 0, 0, _SEE_ALL_GPUS, echo_workers=False, prepare_workers=False):
        import ray

        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=out, prefix=".visible-") as marker:
            pairs = list(zip(nodes, _ask(nodes, _report, [Path(marker.name), *shared]), strict=True))
        for node, report in pairs:
            _check_report(node, report, out, marker.name)
        # A head with no GPU takes no work.
        if not (workers := [pair for pair in pairs if pair[0]["Resources"].get("GPU")] or pairs):
            raise UserError(f"ray_address={address}: the cluster has no node with CPUs to hand out.")
        facts = tuple(_ask([node for node, _ in workers], gather, out))
    ray_gpus, ray_cpus = (int(min(node["Resources"].get(kind, 0) for node, _ in workers)) for kind in ("GPU", "CPU"))
    gpus = ray_gpus if all(report["has_gpu"] for _, report in workers) else 0
    cores = min(ray_cpus, *(report["cores"] for _, report in workers))
    node_ids = tuple(node["NodeID"] for node, _ in workers)
    return Machine(gpus, cores, len(workers), address, ray_gpus, ray_cpus, node_ids, facts)


def _check_report(node: dict[str, Any], report: dict[str, Any], out: Path, marker: str) -> None:
    name = f"{report['host']} ({node['NodeManagerAddress']})"
    if report["version"] != metadata.version("tf-train"):
        raise UserError(f"node {name} has tf-train {report['version']}. Install the same release on every node.")
    if report["unseen"] or not report["can_write"]:
        path = report["unseen"][-1] if report["unseen"] and report["unseen"][-1] != marker else out
        raise UserError(
            f"node {name} does not share {path}. Every node must see out= and the model at the same paths: "
            "put them, and HF_HOME, on a shared file system."
        )


def _ask(nodes: list[dict[str, Any]], question: Callable[[Any], Any], argument: object) -> list[Any]:
    """Each node's answer. They all work at once."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    tasks = [ray.remote(question).options(num_cpus=0, scheduling_strategy=there).remote(argument) for there in places]
    answers = []
    for node, task in zip(nodes, tasks, strict=True):
        try:
            answers.append(ray.get(task, timeout=_ANSWER_SECONDS))
        except ray.exceptions.RayError as error:
            raise UserError(
                f"node {node['NodeManagerAddress']} cannot run tf-train ({root_cause(error)}). "
                "Start Ray on every node from an environment that has it."
            ) from None
    return answers


def _report(paths: list[Path]) -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "version": metadata.version("tf-train"),
        "unseen": [str(path) for path in paths if not path.exists()],
        "can_write": os.access(paths[0].parent, os.W_OK),
        "has_gpu": any(Path("/dev").glob("nvidia[0-9]*")),
        "cores": len(os.sched_getaffinity(0)),
    }
