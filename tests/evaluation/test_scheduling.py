"""Who takes which shard, on a simulated clock, and what happens when a worker is lost."""

import heapq
import os
import random
import re
import signal
import subprocess
from collections import Counter, namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
from commands import TF_TRAIN, wait_until
from nodes import is_alive
from tiny import make_run, sums, write_rows
from trainers import stored_scores

from tf_train import load_outcomes
from tf_train.config.schema import Eval
from tf_train.engines import registry
from tf_train.engines.resources import WorkerResources
from tf_train.errors import UserError
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.evaluation.workers.shards import ShardQueue, cut_into_shards
from tf_train.prompting.requests import Decoding
from tf_train.runtime.machine import Machine

LONG_ANSWERS = namedtuple("Source", "most_slots decoding")(64, Decoding(16_000))


def simulate(checkpoints, outcomes, workers=8):
    """Each worker runs a shard at a time. Returns the share of time that they work, and how often weights move."""
    queue, chance, steps = ShardQueue(workers, lambda one, other: False), random.Random(0), range(checkpoints)
    queue.add(cut_into_shards([(SimpleNamespace(step=step), LONG_ANSWERS, range(outcomes)) for step in steps], workers))
    clock, held, work, loads = [(0.0, worker, None) for worker in range(workers)], {}, 0.0, 0
    while clock:
        now, worker, key = heapq.heappop(clock)
        if key is not None:
            queue.finish(worker, key)
        if shard := queue.take(worker, steps):
            loads += held.get(worker) != shard.checkpoint.step
            held[worker], seconds = shard.checkpoint.step, sum(chance.uniform(0.2, 1) for _ in shard.slots)
            work += seconds
            heapq.heappush(clock, (now + seconds, worker, shard.key))
    assert not queue.unfinished
    return work / (workers * now), loads


@pytest.mark.parametrize(
    ("checkpoints", "outcomes", "busy"), [(1, 30, 0.75), (1, 1920, 0.98), (9, 1920, 0.99), (50, 500, 0.99)]
)
def test_all_gpus_work_to_the_end_and_weights_seldom_move(checkpoints, outcomes, busy):
    share, loads = simulate(checkpoints, outcomes)
    assert share > busy
    assert loads <= checkpoints + 2 * 8


def test_the_first_worker_to_start_leaves_work_for_the_others():
    queue = ShardQueue(4, lambda one, other: True)
    queue.add(cut_into_shards([(SimpleNamespace(step=0), LONG_ANSWERS, range(256))], 4))
    while queue.take("early", [0]):
        pass
    assert sum(len(shard.slots) for shard in queue.held_by("early").values()) == 64


def test_adapters_join_a_batch_but_a_second_try_runs_alone():
    queue, steps = ShardQueue(1, lambda one, other: True), [1, 2]
    queue.add(cut_into_shards([(SimpleNamespace(step=step), LONG_ANSWERS, range(4)) for step in steps], 1))
    assert [queue.take("a", steps).checkpoint.step for _ in steps] == steps
    for shard in queue.take_back("a"):
        shard.failed_once = True
    assert queue.take("b", steps).checkpoint.step == 1
    assert queue.take("b", steps) is None


def test_workers_fill_the_gpus_and_no_more(monkeypatch):
    def of(machine, **settings):
        chosen = WorkerResources.of(Eval(**settings), machine).checked()
        return chosen.workers, chosen.reserved, chosen.gpus, chosen.engine

    monkeypatch.setattr(registry, "find_spec", lambda name: name)
    node, logical = Machine(gpus=8, cores=64), Machine(0, 2, nodes=2, address="auto", ray_gpus=2)
    assert of(node) == (8, 1, 1, "vllm")
    assert of(node, gpus_per_worker=4, dtype="float32") == (2, 4, 4, "transformers")
    assert of(logical) == (4, 1, 0, "transformers")
    with pytest.raises(UserError, match="needs 12 GPUs, and this machine has 8"):
        of(node, workers=3, gpus_per_worker=4)
    with pytest.raises(UserError, match="the cluster has 2 on each of 2 nodes"):
        of(logical, gpus_per_worker=3)


def test_a_lost_shard_is_tried_again_and_a_second_loss_names_its_checkpoint(evaluate, computed, model):
    make_run("out", model, steps=(2, 4, 6))
    tries = Counter()

    def interfere(job):
        tries[step := job.checkpoint.step] += 1
        return step == 4 or (step, tries[step]) == (2, 1)

    computed.interfere = interfere
    said = evaluate(status=1)
    assert re.search(r"error: 1 checkpoint is not scored. \S+step_4 \(step 4\) failed twice on pick", said)
    assert (tries, list(stored_scores("out"))) == ({0: 1, 2: 2, 4: 2, 6: 1}, [0, 2, 6])
    computed.interfere = lambda _: None
    evaluate()
    assert evaluate.steps == [4]


def test_an_engine_that_never_starts_is_not_tried_on_every_checkpoint(evaluate, computed, model):
    make_run("out", model, steps=range(1, 9))
    tries = []
    computed.interfere = lambda job: tries.append(job) or True
    assert "no worker has scored anything: its worker died" in evaluate(status=1)
    assert len(tries) == 6


def test_a_child_worker_ends_with_its_command(evaluate, computed, model):
    """The kernel closes a killed command's end of the socket, as this does."""
    with WorkerPool(WorkerResources.of(Eval(), Machine(0, 1))) as pool:
        pool.start()
        child = pool.workers[0].process
        pool.workers[0].call.result()
        assert is_alive(child._pid)
        child._connection.close()
        child._wait(60)
        assert not is_alive(child._pid)


@pytest.mark.parametrize("count", [1, 2], ids=["a child process hangs", "on Ray one hangs and another is killed"])
def test_lost_workers_are_replaced_and_the_results_are_the_same(evaluate, model, tmp_path, count):
    run, log = make_run(tmp_path / "ray", model), tmp_path / "ray/logs/eval.log"
    keys = [
        f"tasks=[{write_rows(Path('sums.jsonl'), sums((n, 1) for n in range(8)))}]",
        "eval.samples=2",
        "eval.max_tokens=99",
    ]
    command = [
        *TF_TRAIN,
        "eval",
        f"out={run.path}",
        *keys,
        f"eval.workers={count}",
        f"eval.stall_minutes={0.15 * count}",
    ]

    def workers():
        return list(dict.fromkeys(re.findall(r"worker (\d+): starting", log.read_text()))) if log.exists() else []

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as sweep:
        for number, ending in enumerate([signal.SIGSTOP, signal.SIGKILL][:count]):
            wait_until(lambda number=number: len(workers()) > number, sweep)
            os.kill(int(workers()[number]), ending)
        said = sweep.communicate(timeout=300)[1]
    assert sweep.returncode == 0, said
    assert ("its worker died" in said) == (count == 2)
    assert "no sign of life" in said
    assert not [pid for pid in map(int, workers()) if is_alive(pid)]
    make_run("out", model)
    evaluate(*keys)
    assert load_outcomes(run.path).response.tolist() == load_outcomes("out").response.tolist()
