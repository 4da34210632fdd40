"""Peak memory of a training step: packed rows against VERL's padded ones, and the dry run's estimate against both.

python benchmarks/training_memory.py [packing|estimate]

Each case takes two optimiser steps through VERL's engine, in processes of its own. On GPUs the peak is torch's own
count. On a CPU it is the growth of the resident set, with an allocator that gives every large block back at once.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tf_train.runtime.machine import Machine

SHAPES = {
    "wide vocabulary": {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 49152},
    "deep, tied": {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 16, "vocab_size": 8192}
    | {"tie_word_embeddings": True},
    "wide layers": {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "vocab_size": 16384},
}
SKEWED = {"shape": "wide vocabulary", "lengths": [1024] + [32] * 15, "budget": 2048}
CASES = {
    "packing": [SKEWED | {"padded": True}, SKEWED],
    "estimate": [
        {"shape": "wide vocabulary", "lengths": [1024] * 4, "budget": 2048},
        {"shape": "wide vocabulary", "lengths": [1024] * 4, "budget": 2048, "rank": 16},
        {"shape": "deep, tied", "lengths": [1024] * 4, "budget": 2048},
        {"shape": "deep, tied", "lengths": [512] * 4, "budget": 1024, "checkpointing": False},
        {"shape": "wide layers", "lengths": [256] * 2, "budget": 256},
        {"shape": "wide layers", "lengths": [256] * 2, "budget": 256, "processes": 2},
        {"shape": "wide layers", "lengths": [1024] * 2, "budget": 1024, "processes": 2, "rank": 16},
        {"shape": "wide layers", "lengths": [64] * 2, "budget": 64, "rank": 16, "dtype": "bfloat16"},
    ],
}
DEVICE = "cuda" if Machine.here().gpus else "cpu"
# A CPU with no bfloat16 instructions keeps a float32 copy of each product, which a GPU does not.
DTYPE = "bfloat16" if DEVICE == "cuda" else "float32"
DEFAULTS = {"padded": False, "rank": 0, "processes": 1, "dtype": DTYPE, "checkpointing": True}


def make_model(folder: Path, shape: str) -> None:
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    heads = SHAPES[shape]["hidden_size"] // 64
    config = LlamaConfig(**SHAPES[shape], num_attention_heads=heads, num_key_value_heads=heads // 2)
    LlamaForCausalLM(config).save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, [])), eos_token="a").save_pretrained(folder)


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def start_engine(case: dict, folder: Path):
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

    from tf_train.config.compose import compose_config
    from tf_train.training.job import Placement, TrainerJob
    from tf_train.training.plan import plan_phases
    from tf_train.training.verl_config import build_config

    keys = [f"train.lora_rank={case['rank']}", f"train.verl.sft.engine.mixed_precision.param_dtype={case['dtype']}"]
    (plan,) = plan_phases(compose_config(["study=sft", "train.data=x", *keys])[0])
    config = build_config(TrainerJob(str(folder), plan, Placement(DEVICE, case["processes"], 1), {}, str(folder), 0, 1))
    config.model.enable_gradient_checkpointing = case["checkpointing"]
    config.model.use_remove_padding = not case["padded"]
    sections = [omega_conf_to_dataclass(config[name]) for name in ("model", "engine", "optim", "checkpoint")]
    sections[0].model_type = "language_model"
    engine = (FSDPEngineWithLMHead if case["padded"] else partial(EngineRegistry.new, "language_model", "fsdp2"))(
        *sections
    )
    engine.initialize()
    return engine


def take_step(engine, lengths: list[int], budget: int) -> None:
    import torch
    from verl.utils import tensordict_utils
    from verl.workers.utils.losses import sft_loss

    places = [torch.arange(length) for length in lengths]
    columns = {"input_ids": places, "position_ids": places, "loss_mask": [(each > 0).long() for each in places]}
    batch = tensordict_utils.get_tensordict(
        {name: torch.nested.as_nested_tensor(rows, layout=torch.jagged) for name, rows in columns.items()},
        {"use_remove_padding": engine.use_remove_padding, "use_dynamic_bsz": True, "max_token_len_per_gpu": budget}
        | {"temperature": 1.0},
    )
    with engine.train_mode():
        engine.train_batch(batch, partial(sft_loss, config=None))


def measure(case: dict, folder: Path, rank: int) -> None:
    import torch

    from tf_train.training.trainers.worker_setup import prepare_worker

    backend = "gloo" if DEVICE == "cpu" else "cpu:gloo,cuda:nccl"
    store = f"file://{folder}/store-{os.getppid()}-{case['number']}"
    torch.distributed.init_process_group(backend, store, rank=rank, world_size=case["processes"])
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    prepare_worker(0)
    # A first engine loads the libraries' code and buffers, which are no part of the model's memory.
    take_step(start_engine(case, folder / "small"), [8], 8)
    before = resident("VmRSS")
    engine = start_engine(case, folder)
    take_step(engine, [8], 8)  # Adam makes its moments in the first step
    Path("/proc/self/clear_refs").write_text("5")
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    take_step(engine, case["lengths"], case["budget"])
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else resident("VmHWM") - before
    (folder / f"result-{rank}.json").write_text(json.dumps([peak, time.perf_counter() - started]))
    torch.distributed.destroy_process_group()


def run_case(case: dict, folder: Path) -> tuple[int, float]:
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "0"}
    if DEVICE == "cpu":
        environment |= {"VERL_PLATFORM": "cpu", "VERL_USE_EXTERNAL_MODULES": "tf_train.training.trainers.cpu.platform"}
    with (folder / "log").open("w") as log:
        command = [sys.executable, __file__, "measure", json.dumps(case), folder]
        processes = [
            subprocess.Popen([*command, str(rank)], env=environment, stdout=log, stderr=log)
            for rank in range(case["processes"])
        ]
        if any([process.wait() for process in processes]):  # noqa: C419  # wait for all of them
            sys.exit((folder / "log").read_text())
    return tuple(json.loads((folder / "result-0.json").read_text()))


def main(parts: list[str]) -> None:
    from tf_train.checkpoints.model_size import ModelSize
    from tf_train.training.memory import TrainingStep

    SHAPES["small"] = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
    with tempfile.TemporaryDirectory() as scratch:
        for number, own in enumerate(case for part in parts for case in CASES[part]):
            case, folder = DEFAULTS | own | {"number": number}, Path(scratch, str(number))
            make_model(folder, case["shape"])
            make_model(folder / "small", "small")
            peak, seconds = run_case(case, folder)
            size, tokens = ModelSize.of_folder(folder), min(case["budget"], sum(case["lengths"]))
            settings = (case[name] for name in ("rank", "dtype", "checkpointing"))
            estimate = TrainingStep(size, case["processes"], tokens, *settings, device=DEVICE).peak_bytes
            shown = {name: value for name, value in own.items() if name != "lengths"}
            line = f"{shown}, {size.weights / 1e6:.0f}M weights: peak {peak / 2**20:.0f} MiB in {seconds:.1f} s"
            estimated = f", estimate {estimate / 2**20:.0f} MiB ({estimate / peak:.2f} times)"
            print(line if case["padded"] else line + estimated, flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(json.loads(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
    else:
        main(sys.argv[1:] or list(CASES))
