"""Every key that a command takes. `--help` is written from the `help` texts here."""

from dataclasses import dataclass, field
from typing import Any

TRAINERS = ("sft", "grpo")
METHODS = (*TRAINERS, "blend", "average")
ALGORITHMS = {"grpo": "GRPO", "dapo": "DAPO", "gspo": "GSPO", "dr_grpo": "Dr. GRPO"}
HOLDOUT = "holdout"  # the task that `train.holdout` makes
ABILITIES = "abilities"
ABILITY_TASKS = tuple(
    f"{ABILITIES}_{name}"
    for name in ("tools", "thinking", "system", "languages", "refusals", "turns", "context", "stopping")
)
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


def method_name(method: str, algorithm: str | None) -> str:
    return ALGORITHMS[algorithm] if algorithm else method.upper()


def _key(default: Any, text: str, **limits: Any) -> Any:
    """A key with its help text, and `least`, `most` or `one_of` where its values are limited."""
    metadata = {"help": text, **limits}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class VerlKeys:
    sft: dict[str, Any] = _key(dict, "Any config key of VERL's SFT trainer: train.verl.sft.optim.weight_decay=0.1")
    grpo: dict[str, Any] = _key(
        dict, "Any config key of VERL's GRPO trainer: train.verl.grpo.actor_rollout_ref.rollout.n=16"
    )


@dataclass
class Train:
    data: Any = _key(
        None,
        "Training data: a file, a folder, a hub data set as org/name[:config[:split]], or gsm8k, deepscaler, "
        "arc_challenge or arc_easy. To mix several by weight: 'train.data={arc_easy:9,gsm8k:1}'",
    )
    columns: dict[str, Any] = _key(
        dict, "Which column of your data holds each field: train.columns.response=extra_info.solution"
    )
    drop_overlap: bool = _key(
        False, "Against data contamination: drop the training rows that match a test problem in tasks="
    )
    holdout: Any = _key(
        None, "Number or fraction of rows to keep out of training and score as the task holdout. auto is 10%, up to 500"
    )
    anchor: float = _key(
        0.0,
        "In SFT, the weight of a KL loss that holds the model to its base on general prompts. 0 is off. Start with 1",
        least=0,
        most=1000,
    )
    anchor_rows: int | None = _key(
        None,
        "General prompts that the anchor adds to each step. Default: half a batch, and at least 6",
        least=1,
        most=65_536,
    )
    eaft: bool = _key(False, "In SFT, weight each token's loss by the model's entropy there (EAFT)")
    replay: float = _key(
        0.0,
        "Self-replay in SFT: the fraction of each batch, and of its loss, made of the base model's own responses",
        least=0,
        most=1,
    )
    replay_prompts: str | None = _key(
        None, "A file of prompts for self-replay and the anchor. Default: the base model writes its own"
    )
    replay_tokens: int = _key(
        256, "Maximum tokens in each response of self-replay and the anchor", least=1, most=65_536
    )
    original: str | None = _key(
        None,
        "The model that self-replay and the anchor learn from. Default: model=, or the base that it was exported from",
    )
    max_rows: int | None = _key(None, "Train on a random subset of this many rows from each data set", least=1)
    steps: int = _key(100, "Number of optimiser steps. The data repeats if it runs out", least=1, most=1_000_000)
    epochs: float | None = _key(
        None, "Number of passes over the data, instead of train.steps", least=1e-6, most=1_000_000
    )
    save_every: int | None = _key(
        10, "Steps between checkpoints. The last step is always saved. null saves 8 evenly spaced checkpoints", least=1
    )
    batch_size: int = _key(32, "Prompts per step, summed over all GPUs", least=1, most=65_536)
    lr: float | None = _key(
        None, "Learning rate. Default: 1e-5 for SFT, 1e-6 for GRPO, and ten times that with LoRA", least=0
    )
    lora_rank: int = _key(0, "LoRA rank. 0 is full fine-tuning", least=0, most=512)
    lora_alpha: int | None = _key(None, "LoRA alpha. Default: twice the rank", least=1)
    max_tokens: int | None = _key(
        None,
        "Maximum tokens in an SFT sequence (default: the model's context) or in a GRPO response (default 512)",
        least=1,
        most=1_000_000,
    )
    chat_template: bool | None = _key(
        None, "Apply the model's chat template. Default: yes if it has one, except for multiple choice"
    )
    template_args: dict[str, Any] = _key(
        dict, "Arguments for the chat template: train.template_args.enable_thinking=false"
    )
    save_dtype: str | None = _key(
        None,
        "The dtype of saved checkpoints. Default: bfloat16 for full weights on GPUs, otherwise float32",
        one_of=DTYPES,
    )
    algorithm: str | None = _key(
        None,
        "The RL algorithm, with its paper's loss: grpo, dapo, gspo or dr_grpo. Default: GRPO as VERL runs it",
        one_of=tuple(ALGORITHMS),
    )
    reward: str | None = _key(
        None,
        "GRPO's reward function, as module:function or file.py:function. Default: 1 if the built-in grader accepts "
        "the answer, otherwise 0",
    )
    verl: VerlKeys = field(default_factory=VerlKeys)
    device: str | None = _key(None, "Train on cuda or cpu. Default: cuda if there are GPUs", one_of=("cuda", "cpu"))
    rollout: str | None = _key(
        None, "GRPO's rollout engine: vllm or transformers. Default: vllm on GPUs", one_of=("vllm", "transformers")
    )
    processes: int | None = _key(
        None, "Trainer processes per node. Default: one per GPU, or one on a CPU", least=1, most=64
    )
    side_by_side: int | None = _key(
        None,
        "Number of variants and seeds to train at the same time. Default: as many as fit on the GPUs, or one on a CPU",
        least=1,
        most=1024,
    )
    state_minutes: float = _key(
        30.0,
        "Save the state needed to resume at least this often, in minutes. A small state is saved with each checkpoint",
        least=0,
    )
    loggers: list[str] = _key(
        list, "Also send training metrics to these loggers: 'train.loggers=[tensorboard,wandb]'", one_of=LOGGERS
    )


