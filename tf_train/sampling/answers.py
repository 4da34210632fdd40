"""What Temporal Sampling returns, and how it picks one answer from the responses."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Response:
    step: int
    checkpoint: str
    sample: int  # its number at that checkpoint
    text: str
    answer: str | None  # as it was written
    vote: str | None  # the same for equivalent answers
    reward: float | None
    cut_off: bool


@dataclass(frozen=True)
class Answer:
    prompt: str
    answer: str | None  # None if no response has one
    chosen: Response | None
    votes: dict[str, int]
    responses: tuple[Response, ...]  # in the order in which they were drawn


def select(prompt: str, responses: Sequence[Response], by: str, seed: int) -> Answer:
    """A tie is settled by lot, since the offline estimates let tied answers share the win."""
    votes, lot = Counter(each.vote for each in responses if each.vote), random.Random(seed)
    if by == "vote":
        leaders = [vote for vote, count in votes.items() if count == max(votes.values())]
        winner = lot.choice(leaders) if leaders else None
        chosen = next((each for each in responses if winner and each.vote == winner), None)
    else:
        rewards = [-float("inf") if each.reward is None else each.reward for each in responses]
        chosen = lot.choice([each for each, reward in zip(responses, rewards, strict=True) if reward == max(rewards)])
    return Answer(prompt, chosen.answer if chosen else None, chosen, dict(votes.most_common()), tuple(responses))
