"""Every key that a command takes. `--help` is written from the `help` texts here."""

from dataclasses import dataclass, field
from typing import Any

TRAINERS = ("sft", "grpo")
METHODS = (*TRAINERS, "blend")
HOLDOUT = "holdout"  # the task that `train.holdout` makes
LOGGERS = ("tensorboard", "wandb")
DTYPES = ("float32", "bfloat16", "float16")
# These change only speed and memory. One that could change a response would have to be part of the protocol.
VLLM_OPTIONS = (
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "max_num_seqs", "max_num_batched_tokens", "max_loras"),
    *("enforce_eager", "enable_prefix_caching", "cpu_offload_gb", "disable_custom_all_reduce"),
)
PER_TASK = (
    *("limit", "samples", "temperature", "top_p", "top_k", "max_tokens", "stop", "chat_template", "system_prompt"),
    *("template_args", "few_shot", "metric", "filter", "grader", "columns", "likelihood", "kl", "until_decided"),
)
COLUMNS = (
    *("problem", "question", "answer", "choices", "id", "messages"),
    *("prompt", "response", "instruction", "input", "system", "tools", "text", "solution"),
)
# What Li et al. 2025 call the competitions, in lower case.
PUBLISHED_NAMES = {name: name for name in ("aime24", "aime25", "amc", "olympiad")} | {"hendrycks_math_500": "math500"}


def usual_lr(method: str, lora: bool) -> float:
    return {("sft", False): 1e-5, ("sft", True): 1e-4, ("grpo", False): 1e-6, ("grpo", True): 1e-5}[method, lora]


def _key(default: Any, text: str, **limits: Any) -> Any:
    """A key with its help text, and `least`, `most` or `one_of` where its values are limited."""
    metadata = {"help": text, **limits}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class VerlKeys:
    sft: dict[str, Any] = _key(dict, "Any key of VERL's SFT trainer: train.verl.sft.optim.weight_decay=0.1")
    grpo: dict[str, Any] = _key(dict, "Any key of its GRPO trainer: train.verl.grpo.actor_rollout_ref.rollout.n=16")


@dataclass
class Train:
    data: Any = _key(
        None,
        "gsm8k, deepscaler, arc_challenge, arc_easy, a file, or hub/id[:config[:split]]. "
        "A mixture by weight: 'train.data={arc_easy:9,gsm8k:1}'",
    )
    columns: dict[str, Any] = _key(dict, "Your data's names for ours: train.columns.response=extra_info.solution")
    drop_overlap: bool = _key(False, "Leave out the training rows that match a test problem of tasks=")
    holdout: Any = _key(
        None, "Rows, or a share of them, kept out of training and scored as the task holdout. auto: 10%, up to 500"
    )
    replay: float = _key(
        0.0, "SFT: the share of each batch, and of its loss, that is the base model's own responses", least=0, most=1
    )
    replay_prompts: str | None = _key(None, "A file of prompts for those responses. Default: the model writes them")
    replay_tokens: int = _key(256, "Cap on each of those responses", least=1, most=65_536)
    max_rows: int | None = _key(None, "Use a random subset of this many rows of each data set", least=1)
    steps: int = _key(100, "Optimiser steps, over as many epochs as they need", least=1, most=1_000_000)
    epochs: float | None = _key(None, "Passes over the data, instead of train.steps", least=1e-6, most=1_000_000)
    save_every: int | None = _key(10, "Steps between checkpoints. The last is always saved. null saves 8", least=1)
    batch_size: int = _key(32, "Prompts a step, over all GPUs together", least=1, most=65_536)
    lr: float | None = _key(None, "Default: 1e-5 in SFT, 1e-6 in GRPO, and ten times that with LoRA", least=0)
    lora_rank: int = _key(0, "0 trains all weights", least=0, most=512)
    lora_alpha: int | None = _key(None, "Default: twice the rank", least=1)
    max_tokens: int | None = _key(
        None, "Cap on the sequence in SFT (2048), and on the response in GRPO (512)", least=1, most=1_000_000
    )
    chat_template: bool | None = _key(None, "Default: on if the model has one, except for multiple choice")
    save_dtype: str | None = _key(None, "Default: bfloat16 for full weights on GPUs, else float32", one_of=DTYPES)
    reward: str | None = _key(None, "GRPO's reward, as module:function or file.py:function. Default: the grader")
    verl: VerlKeys = field(default_factory=VerlKeys)
    device: str | None = _key(None, "cuda or cpu. Default: cuda where there are GPUs", one_of=("cuda", "cpu"))
    rollout: str | None = _key(
        None, "GRPO's rollout engine: vllm or transformers. Default: vllm on GPUs", one_of=("vllm", "transformers")
    )
    processes: int | None = _key(None, "Trainer processes a node. Default: one a GPU, or one", least=1, most=64)
    side_by_side: int | None = _key(
        None, "Variants and seeds that train at once. Default: as many as fit on the GPUs, or one", least=1, most=1024
    )
    state_minutes: float = _key(30.0, "Also save the state to resume from after this many minutes", least=0)
    loggers: list[str] = _key(list, "Where else VERL sends its metrics: 'train.loggers=[tensorboard,wandb]'")


