"""The real workers in real child processes, forked from a server that has imported torch, which takes seconds."""

import multiprocessing
import os
from concurrent.futures import Future

from tf_train.analysis import votes
from tf_train.engines.resources import WorkerResources
from tf_train.evaluation.workers import checkpoint_cache, child_worker
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.report import writing

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["workers_imports"])


class Computed(list):
    """The jobs that workers were given.

    `interfere(job)` may raise, or return True to kill the job's worker. Each new worker first calls `in_worker`.
    """

    in_worker = None

    def interfere(self, job):
        return False


class Helper:
    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def end(self):
        pass


def watch(patch):
    computed, real_ask = Computed(), WorkerPool.ask

    def start_process(connection, environment):
        from workers_imports import serve

        os.umask(umask := os.umask(0o077))  # the server has the one that it started with
        child = _SERVER.Process(target=serve, args=(connection, environment, umask, computed.in_worker))
        with patch.context() as starting:  # the server does not get this process's path
            starting.setenv("PYTHONPATH", os.path.dirname(__file__), prepend=os.pathsep)  # noqa: PTH120
            child.start()
        while child.is_alive() and os.getpgid(child.pid) != child.pid:
            child.join(0.001)
        return child.pid, child.join

    def ask(pool, worker, spec, log, job, until_room):
        if job and computed.interfere(job):
            os.kill(worker.process._pid, 9)
        elif job:
            computed.append(job)
        real_ask(pool, worker, spec, log, job, until_room)

    patch.setattr(child_worker, "start_process", start_process)
    patch.setattr(WorkerPool, "ask", ask)
    patch.setattr(WorkerResources, "on_ray", False)  # even for several. Ray takes half a minute, and has its own tests
    patch.setattr(checkpoint_cache, "HelperProcess", Helper)
    # Figures and precise votes take seconds, and have tests of their own.
    patch.setattr(writing, "draw", lambda *_: None)
    patch.setattr(votes, "DRAWS", 200)
    return computed
