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
    sizes, further = (", ".join(map(str, sizes)) for sizes in (needs.tp_sizes, needs.tp_sizes_after_rebuild))
    text = f"right at TP {sizes}" if sizes else "right at no size without further flags"
    return f"{text}; for {further}, build or repair with --tp" if further else text
