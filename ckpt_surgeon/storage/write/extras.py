"""The files beside the weights: which are carried over, and in what form."""

import re
from io import BytesIO

from ckpt_surgeon import limits
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import quantization_of
from ckpt_surgeon.core.inventory import MANIFEST
from ckpt_surgeon.core.tensor import File
from ckpt_surgeon.dialects import modelopt
from ckpt_surgeon.dialects.choice import COPIES, effective_quantization, read_dialect
from ckpt_surgeon.storage import jsonfile
from ckpt_surgeon.storage.write import card
from ckpt_surgeon.storage.write.shards import PlannedShard

_FOLDERS = ("additional_chat_templates", "chat_templates", "licenses")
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
    # Not ==, under which 256.0 is 256.
    if repr(checkpoint.config) == repr(base.config) and (file := base.source.files.get(base.config_name)):
        data = jsonfile.content(file)
        if jsonfile.is_plain_utf8(data):
            return data
    return jsonfile.dump(checkpoint.config)


def index_bytes(weight_map: dict[str, str], total_size: int) -> bytes:
    """Written by hand, since the library's indenting encoder is ten times slower."""
    quote, index, separator = jsonfile.quote, BytesIO(), ""
    index.write(f'{{\n  "metadata": {{\n    "total_size": {total_size}\n  }},\n  "weight_map": {{'.encode())
    for name in sorted(weight_map):
        index.write(f"{separator}\n    {quote(name)}: {quote(weight_map[name])}".encode())
        separator = ","
    index.write(b"\n  }\n}\n")
    return index.getvalue()


def quantization_copies(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Each stand-alone copy that the base has, agreeing with the config."""
    copies, quantization = checkpoint.quantization_copies, quantization_of(checkpoint.config)
    updated = {}
    for name, old in copies.items():
        if name != modelopt.FILE:
            updated[name] = quantization or {}
        elif file := read_dialect(effective_quantization(checkpoint.config, copies)).updated_file(old):
            updated[name] = file
    return {name: jsonfile.dump(copy) for name, copy in updated.items()}


def other_files(checkpoint: Checkpoint, shards: list[PlannedShard]) -> tuple[dict[str, bytes | File], dict[str, str]]:
    """What goes beside the shards, the config last; and what is left behind, with the reason."""
    base = checkpoint.base
    files: dict[str, bytes | File] = {}
    left_behind = {}
    rewritten = {base.config_name, base.index_name, MANIFEST, card.NAME, *base.shards}
    for name, file in base.source.files.items():
        if name in rewritten or any(piece.startswith(".") for piece in name.split("/")):
            continue
        if reason := _reason_to_leave(name, file):
            left_behind[name] = reason
        elif name.endswith(".json") and not jsonfile.is_plain_utf8(file.read(0, min(4, file.size)).tobytes()):
            files[name] = jsonfile.as_plain_utf8(jsonfile.content(file, limits.CARRIED_FILE_BYTES))
        else:
            files[name] = file
    # vLLM releases before the embedded form read only this file.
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


def _reason_to_leave(name: str, file: File) -> str | None:
    folder = name.rpartition("/")[0]
    if name in COPIES:
        return "a second quantization config"
    if name in ("params.json", "config.json"):
        return "the config of another set of weights"
    if reason := next((reason for pattern, reason in _LEFT_BEHIND if pattern.fullmatch(name)), None):
        return reason
    if folder and folder.lower() not in _FOLDERS:
        return "in a subfolder"
    return "too large" if file.size > limits.CARRIED_FILE_BYTES else None
