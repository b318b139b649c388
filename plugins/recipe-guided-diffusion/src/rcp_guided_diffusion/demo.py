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

# The plain wording, then the casual and the formal one.
MESSAGES = (
    (
        "{name}, send me the {thing} by {day}.",
        "hey {name}, shoot me the {thing} by {day}, ok?",
        "Dear {name}, kindly forward the {thing} by {day}.",
    ),
    (
        "{name}, thanks for the {thing} on {day}.",
        "yo {name}, thx a ton for {day}'s {thing}!",
        "Dear {name}, I am grateful for the {thing} of {day}.",
    ),
    (
        "The {thing} is late, {name}. It comes on {day}.",
        "oops {name}, no {thing} till {day}, my bad",
        "{name}, I regret that the {thing} is delayed until {day}.",
    ),
    (
        "{name}, can we talk about the {thing} on {day}?",
        "{name}, wanna chat {day} about that {thing}?",
        "Might we discuss the {thing} on {day}, {name}?",
    ),
    (
        "{name} read the {thing} on {day} and liked it.",
        "{name} saw the {thing} {day} and totally loved it!",
        "On {day}, {name} reviewed and approved the {thing}.",
    ),
    (
        "{name} has to fix the {thing} before {day}.",
        "ugh, {name} gotta redo that {thing} by {day}",
        "The {thing} must be revised by {name} prior to {day}.",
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
