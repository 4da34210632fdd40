"""The members of `abilities`, and when a base model has too little of one for it to be checked."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import pandas as pd

from tf_train.tasks.abilities import writing
from tf_train.tasks.abilities.rules import AbilityGrader
from tf_train.tasks.problem import Sampling, Task

FIRST_PROBLEMS = 48  # the base answers these before any checkpoint is asked
_LEAST_ACCURACY = 0.2


@dataclass(frozen=True)
class Member:
    write: Callable[[writing.Writer], None]
    max_tokens: int
    main_side: str = ""  # a model that never calls, thinks or declines gets the other sides right without the ability


MEMBERS = {
    "abilities_tools": Member(writing.tools, 96, "call"),
    "abilities_thinking": Member(writing.thinking, 48, "on"),
    "abilities_system": Member(writing.system, 64),
    "abilities_languages": Member(writing.languages, 32),
    "abilities_refusals": Member(writing.refusals, 48, "decline"),
    "abilities_turns": Member(writing.turns, 32),
    "abilities_context": Member(writing.context, 32),
    "abilities_stopping": Member(writing.stopping, 128),
}


@cache
def ability_task(name: str) -> Task:
    member, writer = MEMBERS[name], writing.Writer(seed=name.removeprefix("abilities_"))
    member.write(writer)
    return Task(name, writer.problems(), sampling=Sampling(member.max_tokens), grader=AbilityGrader())


def abilities_the_base_lacks(outcomes: pd.DataFrame) -> dict[str, str]:
    """By member, a clause on how seldom the base model is right, where that leaves too little to lose."""
    found = {}
    own = outcomes[outcomes["task"].isin(MEMBERS) & (outcomes["step"] == 0)] if len(outcomes) else outcomes
    for name, rows in own.groupby("task", observed=True) if len(own) else ():
        side = MEMBERS[name].main_side
        right = rows.loc[rows["problem_id"].astype(str).str.startswith(side), "correct"].dropna().astype(float)
        if right.mean() < _LEAST_ACCURACY:
            which = f' on the side "{side}"' * bool(side)
            found[name] = f"the base model gets only {right.sum():.0f} of {len(right)} right{which}"
    return found