@dataclass
class Phase:
    """What is left unset comes from `Train`."""

    method: str | None = None
    data: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    drop_overlap: bool | None = None
    replay: float | None = None
    replay_prompts: str | None = None
    replay_tokens: int | None = None
    max_rows: int | None = None
    steps: int | None = None
    epochs: float | None = None
    save_every: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    max_tokens: int | None = None
    chat_template: bool | None = None
    save_dtype: str | None = None
    reward: str | None = None
    verl: VerlKeys = field(default_factory=VerlKeys)
    # For method=blend: "base", a phase or a step, and the shares of it to mix in.
    toward: str | None = None
    weights: list[float] | None = None

    def overrides(self) -> dict[str, Any]:
        own = ("method", "verl", "toward", "weights")
        given = {key: value for key, value in vars(self).items() if key not in own and value not in (None, {})}
        return {"epochs": None} | given if self.steps is not None else given  # its steps come before train.epochs


@dataclass
class Eval:
    limit: int | None = _key(None, "Score only the first N problems of each task", least=1)
    samples: int = _key(1, "Generated answers a problem", least=1, most=4096)
    temperature: float | None = _key(None, "0 is greedy. Default: 0 for one sample, 0.6 for more", least=0, most=100)
    top_p: float | None = _key(
        None, "Sample among the likeliest tokens that hold this share. Default: the task's, or 1", least=0, most=1
    )
    top_k: int | None = _key(None, "Sample among this many tokens. Default: the task's, or all", least=0)
    max_tokens: int | None = _key(None, "Cap on a generated answer. Default: the task's, or 512", least=1, most=10**6)
    stop: list[str] | None = _key(None, "Texts that end an answer, instead of the task's")
    chat_template: bool | None = _key(
        None, "Default: on for generated answers if the model has one, off for multiple choice"
    )
    system_prompt: str | None = _key(None, "Put before every question")
    template_args: dict[str, Any] = _key(dict, "For the chat template: eval.template_args.enable_thinking=false")
    few_shot: int | None = _key(None, "Examples before each question of an lm-eval task. Default: its own", least=0)
    metric: str | None = _key(None, "Which of an lm-eval task's metrics scores each problem")
    filter: str | None = _key(None, "Which of its filters finds the answer. Default: the first")
    grader: str | None = _key(None, "math, exact, contains, json, or your own as module:function or file.py:function")
    columns: dict[str, Any] = _key(dict, "Your file's names for ours: eval.columns.question=prompt")
    likelihood: bool = _key(False, "Also score each problem's reference solution by its likelihood")
    kl: bool = _key(False, "Also measure the KL divergence from the base model on each task's own prompts")
    until_decided: bool = _key(False, "Score each task's problems in a random order, until its verdicts are decided")
    per_task: dict[str, Any] = _key(dict, "One task's own value for a key above: eval.per_task.gsm8k.max_tokens=256")
    run_code: bool = _key(False, "Allow tasks that run the model's code, such as humaneval. It runs in a sandbox")
    engine: str | None = _key(None, "vllm or transformers. Default: the run's, or else vllm on GPUs, except in float32")
    dtype: str | None = _key(None, "Default: the run's, or else bfloat16 on GPUs and float32 on a CPU", one_of=DTYPES)
    workers: int | None = _key(None, "Default: as many as the GPUs allow, or one on a CPU", least=1, most=1024)
    gpus_per_worker: int | None = _key(None, "vLLM's tensor parallelism. Default: 1 where there are GPUs", least=0)
    vllm: dict[str, Any] = _key(dict, "vLLM's options for speed and memory: eval.vllm.gpu_memory_utilization=0.8")
    steps: list[int] = _key(list, "Score only these steps, and step 0: 'eval.steps=[32,256]'")
    every: int | None = _key(None, "Score only the steps that are multiples of this, and the last", least=1)
    recheck: bool = _key(False, "Score the last checkpoint again in other batches, to measure the engine's own noise")
    watch: bool = _key(False, "Score checkpoints as they appear. `run` sets the GPUs of eval.workers aside for it")
    watch_minutes: float = _key(120.0, "Stop watching after this long with no new checkpoint", least=0)
    stall_minutes: float = _key(30.0, "Replace a worker that gives no sign of life for this long", least=0.01)
    scratch_gb: float = _key(100.0, "Disk for downloaded and converted checkpoints. One always fits", least=0)
    allow_pickle: bool = _key(False, "Read checkpoints that have only .bin weights, with torch's safe loader")


