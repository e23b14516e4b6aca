"""The safetensors header. The library offers neither offsets nor streaming, so this reads and writes it."""

import json
from collections.abc import Iterable
from hashlib import sha256
from math import prod
from typing import Any

from ckpt_surgeon import limits
from ckpt_surgeon.core.dtypes import BITS
from ckpt_surgeon.core.inventory import Shard
from ckpt_surgeon.core.tensor import File, Stored, Tensor
from ckpt_surgeon.storage.jsonfile import TooLarge, Unreadable, parse, quote, start_of
from ckpt_surgeon.units import round_up, size

# How other kinds of file begin that are often found under the name of a shard.
_OTHER_FORMATS = (
    (b"version https://git-lfs", "a Git LFS pointer"),
    (b"<", "a web page"),
    (b'{"', "a JSON message"),
    (b"PK\x03\x04", "a zip archive or a pickled checkpoint"),
    (b"GGUF", "a GGUF file"),
)
_MAX_DIMENSIONS = 64


def read_shard(file: File) -> Shard:
    start = start_of(file, 64)
    length = int.from_bytes(start[:8], "little")
    if file.size < 8 or length > min(file.size - 8, limits.HEADER_BYTES):
        for signature, what in _OTHER_FORMATS:
            if start.lstrip().startswith(signature) and length > 1 << 32:
                raise Unreadable(f"is {what}, not a safetensors file")
        if length > limits.HEADER_BYTES:
            raise TooLarge(f"is not a safetensors file, or its header is past the limit of {size(limits.HEADER_BYTES)}")
        raise Unreadable(f"is cut short: its {file.size:,} bytes do not hold its header")
    if length == 0:
        raise Unreadable("starts with zeros where its header should be")
    data = file.read(8, length).tobytes()
    try:
        entries = parse(data, strict=True)
    except Unreadable as error:
        raise type(error)(f"has a header that {error}") from None
    metadata = entries.pop("__metadata__", None)
    if metadata is not None and not (isinstance(metadata, dict) and all(isinstance(v, str) for v in metadata.values())):
        raise Unreadable("has metadata that is not all text")
    tensors = _tensors(entries, file, 8 + length)
    return Shard(file, tensors, metadata or {}, sha256(data).hexdigest(), file.size - 8 - length)


def _tensors(entries: dict[str, Any], file: File, base: int) -> dict[str, Tensor]:
    """The tensors in the order of their bytes, which must fill the file without a hole or an overlap."""
    # Most tensors share their dtype and shape with others, so each pair is validated and stored once.
    kinds: dict[tuple[str, tuple[int, ...]], tuple[str, tuple[int, ...], int]] = {}
    rows = []
    for name, entry in entries.items():
        try:
            (begin, end), shape = entry["data_offsets"], entry["shape"]
            if not (type(begin) is type(end) is int and type(shape) is list and type(sum(shape)) is int):
                raise TypeError
            key = (entry["dtype"], tuple(shape))
            dtype, shape, nbytes = kinds.get(key) or kinds.setdefault(key, _validated(name, *key))
        except (KeyError, TypeError, ValueError):
            raise Unreadable(f"describes '{name[:200]}' without a valid dtype, shape and offsets") from None
        if end - begin != nbytes:
            raise Unreadable(
                f"gives '{name[:200]}' {end - begin:,} bytes, while {dtype} {list(shape)} needs {nbytes:,}"
            )
        if len(name) > limits.NAME_LENGTH:
            raise TooLarge(f"has a tensor name past the limit of {limits.NAME_LENGTH:,} characters")
        if not name.isascii() and name.encode(errors="replace").decode() != name:
            raise Unreadable("has a tensor name that is not valid Unicode")
        rows.append((begin, end, name, dtype, shape))
    rows.sort()
    tensors, position = {}, 0
    for begin, end, name, dtype, shape in rows:
        if begin != position:
            raise Unreadable(f"has {'a hole before' if begin > position else 'an overlap at'} '{name}'")
        tensors[name] = Tensor(dtype, shape, Stored(file, base + begin))
        position = end
    if base + position != file.size:
        fault = "is cut short" if file.size < base + position else "has trailing bytes"
        raise Unreadable(f"{fault}: its header describes {base + position:,} bytes, the file has {file.size:,}")
    return tensors


def _validated(name: str, dtype: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...], int]:
    """The dtype, the shape and the number of bytes."""
    if dtype not in BITS:
        raise Unreadable(f"gives '{name[:200]}' the unknown dtype {str(dtype)[:40]!r}")
    if len(shape) > _MAX_DIMENSIONS or not all(type(side) is int and 0 <= side < 1 << 64 for side in shape):
        raise ValueError
    if (bits := prod(shape) * BITS[dtype]) % 8:
        raise ValueError
    return dtype, shape, bits // 8


def build_header(tensors: Iterable[tuple[str, str, tuple[int, ...]]], metadata: dict[str, str]) -> bytes:
    """The start of a file with tensors of these names, dtypes and shapes: the length of the header, then the header."""
    entries, position = ['"__metadata__":' + json.dumps(metadata, separators=(",", ":"))], 0
    kinds: dict[tuple[str, tuple[int, ...]], tuple[str, int]] = {}
    for name, dtype, shape in tensors:
        if (dtype, shape) not in kinds:
            text = f'"dtype":"{dtype}","shape":[{",".join(map(str, shape))}]'
            kinds[dtype, shape] = text, prod(shape) * BITS[dtype] // 8
        text, nbytes = kinds[dtype, shape]
        entries.append(f'{quote(name)}:{{{text},"data_offsets":[{position},{position + nbytes}]}}')
        position += nbytes
    header = ("{" + ",".join(entries) + "}").encode()
    header = header.ljust(round_up(len(header), 8))
    return len(header).to_bytes(8, "little") + header