@dataclass
class Phase:
    """What is left unset comes from `Train`."""

    method: str | None = None
    data: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    drop_overlap: bool | None = None
    anchor: float | None = None
    anchor_rows: int | None = None
    eaft: bool | None = None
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
    template_args: dict[str, Any] = field(default_factory=dict)
    save_dtype: str | None = None
    algorithm: str | None = None
    reward: str | None = None
    verl: VerlKeys = field(default_factory=VerlKeys)
    # For method=blend: "base", a phase or a step, and the shares of it to mix in.
    toward: str | None = None
    weights: list[float] | None = None
    search: bool | None = None  # for the shares, by scoring each blend
    count: int | None = None  # for method=average: how many of the last checkpoints

    @property
    def trains(self) -> bool:
        return self.method not in ("blend", "average")

    def overrides(self) -> dict[str, Any]:
        own = ("method", "verl", "toward", "weights", "search", "count")
        given = {key: value for key, value in vars(self).items() if key not in own and value not in (None, {})}
        return {"epochs": None} | given if self.steps is not None else given  # its steps come before train.epochs


@dataclass
class Eval:
    limit: int | None = _key(
        None,
        "Score only the first N problems of each task. Those of drift and abilities are a spread of their kinds",
        least=1,
    )
    samples: int = _key(1, "Number of responses to generate per problem", least=1, most=4096)
    temperature: float | None = _key(
        None, "Sampling temperature, where 0 is greedy. Default: 0 for one sample, 0.6 for several", least=0, most=100
    )
    top_p: float | None = _key(None, "Top-p (nucleus) sampling. Default: the task's value, or 1", least=0, most=1)
    top_k: int | None = _key(None, "Top-k sampling. Default: the task's value, or off", least=0)
    max_tokens: int | None = _key(
        None,
        "Maximum tokens in a response. Default: the task's value, or 512, and up to 16,000 for one that thinks",
        least=1,
        most=10**6,
    )
    stop: list[str] | None = _key(None, "Stop strings that end a response. They replace the task's own")
    chat_template: bool | None = _key(
        None, "Apply the model's chat template. Default: yes if it has one, except for multiple choice"
    )
    system_prompt: str | None = _key(None, "A system prompt for every problem")
    template_args: dict[str, Any] = _key(
        dict, "Arguments for the chat template: eval.template_args.enable_thinking=false"
    )
    few_shot: int | None = _key(
        None, "Number of few-shot examples in an lm-eval task. Default: the task's value", least=0
    )
    metric: str | None = _key(None, "The metric of an lm-eval task that scores each problem, such as acc or acc_norm")
    filter: str | None = _key(None, "The filter of an lm-eval task that extracts the answer. Default: its first")
    grader: str | None = _key(
        None,
        "How responses are graded: math, exact, contains, json, or your own module:function or file.py:function. "
        "Default: the built-in rules, or an lm-eval task's metric",
    )
    columns: dict[str, Any] = _key(
        dict, "Which column of your task file holds each field: eval.columns.question=prompt"
    )
    likelihood: bool = _key(False, "Also measure the likelihood of each problem's reference solution")
    kl: bool = _key(False, "Also measure the KL divergence from the base model on each task's own prompts")
    until_decided: bool | None = _key(
        None,
        "Score a growing random sample of each task, and stop as soon as its verdicts are statistically clear. "
        "Default: for abilities, and in `check` for drift",
    )
    per_task: dict[str, Any] = _key(dict, "Override an eval key for one task: eval.per_task.gsm8k.max_tokens=256")
    run_code: bool = _key(False, "Allow tasks that execute the model's code in a sandbox, such as humaneval")
    engine: str | None = _key(
        None,
        "Inference engine: vllm or transformers. Default: the one the run used before, or else vllm for 16-bit "
        "inference on GPUs and transformers otherwise",
    )
    dtype: str | None = _key(
        None,
        "Inference dtype. Default: the one the run used before, or else bfloat16 on GPUs and float32 on a CPU",
        one_of=DTYPES,
    )
    workers: int | None = _key(
        None, "Number of inference workers. Default: as many as the GPUs allow, or one on a CPU", least=1, most=1024
    )
    gpus_per_worker: int | None = _key(
        None, "GPUs per worker, which in vLLM is the tensor parallel size. Default: 1 if there are GPUs", least=0
    )
    vllm: dict[str, Any] = _key(dict, "vLLM's speed and memory options: eval.vllm.gpu_memory_utilization=0.8")
    steps: list[int] = _key(list, "Score only these steps and the base model: 'eval.steps=[32,256]'")
    every: int | None = _key(None, "Score only the steps that are multiples of this, and the last step", least=1)
    recheck: bool = _key(
        False,
        "Score the last checkpoint a second time with different batching, to measure the engine's numerical noise",
    )
    watch: bool = _key(
        False,
        "Score checkpoints while training writes them. In `run`, eval.workers says how many workers get GPUs of their "
        "own for this",
    )
    watch_minutes: float = _key(120.0, "Stop watching after this many minutes without a new checkpoint", least=0)
    stall_minutes: float = _key(30.0, "Restart a worker that has not responded for this many minutes", least=0.01)
    scratch_gb: float = _key(
        100.0,
        "Disk budget in GB for downloaded and converted checkpoints. One is always allowed, whatever its size",
        least=0,
    )
    cache_gb: float = _key(
        5.0, "Disk budget in GB for the base models' results that your runs share. 0 turns that cache off", least=0
    )
    allow_pickle: bool = _key(
        False, "Accept checkpoints that have only .bin weights. They are read with torch's safe loader"
    )


