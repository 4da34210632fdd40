"""The peer: one `lm_eval` call for each checkpoint and task.

As a script this is lm_eval's own command line, which also prints how long its model computed.
"""

import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 0}
_BATCH_SIZES = (4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Call:
    seconds: float
    computing: float
    accuracy: float | None


@dataclass(frozen=True)
class Loop:
    model: str
    engine: str
    device: str
    dtype: str
    tasks: Path

    def call(self, checkpoint: Path | None, task: str, limit: int, batch_size: int | str) -> Call:
        settings, vllm = {"pretrained": self.model, "dtype": self.dtype}, self.engine == "vllm"
        if checkpoint and (checkpoint / "adapter_config.json").exists():
            settings["lora_local_path" if vllm else "peft"] = str(checkpoint)
        elif checkpoint:
            settings["pretrained"] = str(checkpoint)
        command = [sys.executable, __file__, "--model", "vllm" if vllm else "hf", "--tasks", f"own_{task}"]
        command += ["--model_args", ",".join(f"{key}={value}" for key, value in settings.items())]
        command += ["--include_path", str(self.tasks), "--limit", str(limit), "--batch_size", str(batch_size)]
        command += ["--output_path", str(self.tasks / "last.json"), *([] if vllm else ["--device", self.device])]
        started = time.monotonic()
        done = subprocess.run(command, capture_output=True, text=True)
        seconds = time.monotonic() - started
        if done.returncode:
            sys.exit(done.stderr)
        scores = json.loads(max(self.tasks.glob("last_*.json")).read_text())["results"][f"own_{task}"]
        computing = sum(map(float, re.findall(r"computed for (\S+) s", done.stdout)))
        return Call(seconds, computing, scores.get("acc_norm,none", scores.get("acc,none")))

    def best_batch_size(self, task: str, limit: int) -> int | str:
        """Tried in one process, on the first `limit` problems. vLLM batches by itself."""
        if self.engine == "vllm":
            return "auto"
        import lm_eval
        from lm_eval.models.huggingface import HFLM
        from lm_eval.tasks import TaskManager

        peer, seconds = HFLM(self.model, dtype=self.dtype, device=self.device), {}
        manager = TaskManager(include_path=str(self.tasks), include_defaults=False)
        # Generation gains from every further row, so its search starts at the top, and each ends past its best.
        for size in reversed(_BATCH_SIZES) if task == "gsm8k" else _BATCH_SIZES:
            peer.batch_size_per_gpu, started = size, time.monotonic()
            lm_eval.simple_evaluate(peer, tasks=[f"own_{task}"], limit=limit, task_manager=manager)
            seconds[size] = time.monotonic() - started
            if seconds[size] > 1.05 * min(seconds.values()):
                break
        return min(seconds, key=lambda size: seconds[size])


def write_tasks(folder: Path, data_dir: Path, samples: int, max_tokens: int) -> Path:
    """lm-eval's own definitions, over the rows in `data_dir`."""
    import lm_eval

    from tf_train.tasks.harness.loading import DEFINITIONS

    folder.mkdir()
    for name, definition in DEFINITIONS.items():
        split = "validation" if name in ("hellaswag", "winogrande") else "test"
        task: dict[str, Any] = {"include": str(Path(lm_eval.__file__).parent / "tasks" / definition), "tag": []}
        task |= {"task": f"own_{name}", "dataset_path": "json", "dataset_name": None, "test_split": split}
        task |= {"dataset_kwargs": {"data_files": {split: str(data_dir / name / f"{split}.jsonl")}}}
        task |= dict.fromkeys(["training_split", "validation_split", "fewshot_split"])
        if name == "gsm8k":
            stops = {"until": ["Q:", "</s>", "<|im_end|>"], "max_gen_toks": max_tokens}
            task |= {"repeats": samples, "generation_kwargs": SAMPLING | stops}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return folder


def _timed(method: Any) -> Any:
    def run(*arguments: Any, **options: Any) -> Any:
        started = time.monotonic()
        result = method(*arguments, **options)
        print(f"computed for {time.monotonic() - started} s")
        return result

    return run


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.registry import get_model

    peer_class = get_model(sys.argv[2])
    peer_class.loglikelihood, peer_class.generate_until = map(
        _timed, (peer_class.loglikelihood, peer_class.generate_until)
    )
    cli_evaluate()
