"""The real workers and engines in the test's own process, since starting Ray and importing torch take half a minute."""

import time
from concurrent.futures import Future

from tf_train.analysis import votes
from tf_train.evaluation.workers import scratch
from tf_train.evaluation.workers.crew import Crew, Hand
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

    def assemble(crew):
        crew.hands = crew.hands or [Hand(seat, Worker(), greeted=True) for seat in range(crew.staffing.workers)]

    def ask(crew, hand, spec, log, job, until_room):
        hand.question = spec, log, job, until_room

    def answers(crew, *_):
        time.sleep(0.002)
        for hand in [each for each in crew.hands if each.question]:
            question, hand.question = hand.question, None
            if (job := question[2]) and (cause := computed.interfere(job)):
                yield hand, cause
            else:
                computed.extend([job] if job else [])
                yield hand, hand.actor.advance(*question)

    def replace(crew, hand):
        crew.hands[hand.seat] = Hand(hand.seat, Worker(), greeted=True)

    for method in (assemble, ask, answers, replace):
        patch.setattr(Crew, method.__name__, method)
    patch.setattr(Worker, "_write_to", lambda *_: None)
    patch.setattr(scratch, "HelperProcess", Helper)
    # Figures and precise votes take seconds, and have tests of their own.
    patch.setattr(writing, "draw", lambda *_: None)
    patch.setattr(votes, "DRAWS", 200)
    return computed