@dataclass
class Judge:
    model: str | None = _key(
        None, "An LLM judge that compares answers rejected by the rules with the reference. null turns it off"
    )
    url: str | None = _key(None, "An OpenAI-compatible server that hosts the judge, such as http://host:8000/v1")
    key_variable: str = _key("OPENAI_API_KEY", "The environment variable that holds the judge server's API key")
    gpus: int | None = _key(None, "GPUs per copy of the judge. Default: as many as its size needs", least=0)
    optional: bool = _key(False, "If the machine has too few GPUs for the judge, warn and continue without it")


@dataclass
class Reward:
    model: str | None = _key(
        None,
        "The reward model for Best-of-N: Qwen's process reward model (PRM), a sequence classifier, or log_prob for "
        "the response's own mean log-probability",
    )
    aggregate: str = _key("mean", "How a PRM's step scores become one reward: mean or last", one_of=("mean", "last"))
    gpus: int | None = _key(None, "GPUs per copy of the reward model. Default: as many as its size needs", least=0)
    max_tokens: int | None = _key(
        None, "Inputs longer than this get no reward. Default: the reward model's context length", least=1
    )
    optional: bool = _key(False, "If the machine has too few GPUs for the reward model, warn and continue without it")


@dataclass
class Report:
    margin: float = _key(
        0.03,
        "The largest change that verdicts and checkpoint advice tolerate. 0.03 is 3 points of accuracy, or 3% of bits "
        "per byte",
        least=0,
        most=1,
    )
    target: str | None = _key(
        None, "The task that the advised checkpoint should be best at. Default: the task that was trained on"
    )
    trained_on: dict[str, Any] = _key(
        dict, "The tasks that a phase trained on, if its data does not show it: report.trained_on.math=gsm8k"
    )
    names: dict[str, Any] = _key(dict, "Display names for runs, by folder name: 'report.names={low_lr:Low rate}'")
    tasks: list[str] = _key(list, "The tasks that figures show, in this order. Default: those that changed most")
    pdf: bool = _key(False, "Also save each figure as a PDF, beside its PNG and SVG")
    claims: bool = _key(False, "Show the five claims of the three-phase study on the page, each with its evidence")
    checkpoints: int | None = _key(
        None,
        "Number of evenly spaced checkpoints used for the forgetting scores and Temporal Sampling. Default: all, or 8 "
        "if there are more than 16",
        least=1,
    )
    max_k: int = _key(64, "The largest number of samples k in the Temporal Sampling estimates", least=1, most=512)
    max_t: int = _key(8, "The largest number of checkpoints t in the Temporal Sampling estimates", least=1, most=32)
    include_base: bool = _key(
        False, "In the Temporal Sampling estimates, count the base model as the oldest checkpoint"
    )
    conventions: str = _key(
        "ours",
        "ours, or paper to count majority votes as Li et al. 2025 do and show their published values",
        one_of=("ours", "paper"),
    )
    budget: int = _key(8, "Samples per problem to assume when advising which checkpoints to keep", least=1, most=512)
    loggers: list[str] = _key(
        list,
        "Also send the scores, by training step, to these loggers: 'report.loggers=[tensorboard,wandb]'",
        one_of=LOGGERS,
    )


