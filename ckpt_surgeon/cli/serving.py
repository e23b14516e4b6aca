"""The serve command, as builds and `inspect --serve` print it."""

from dataclasses import asdict
from typing import Any

from ckpt_surgeon.cli.console import say
from ckpt_surgeon.cli.flags import with_flags
from ckpt_surgeon.engines.serve import Requirements, Serving


def show_serving(serving: Serving, cautions: list[str]) -> None:
    say(f"  {serving.command}")
    say(f"Needs {serving.engine} {serving.min_version} or later, {serving.reason}.")
    for caution in cautions:
        say(f"- {with_flags(caution)}")


def as_json(serving: Serving) -> dict[str, Any]:
    return asdict(serving) | {"cautions": [with_flags(caution) for caution in serving.cautions]}


def tp_sizes_in_words(needs: Requirements) -> str:
    text = f"right at TP {', '.join(map(str, needs.tp_sizes))}" if needs.tp_sizes else "right at no size as it is"
    if needs.tp_sizes_after_rebuild:
        text += f"; for {', '.join(map(str, needs.tp_sizes_after_rebuild))}, build with --tp N"
    return text
