"""A new or stored response becomes a graded outcome. The judge and the reward model come later."""

from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tf_train.data.columns import label
from tf_train.digest import fingerprint
from tf_train.errors import RunError
from tf_train.grading.built_in import DEFAULT, is_built_in_version
from tf_train.grading.choices import pick
from tf_train.grading.custom import Attempt, FunctionGrader, GraderFailed
from tf_train.grading.grader import Grade
from tf_train.grading.rules.extraction import bare_reference
from tf_train.grading.rules.kinds import Kind, kind_of
from tf_train.prompting.responses import after_thought
from tf_train.results.store import Outcome
from tf_train.tasks.abilities.rules import AbilityGrader
from tf_train.tasks.problem import Problem, Task
from tf_train.terminal import number_of

_LONGEST_ANSWER = 2000


class OutcomeGrader:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.failures: list[str] = []  # of a custom grader. Their outcomes have no grade, and are tried again

    def labels(self, problem: Problem) -> tuple[str, str]:
        """The reference and the grader. An outcome that has others is out of date."""
        if grader := self.task.grader:
            return problem.reference, f"{grader.name}:{problem.row_content}"
        if problem.choices:
            return problem.reference, "acc_norm" if self.task.per_character else "acc"
        if problem.completion:
            return problem.reference, "acc"
        return bare_reference(problem.reference), self.task.built_in.version

    @property
    def asks_math_verify(self) -> bool:
        """Probably, to go by its first problem."""
        return not self.task.grader and kind_of(bare_reference(self.task.problems[0].reference)) == Kind.MATH

    def describe(self) -> str:
        task = self.task
        if isinstance(task.grader, FunctionGrader):
            return task.grader.function.name
        if isinstance(task.grader, AbilityGrader):
            return "a rule for each ability"
        if task.grader:
            return task.grader.name.rpartition(":")[0]
        if any(problem.choices or problem.completion for problem in task.problems):
            return f"likelihood ({self.labels(task.problems[0])[1]})"
        if task.built_in != DEFAULT:
            return task.built_in.name
        kinds = Counter(kind_of(bare_reference(problem.reference)) for problem in task.problems)
        counted = [f"{kind} ({count:,})" if len(kinds) > 1 else kind for kind, count in kinds.most_common()]
        return f"the rules for {', '.join(counted)}"

    def raise_if_failed(self) -> None:
        if self.failures:
            raise RunError(
                f"the grader of {self.task.name} failed on {number_of(len(self.failures), 'response')}, stored with no "
                f"grade (first: {self.failures[0].rstrip('.')}). Mend it, and repeat the command."
            )

    def grade_all(self, outcomes: Sequence[Outcome], problems: Sequence[Problem]) -> list[Outcome]:
        with ThreadPoolExecutor() as threads:
            return list(threads.map(self.grade, outcomes, problems))

    def grade(self, outcome: Outcome, problem: Problem) -> Outcome:
        reference, grader = self.labels(problem)
        outcome = outcome | {"task": self.task.name, "problem_id": problem.id, "reference": reference}
        outcome |= {"judge": None, "judge_correct": None}
        if isinstance(rule := self.task.grader, AbilityGrader):
            graded = rule.columns(outcome["response"] or "", bool(outcome.get("cut_off")), problem.row or {})
            return outcome | graded | {"grader": grader}
        if outcome.get("choice_log_probs"):
            index = pick(outcome["choice_log_probs"], outcome["choices"], self.task.per_character)
            outcome |= {"response": outcome["choices"][index], "answer": label(index)}
        elif after_thought(outcome["response"] or "") is None:
            outcome["cut_off"] = True
        try:
            grade = self._grade(outcome, problem)
        except GraderFailed as error:
            self.failures.append(f"problem {problem.id}: {error}")
            ungraded = dict.fromkeys(["correct", "rule_correct", "score", "grader"])
            return outcome | ungraded | {"failure": "grader_failed"}
        causes = {"timed_out": grade.timed_out, "cut_off": outcome.get("cut_off"), "no_answer": not grade.answer}
        written = grade.answer and _shortened(grade.answer)
        has_form = is_built_in_version(grader) and not grade.timed_out
        form = self.task.built_in.canonical(grade.answer) if grade.answer and has_form else grade.answer
        return outcome | {
            "answer": form and _shortened(form),
            "written_answer": written,
            "correct": grade.correct,
            "rule_correct": grade.correct,
            "score": grade.score,
            "failure": None if grade.correct else next((cause for cause in causes if causes[cause]), "wrong"),
            "grader": grader,
        }

    def _grade(self, outcome: Outcome, problem: Problem) -> Grade:
        grader, scores, response = self.task.grader, outcome.get("choice_log_probs"), outcome["response"]
        assert not isinstance(grader, AbilityGrader)
        if scores and grader:
            verdict = grader.grade(Attempt(scores, problem.reference, problem.question, problem.row))
            return replace(verdict, answer=outcome["answer"])
        if scores:
            return Grade(outcome["answer"], outcome["answer"] in problem.reference.split(","))
        if problem.completion:
            return Grade(response.strip() or None, response.strip() == problem.reference)
        if response is None:  # imported with its answer alone
            answer = outcome["written_answer"]
            response = f"\\boxed{{{answer}}}" if answer else ""
        if not grader:
            return self.task.built_in.grade(response, problem.reference, problem.question)
        if (said := after_thought(response)) is None:
            return Grade(None, False, score=0.0)
        said = said if said == response else said.lstrip()
        return grader.grade(Attempt(said, problem.reference, problem.question, problem.row))


def describe_graders(graders: Iterable[OutcomeGrader]) -> list[str]:
    """A line for each way of grading, with the tasks that get it."""
    tasks: dict[str, list[str]] = {}
    for grader in graders:
        tasks.setdefault(grader.describe(), []).append(grader.task.name)
    return [f"Grader of {', '.join(names)}: {how}." for how, names in tasks.items()]


def _shortened(answer: str) -> str:
    return answer if len(answer) <= _LONGEST_ANSWER else f"{answer[:_LONGEST_ANSWER]}… {fingerprint(answer)}"
