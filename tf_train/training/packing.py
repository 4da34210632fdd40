"""Which models train on packed rows, what such rows share, and how rows are grouped into micro-batches."""

from collections.abc import Sequence
from itertools import accumulate

from tf_train.prompting.requests import shared_prefix_length

Rows = Sequence[Sequence[int]]

# In these, tokens meet only in softmax attention that transformers lets us replace. A convolution or a recurrent
# layer would carry one row over into the next. The tests compare each with its own forward pass on single rows.
PACKABLE = (
    *("cohere", "cohere2", "deepseek_v3", "exaone4", "gemma", "gemma2", "gemma3_text", "glm4", "gpt2", "gpt_neox"),
    *("granite", "llama", "ministral", "mistral", "mixtral", "olmo", "olmo2", "olmo3", "olmoe", "phi", "phi3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
)


def distinct_prefixes(rows: Rows) -> tuple[list[int], list[int]]:
    """Rows that begin alike, as with one system prompt or a prompt's rollouts, need those tokens computed once.

    Returns the places in the packed rows to compute, and for every place, the number of the one that stands for it.
    """
    starts, computed = list(accumulate(map(len, rows), initial=0)), list[int]()
    paths, before = [list[int]() for _ in rows], 0
    for row in _in_order(rows):
        shared, first = shared_prefix_length(rows[before], rows[row]) if computed else 0, len(computed)
        computed += range(starts[row] + shared, starts[row + 1])
        paths[row], before = [*paths[before][:shared], *range(first, len(computed))], row
    return computed, [number for path in paths for number in path]


def group_by_start(rows: Rows, budget: int) -> list[list[int]]:
    """The rows' numbers, in groups of at most `budget` tokens. Rows that begin alike are neighbours."""
    groups, room = list[list[int]](), 0
    for row in _in_order(rows):
        if len(rows[row]) > room:
            groups, room = [*groups, []], budget
        groups[-1].append(row)
        room -= len(rows[row])
    return groups


def group_by_length(rows: Rows, budget: int) -> list[list[int]]:
    """The rows' numbers, in groups that each hold at most `budget` tokens once they are padded.

    No row is padded to more than twice its length.
    """
    groups: list[list[int]] = []
    for row in sorted(range(len(rows)), key=lambda row: -len(rows[row])):
        width = len(rows[groups[-1][0]]) if groups else 0
        if groups and width * (len(groups[-1]) + 1) <= budget and 2 * len(rows[row]) >= width:
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


def split_into(groups: Sequence[list[int]], count: int) -> list[list[int]]:
    """`count` groups, if there are as many rows."""
    groups = [group.copy() for group in groups]
    while len(groups) < count and len(largest := max(groups, key=len)) > 1:
        half = len(largest) // 2
        groups.append(largest[half:])
        del largest[half:]
    return groups


def _in_order(rows: Rows) -> list[int]:
    return sorted(range(len(rows)), key=lambda row: tuple(rows[row]))
