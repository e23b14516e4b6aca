"""The text for users who bring none: prose, code and chats in turn, made from the Python that is running."""

import inspect
import platform
import random
import re
from collections.abc import Iterator
from importlib import import_module
from itertools import chain

from ckpt_surgeon.core.text import Chat, Document, Text
from ckpt_surgeon.errors import SurgeonError

_CHARACTERS = 1600  # in a document, which then about fills a window of 512 tokens
# Twelve of each kind, chosen among those that every supported Python has.
_TOPICS = "objects execmodel exceptions naming types class function import try lambda debugger formatstrings"
_MODULES = "heapq textwrap fractions calendar shlex difflib statistics csv base64 queue ipaddress argparse"


def default_text() -> Text:
    try:
        topics = import_module("pydoc_data.topics").topics
        prose = [_cut(topics[name]) for name in _TOPICS.split() if name in topics]
        code = [_cut(_definitions(name)) for name in _MODULES.split()]
    except (ImportError, OSError):
        raise SurgeonError("This Python lacks the files that the default text is made from. Give a `text`.") from None
    chats = [_chat(name) for name in _MODULES.split()]
    name = f"the default text (prose, code and chats made from Python {platform.python_version()})"
    documents: list[Document] = list(chain.from_iterable(zip(prose, code, chats, strict=False)))
    read_as = f"{2 * len(prose)} plain documents and {len(prose)} chats"
    return Text(name, documents, read_as, short_name=name, is_default=True)


def _cut(text: str) -> str:
    return text[:_CHARACTERS].rpartition("\n")[0] + "\n"


def _definitions(module: str) -> str:
    source = inspect.getsource(import_module(module))
    first = re.search(r"^(def|class) ", source, re.MULTILINE)
    return source[first.start() :] if first else source


def _chat(module: str) -> Chat:
    messages: list[dict[str, str]] = []
    for question, answer in chain([_sum(module)], _explanations(module)):
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        if sum(len(message["content"]) for message in messages) > _CHARACTERS // 2:
            break
    return Chat(messages)


def _sum(seed: str) -> tuple[str, str]:
    generator = random.Random(seed)
    boxes, each, sold = (low + int(generator.random() * low * 3) for low in (5, 12, 10))
    question = f"A shop has {boxes} boxes with {each} pencils in each, and sells {sold} pencils. How many are left?"
    total = boxes * each
    answer = f"The boxes hold {boxes} * {each} = {total} pencils, so {total} - {sold} = {total - sold} are left."
    return question, answer


def _explanations(module: str) -> Iterator[tuple[str, str]]:
    for name, member in sorted(vars(import_module(module)).items()):
        is_own = callable(member) and getattr(member, "__module__", None) in (module, f"_{module}")
        if is_own and not name.startswith("_") and member.__doc__:
            paragraphs = inspect.cleandoc(member.__doc__).split("\n\n")[:2]
            yield f"What does `{module}.{name}` do in Python?", "\n\n".join(" ".join(p.split()) for p in paragraphs)
