"""The report's tables, by name. A new one is a function in `analysis`, and an entry here.

Each is then written as CSV and Markdown, and `Run.table` gives it.
"""

from collections.abc import Callable

import pandas as pd

from tf_train.analysis.accuracy import lead_table
from tf_train.analysis.advice import check_table
from tf_train.analysis.comparison import Comparison
from tf_train.analysis.forgetting import transition_table
from tf_train.analysis.grid import Grid, joined
from tf_train.analysis.losses import loss_table, summary_table
from tf_train.analysis.phases import turn_table

Table = Callable[[Comparison], pd.DataFrame]


def for_each_task(table_of: Callable[[Grid], pd.DataFrame]) -> Table:
    """The usual kind of table: some rows from each task's outcomes."""
    return lambda comparison: joined(map(table_of, comparison.main.grids))


def _forgotten(comparison: Comparison) -> pd.DataFrame:
    problems = comparison.main.problems
    return problems[problems["forgotten"]] if len(problems) else problems


# A table that findings, figures or other tables read too is a cached property of `RunAnalysis` or `Comparison`.
TABLES: dict[str, Table] = {
    "summary": lambda comparison: summary_table(comparison.main.summaries),
    "accuracy": lambda comparison: comparison.main.accuracy,
    "likelihood": lambda comparison: comparison.main.likelihood,
    "drift": lambda comparison: comparison.main.drift,
    "margins": lambda comparison: lead_table(comparison.main.series),
    "losses": lambda comparison: loss_table(comparison.main.losses),
    "forgetting": lambda comparison: comparison.main.forgetting,
    "phases": lambda comparison: comparison.main.phases,
    "temporal_sampling": lambda comparison: comparison.main.temporal_sampling,
    "checkpoints_alone": lambda comparison: comparison.main.checkpoints_alone,
    "average": lambda comparison: comparison.main.average,
    "training_problems": lambda comparison: comparison.main.training_problems,
    "problems": lambda comparison: comparison.main.problems,
    "forgotten": _forgotten,
    "transitions": for_each_task(transition_table),
    "selective": lambda comparison: comparison.main.selective,
    "recovery": lambda comparison: comparison.main.recovery,
    "turning_points": lambda comparison: turn_table(comparison.main.turns),
    "keep": lambda comparison: comparison.main.keep,
    "checks": lambda comparison: check_table(comparison.main.series),
    "continual": lambda comparison: comparison.continual,
    "ship": lambda comparison: comparison.ship,
    "variants": lambda comparison: comparison.remedies.checkpoints if comparison.remedies else pd.DataFrame(),
    "equal_gain": lambda comparison: comparison.remedies.equal_gain if comparison.remedies else pd.DataFrame(),
    "runs": lambda comparison: comparison.scores,
    "agreement": lambda comparison: comparison.agreement,
    "claims": lambda comparison: comparison.claims,
    "trade_off": lambda comparison: comparison.trade_off,
}
