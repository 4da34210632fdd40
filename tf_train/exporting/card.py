"""The model card: where the model came from, what it gained and lost, and what nobody looked at."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import yaml

from tf_train.analysis.advice import Advice, not_checked
from tf_train.analysis.change import GAINED, LOST
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.run_series import Checks
from tf_train.analysis.series import ACCURACY, DIVERSITY, KL, LIKELIHOOD, TAKEOVER
from tf_train.checkpoints.hub import HubName
from tf_train.config.schema import method_name
from tf_train.exporting.destination import WrittenModel, describe_distance
from tf_train.exporting.source import ExportSource
from tf_train.report.describe import describe, describe_advice, describe_checks
from tf_train.run_folder.state import PhaseRecord, TrainingState
from tf_train.terminal import number_of, printable, step_list

_ADDRESS_START = re.compile(r"^\w+://[^/]*")
_MARKUP = re.compile(r"([\\`*_\[\]<>&|~$!#@:])")


@dataclass(frozen=True)
class Evidence:
    """What a run's results say about one checkpoint, in the report's own words."""

    step: int
    analysis: RunAnalysis | None  # None where the run is not scored
    advice: Advice | None = None  # that names this checkpoint
    is_alone: bool = False  # that advice is for this run by itself, and not over the whole study

    @property
    def checks(self) -> Checks | None:
        """None where it is not scored."""
        return self.analysis.series.checks(self.step) if self.analysis and self.step in self.analysis.steps else None

    def standing(self) -> Iterator[str]:
        if not self.checks:
            yield "**This checkpoint was not scored, so nothing was checked.**"
            return
        found = [describe_checks(self.checks, "This checkpoint", name)] if self.step else []
        found += [describe_advice(self.advice, "it", name)] if self.advice else []
        yield from (f"**{each.kind.capitalize()}.** {each.text}" for each in found)
        if not self.advice:
            yield "It was chosen by hand, and is not one that the report advised."
            return
        among = " It is the best of its own run, and was not compared with the study's others." * self.is_alone
        yield f"Quote that gain: the one below is on the problems that picked it, and may flatter it.{among}"

    def results(self) -> dict[str, list[str]]:
        """By heading."""
        if not (self.analysis and self.checks):
            return {}
        run, found = self.analysis.series, {"Gained": list[str](), "Lost": [], "Other results": []}
        for series in run.of(ACCURACY, DIVERSITY, LIKELIHOOD, TAKEOVER, KL):
            change = run.check(series, self.step)
            verdict = None if series.measure == KL else change.verdict  # it says how far, and not whether for the worse
            if self.step in series.place and not series.group and (series.measure != DIVERSITY or verdict == LOST):
                heading = "Gained" if verdict == GAINED else "Lost" if verdict == LOST else "Other results"
                found[heading].append(describe(change, name))
        if self.step and 0 in self.analysis.steps:
            found["Gained"] = found["Gained"] or ["No gain is established on the tasks that were scored."]
            found["Lost"] = found["Lost"] or ["No loss is established. That does not show that nothing was lost."]
        return found

    def not_checked(self) -> list[str]:
        if not (self.analysis and self.checks):
            return ["Everything: this checkpoint was not scored on any task."]
        unscored = (each.task for each in self.analysis.series.checked if self.step not in each.place)
        gaps = [f"{name(task)}: the run has this task, but no result at this step." for task in unscored]
        return gaps + [text(f"{gap[0].upper()}{gap[1:]}.") for gap in not_checked(self.analysis.series)]


def model_card(source: ExportSource, training: TrainingState, evidence: Evidence, model: WrittenModel) -> str:
    blocks = [
        _front_matter(source),
        *_opening(source),
        *evidence.standing(),
        *(block for heading, items in evidence.results().items() for block in _section(heading, items)),
        *_section("Not checked", [*evidence.not_checked(), *source.differences_from_scoring()]),
        *_section("Training", list(_training(source, training))),
        *_section("Use", list(_use(source, model))),
    ]
    return "\n\n".join(blocks) + "\n"


def _section(title: str, items: Sequence[str]) -> list[str]:
    return [f"## {title}", "\n".join(f"- {item}" for item in items)] if items else []


def _front_matter(source: ExportSource) -> str:
    fields: dict[str, object] = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    if source.base and source.base.revision:  # the hub refuses a card whose base_model is no hub id
        fields["base_model"] = HubName.of(source.base.name).repo
    return f"---\n{yaml.safe_dump(fields | {'tags': ['tf-train']}, sort_keys=False)}---"


def _opening(source: ExportSource) -> Iterator[str]:
    base, step = source.base, source.checkpoint.step
    if not base:
        yield f"# Step {step} of a training run"
        yield "The run does not say which model training started from."
        return
    shown = name(HubName.of(base.name).repo if base.revision else base.name)
    yield f"# {shown}, fine-tuned to step {step}" if step else f"# {shown}, before fine-tuning"
    revision = f" at revision {code(base.revision)}" if base.revision else ""
    yield f"The base model is {shown}{revision}. See its licence, and that of any training data, before you share this."


def _lineage(training: TrainingState, step: int) -> list[tuple[PhaseRecord, int]]:
    """The phases that led to `step`, each with the number of its steps that did."""
    # A branch numbers its steps on from its origin, whose phase may have gone further. So the newest counts.
    phases = training.all_phases[::-1]
    line = []
    while phase := next((each for each in phases if each.start < step <= each.end), None):
        line.append((phase, step - phase.start))
        step = phase.parent
    return line[::-1]


def _training(source: ExportSource, training: TrainingState) -> Iterator[str]:
    checkpoint = source.checkpoint
    line = _lineage(training, checkpoint.step)
    if line and (origin := training.origin) and origin.is_outside:
        yield f"It starts from step {origin.step} of another trainer, whose data and settings are not recorded."
    for phase, steps in line:
        summary = _blend(phase, steps) if phase.method == "blend" else _trained(phase, steps)
        yield f"Phase {name(phase.name)}: {summary}"
    if checkpoint.step and not line:
        yield "The run that scored this checkpoint has no record of its data or settings."
    if checkpoint.adapter:
        yield f"A LoRA adapter of rank {checkpoint.rank} was merged into the base model, in float32."


def _blend(phase: PhaseRecord, steps: int) -> str:
    if phase.averaged:
        return f"the weights are the mean of those at steps {step_list(phase.averaged)}."
    share, toward = (phase.weights or [])[steps - 1], f"step {phase.toward}" if phase.toward else "the base model"
    return f"the weights are a blend of {100 * (1 - share):g}% of step {phase.parent} and {100 * share:g}% of {toward}."


def _trained(phase: PhaseRecord, steps: int) -> str:
    shares = {source: weight / sum(phase.data.values()) for source, weight in phase.data.items()}
    data = ", ".join(
        f"{name(source)} ({share:.0%})" if len(shares) > 1 else name(source) for source, share in shares.items()
    )
    length = number_of(steps, "step") if steps == phase.steps else f"{steps:,} of {phase.steps:,} steps"
    weights = f"LoRA of rank {phase.lora_rank} and alpha {phase.lora_alpha}" if phase.lora_rank else "all weights"
    settings = {"batch size": phase.batch_size, "learning rate": phase.lr and f"{phase.lr:g}", "seed": phase.seed}
    parts = [f"{method_name(phase.method, phase.algorithm)} on {data or 'self-replay alone'}", length, weights]
    parts += [f"{key} {value}" for key, value in settings.items() if value is not None]
    sentences = [f"{', '.join(parts)}."]
    if phase.chat_template is not None:
        sentences.append(f"Trained {'with' if phase.chat_template else 'without'} a chat template.")
    prompts = "supplied prompts" if phase.replay_prompts else "prompts that it wrote itself"
    if phase.anchor:
        sentences.append(f"Anchor: a KL loss of weight {phase.anchor:g} held it to the original model, on {prompts}.")
    if phase.eaft:
        sentences.append("Each token's loss was weighted by the model's entropy (EAFT).")
    if phase.replay:
        share = f"{100 * phase.replay:g}%"
        sentences.append(f"Self-replay: {share} of each batch was the base model's own responses to {prompts}.")
    if phase.reward:
        sentences.append(f"The reward was {name(phase.reward)}.")
    if phase.verl:  # their values may be paths or keys
        sentences.append(f"Also set in VERL: {', '.join(map(code, sorted(phase.verl)))}.")
    return " ".join(sentences)


def _use(source: ExportSource, model: WrittenModel) -> Iterator[str]:
    yield (
        f'The weights are {model.dtype}. Load them with `AutoModelForCausalLM.from_pretrained(FOLDER, dtype="'
        f'{model.dtype}")` or `vllm serve FOLDER --dtype {model.dtype}`.'
    )
    if model.needs_float32:
        yield (
            "Keep that dtype: vLLM lowers float32 to 16 bits unless told. Rounding to bfloat16 moves the predictions "
            f"by {describe_distance(model.bfloat16_distance or 0, model.effect)}."
        )
    yield "It needs transformers 5 or later, since earlier versions may misread `config.json` without an error."
    yield "The tokenizer has the chat template." if source.template else "It has no chat template."
    if model.stop_tokens:
        yield f"A response ends at {' or '.join(map(code, model.stop_tokens))}, as `generation_config.json` says."
    yield check_sentence(model)


def check_sentence(model: WrittenModel) -> str:
    sentence = (
        f"The written model was loaded again, and its predictions of {model.checked_tokens:,} tokens differ from the "
        f"checkpoint's by {describe_distance(model.distance, model.effect if model.differs_from_base else None)}."
    )
    if model.effect is not None and not model.differs_from_base:
        sentence += " On those, the checkpoint itself can hardly be told from its base model."
    if model.exceeds_tolerance(model.distance):
        sentence += f" The cause is rounding to {model.dtype}, and the scores are those of the unrounded checkpoint."
    return sentence


def text(words: str) -> str:
    """For the inside of a line. A user's words stay text, on a page that may be published."""
    return _MARKUP.sub(r"\\\1", printable(words))


def code(words: str) -> str:
    words = printable(words)
    fence = "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
    return f"{fence} {words} {fence}" if "`" in words else f"{fence}{words}{fence}"


def name(source: str) -> str:
    """A hub id or a task's name as it is. Of a path or an address, only the last part, lest it leak."""
    if _ADDRESS_START.match(source):  # its host and its query may hold a key
        source = "/" + re.split("[?#]", _ADDRESS_START.sub("", source))[0]
    if source.startswith(("/", "~", ".")):
        source = source.rstrip("/").rpartition("/")[2]
    return code(source or "unnamed")