@dataclass
class Judge:
    model: str | None = _key(None, "Compares answers that the rules reject with the reference. null turns it off")
    url: str | None = _key(None, "An OpenAI-compatible address that serves it, such as http://host:8000/v1")
    key_variable: str = _key("OPENAI_API_KEY", "The environment variable that holds that server's key")
    gpus: int | None = _key(None, "GPUs for each copy of the judge. Default: as many as it needs", least=0)
    optional: bool = _key(False, "Go on without the judge, with a warning, where the machine lacks its GPUs")


@dataclass
class Reward:
    model: str | None = _key(None, "For Best-of-N: Qwen's PRM, a sequence classifier, or log_prob for the model's own")
    aggregate: str = _key("mean", "A PRM's reward: the mean of its steps, or the last", one_of=("mean", "last"))
    gpus: int | None = _key(None, "GPUs for each copy of the reward model. Default: as many as it needs", least=0)
    max_tokens: int | None = _key(None, "Longer inputs get no reward. Default: the reward model's context", least=1)
    optional: bool = _key(False, "Go on without rewards, with a warning, where the machine lacks their GPUs")


@dataclass
class Report:
    margin: float = _key(0.03, "A change within this share counts as none, in verdicts and advice", least=0, most=1)
    target: str | None = _key(None, "The task to choose a checkpoint to ship for. Default: the one trained on")
    trained_on: dict[str, Any] = _key(dict, "The tasks that a phase trained on: report.trained_on.math=gsm8k")
    names: dict[str, Any] = _key(dict, "Your names for runs, by their folders: 'report.names={low_lr:Low rate}'")
    tasks: list[str] = _key(list, "The tasks that figures show, in this order. Default: those that changed most")
    checkpoints: int | None = _key(None, "Count this many, evenly spaced. Default: all, or 8 of more than 16", least=1)
    max_k: int = _key(64, "The largest budget of Temporal Sampling", least=1, most=512)
    max_t: int = _key(8, "The most checkpoints that it draws from", least=1, most=32)
    include_base: bool = _key(False, "Count the base model as the oldest of them")
    conventions: str = _key(
        "ours", "paper votes as Li et al. 2025 do, and prints their values", one_of=("ours", "paper")
    )
    budget: int = _key(8, "Samples a problem, for the advice on which checkpoints to keep", least=1, most=512)
    loggers: list[str] = _key(list, "Send the results there, by training step: 'report.loggers=[tensorboard,wandb]'")


@dataclass
class Sample:
    prompts: Any = _key(None, "A file of prompts, a text, or a list of texts. Default: the problems of tasks=")
    k: int = _key(8, "Responses to each prompt", least=1, most=4096)
    t: int | None = _key(None, "Number of recent checkpoints to sample from, in turn. Default: up to 8", least=1)
    steps: list[int] = _key(list, "Sample from these steps instead")
    include_base: bool = _key(False, "Count the base model as the oldest checkpoint")
    select: str = _key("vote", "vote, or reward: by reward.model, or else by log_prob", one_of=("vote", "reward"))
    output: str | None = _key(None, "Also write the answers to this JSON Lines file")


