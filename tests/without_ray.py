"""The real workers and engines in the test's own process, since starting Ray and importing torch take half a minute."""

import time
from concurrent.futures import Future

from tf_train.analysis import votes
from tf_train.evaluation.workers import checkpoint_cache
from tf_train.evaluation.workers.pool import WorkerHandle, WorkerPool
from tf_train.evaluation.workers.worker import Worker
from tf_train.report import writing


class Computed(list):
    """The jobs that workers were given. `interfere(job)` may raise, or return the cause of the worker's loss."""

    def interfere(self, job):
        return None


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


def install(patch):
    computed = Computed()

    def start(pool):
        pool.workers = pool.workers or [
            WorkerHandle(rank, Worker(), is_ready=True) for rank in range(pool.resources.workers)
        ]

    def ask(pool, worker, spec, log, job, until_room):
        worker.call = spec, log, job, until_room

    def answers(pool, *_):
        time.sleep(0.002)
        for worker in [each for each in pool.workers if each.call]:
            call, worker.call = worker.call, None
            if (job := call[2]) and (cause := computed.interfere(job)):
                yield worker, cause
            else:
                computed.extend([job] if job else [])
                yield worker, worker.actor.advance(*call)

    def replace(pool, worker):
        pool.workers[worker.rank] = WorkerHandle(worker.rank, Worker(), is_ready=True)

    for method in (start, ask, answers, replace):
        patch.setattr(WorkerPool, method.__name__, method)
    patch.setattr(Worker, "_write_to", lambda *_: None)
    patch.setattr(checkpoint_cache, "HelperProcess", Helper)
    # Figures and precise votes take seconds, and have tests of their own.
    patch.setattr(writing, "draw", lambda *_: None)
    patch.setattr(votes, "DRAWS", 200)
    return computed
