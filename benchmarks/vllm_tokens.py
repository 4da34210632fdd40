"""The tokens that vLLM computes for multiple choice, over the fewest that the job needs. It prints a Markdown table.

python benchmarks/vllm_tokens.py DATA [PROBLEMS]

It runs vLLM's own scheduler and prefix cache on a CPU. The count does not depend on the weights, so the model is a tiny
random one with SmolLM2's tokenizer.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tf_train.checkpoints.base_model import resolve_base
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.config.schema import Eval
from tf_train.engines.hf.prefix_tree import new_tokens
from tf_train.engines.interface import Engine, EngineJob, EngineSpec
from tf_train.evaluation.workers.shards import cut_into_shards
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.measurements import PreparedTask, prepare_task

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from vllm_on_cpu.plain_plugin import computed_tokens, registered

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = {"arc_challenge": None, "hellaswag": None, "mmlu": 5}


def tiny_model(folder: Path) -> Path:
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 32}
    config = AutoConfig.from_pretrained(TOKENIZER, num_attention_heads=1, num_key_value_heads=1, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def count(engine: Engine, base: Checkpoint, tasks: Sequence[PreparedTask]) -> list[int]:
    """The fewest tokens, those that vLLM computed, and those of every distinct choice with its whole question."""
    shards = cut_into_shards([(base, task, [(problem, 0) for problem in task.problems.values()]) for task in tasks], 1)
    jobs = [EngineJob(shard.key, base, shard.prepared.requests(base, shard.slots)) for shard in shards]
    sequences = sorted({request.read for job in jobs for request in job.requests})
    with computed_tokens(engine) as counts:
        while jobs or engine.busy:
            if jobs and engine.has_room:
                engine.submit(jobs.pop(0))
            engine.step()
    return [sum(new_tokens(sequences)), sum(counts), sum(map(len, sequences))]


def main(data_dir: str, limit: int, folder: Path) -> None:
    base = resolve_base(str(tiny_model(folder / "model")), RunFolder(folder)).as_step_zero()
    engine, rows = EngineSpec("vllm", base.folder, "float32", 0, longest=4096).start(), {}
    engine._serve(base)  # starts vLLM
    for name, examples in EXAMPLES.items():
        settings = Eval(limit=limit // 4 if examples else limit, few_shot=examples)
        tasks = load_tasks([name], data_dir, settings)
        prepared = [prepare_task(task, settings, 0, Renderer(base.folder), "vllm", "float32") for task in tasks]
        rows[name] = [sum(len(task.problems) for task in prepared), *count(engine, base, prepared)]
    rows["All"] = list(map(sum, zip(*rows.values(), strict=True)))
    print("| Task | Problems | Fewest tokens | Computed | Ratio | With nothing shared |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, (problems, fewest, computed, unshared) in rows.items():
        print(
            f"| {name} | {problems} | {fewest:,} | {computed:,} | {computed / fewest:.2f} | {unshared / fewest:.2f} |"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, registered(Path(scratch)):
        main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 256, Path(scratch))
