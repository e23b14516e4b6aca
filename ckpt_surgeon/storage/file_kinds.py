"""What a file in a checkpoint's folder is, going by its name relative to that folder."""

import re

_CARRIED_FOLDERS = ("additional_chat_templates", "chat_templates", "licenses")
_FLAGS = re.IGNORECASE | re.DOTALL
_MODEL_FILE = re.compile(
    r".*\.(safetensors|jinja|py|tiktoken|model(\.v\w+)?)"
    r"|(.*(config|index|token|vocab|template).*|params|tekken|provenance)\.json"
    r"|(merges|vocab|readme|licen[cs]e|notice|copying)(\.md|\.txt)?",
    _FLAGS,
)
_LOG = re.compile(r".*\.(log(\.[0-9]+)?|out|err)", _FLAGS)
_SYSTEM_CLUTTER = re.compile(
    r"\.DS_Store|\._.*|Icon\r|Thumbs\.db|desktop\.ini|.*:Zone\.Identifier|\.directory|\.nfs[0-9a-f]+|.*\.pyc", _FLAGS
)
_TOOL_FOLDERS = (".git/", ".cache/huggingface/", ".ipynb_checkpoints/")


def is_carried_folder(name: str) -> bool:
    """Whether the files of this subfolder are copied to an output."""
    return name.lower() in _CARRIED_FOLDERS


def belongs_to_model(name: str) -> bool:
    """Whether this is one of a checkpoint's own files: weights, settings, tokenizer, templates, code or licence."""
    folder, _, file_name = name.rpartition("/")
    if is_system_clutter(name):
        return False
    return is_carried_folder(folder) if folder else bool(_MODEL_FILE.fullmatch(file_name))


def is_log(name: str) -> bool:
    return bool(_LOG.fullmatch(name))


def is_system_clutter(name: str) -> bool:
    """Whether a file manager, a file system or Python made this file unasked, so that nobody would miss it."""
    return bool(_SYSTEM_CLUTTER.fullmatch(name.rpartition("/")[2]))


def is_tool_state(name: str) -> bool:
    """Whether Git, the Hub's client or Jupyter keeps this file for itself."""
    return name in (".git", ".gitattributes", ".gitignore") or name.startswith(_TOOL_FOLDERS)
