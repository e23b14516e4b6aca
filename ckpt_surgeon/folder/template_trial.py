"""A program that compiles a chat template as transformers does, and renders one short chat in Jinja's sandbox.

It is a process of its own, because the sandbox bounds neither time nor memory. It reads JSON and prints JSON.
"""

import json
import resource
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

ANSWER = "The answer"
_MEMORY_BYTES = 1 << 30
_MOST_CHARACTERS = 300


class GenerationTag(Extension):
    """transformers' own tag, which marks the assistant's text for training and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def try_template(source: str, tokens: dict[str, str]) -> dict[str, str]:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = json.dumps
    environment.globals.update(raise_exception=_raise_exception, strftime_now=datetime.now().strftime)
    try:
        template = environment.from_string(source)
    except TemplateSyntaxError as error:
        return {"syntax_error": f"line {error.lineno}: {error.message}"[:_MOST_CHARACTERS]}

    turns = {"user": "A question", "assistant": ANSWER}
    as_text: list[Any] = [{"role": role, "content": text} for role, text in turns.items()]
    as_parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns.items()]
    failure = "it leaves out the assistant's message"
    for messages in (as_text, as_parts):
        try:
            output = template.render(tokens, messages=messages, add_generation_prompt=False, tools=None, documents=None)
        except Exception as error:  # A template can raise anything.
            failure = f"{type(error).__name__}: {error}"
            continue
        if ANSWER in output:
            return {"after_answer": output.rpartition(ANSWER)[2][:_MOST_CHARACTERS]}
    return {"failure": failure[:_MOST_CHARACTERS]}


if __name__ == "__main__":
    with suppress(ValueError, OSError):  # macOS does not take this limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    print(json.dumps(try_template(**json.load(sys.stdin))))
