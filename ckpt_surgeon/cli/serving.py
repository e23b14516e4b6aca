"""The serve command, as builds and `inspect --serve` print it."""

from ckpt_surgeon.cli.console import say
from ckpt_surgeon.engines.serve import Serving


def show_serving(serving: Serving) -> None:
    say(f"  {serving.command}")
    say(f"Needs vLLM {serving.min_vllm} or later, {serving.reason}.")
    for caution in serving.cautions:
        say(f"- {caution}")
