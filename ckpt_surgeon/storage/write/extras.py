"""The files beside the weights: which are carried over, and in what form."""

import re
from io import BytesIO

from ckpt_surgeon import limits
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import quantization_of
from ckpt_surgeon.core.inventory import MANIFEST
from ckpt_surgeon.core.memory_file import MemoryFile
from ckpt_surgeon.core.tensor import File
from ckpt_surgeon.dialects import modelopt
from ckpt_surgeon.dialects.choice import COPIES, effective_quantization, read_dialect
from ckpt_surgeon.storage import jsonfile
from ckpt_surgeon.storage.file_kinds import belongs_to_model, is_carried_folder
from ckpt_surgeon.storage.read.local import InputChanged, LocalSource
from ckpt_surgeon.storage.write import card
from ckpt_surgeon.storage.write.shards import PlannedShard

RECIPE = "fit-recipe.toml"
STILL_CHANGING = "changed during the build"
# The first reason that applies is the one reported.
_LEFT_BEHIND = [
    (re.compile(pattern, re.IGNORECASE | re.DOTALL), reason)
    for pattern, reason in [
        (r".*\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|onnx_data|ot|npz|pkl|tflite)(\..*)?", "other weights"),
        (
            r".*\.(sig|asc|sigstore|sha256|sha1|md5)(\.json)?|.*(checksums?|sha\d*sums|md5sums?|crc32)(\.\w+)?",
            "a signature",
        ),
        (r"recipe\.yaml|quant_log\.csv|adapter_config\.json", "about the old weights"),
        (r".*(\.(bak|orig|old|tmp|part|incomplete|lock)|~)", "a leftover"),
    ]
]


def config_bytes(checkpoint: Checkpoint) -> bytes:
    base = checkpoint.base
    # An unchanged config keeps its bytes. It is compared as text, since == would take 256.0 for 256.
    if repr(checkpoint.config) == repr(base.config) and (file := base.source.files.get(base.config_name)):
        data = jsonfile.content(file)
        if jsonfile.is_plain_utf8(data):
            return data
    return jsonfile.dump(checkpoint.config)


def index_bytes(weight_map: dict[str, str], total_size: int) -> bytes:
    """Formatted here, since json.dumps with an indent is ten times slower."""
    quote, index, separator = jsonfile.quote, BytesIO(), ""
    files = {file: quote(file) for file in set(weight_map.values())}
    index.write(f'{{\n  "metadata": {{\n    "total_size": {total_size}\n  }},\n  "weight_map": {{'.encode())
    for name in sorted(weight_map):
        index.write(f"{separator}\n    {quote(name)}: {files[weight_map[name]]}".encode())
        separator = ","
    index.write(b"\n  }\n}\n")
    return index.getvalue()


def quantization_copies(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Each separate file with a quantization config that the base has, updated to agree with the config."""
    copies, quantization = checkpoint.quantization_copies, quantization_of(checkpoint.config)
    updated = {}
    for name, old in copies.items():
        if name != modelopt.FILE:
            updated[name] = quantization or {}
        elif file := read_dialect(effective_quantization(checkpoint.config, copies)).updated_file(old):
            updated[name] = file
    return {name: jsonfile.dump(copy) for name, copy in updated.items()}


def other_files(checkpoint: Checkpoint, shards: list[PlannedShard]) -> tuple[dict[str, bytes | File], dict[str, str]]:
    """The files to write beside the shards, with the config last, and the reason for each that is left behind."""
    base = checkpoint.base
    files: dict[str, bytes | File] = {}
    left_behind = {}
    rewritten = {base.config_name, base.index_name, MANIFEST, card.NAME, *base.shards}
    for name, file in checkpoint.files.items():
        if name in rewritten or _is_hidden(name):
            continue
        if reason := _reason_to_leave(name, file):
            left_behind[name] = reason
            continue
        try:
            files[name] = _as_carried(name, file)
        except InputChanged:
            if belongs_to_model(name):
                raise
            left_behind[name] = STILL_CHANGING
    if isinstance(base.source, LocalSource):
        left_behind |= {name: reason for name, reason in base.source.skipped.items() if not _is_hidden(name)}
    # Older vLLM releases read ModelOpt's config only from this file, and not from config.json.
    if copy := quantization_copies(checkpoint).get(modelopt.FILE):
        files[modelopt.FILE] = copy
        del left_behind[modelopt.FILE]
    files[card.NAME] = card.updated(checkpoint)
    weight_map = {name: shard.name for shard in shards for name, _ in shard.tensors}
    assert weight_map.keys() == checkpoint.tensors.keys(), "the shards must hold every tensor"
    files[base.index_name] = index_bytes(weight_map, sum(shard.data_bytes for shard in shards))
    if checkpoint.config:
        files[base.config_name] = config_bytes(checkpoint)
    return files, left_behind


def _is_hidden(name: str) -> bool:
    return any(piece.startswith(".") for piece in name.split("/"))


def _as_carried(name: str, file: File) -> bytes | File:
    """JSON that transformers could not read is converted to plain UTF-8. All else is copied."""
    if name.endswith(".json") and not jsonfile.is_plain_utf8(file.read(0, min(4, file.size)).tobytes()):
        return jsonfile.as_plain_utf8(jsonfile.content(file, limits.CARRIED_FILE_BYTES))
    return file.content if isinstance(file, MemoryFile) else file


def _reason_to_leave(name: str, file: File) -> str | None:
    folder = name.rpartition("/")[0]
    if name == RECIPE and not isinstance(file, MemoryFile):
        return "about the old weights"
    if name in COPIES:
        return "a second quantization config"
    if name in ("params.json", "config.json"):
        return "the config of another set of weights"
    if reason := next((reason for pattern, reason in _LEFT_BEHIND if pattern.fullmatch(name)), None):
        return reason
    if folder and not is_carried_folder(folder):
        return "in a subfolder"
    return "too large" if file.size > limits.CARRIED_FILE_BYTES else None
