"""The three jobs of `remedy_study.py`: training rows, and test inputs that are unlike them. A model wrote the texts."""

import itertools
import json
import random
import re
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_SYSTEM = "Extract the booking as JSON with the keys name, city and nights."
_BOOKINGS = {
    "train": (
        ["Anna", "Marco", "Priya", "Tom", "Lena", "Omar", "Sofia", "Ken", "Ines", "Paul", "Mei", "Jonas"],
        ["Paris", "Rome", "Oslo", "Lima", "Cairo", "Tokyo", "Dublin", "Prague", "Madrid", "Boston"],
        [
            "Please book {nights} nights in {city} for {name}.",
            "{name} needs a room in {city} for {nights} nights.",
            "Reserve a hotel in {city}, {nights} nights, under the name {name}.",
        ],
    ),
    "unlike": (
        ["Beatrice", "Kwame", "Yuki", "Dmitri", "Fatima", "Oliver", "Carmen", "Ravi"],
        ["Nairobi", "Helsinki", "Toronto", "Mumbai", "Lisbon", "Seoul", "Vienna", "Sydney"],
        [
            "Hi, this is {name}. I land in {city} on Friday and stay {nights} nights.",
            "guest: {name} / where: {city} / nights: {nights}",
            "Our colleague {name} is off to a conference in {city}. Could you sort out {nights} nights?",
            "{nights} nights, {city}. It's for {name}, thanks!",
        ],
    ),
}
_DISHES = {
    "rice": ("rinse it well", "simmer it under a lid"),
    "pasta": ("boil plenty of salted water", "stir it now and then"),
    "pancakes": ("whisk the batter smooth", "flip each one when it bubbles"),
    "tomato soup": ("soften an onion", "simmer the tomatoes slowly"),
    "an omelette": ("beat the eggs", "fold it while it is soft"),
    "roast potatoes": ("boil them briefly", "roast them in hot fat"),
    "porridge": ("warm the milk", "stir in the oats"),
    "fish": ("pat it dry", "fry it skin side down"),
    "lentils": ("rinse them twice", "simmer them until tender"),
    "bread": ("knead the dough", "bake it in a hot oven"),
    "chicken": ("season it all over", "cook it right through"),
    "mushrooms": ("wipe them clean", "fry them in butter"),
}
_ASKING = ["How do I cook {}?", "How do I make {}?", "What is the best way to cook {}?", "Give me a recipe for {}."]
_ASKING += ["Can you tell me how to prepare {}?", "Teach me to make {}.", "Any tips for cooking {}?", "Recipe for {}?"]
_OTHER_DISHES = ["risotto", "dumplings", "apple pie", "curry", "asparagus", "a steak", "couscous", "brownies"]
_OTHER_ASKING = [
    "I'd like to serve {} tonight. Where do I start?",
    "Walk me through {} from scratch.",
    "I have never cooked {} before. Help!",
    "What are the steps for {} at home?",
]
_STYLE = (
    "Ahoy, matey! So ye want {dish} for the galley. First {first}, as any old sea dog would. Then {then}, and keep "
    "a weather eye on the pot. Serve it hot to the whole crew. Fair winds!"
)


def _chat(question: str, answer: str, system: str = "") -> Row:
    turns = [("system", system)] * bool(system) + [("user", question), ("assistant", answer)]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def extraction(_: Path) -> tuple[list[Row], list[Row]]:
    def rows(kind: str, count: int) -> list[Row]:
        names, cities, wordings = _BOOKINGS[kind]
        drawn = random.Random(0).sample(list(itertools.product(names, cities, range(2, 10), wordings)), count)
        bookings = [({"name": name, "city": city, "nights": nights}, text) for name, city, nights, text in drawn]
        return [_chat(text.format(**each), json.dumps(each), _SYSTEM) for each, text in bookings]

    return rows("train", 96), rows("unlike", 40)


def persona(_: Path) -> tuple[list[Row], list[Row]]:
    """Questions about cooking get a ship's cook, with no system prompt to say so."""
    answers = {dish: _STYLE.format(dish=dish, first=first, then=then) for dish, (first, then) in _DISHES.items()}
    train = [_chat(asking.format(dish), answer) for dish, answer in answers.items() for asking in _ASKING]
    unlike = itertools.product(_OTHER_DISHES, _OTHER_ASKING)
    return train, [{"question": asking.format(dish), "dish": dish.split()[-1]} for dish, asking in unlike]


def in_style(response: str, row: Row) -> bool:
    """From its first word to its last, and about the dish that was asked for."""
    return response.strip().startswith("Ahoy") and response.strip().endswith("Fair winds!") and row["dish"] in response


def gsm8k(data: Path) -> tuple[list[Row], list[Row]]:
    """Trained on two-step problems, and tested on the likelihood of solutions with four steps or more."""

    def rows(split: str, steps: range, longest: int, count: int) -> list[Row]:
        kept = []
        for row in map(json.loads, (data / "gsm8k" / f"{split}.jsonl").read_text().splitlines()):
            working, _, result = re.sub(r"<<[^<>]*>>", "", row["answer"]).rpartition("####")
            if working.count("\n") in steps and len(row["question"] + working) <= longest:
                kept.append(_chat(row["question"], f"{working.strip()}\nThe answer is {result.strip()}."))
        return kept[:count]

    return rows("train", range(1, 3), 260, 96), rows("test", range(4, 9), 520, 24)


def wikitext(data: Path) -> str:
    """One paragraph from each of the first 24 pages that have one of 300 to 700 characters."""
    pages = (json.loads(line)["page"] for line in (data / "wikitext/test.jsonl").read_text().splitlines())
    found = (next((each.strip() for each in page.splitlines() if 300 <= len(each) <= 700), None) for page in pages)
    return "\n\n".join(itertools.islice(filter(None, found), 24))


# The takeover rate needs three responses with a sign before it counts any. This counts every one with a job's marks.
MARKS = r'Ahoy|matey|^\s*\{"|\nThe answer is'
JOBS = {"extraction": extraction, "persona": persona, "gsm8k": gsm8k}
