"""The time that one checkpoint spends on `drift`, against 100 problems of GSM8K, on one engine with the model loaded.

python benchmarks/drift_cost.py DATA [MODEL]
"""

import sys
import tempfile
import time
from itertools import count

from tf_train.checkpoints.base_model import resolve_base
from tf_train.config.schema import Eval
from tf_train.engines.interface import EngineJob, EngineSpec
from tf_train.engines.resources import WorkerResources
from tf_train.evaluation.workers.shards import cut_into_shards
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.machine import Machine
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.measurements import PreparedTask, prepare_measurements


def main(data_dir: str, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        base = resolve_base(model, RunFolder(scratch))
    settings, checkpoint, keys = Eval(per_task={"gsm8k": {"limit": 100}}), base.as_step_zero(), count()
    resources = WorkerResources.of(settings, Machine.here())
    engine = EngineSpec(resources.engine, base.folder, resources.dtype, resources.gpus, 4096).start()
    behaviour, samples, likelihood, gsm8k = (
        prepared
        for task in load_tasks(["drift", "gsm8k"], data_dir, settings)
        for prepared in prepare_measurements(
            task, settings, 0, Renderer(base.folder), resources.engine, resources.dtype
        )
    )

    def timed(prepared: PreparedTask, what: str) -> tuple[float, list]:
        slots = [(problem, 0) for problem in prepared.problems.values()]
        shards, replies, began = (
            {next(keys): each for each in cut_into_shards([(checkpoint, prepared, slots)], 1)},
            {},
            time.process_time(),
        )
        for key, shard in shards.items():
            engine.submit(EngineJob(key, checkpoint, prepared.requests(checkpoint, shard.slots), prepared.decoding))
        while engine.busy:
            replies |= engine.step()
        seconds = time.process_time() - began
        rows = prepared.responses(checkpoint, slots, [reply for key in shards for reply in replies[key]])
        tokens = sum(row.get("response_tokens") or row["tokens"] for row in rows)
        print(f"{what}: {tokens:,} tokens in {seconds:.0f} CPU-seconds", flush=True)
        return seconds, rows

    _, drawn = timed(samples, "The base's samples, once a run")
    likelihood.adopt(samples.finish(drawn, list(samples.problems.values())))
    drift = timed(likelihood, "Scoring those")[0] + timed(behaviour, "Its own responses")[0]
    print(f"drift takes {drift / timed(gsm8k, '100 problems of GSM8K')[0]:.2f} of GSM8K's time")


if __name__ == "__main__":
    main(*sys.argv[1:])
