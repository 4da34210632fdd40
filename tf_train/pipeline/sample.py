"""Answer prompts by Temporal Sampling. Standard output gets a line of JSON for each prompt."""

import json
import sys
from collections.abc import Collection
from contextlib import closing, redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path

from tf_train import atomic
from tf_train.checkpoints.locations import source_run
from tf_train.config.checks import require
from tf_train.config.compose import Request
from tf_train.config.per_task import refuse_absent_tasks, settings_for
from tf_train.config.schema import Config
from tf_train.config.stages import SamplingConfig
from tf_train.data.sources import names_a_file
from tf_train.data.table import data_name
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.settings.sampling import inherited_keys, settle_checkpoints, settle_sampling
from tf_train.pipeline.settings.settle import newly_set_tasks
from tf_train.pipeline.settings.trust import require_trust, task_risks
from tf_train.run_folder.folder import RunFolder
from tf_train.sampling.answers import Response
from tf_train.sampling.session import SamplingSession
from tf_train.tasks.catalog import held_out_of, is_own_task, load_tasks
from tf_train.tasks.harness.definitions import is_yaml
from tf_train.tasks.own_file import prompts_task
from tf_train.tasks.problem import Measure, Problem, Task
from tf_train.tasks.protocol import scores_given_text
from tf_train.terminal import say, warn

# A new key that cannot change a response belongs here, or every kept file would get another name.
_KEYS_OF_SWEEPS = ("likelihood", "kl", "run_code", "until_decided", "cache_gb")
_Stored = dict[tuple[str, str], list[Response]]  # by task and problem


def main(request: Request, show: ShowReport) -> None:
    config = request.config
    if request.names("tasks") and config.tasks and config.sample.prompts is not None:
        raise UserError("tasks= and sample.prompts= both say what to answer. Give one of them.")
    run = RunFolder(config.out) if config.out else None
    if not config.checkpoints:
        run = RunFolder.existing(require(config.out, "checkpoints", "runs/first"))
    asked = settle_checkpoints(request, run)
    remembering = run if run and run.stored_settings() else source_run(asked.checkpoints, run or RunFolder("."))
    config = settle_sampling(request._replace(config=asked), remembering, _tables(asked))
    if remembering and config.sample.prompts is None:
        require_trust(task_risks(config.tasks, config.eval), request, remembering)
    named = newly_set_tasks(request, remembering)
    tasks = _tasks(config, named | (config.eval.per_task.keys() - asked.eval.per_task.keys()), remembering)
    refuse_absent_tasks(named, {name for task in tasks for name in (task.name, task.group) if name})
    if keys := inherited_keys(asked, config):
        say(f"As in the run: {', '.join(keys)}.")
    with closing(SamplingSession(SamplingConfig.of(config))) as session:
        say(f"Samples by step: {', '.join(f'{step}: {count}' for step, count in session.budget.items())}.")
        if config.dry_run:
            return
        kept = _kept_file(run, config, tasks, session) if run else None
        with redirect_stdout(sys.stderr):  # vLLM logs to standard output
            stored = _stored_responses(kept) if kept and kept.exists() else None
            text = "".join(_lines(session, task, stored) for task in tasks)
    print(text, end="", flush=True)
    if kept:
        try:
            atomic.write_text(kept, text)
            say(f"Every response is in {kept}")
        except OSError as error:
            warn(f"the answers are not kept in {kept.parent} ({error.strerror}), so a repeat would draw them again.")
    if config.sample.output:
        atomic.write_text(output := Path(config.sample.output).expanduser(), text)
        say(f"Every response is in {output}")


def _kept_file(run: RunFolder, config: Config, tasks: list[Task], session: SamplingSession) -> Path:
    """Named after all that decides the answers."""
    problems = [[problem.content, problem.id, problem.reference] for task in tasks for problem in task.problems]
    weights = session.identities
    shaping = {key: value for key, value in asdict(config.eval).items() if key not in _KEYS_OF_SWEEPS}
    settings = [shaping, asdict(config.reward), asdict(replace(config.sample, output=None))]
    marks = ["with the run's settings", *["mended"] * session.had_a_known_fault, *session.own_marks]
    return run.samples / f"{fingerprint(problems, settings, config.seed, weights, *marks)}.jsonl"


def _prompts_file(config: Config) -> Path | None:
    prompts = config.sample.prompts
    if not isinstance(prompts, str):
        return None
    is_file = Path(prompts).suffix == ".txt" or (" " not in prompts and names_a_file(prompts))
    return Path(prompts).expanduser() if is_file else None


def _tables(config: Config) -> list[Path]:
    if config.sample.prompts is None:
        return [Path(task).expanduser() for task in config.tasks if _is_a_table(task)]
    path = _prompts_file(config)
    return [path] if path and path.suffix != ".txt" else []


def _is_a_table(task: str) -> bool:
    return is_own_task(task) and not is_yaml(task) and Path(task).suffix.lower() != ".txt"


def _tasks(config: Config, inherited: Collection[str], run: RunFolder | None) -> list[Task]:
    prompts = config.sample.prompts
    if prompts is None and config.tasks:
        tasks = load_tasks(config.tasks, config.data_dir, config.eval, inherited, held_out_of(run) if run else dict)
    elif path := _prompts_file(config):
        tasks = [prompts_task(path, settings_for(config.eval, data_name(path)).columns)]
    else:
        listed = [require(prompts, "sample.prompts", "questions.jsonl")] if not isinstance(prompts, list) else prompts
        tasks = [Task("prompts", tuple(Problem(str(number), str(text), "") for number, text in enumerate(listed)))]
    for task in tasks:
        if not task.problems or scores_given_text(task) or Measure.DOCUMENTS in task.measures:
            raise UserError(f"{task.name} has no prompts to generate from: it is empty, plain text or multiple choice.")
    return tasks


def _stored_responses(path: Path) -> _Stored:
    try:
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        return {(line["task"], line["problem_id"]): [Response(**each) for each in line["responses"]] for line in lines}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Move it away, and the responses are drawn again.") from None


def _lines(session: SamplingSession, task: Task, stored: _Stored | None) -> str:
    if stored is None:
        answers = session.answer(task)
    else:
        kept = [problem for problem in task.problems if (task.name, problem.id) in stored]
        answers = [session.choose(task, problem, stored[task.name, problem.id]) for problem in kept]
    lines, grade = [], session.grader_of(task).grade
    for problem, answer in zip(task.problems, answers, strict=False):
        line = {"task": task.name, "problem_id": problem.id} | asdict(answer)
        if problem.reference and not task.grader and Measure.ACCURACY in task.measures:
            chosen = answer.chosen
            line["correct"] = bool(chosen and grade(chosen.text, problem.reference, problem.question).correct)
        lines.append(json.dumps(line) + "\n")
    return "".join(lines)