@dataclass
class Sample:
    prompts: Any = _key(None, "A file of prompts, one prompt, or a list of prompts. Default: the problems of tasks=")
    k: int = _key(8, "Number of responses per prompt", least=1, most=4096)
    t: int | None = _key(None, "Number of recent checkpoints to sample from, in turn. Default: up to 8", least=1)
    steps: list[int] = _key(list, "Sample from these steps, instead of the most recent checkpoints")
    include_base: bool = _key(False, "Count the base model as the oldest checkpoint")
    select: str = _key(
        "vote",
        "How to pick the final answer: vote for the majority, or reward for the highest reward.model score (by "
        "default log_prob)",
        one_of=("vote", "reward"),
    )
    output: str | None = _key(None, "Also write the answers to this JSON Lines file")


@dataclass
class Guard:
    tasks: list[str] = _key(
        list,
        "Stop training once one of these tasks has clearly fallen by more than report.margin, or the training data's "
        "format has taken over its responses",
    )


@dataclass
class Check:
    step: int | None = _key(None, "The step to judge against the base model. Default: the last trained one", least=1)
    everything: bool = _key(False, "Score every task and checkpoint, even once the checked step has failed")


@dataclass
class Export:
    to: str | None = _key(None, "The folder to write the model to. Default: export/ in the run folder")
    step: int | None = _key(None, "The step to export. Default: the checkpoint that the report advises", least=0)
    run: str | None = _key(
        None, "The variant or other run to export from. Default: the advised one, or with export.step the run in out"
    )
    dtype: str | None = _key(
        None,
        "The dtype of the exported weights. Default: the checkpoint's, or float32 if merging an adapter in 16 bits "
        "would lose too much of it",
        one_of=DTYPES,
    )


