"""The model's answer in an imported response. The source's verdict on it stays as it is."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd

from tf_train.grading.grader import canonical, final_answer, grade
from tf_train.grading.rules.extraction import bare_reference, marked_answer

_MOST_MISSED = 0.1  # of a task's right responses. With more, it has a kind of answer that the rules cannot read
_ROWS_TRIED = 200


def with_answers(outcomes: pd.DataFrame) -> pd.DataFrame:
    """A response that comes with no answer gets the one that the built-in rules find in it."""
    if "response" not in outcomes:
        return outcomes
    rows = outcomes.reindex(columns=["task", "correct", "response", "reference", "answer"]).reset_index(drop=True)
    answers = rows["answer"].astype(object)
    for _, task in rows.groupby("task", observed=True):
        bare = task[task["answer"].isna() & task["response"].notna()]
        found = _found(bare)
        if task["answer"].notna().any():
            # The source read the responses itself. Where it missed a right answer, the fault is in the form.
            found = found.mask(_same(found, bare["reference"]) & (bare["correct"] == 0))
        elif found[bare["correct"] == 1].isna().mean() > _MOST_MISSED:
            continue
        answers[found.index] = found
    if answers.count() == rows["answer"].count():
        return outcomes
    return outcomes.assign(answer=pd.Categorical(answers))


def with_references_apart(outcomes: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Data sets call the reference `answer`, and a table of results often keeps that column."""
    if "answer" not in outcomes:
        return outcomes
    tasks = [task for task, rows in outcomes.groupby("task", observed=True) if _holds_references(rows)]
    if not tasks:
        return outcomes
    notes.append(f"'answer' is not what the responses to {', '.join(tasks)} gave, so it is read as the reference.")
    given, moved = outcomes["answer"].astype(object), outcomes["task"].isin(tasks)
    references = outcomes.reindex(columns=["reference"])["reference"].astype(object)
    references = references.mask(references.isna() & moved, given)
    outcomes = outcomes.assign(reference=references.astype("category"), answer=given.mask(moved).astype("category"))
    return outcomes.drop(columns="answer") if moved.all() else outcomes


def _holds_references(rows: pd.DataFrame) -> bool:
    """Each problem has one, and it cannot be what the wrong responses said."""
    rows = rows.dropna(subset="answer").reindex(columns=["problem_id", "correct", "response", "reference", "answer"])
    problems, wrong = rows.groupby("problem_id", observed=True), rows[rows["correct"] == 0].head(_ROWS_TRIED)
    if wrong.empty or (problems["answer"].nunique() > 1).any():
        return False
    if wrong["reference"].notna().any():
        return bool(_same(wrong["answer"], wrong["reference"]).all())
    if (problems["correct"].nunique() > 1).any():
        return True
    wrong = wrong.dropna(subset="response")
    is_unsaid = pd.Series([str(row.answer) not in str(row.response) for row in wrong.itertuples()], wrong.index, bool)
    found = _found(wrong.assign(reference=wrong["answer"]))
    return bool(((found.notna() | is_unsaid) & ~_same(found, wrong["answer"])).mean() > 0.5)


def _found(rows: pd.DataFrame) -> pd.Series:
    pairs = list(
        zip(rows["response"], rows["reference"].astype(object).where(rows["reference"].notna(), ""), strict=True)
    )
    distinct = list(dict.fromkeys(pairs))
    with ThreadPoolExecutor() as threads:
        found = dict(zip(distinct, threads.map(lambda pair: _answer(*pair), distinct), strict=True))
    return pd.Series([found[pair] or None for pair in pairs], rows.index, object)


def _answer(response: str, reference: str) -> str | None:
    """The reference says what kind of answer to look for, which a box makes needless."""
    return grade(response, reference).answer if reference and not marked_answer(response) else final_answer(response)


def _same(answers: pd.Series, references: pd.Series) -> pd.Series:
    same = [
        isinstance(answer, str) and isinstance(meant, str) and canonical(answer) == canonical(bare_reference(meant))
        for answer, meant in zip(answers, references, strict=True)
    ]
    return pd.Series(same, answers.index, bool)
