"""The memory that training takes on each GPU at its peak. docs/benchmarks.md compares this with measured peaks."""

from dataclasses import dataclass, replace

from omegaconf import DictConfig, OmegaConf

from tf_train.checkpoints.model_size import DTYPE_BYTES, ModelSize
from tf_train.engines.memory import RUNTIME_BYTES, MemoryEstimate, serving_bytes
from tf_train.terminal import in_units
from tf_train.training.job import TrainerJob
from tf_train.training.verl_config import SECTIONS, build_config, sequences_per_step

LOGIT_CHUNK_VALUES = {"cpu": 1 << 22, "cuda": 1 << 26}  # in float32 at once: a few hundred tokens on a GPU
_FRAGMENTATION = 1.1  # torch's allocator holds more than is in use of whatever comes and goes
_SLEEPING_VLLM_BYTES = 2 << 30  # its own CUDA context and graphs


@dataclass(frozen=True)
class TrainingStep:
    """One optimiser step under FSDP2, as the tensors that one process holds."""

    size: ModelSize
    processes: int
    tokens: int  # in a micro-batch, all taken to be learned
    lora_rank: int = 0
    dtype: str = "bfloat16"  # of the arithmetic, and of frozen weights. Trained weights are kept in float32
    checkpointing: bool = True
    offloaded: bool = False  # FSDP's offload policy: weights and optimiser stay on the CPU
    device: str = "cuda"

    @property
    def weight_bytes(self) -> int:
        if self.offloaded:
            return 0
        frozen = DTYPE_BYTES[self.dtype] * self.size.weights // self.processes if self.lora_rank else 0
        return frozen + self._trained

    @property
    def optimiser_bytes(self) -> int:
        return 2 * self._trained

    @property
    def peak_bytes(self) -> int:
        """A micro-batch after the first, when gradients are there already; or Adam's update, which copies a moment."""
        passing = self._gathered_bytes + self._activation_bytes
        return self.weight_bytes + self.optimiser_bytes + self._trained + max(passing, self._trained)

    @property
    def _trained(self) -> int:
        """One float32 copy of this process's share of the trained weights."""
        return 0 if self.offloaded else 4 * self.size.trained_weights(self.lora_rank) // self.processes

    @property
    def _gathered_bytes(self) -> int:
        """FSDP holds the unit in use, the next one, and a unit's gradient with its float32 copy for the reduction."""
        size, each = self.size, DTYPE_BYTES[self.dtype]
        table = size.vocabulary * size.hidden
        layer = max(0, size.weights - table * (1 if size.tied else 2)) // size.layers
        largest = max(table, layer)
        return each * (table + 2 * layer) + (each * largest if self.lora_rank else (each + 4) * largest)

    @property
    def _activation_bytes(self) -> int:
        size, each = self.size, DTYPE_BYTES[self.dtype]
        # For a token: what a layer keeps for its backward pass, where the norms work in float32.
        layer = each * (6 * size.hidden + 2 * size.key_width + 4 * size.intermediate) + 8 * size.hidden
        kept = size.layers * (each * size.hidden if self.checkpointing else layer)
        chunks = 3 * 4 * min(LOGIT_CHUNK_VALUES[self.device], self.tokens * size.vocabulary)
        # The logits are freed before the first layer's backward pass starts.
        return self.tokens * kept + max(self.tokens * each * size.vocabulary + chunks, self.tokens * 3 * layer // 2)


def estimate_training(job: TrainerJob, size: ModelSize, gpu_bytes: int) -> list[MemoryEstimate]:
    """From the config that VERL would get, so that the user's own keys count."""
    config, plan, keys = build_config(job), job.plan, SECTIONS[job.plan.method]
    engine, prefix = OmegaConf.select(config, keys.engine), f"train.verl.{plan.method}."
    longest, rows = job.longest_sequence, sequences_per_step(plan, "cuda") // job.placement.world_size
    step = TrainingStep(
        size=size,
        processes=engine.fsdp_size if 0 < engine.fsdp_size < job.placement.world_size else job.placement.world_size,
        tokens=min(OmegaConf.select(config, keys.micro_batch_tokens), rows * longest),
        lora_rank=plan.lora_rank,
        checkpointing=OmegaConf.select(config, keys.model).enable_gradient_checkpointing,
        offloaded=engine.offload_policy,
    )

    def on_a_gpu(step: TrainingStep) -> int:
        vllm = _SLEEPING_VLLM_BYTES if plan.method == "grpo" else 0
        passing = step.peak_bytes - step.weight_bytes
        return step.weight_bytes + int(passing * _FRAGMENTATION) + RUNTIME_BYTES + vllm

    half = (plan.max_tokens if plan.method == "grpo" else longest) // 2
    shorter = f"{prefix}{keys.micro_batch_tokens}={longest}" if longest < step.tokens else f"train.max_tokens={half}"
    changes = {
        f"{prefix}{keys.model}.enable_gradient_checkpointing=true": replace(step, checkpointing=True),
        shorter: replace(step, tokens=longest if longest < step.tokens else longest - half),
        "train.lora_rank=32": replace(step, lora_rank=step.lora_rank or 32),
        f"{prefix}{keys.engine}.offload_policy=true": replace(step, offloaded=True),
    }
    cures = [
        f"{key} (about {in_units(on_a_gpu(each))})" for key, each in changes.items() if on_a_gpu(each) <= gpu_bytes
    ]
    training = MemoryEstimate("training", on_a_gpu(step), gpu_bytes, [*cures, "more GPUs"])
    if plan.method == "sft":
        return [training]
    resident = 0 if engine.param_offload else step.weight_bytes
    if not engine.optimizer_offload:
        resident += step.optimiser_bytes
    rollout = config.actor_rollout_ref.rollout
    estimates = [training, _estimate_rollouts(rollout, size, longest, resident, gpu_bytes, job.placement.processes)]
    if plan.lora_rank and engine.param_offload:  # VERL loads the frozen weights too, beside vLLM's own
        served = DTYPE_BYTES["bfloat16"] * size.weights // rollout.tensor_model_parallel_size
        needed = step.weight_bytes + served + RUNTIME_BYTES + _SLEEPING_VLLM_BYTES
        cures = [f"{prefix}{keys.engine}.offload_policy=true", "more GPUs"]
        estimates.append(MemoryEstimate("sending the adapter", needed, gpu_bytes, cures))
    return estimates


def _estimate_rollouts(
    rollout: DictConfig, size: ModelSize, longest: int, resident: int, gpu_bytes: int, gpus: int
) -> MemoryEstimate:
    """vLLM takes a fixed share of each GPU, beside the trainer's weights and optimiser, and must fit within it."""
    prefix = "train.verl.grpo.actor_rollout_ref."
    share, beside = int(rollout.gpu_memory_utilization * gpu_bytes), resident + RUNTIME_BYTES
    needed = serving_bytes(size, longest, "bfloat16", rollout.tensor_model_parallel_size)
    room = int(20 * (gpu_bytes - beside) / gpu_bytes) / 20
    cures = [f"{prefix}rollout.gpu_memory_utilization={room:g}"] if needed <= room * gpu_bytes else []
    if needed > share:
        fitting = (n for n in (2, 4, 8) if gpus % n == 0 and serving_bytes(size, longest, "bfloat16", n) <= share)
        if enough := next(fitting, None):
            cures.append(f"{prefix}rollout.tensor_model_parallel_size={enough}")
        return MemoryEstimate("vLLM, within its share,", needed, share, cures or ["more or larger GPUs"])
    offload = " with ".join(f"{prefix}actor.fsdp_config.{part}_offload=true" for part in ("param", "optimizer"))
    return MemoryEstimate("rollouts", share + beside, gpu_bytes, [*cures, offload])
