"""Reading and replacing a checkpoint's small files. A pass sees what earlier passes made of them."""

import json
from collections.abc import Mapping

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.tensor import MemoryFile
from ckpt_surgeon.storage import jsonfile
from ckpt_surgeon.storage.jsonfile import Unreadable

GENERATION = "generation_config.json"
IMAGE_PROCESSOR = "preprocessor_config.json"
VIDEO_PROCESSOR = "video_preprocessor_config.json"
PROCESSOR = "processor_config.json"
PROCESSOR_FILES = (IMAGE_PROCESSOR, VIDEO_PROCESSOR, PROCESSOR)


def read(checkpoint: Checkpoint, name: str) -> bytes | None:
    """A small file's content, or None if it is absent. Raises Unreadable if it is past the size limit."""
    file = checkpoint.files.get(name)
    return jsonfile.content(file) if file else None


def settings(checkpoint: Checkpoint, name: str) -> Config:
    """A JSON file's content. It is empty if the file is absent or damaged, which `check` reports separately."""
    try:
        data = read(checkpoint, name)
        return jsonfile.parse_settings(data) if data else {}
    except Unreadable:
        return {}


def changed(checkpoint: Checkpoint, changes: Mapping[str, bytes | None]) -> Checkpoint:
    """The checkpoint with these files replaced or added. None removes a file."""
    new_files = {name: None if content is None else MemoryFile(name, content) for name, content in changes.items()}
    return checkpoint.changed(file_changes={**checkpoint.file_changes, **new_files})


def with_settings(checkpoint: Checkpoint, name: str, content: Config) -> Checkpoint:
    # Without ASCII escapes, as the tokenizers library writes it: they would double the size of a vocabulary.
    text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    return changed(checkpoint, {name: text.encode(errors="backslashreplace")})


def has_image_processor(checkpoint: Checkpoint) -> bool:
    """Whether an image processor has settings: in their own file or, since transformers 5, the processor's."""
    return IMAGE_PROCESSOR in checkpoint.files or "image_processor" in settings(checkpoint, PROCESSOR)