@dataclass
class DryRun:
    gpus: int | None = _key(
        None, "In a dry run, plan for nodes with this many GPUs. Default: this machine's", least=1, most=64
    )
    gpu_gb: float | None = _key(
        None, "In a dry run, the memory of each GPU in GB. Default: this machine's, or 80", least=1
    )
    nodes: int = _key(1, "In a dry run, the number of nodes", least=1, most=1024)
    verl_config: bool = _key(False, "In a dry run, also print the full config that VERL would get")


@dataclass
class Config:
    out: str | None = _key(None, "The run folder. Repeat a command with the same folder to resume it")
    study: str | None = _key(
        None,
        "What to train: a YAML file, or a preset. The presets are finetune, remedies, sft, grpo, three_phase and "
        "temporal_forgetting (also with _lora, _sft or _released)",
    )
    description: str | None = _key(None, "A sentence or two to show at the top of the report")
    model: str | None = _key(
        None, "The base model, as a hub id or a folder. Training starts from it, and it is scored as step 0"
    )
    checkpoints: Any = _key(
        None,
        "The checkpoints to use: a run, a trainer's output folder, or a list of folders or hub ids, as in "
        "'checkpoints=[org/a_step_32,org/a_step_64]'. For hub revisions: 'checkpoints=EleutherAI/pythia-160m@step*'. "
        "Default: those in out",
    )
    tasks: list[str] = _key(
        list,
        "What to score, as in 'tasks=[gsm8k,mine.jsonl]': your own files, any lm-eval task or group, holdout "
        "(held-out training rows), drift (general prompts), abilities (tools, thinking and more), "
        "retention (the usual benchmarks), or arc_easy, "
        "arc_challenge, hellaswag, winogrande, gsm8k, aime24, aime25, amc, olympiad or math500",
    )
    trust_tasks: list[str] = _key(
        list, "lm-eval YAML files, named in someone else's run folder, whose code you allow to run"
    )
    source: Any = _key(
        None,
        "The results to import: a table, or the output of lm-eval, lighteval, Inspect or VERL. To give the steps "
        "yourself: 'source={0:a,100:b}'",
    )
    source_columns: dict[str, Any] = _key(
        dict, "Which column of the imported table holds each field: source_columns.problem_id=uid"
    )
    source_threshold: float | None = _key(
        None, "When importing VERL's files, the lowest score that counts as a right answer"
    )
    compare: list[str] = _key(list, "Other run folders to compare with this one in the report")
    data_dir: str | None = _key(
        None, "Read data sets from this folder, which has a subfolder for each, instead of from the hub"
    )
    seed: int = _key(
        0, "Random seed for data order, adapter initialisation, rollouts and sampling", least=0, most=2**31 - 1
    )
    dry_run: bool = _key(False, "Print the plan and stop. It needs no GPU, and downloads and writes nothing")
    ray_address: str | None = _key(
        None, "An existing Ray cluster to use: auto or host:port. Default: only this machine"
    )
    phases: dict[str, Phase] = _key(
        dict,
        "The training phases, each with a method (sft, grpo, blend or average) and its own train.* values: "
        "phases.math.steps=50",
    )
    branch_from: str | None = _key(
        None, "Start from a checkpoint of another run or trainer: runs/first/checkpoints/step_4"
    )
    control: list[str] = _key(list, "Add a control run, which applies only these phases to the base model")
    other_models: list[str] = _key(list, "Repeat the study on these base models, each in a run of its own")
    variants: dict[str, Any] = _key(
        dict, "Repeat the study with other training settings, in out/runs/NAME: variants.low_lr.train.lr=1e-5"
    )
    seeds: list[int] = _key(
        list, "Train the study and each variant once per seed: 'seeds=[0,1,2]'", least=0, most=2**31 - 1
    )
    train: Train = field(default_factory=Train)
    guard: Guard = field(default_factory=Guard)
    eval: Eval = field(default_factory=Eval)
    judge: Judge = field(default_factory=Judge)
    reward: Reward = field(default_factory=Reward)
    report: Report = field(default_factory=Report)
    check: Check = field(default_factory=Check)
    sample: Sample = field(default_factory=Sample)
    export: Export = field(default_factory=Export)
    plan: DryRun = field(default_factory=DryRun)
