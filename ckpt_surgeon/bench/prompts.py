"""The prompts that `bench` sends. Code and JSON are easier to draft than prose, so each kind is measured alone."""

import random
import secrets

TASKS = {
    "prose": "Write a long essay, in flowing paragraphs, on how the work of {} changed over the last century.",
    "code": "Write a complete Python module, with classes, type hints and unit tests, that manages the daily records "
    "of {}. Reply with code only.",
    "json": "Write a JSON array of 100 realistic records from the database of {}. Each has an id, a name, a date, "
    "a status, three tags and a nested address. Reply with JSON only.",
}
PLACES = (
    "a public library",
    "a shipping port",
    "a hospital pharmacy",
    "a weather station",
    "an apple orchard",
    "a railway workshop",
    "a city orchestra",
    "a mountain hotel",
    "a printing house",
    "a veterinary clinic",
    "a natural history museum",
    "a fishing cooperative",
    "an observatory",
    "a village bakery",
    "a fire brigade",
    "a language school",
)
_PEOPLE = ("the manager", "an inspector", "a visitor", "the night shift", "an apprentice", "the owner", "a supplier")
_ACTIONS = ("counted", "ordered", "repaired", "returned", "labelled", "moved", "checked", "sold", "mislaid")
_THINGS = ("boxes", "lamps", "ledgers", "keys", "chairs", "tools", "letters", "samples", "tickets", "ropes", "maps")


def background(sentences: int) -> str:
    """Text that lengthens a prompt. It is the same in every run, and has no cycle that a drafter could copy."""
    pick = random.Random(0).choice
    return "".join(
        f"On day {pick(range(100, 366))}, {pick(_PEOPLE)} {pick(_ACTIONS)} {pick(range(10, 100))} {pick(_THINGS)} "
        f"at {pick(PLACES)}.\n"
        for _ in range(sentences)
    )


def prompt(kind: str, stream: int, sentences: int) -> str:
    """A prompt that no prefix cache has seen.

    Concurrent streams get different subjects: equal replies would use the same experts, and an MoE would seem faster
    than it is.
    """
    task = TASKS[kind].format(PLACES[stream % len(PLACES)])
    return f"{secrets.randbelow(10**12):012} is the number of this request.\n{background(sentences)}\n{task}"
