"""Take a tiny model through SFT, GRPO and a sweep, by the commands that users run."""

import math
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tf_train.checkpoints.checkpoint import MANIFEST, saved_steps, step_folder
from tf_train.config.arguments import override
from tf_train.doctor import tiny_study, verification
from tf_train.doctor.stage import explain, run_stage
from tf_train.doctor.verification import WrongResult
from tf_train.engines.resources import WorkerResources
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.diagnosis import Diagnosis, Severity
from tf_train.terminal import number_of, say

# A first start from a network file system, with nothing compiled yet, can take several minutes.
LIMIT_SECONDS = 900
_LEAST_BATCH = 8
_PROBLEMS_A_WORKER = 64  # one shard
_SFT = ["study=sft", "train.steps=6", "train.save_every=6", "train.lr=3e-3", f"train.lora_rank={tiny_study.LORA_RANK}"]
# All weights, where SFT trains an adapter: the sweep then loads both kinds of checkpoint.
_GRPO = ["study=grpo", "train.steps=2", "train.save_every=1", "train.lr=1e-3", "train.max_tokens=8"]


class Trial:
    """`keys` are the user's own, and `trainers` counts the processes that train, on all nodes."""

    def __init__(
        self, folder: Path, keys: Mapping[str, object], trainers: int, trains_on_gpus: bool, resources: WorkerResources
    ) -> None:
        self._folder, self._keys, self._resources = folder, keys, resources
        self._trainers, self._trains_on_gpus = trainers, trains_on_gpus
        self.logs: dict[str, str] = {}  # of the stages that failed or were warned of, by title
        tiny_study.write_study(folder, _PROBLEMS_A_WORKER * resources.workers)

    def sft(self) -> Diagnosis:
        return self._train("SFT", _SFT, lambda run: verification.verify_sft(run.read_metrics()[0]))

    def grpo(self) -> Diagnosis:
        dtype = "bfloat16" if self._trains_on_gpus else "float32"
        keys = [*_GRPO, f"train.reward={tiny_study.REWARD}"]
        return self._train("GRPO", keys, lambda run: verification.verify_grpo(run.read_metrics()[0], dtype))

    def sweeps(self) -> Iterator[Diagnosis]:
        resources = self._resources
        checkpoints = self._collect_checkpoints()

        def verify(run: RunFolder) -> str:
            scores = verification.read_scores(run)
            return verification.verify_checkpoints_differ(scores, checkpoints, resources.dtype)

        def compare(run: RunFolder) -> str:
            vllm = verification.read_scores(self._run_of("sweep"))
            return verification.verify_engines_agree(vllm, verification.read_scores(run), resources.dtype)

        tasks = f"tasks=[{tiny_study.CHOICES},{tiny_study.QUESTIONS}]"
        sweep = self._sweep("sweep", resources.engine, [tasks, "eval.samples=2", "eval.max_tokens=4"], verify)
        yield sweep
        if not sweep.failed:
            yield self._check_workers()
        if resources.engine == "vllm":
            # Without vLLM's scores, it still shows whether the other engine is a way out.
            check, verify_it = ("transformers", verify) if sweep.failed else ("engines", compare)
            yield self._sweep(check, "transformers", [f"tasks=[{tiny_study.CHOICES}]"], verify_it)

    def _train(self, check: str, keys: list[str], verify: Callable[[RunFolder], str]) -> Diagnosis:
        batch = self._trainers * math.ceil(_LEAST_BATCH / self._trainers)
        keys = [*keys, f"train.data={tiny_study.TRAINING_ROWS}", f"train.batch_size={batch}"]
        where = number_of(self._trainers, "GPU" if self._trains_on_gpus else "CPU worker")
        several_gpus = self._trains_on_gpus and self._trainers > 1
        return self._stage(check, ["train", *self._own_keys("train"), *keys], f"on {where}", several_gpus, verify)

    def _sweep(self, check: str, engine: str, keys: list[str], verify: Callable[[RunFolder], str]) -> Diagnosis:
        resources = self._resources
        arguments = ["eval", *self._own_keys("eval"), "checkpoints=to_score", f"eval.engine={engine}", *keys]
        return self._stage(check, arguments, f"with {engine} in {resources.dtype}", resources.gpus > 1, verify)

    def _stage(
        self, check: str, arguments: list[str], how: str, several_gpus: bool, verify: Callable[[RunFolder], str]
    ) -> Diagnosis:
        run = self._run_of(check)
        say(f"Trying {'a sweep' if arguments[0] == 'eval' else check} {how}...")
        command = [sys.executable, "-m", "tf_train", *arguments, f"model={tiny_study.MODEL}", f"out={run.path.name}"]
        done = run_stage(command, self._folder, self._output_of(check), LIMIT_SECONDS)
        if done.status == 0:
            try:
                return Diagnosis(check, Severity.OK, f"{verify(run)}, {how} ({done.seconds:.0f} s)")
            except WrongResult as wrong:
                self._keep_logs(check)
                return Diagnosis(check, Severity.FAILURE, wrong.cause, wrong.cure)
        return Diagnosis(check, Severity.FAILURE, *explain(done, self._keep_logs(check), several_gpus))

    def _check_workers(self) -> Diagnosis:
        """A sweep hands a broken worker's share to the others, and so ends well with a GPU that does not work."""
        resources = self._resources
        scored = verification.workers_that_scored(self._run_of("sweep").log("eval.log").read_text(errors="replace"))
        retry = re.search(r"trying part of step .* again: (.*)\.", self._output_of("sweep").read_text(errors="replace"))
        if scored >= resources.workers and not retry:
            gpus = f", on {number_of(resources.workers * resources.gpus, 'GPU')}" if resources.gpus else ""
            return Diagnosis("workers", Severity.OK, f"{resources.workers} of {resources.workers} scored{gpus}")
        self._keep_logs("sweep")
        cure = "The workers' log, in the doctor's file, names each one's node and GPUs."
        if retry:
            return Diagnosis("workers", Severity.FAILURE, f"a worker failed, and its work was redone: {retry[1]}", cure)
        # transformers starts so fast that the first workers may finish everything before the last is up.
        severity = Severity.FAILURE if resources.engine == "vllm" else Severity.WARNING
        cure = f"See whether other jobs hold GPUs in Ray. {cure}"
        return Diagnosis("workers", severity, f"only {scored} of {resources.workers} scored anything", cure)

    def _collect_checkpoints(self) -> int:
        """Both trainers' as one trajectory, so without the manifests that give each its own step. Counts them."""
        runs = [self._run_of("SFT"), self._run_of("GRPO")]
        trained = [step_folder(run, step) for run in runs for step in saved_steps(run)]
        for number, source in enumerate(trained, 1):
            shutil.copytree(source, self._folder / f"to_score/step_{number}", ignore=shutil.ignore_patterns(MANIFEST))
        if not trained:
            tiny_study.write_random_adapter(self._folder / "to_score/step_1")
        return max(1, len(trained))

    def _own_keys(self, section: str) -> list[str]:
        wanted = {key: value for key, value in self._keys.items() if key.rpartition(".")[0] in ("", section)}
        return [override(key, value) for key, value in wanted.items()]

    def _run_of(self, check: str) -> RunFolder:
        return RunFolder(self._folder / check.lower())

    def _output_of(self, check: str) -> Path:
        return self._folder / f"{check.lower()}.log"

    def _keep_logs(self, check: str) -> str:
        run = self._run_of(check)
        paths = {"output": self._output_of(check)} | {path.name: path for path in sorted(run.logs.glob("*.log"))}
        texts = {f"{check}: {name}": path.read_text(errors="replace") for name, path in paths.items()}
        self.logs |= texts
        return "\n".join(texts.values())
