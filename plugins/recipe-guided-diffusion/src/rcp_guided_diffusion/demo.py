"""Made-up office messages: a plain wording, and a formal or a casual original."""

from __future__ import annotations

import random
from functools import cache
from itertools import product

SPLITS = {"valid": slice(0, 100), "test": slice(100, 200), "train": slice(200, None)}
STYLES = ("casual", "formal")

NAMES = ("Ann", "Ben", "Carla", "Dev", "Emma", "Farid", "Gus", "Hana", "Ivan", "Jo", "Kim", "Lee")
THINGS = ("report", "budget", "contract", "invoice", "agenda", "draft", "schedule", "summary")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")

# The plain wording, then the casual and the formal one. Those two have their words in the same
# places, which a model this small needs.
MESSAGES = (
    (
        "{name}, send me the {thing} by {day}.",
        "hey {name}, shoot me that {thing} by {day}!",
        "Dear {name}, kindly forward the {thing} before {day}.",
    ),
    (
        "Thanks for the {thing} on {day}, {name}.",
        "yo {name}, thx a ton for that {thing} from {day}!",
        "Dear {name}, I am grateful for the {thing} of {day}.",
    ),
    (
        "The {thing} is late, {name}. It comes on {day}.",
        "oops, that {thing} is stuck till {day}, {name}!",
        "Regrettably, the {thing} is delayed until {day}, {name}.",
    ),
    (
        "{name}, can we talk about the {thing} on {day}?",
        "wanna go over that {thing} this {day}, {name}?",
        "Might we discuss the {thing} on {day}, {name}?",
    ),
    (
        "On {day} {name} read the {thing} and liked it.",
        "woo, {name} totally dug that {thing} last {day}!",
        "Happily, {name} has approved the {thing} on {day}.",
    ),
    (
        "The {thing} needs a fix from {name} before {day}.",
        "ugh, {name} gotta redo that {thing} by {day}!",
        "However, {name} must revise the {thing} before {day}.",
    ),
)


@cache
def messages(split: str) -> list[tuple[str, ...]]:
    """Each message's three wordings. No message is in two splits."""
    found = [
        tuple(wording.format(name=name, thing=thing, day=day) for wording in wordings)
        for wordings, name, thing, day in product(MESSAGES, NAMES, THINGS, DAYS)
    ]
    # Of the `random` module, only this method's results are the same in every Python.
    chance = random.Random(0)
    return sorted(found, key=lambda _: chance.random())[SPLITS[split]]
