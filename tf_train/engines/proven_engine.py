"""An engine that proves itself on each checkpoint. No reply leaves it before that checkpoint's probe has passed."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.engines import probe
from tf_train.engines.added_tokens import load_tokenizer
from tf_train.engines.hf.batching import Work
from tf_train.engines.hf.reference import NoReference, Reference
from tf_train.engines.interface import (
    Engine,
    EngineJob,
    EngineSpec,
    NeedsNewProcess,
    ProbeFailed,
    Replies,
    not_a_number,
)
from tf_train.engines.registry import REWARD_ENGINE
from tf_train.errors import RunError, UserError
from tf_train.prompting.requests import Decoding


def start_proven(spec: EngineSpec, warn: Callable[[str], None], log: Callable[[str], None]) -> Engine:
    """A reward model is no language model, and its engine is plain transformers already."""
    return spec.start() if spec.name == REWARD_ENGINE else ProvenEngine(spec, warn, log)


@dataclass(eq=False)
class _Proof:
    checkpoint: Checkpoint
    after_reload: bool
    steps: Work[None] = field(init=False)  # each runs up to something that it must wait for
    held: dict[int, Replies] = field(default_factory=dict)  # the real jobs' replies, until the proof is over
    is_over: bool = False
    error: UserError | RunError | None = None


class ProvenEngine:
    """The probe shares the engine's batch with the real work, so it meets what that work meets.

    Where it fails, `step` raises `ProbeFailed`. Once there is no safer way left, the checkpoint's jobs end in an error.
    """

    def __init__(self, spec: EngineSpec, warn: Callable[[str], None], log: Callable[[str], None]) -> None:
        self._spec, self._warn, self._log = spec, warn, log
        self._engine = replace(spec, longest=spec.longest and max(spec.longest, probe.LONGEST)).start()
        self._prompts = probe.prompts(load_tokenizer(spec.base))
        self._newest: _Proof | None = None
        self._proofs: dict[int, _Proof] = {}  # of each job that has not been returned
        self._keys = count(-1, -1)  # of the probe's own jobs
        self._asked: set[int] = set()  # those that the engine has yet to answer
        self._probe_replies: dict[int, Replies] = {}
        self._thread, self._allowed = ThreadPoolExecutor(1), probe.allowed_error(spec.dtype)
        self._has_reference = True
        # By the weights. A checkpoint that comes back mostly draws the same rows, as with each call of a sampler.
        self._exact: dict[str, tuple[list[list[int]], probe.LogProbs]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._proofs) or self._engine.busy

    @property
    def has_room(self) -> bool:
        """Not in mid-probe, or other weights would come between its jobs. Each open proof also holds a whole model."""
        open_proofs = {proof for proof in self._proofs.values() if not proof.is_over}
        return self._engine.has_room and not self._asked and len(open_proofs) < 2

    def submit(self, job: EngineJob) -> None:
        proof = self._newest
        if not proof or proof.checkpoint.weights != job.checkpoint.weights or proof.error:
            proof = self._begin_proof(job.checkpoint)
        self._engine.submit(job)
        self._proofs[job.key] = proof

    def step(self) -> Mapping[int, Replies]:
        for key, replies in self._engine.step().items() if self._engine.busy else ():
            (self._proofs[key].held if key in self._proofs else self._probe_replies)[key] = replies
            self._asked.discard(key)
        done: dict[int, Replies] = {}
        for proof in dict.fromkeys(self._proofs.values()):
            self._advance(proof)
            while proof.is_over and proof.held:
                key, replies = proof.held.popitem()
                done[key] = proof.error or replies
                del self._proofs[key]
        return done

    def _begin_proof(self, checkpoint: Checkpoint) -> _Proof:
        before = self._newest
        reloads = bool(before and not self._spec.together(before.checkpoint, checkpoint))
        if reloads and not (self._spec.reloads and self._has_reference):
            raise NeedsNewProcess
        # It is the newest even if the engine refuses it, since the engine may have loaded a part of it.
        self._newest = proof = _Proof(checkpoint, reloads or bool(before and before.after_reload))
        proof.steps = self._prove(proof)
        self._advance(proof)
        if proof.error:
            raise proof.error
        return proof

    def _advance(self, proof: _Proof) -> None:
        try:
            next(proof.steps)
        except StopIteration:
            proof.is_over = True
        except (UserError, RunError) as error:
            proof.is_over, proof.error = True, error

    def _prove(self, proof: _Proof) -> Work[None]:
        checkpoint = proof.checkpoint
        responses = yield from self._reply_to(self._ask(checkpoint, self._prompts, probe.DECODING))
        own = probe.Probe(self._prompts, responses)
        choices, texts = self._ask(checkpoint, own.continuations), self._ask(checkpoint, own.passages)
        own.read_scores((yield from self._reply_to(choices)), (yield from self._reply_to(texts)))
        try:
            error, path, allowed = yield from self._against_reference(own, checkpoint)
            source = "plain transformers in float32"
        except NoReference as reason:
            checkpoint.check_unchanged()
            self._go_without_reference(reason)
            (error, path), source = own.error_within_the_engine(), "its own decoding"
            allowed = probe.ALLOWED_WITHIN_AN_ENGINE[self._spec.dtype] if math.isfinite(error) else math.nan
        if not math.isfinite(allowed):
            raise not_a_number(checkpoint.name)
        if error > allowed:
            self._give_up(
                proof,
                f"{checkpoint.name}: the {self._spec.name} engine's {path} differs from {source} by {error:.2g} nats "
                f"a token, and {self._spec.dtype} explains {allowed:.2g}",
            )
        self._log(f"step {checkpoint.step} passed its probe: off by {error:.2g} nats a token, of {allowed:.2g} allowed")

    def _against_reference(self, own: probe.Probe, checkpoint: Checkpoint) -> Work[tuple[float, str, float]]:
        """The error, the path that has it, and the most that is allowed."""
        rows, exact = self._exact.get(checkpoint.weights, ([], []))
        if rows == own.rows and (worst := own.worst_error(exact))[0] <= self._allowed:
            return *worst, self._allowed
        checkpoint.check_unchanged()
        reference, dtype = Reference(self._spec, checkpoint), self._spec.dtype
        checkpoint.check_unchanged()
        exact = yield from self._beside_the_engine(lambda: reference.log_probs(own.rows))
        self._exact[checkpoint.weights] = own.rows, exact
        error, path = own.worst_error(exact)
        if error > self._allowed:  # the checkpoints of a run round alike, so the last one's allowance mostly serves
            rounded = yield from self._beside_the_engine(lambda: reference.log_probs(own.rows, rounded=True))
            if not math.isfinite(allowed := probe.allowed_error(dtype, exact, rounded)):
                return error, path, allowed
            self._allowed = allowed
        return error, path, self._allowed

    def _beside_the_engine(self, compute: Callable[[], probe.LogProbs]) -> Work[probe.LogProbs]:
        """A GPU goes on with its batch while the CPU computes."""
        if not self._spec.gpus:
            return compute()
        computing = self._thread.submit(compute)
        while not wait([computing], timeout=0 if self._engine.busy else 0.1).done:
            yield
        return computing.result()

    def _go_without_reference(self, reason: NoReference) -> None:
        if self._has_reference:
            self._warn(
                f"the engine is checked only against itself, since plain transformers cannot check this model: "
                f"{reason}. Full weights are loaded anew for each checkpoint."
            )
        self._has_reference = False

    def _give_up(self, proof: _Proof, cause: str) -> None:
        spec = self._spec
        if proof.after_reload and spec.reloads:
            raise ProbeFailed(f"{cause}. From here on, full weights are loaded anew and not swapped in", "reloads")
        if spec.shortcuts:
            raise ProbeFailed(f"{cause}. From here on, the engine runs without its shortcuts", "shortcuts")
        other = "eval.engine=transformers" if spec.name == "vllm" else "eval.dtype=float32"
        raise RunError(
            f"{cause}, even without its shortcuts. None of these numbers was stored. Upgrade transformers and the "
            f"engine, or try {other}."
        )

    def _ask(self, checkpoint: Checkpoint, requests: Sequence[Any], decoding: Decoding | None = None) -> int:
        self._engine.submit(EngineJob(key := next(self._keys), checkpoint, requests, decoding))
        self._asked.add(key)
        return key

    def _reply_to(self, key: int) -> Work[list[Any]]:
        while key not in self._probe_replies:
            yield
        if isinstance(replies := self._probe_replies.pop(key), Exception):
            raise replies
        return replies
