"""Grade a run's stored responses again, with no model and, where they cannot be had, none of its task files."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from tf_train.config.per_task import settings_for, unlimited
from tf_train.config.schema import Eval
from tf_train.config.stages import GradingConfig
from tf_train.errors import UserError
from tf_train.grading.built_in import DEFAULT, built_in_grader, is_built_in_version, names_a_function
from tf_train.grading.custom import FunctionGrader
from tf_train.results.schema import IMPORTED
from tf_train.results.store import Outcome, OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.catalog import KNOWN_TASKS, held_out_of, load_source
from tf_train.tasks.outcome_grader import OutcomeGrader
from tf_train.tasks.problem import Measure, Problem, Task
from tf_train.terminal import say, warn

_COLUMNS = ["task", "problem_id", "problem_content", "reference", "grader"]


class Regrading:
    def __init__(self, config: GradingConfig, sources: Sequence[str], named: bool, run: RunFolder) -> None:
        """`sources` are the tasks to load. If the user `named` them they must load, and only they are graded."""
        self._store = OutcomeStore(run)
        tasks = _load(config, sources, named, run)
        self._problems = {name: {problem.id: problem for problem in task.problems} for name, task in tasks.items()}
        self._graders: dict[str, OutcomeGrader] = {}
        stored = sorted(name for (name,) in self._store.distinct(["task"]))
        for name in tasks.keys() - stored if named else ():
            raise UserError(f"{run.path} has no outcomes of {name}. Its tasks are: {', '.join(stored)}.")
        for name in tasks if named else stored:
            setting = settings_for(config.eval, name).grader
            function = FunctionGrader.find(setting) if setting and names_a_function(setting) else None
            bare = Task(name, (), grader=function, built_in=built_in_grader(setting))
            self._graders[name] = OutcomeGrader(tasks.get(name, bare))
        self._generated = self._store.generated_tasks(answers_suffice=True)
        self._check_stored_references(self._graders.keys() - tasks.keys())

    def run(self) -> None:
        count = self._store.revise(_COLUMNS, self._is_due, self._regraded, valuable="correct")
        say(f"{count:,} responses are graded anew." if count else "No stored grade is out of date.")
        kept = {task for task, grader in self._store.distinct(["task", "grader"]) if grader == IMPORTED}
        if kept & self._graders.keys():
            warn(f"{min(kept)} keeps its imported grades: grading needs a response or answer, and a reference.")

    def raise_if_incomplete(self) -> None:
        for grader in self._graders.values():
            grader.raise_if_failed()

    def _check_stored_references(self, tasks: Collection[str]) -> None:
        """Those of a task that was loaded have been checked."""
        named = {name for name in tasks if self._graders[name].task.built_in != DEFAULT}
        for values in sorted(self._store.distinct(_COLUMNS), key=str) if named else ():
            row = dict(zip(_COLUMNS, values, strict=True))
            if row["task"] in named and (problem := self._problem(row)):
                self._graders[row["task"]].task.built_in.check(problem.reference, row["task"], problem.id)

    def _problem(self, row: Outcome) -> Problem | None:
        """None if its grade must stay."""
        grader, known = self._graders.get(row["task"]), self._problems.get(row["task"], {}).get(row["problem_id"])
        imported = row["problem_content"] is None
        if not grader or (imported and (row["task"] not in self._generated or (known and known.choices))):
            return None
        if known and (imported or row["problem_content"] == known.content):
            return known
        version = row["grader"] or ""
        by_reference = is_built_in_version(version) or version.startswith("function:") or version == IMPORTED
        by_function = isinstance(grader.task.grader, FunctionGrader) and row["task"] in self._generated
        if by_function and grader.task.problems:  # its row is gone from the file, and the function may need it
            return None
        if by_function or (by_reference and row["reference"] and not grader.task.grader):
            return Problem(row["problem_id"], row.get("question") or "", row["reference"] or "")
        return None

    def _is_due(self, row: Outcome) -> bool:
        problem = self._problem(row)
        return bool(problem and self._graders[row["task"]].labels(problem) != (row["reference"], row["grader"]))

    def _regraded(self, rows: list[Outcome]) -> list[Outcome]:
        places: dict[str, dict[int, Problem]] = defaultdict(dict)
        for number, row in enumerate(rows):
            # A missing response is not a wrong one.
            if (row["response"] is not None or row["written_answer"]) and (problem := self._problem(row)):
                places[row["task"]][number] = problem
        marked = list(rows)
        for task, problems in places.items():
            news = self._graders[task].grade_all([rows[number] for number in problems], list(problems.values()))
            for (number, problem), new in zip(problems.items(), news, strict=True):
                question = rows[number]["question"] or problem.question or None
                marked[number] = _with_imported_verdict(new, rows[number]) | {"question": question}
        return marked


def _with_imported_verdict(new: Outcome, old: Outcome) -> Outcome:
    """Our own judge's verdicts come back from their cache. Another tool's cannot."""
    if old["judge"] != IMPORTED or new["correct"] is not False:
        return new
    accepted = {"correct": True, "failure": None} if old["judge_correct"] else {}
    return new | {"judge": IMPORTED, "judge_correct": old["judge_correct"]} | accepted


def stored_sources(settings: Eval, run: RunFolder, new_settings: bool) -> list[str]:
    """Those of the run's tasks whose references or graders can have changed."""
    sources = dict.fromkeys(task.source for task in run.state.evaluation.evaluated.values())
    return [
        source
        for source in sources
        if new_settings or source not in KNOWN_TASKS or settings_for(settings, source).grader
    ]


def _load(config: GradingConfig, sources: Sequence[str], must_load: bool, run: RunFolder) -> Mapping[str, Task]:
    tasks: dict[str, Task] = {}
    for source in sources:
        try:
            loaded = load_source(source, config.data_dir, unlimited(config.eval), held_out_of(run))
            tasks |= {task.name: task for task in loaded if Measure.ACCURACY in task.measures}
        except UserError as error:
            if must_load:
                raise
            warn(f"the stored references serve for {source}: {error}")
    return tasks
