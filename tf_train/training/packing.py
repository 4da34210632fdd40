"""Which models train on packed rows, and how the rows of the others are grouped so that little is padding."""

from collections.abc import Sequence

# In these, tokens meet only in softmax attention that transformers lets us replace. A convolution or a recurrent
# layer would carry one row over into the next. The tests compare each with its own forward pass on single rows.
PACKABLE = (
    *("cohere", "cohere2", "deepseek_v3", "exaone4", "gemma", "gemma2", "gemma3_text", "glm4", "gpt2", "gpt_neox"),
    *("granite", "llama", "ministral", "mistral", "mixtral", "olmo", "olmo2", "olmo3", "olmoe", "phi", "phi3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
)


def group_by_length(lengths: Sequence[int], budget: int, at_least: int = 1) -> list[list[int]]:
    """The rows' numbers, in groups that each hold at most `budget` tokens once they are padded.

    No row is padded to more than twice its length. There are `at_least` groups, if there are as many rows.
    """
    groups: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        width = lengths[groups[-1][0]] if groups else 0
        if groups and width * (len(groups[-1]) + 1) <= budget and 2 * lengths[row] >= width:
            groups[-1].append(row)
        else:
            groups.append([row])
    while len(groups) < min(at_least, len(lengths)):
        largest = max(groups, key=len)
        half = len(largest) // 2
        groups.append(largest[half:])
        del largest[half:]
    return groups
