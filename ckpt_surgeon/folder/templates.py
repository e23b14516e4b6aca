"""Chat templates, wherever a folder stores them."""

import json
import re
import subprocess
import sys
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ckpt_surgeon import limits
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.folder import files
from ckpt_surgeon.folder.tokenizer import SETTINGS, Tokenizer

MAIN = "chat_template.jinja"
DEFAULT = "default"
KEY = "chat_template"
LEGACY = "chat_template.json"
_HOLDERS = (SETTINGS, LEGACY, files.PROCESSOR)
_FURTHER = re.compile(r"additional_chat_templates/([^/]+)\.jinja")


class Template(NamedTuple):
    file: str
    name: str  # "default", or a use such as "tool_use"
    text: str

    @property
    def title(self) -> str:
        return "the chat template" if self.name == DEFAULT else f"the chat template '{self.name:.60}'"


class Trial(NamedTuple):
    """The result of trying a template. At most one field is filled."""

    syntax_error: str = ""
    failure: str = ""  # why a chat of one question and one answer could not be rendered
    after_answer: str = ""  # what the template writes after that answer


def templates_of(checkpoint: Checkpoint) -> list[Template]:
    """All chat templates of a folder. Of several with one name, the tokenizer uses the first."""
    found = []
    for file in sorted(checkpoint.files, key=lambda name: (name != MAIN, name)):
        further = _FURTHER.fullmatch(file)
        if file == MAIN or further:
            text = (files.read(checkpoint, file) or b"").decode(errors="surrogateescape")
            found.append(Template(file, further[1] if further else DEFAULT, text))
    for file in _HOLDERS:
        stored = files.settings(checkpoint, file).get(KEY)
        found += [Template(file, name, text) for name, text in _by_name(stored).items()]
    return found


def _by_name(stored: object) -> dict[str, str]:
    """The templates in a JSON value: one, a list of named ones, or an object. Base models may state "" for none."""
    if isinstance(stored, list):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored if isinstance(entry, dict)}
    named = stored if isinstance(stored, dict) else {DEFAULT: stored}
    return {name: text for name, text in named.items() if text and isinstance(text, str)}


def in_use(checkpoint: Checkpoint) -> dict[str, Template]:
    """The template that counts for each name."""
    return {template.name: template for template in reversed(templates_of(checkpoint))}


def default_template(checkpoint: Checkpoint) -> Template | None:
    return in_use(checkpoint).get(DEFAULT)


def as_own_file(template: Template) -> Template:
    """The same template in the .jinja file for its name."""
    if template.name == DEFAULT:
        return template._replace(file=MAIN)
    file_name = re.sub(r"[^\w-]", "_", template.name[:100])
    return template._replace(file=f"additional_chat_templates/{file_name}.jinja")


def with_template(checkpoint: Checkpoint, template: Template) -> Checkpoint:
    """The checkpoint with this text stored in the template's file, under its name."""
    if template.file not in _HOLDERS:
        return files.changed(checkpoint, {template.file: template.text.encode(errors="surrogateescape")})
    settings = files.settings(checkpoint, template.file)
    named = _by_name(settings.get(KEY)) | {template.name: template.text}
    as_list = [{"name": name, "template": text} for name, text in named.items()]
    stored = template.text if named.keys() == {DEFAULT} else as_list
    return files.with_settings(checkpoint, template.file, settings | {KEY: stored})


def trial(template: Template, tokenizer: Tokenizer) -> Trial:
    if not template.text.strip():
        return Trial(syntax_error="it is empty")
    if re.search("[\udc80-\udcff]", template.text):
        return Trial(syntax_error="it is not UTF-8")
    return _run_trial(json.dumps({"source": template.text, "tokens": tokenizer.named}))


@lru_cache(maxsize=limits.TEMPLATES)
def _run_trial(request: str) -> Trial:
    program = [sys.executable, str(Path(__file__).with_name("template_trial.py"))]
    try:
        run = subprocess.run(program, input=request.encode(), capture_output=True, timeout=limits.TEMPLATE_SECONDS)
    except subprocess.TimeoutExpired:
        return Trial(failure=f"it runs for longer than the limit of {limits.TEMPLATE_SECONDS:g} s")
    if run.returncode:
        last_line = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return Trial(failure=f"the trial ended with {last_line[:200] or f'status {run.returncode}'}")
    return Trial(**json.loads(run.stdout))


def turn_end(tokenizer: Tokenizer) -> str | None:
    """The special token with which the default template ends the assistant's turn, if it has one.

    Some write several in a row, such as <|END_RESPONSE|><|END_OF_TURN_TOKEN|>. A stop token among them counts.
    """
    template = default_template(tokenizer.checkpoint)
    following = trial(template, tokenizer).after_answer.lstrip() if template else ""
    special = [text for text in (*tokenizer.added, *tokenizer.named.values()) if text.strip()]
    in_a_row = []
    while token := max(filter(following.startswith, special), key=len, default=None):
        if tokenizer.ids.get(token) in tokenizer.engine_stops:
            return token
        in_a_row.append(token)
        following = following.removeprefix(token)
    return in_a_row[0] if in_a_row else None