@dataclass
class Guard:
    tasks: list[str] = _key(
        list, "Stop training once a loss beyond report.margin, or a takeover, is established on one of these tasks"
    )


@dataclass
class Export:
    to: str | None = _key(None, "The folder to write the model to. Default: export/ in the run folder")
    step: int | None = _key(None, "The checkpoint to export. Default: the one that the report advises", least=0)
    run: str | None = _key(None, "The variant or other run that export.step is a step of. Default: out itself")
    dtype: str | None = _key(
        None, "Default: the checkpoint's own, or float32 where merging an adapter needs it", one_of=DTYPES
    )


@dataclass
class DryRun:
    gpus: int | None = _key(None, "Plan a dry run for nodes of this many GPUs. Default: this machine", least=1, most=64)
    gpu_gb: float | None = _key(None, "The memory of each of those GPUs. Default: this machine's, or 80", least=1)
    nodes: int = _key(1, "The number of those nodes", least=1, most=1024)
    verl_config: bool = _key(False, "After the plan, print the whole config that VERL would get")


@dataclass
class Config:
    out: str | None = _key(None, "The run folder. Repeating a command continues it")
    study: str | None = _key(
        None,
        "finetune, remedies, sft, grpo, three_phase, temporal_forgetting (also _lora, _sft and _released), or a YAML "
        "file",
    )
    description: str | None = _key(None, "A sentence or two for the top of the report")
    model: str | None = _key(None, "A hub id or folder: where training starts, and step 0 of the sweep")
    checkpoints: Any = _key(
        None,
        "A run, a trainer's folder, or a list of folders or hub ids: 'checkpoints=[org/a_step_32,org/a_step_64]'. "
        "Hub revisions: 'checkpoints=EleutherAI/pythia-160m@step*'. Default: those in out",
    )
    tasks: list[str] = _key(
        list,
        "drift, retention, holdout, arc_easy, arc_challenge, hellaswag, winogrande, gsm8k, aime24, aime25, amc, "
        "olympiad, math500, any lm-eval task or group, or files: 'tasks=[a,b]'",
    )
    trust_tasks: list[str] = _key(list, "lm-eval YAML files that a run names, and whose code you allow to run")
    source: Any = _key(
        None, "A table, or what lm-eval, lighteval, Inspect or VERL wrote. By step: 'source={0:a,100:b}'"
    )
    source_columns: dict[str, Any] = _key(dict, "That table's names for ours: source_columns.problem_id=uid")
    source_threshold: float | None = _key(None, "The lowest score in VERL's files that counts as right")
    compare: list[str] = _key(list, "Other runs to set beside this one in the report")
    data_dir: str | None = _key(None, "A folder with a subfolder for each data set, read instead of the hub")
    seed: int = _key(0, "Decides data order, adapter initialisation, rollouts and samples", least=0, most=2**31 - 1)
    dry_run: bool = _key(False, "Print the plan and stop. It needs no GPU, and downloads and writes nothing")
    ray_address: str | None = _key(None, "An existing Ray cluster: auto or host:port. Default: this machine alone")
    phases: dict[str, Phase] = _key(
        dict, "A phase's method (sft, grpo, blend) and its own train.* values: phases.math.steps=50"
    )
    branch_from: str | None = _key(None, "Start from another run's checkpoint: runs/first/checkpoints/step_4")
    control: list[str] = _key(list, "Phases to apply straight to the base model too, in a run of their own")
    other_models: list[str] = _key(list, "Repeat the study on these, each in a run of its own")
    variants: dict[str, Any] = _key(
        dict, "Repeat the study with other training keys, in out/runs/NAME: variants.low_lr.train.lr=1e-5"
    )
    seeds: list[int] = _key(list, "Train the study and each variant once with each of these seeds: 'seeds=[0,1,2]'")
    train: Train = field(default_factory=Train)
    guard: Guard = field(default_factory=Guard)
    eval: Eval = field(default_factory=Eval)
    judge: Judge = field(default_factory=Judge)
    reward: Reward = field(default_factory=Reward)
    report: Report = field(default_factory=Report)
    sample: Sample = field(default_factory=Sample)
    export: Export = field(default_factory=Export)
    plan: DryRun = field(default_factory=DryRun)
