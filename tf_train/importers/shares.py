"""A problem's share of right samples, as the outcomes that it stands for."""

import numpy as np
import pandas as pd

MOST_INFERRED = 64  # with more, any partial credit would pass for a share of samples


def rounding(shares: pd.Series) -> float:
    """How far these may be from the fractions that they stand for, given their longest decimal."""
    distinct = shares.dropna().unique()
    digits = next((n for n in range(2, 6) if np.allclose(distinct, distinct.round(n), rtol=0, atol=1e-12)), 6)
    return 0.5 * 10.0**-digits + 1e-9


def fits(shares: pd.Series, samples: pd.Series | int, tolerance: float) -> pd.Series:
    return ((shares * samples).round() / samples - shares).abs().fillna(0) <= tolerance


def fewest_samples(shares: pd.Series) -> int | None:
    distinct, tolerance = shares.drop_duplicates(), rounding(shares)
    return next((n for n in range(1, MOST_INFERRED + 1) if fits(distinct, n, tolerance).all()), None)


def one_row_a_sample(table: pd.DataFrame, samples: pd.Series) -> pd.DataFrame:
    """The right ones get arbitrary numbers, the same each time, so that no sample number is better than another."""
    places = np.repeat(np.arange(len(table)), samples)
    rows = table.iloc[places].reset_index(drop=True)
    rows["sample"] = rows.groupby(places).cumcount()
    lots = pd.util.hash_pandas_object(rows.filter(["step", "problem_id", "sample"]).astype(str), index=False)
    right = (rows["correct"] * samples.to_numpy()[places]).round()
    rows["correct"] = (lots.groupby(places).rank(method="first") <= right).astype(float).where(right.notna())
    return rows
