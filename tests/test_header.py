import json
import random
from math import prod

import pytest
import safetensors

import ckpt_surgeon as surgeon
from ckpt_surgeon.core.dtypes import BITS
from ckpt_surgeon.storage.jsonfile import Unreadable
from ckpt_surgeon.storage.read.header import read_shard
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.write import plan

ODD = [
    None,
    -1,
    0,
    1,
    3,
    1.0,
    2**64,
    True,
    "F32",
    "f32",
    "",
    [],
    [0],
    [1, 2, 3],
    [-1],
    [1.0],
    [True],
    [[1]],
    {},
    {"a": 1},
]


def ours(path):
    return read_shard(LocalFile(path.name, path, path.stat()))


def theirs(data):
    """Each tensor's dtype, shape and bytes, as the safetensors library reads them."""
    return {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in safetensors.deserialize(data)}


def framed(text, body=b""):
    return len(text).to_bytes(8, "little") + text + body


def random_file(rng):
    header, end = {}, 0
    for number in range(rng.randint(0, 4)):
        dtype, shape = rng.choice(list(BITS)), [rng.choice([0, 1, 4, 8]) for _ in range(rng.randint(0, 3))]
        nbytes = prod(shape) * BITS[dtype] // 8
        header[f"t{number}" + rng.choice(["", "é", '"'])] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [end, end + nbytes],
        }
        end += nbytes
    if header and rng.random() < 0.5:
        entry, key = rng.choice(list(header.values())), rng.choice(["dtype", "shape", "data_offsets", "other"])
        entry[key] = rng.choice([*ODD, [0, 4], [4, 0], [end, end], [0, end]])
        if rng.random() < 0.2:
            del entry[key]
    if rng.random() < 0.3:
        header["__metadata__"] = rng.choice([*ODD, {"format": "pt"}])
    items = rng.sample(list(header.items()), len(header))
    text = json.dumps(dict(items), ensure_ascii=rng.random() < 0.5).encode()
    data = bytearray(
        framed(rng.choice([b""] * 9 + [b" "]) + text + rng.choice([b"", b"", b"  ", b"\n", b"\0"]), bytes(end))
    )
    if rng.random() < 0.15:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data + bytes(rng.random() < 0.05))


def test_accepts_and_rejects_what_the_library_does(tmp_path):
    rng, path, accepted = random.Random(0), tmp_path / "x.safetensors", 0
    for _ in range(3000):
        path.write_bytes(data := random_file(rng))
        try:
            wanted = theirs(data)
        except safetensors.SafetensorError:
            wanted = None
        try:
            found = {n: (t.dtype, t.shape, b"".join(map(bytes, t.chunks()))) for n, t in ours(path).tensors.items()}
        except Unreadable as error:
            found = wanted if "twice" in str(error) else None
        assert found == wanted, data
        accepted += found is not None
    assert 500 < accepted < 2500


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (
            framed(
                b'{"a":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},"a":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}'
            ),
            "'a' twice",
        ),
        (framed(b'{"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}}', b"12"), "cut short"),
        (framed(b'{"\\ud800":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}'), "Unicode"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04" + b"x" * 40, "pickled"),
        (bytes(4096), "zeros"),
        (b"", "cut short"),
    ],
)
def test_says_what_a_bad_file_is(tmp_path, data, words):
    (path := tmp_path / "x.safetensors").write_bytes(data)
    with pytest.raises(Unreadable, match=words):
        ours(path)


@pytest.mark.parametrize("seed", range(8))
def test_any_tensors_survive_the_writer_aligned(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(plan, "SHARD_BYTES", 3000)
    rng, header, body, wanted = random.Random(seed), {}, b"", {}
    item_bytes = {"U8": 1, "BOOL": 1, "BF16": 2, "F32": 4, "I64": 8, "F8_E4M3": 1}
    for number in range(40):
        dtype = rng.choice(list(item_bytes))
        shape = tuple(rng.choice([0, 1, 3, 8, 11]) for _ in range(rng.randint(0, 3)))
        data = rng.randbytes(prod(shape) * item_bytes[dtype])
        offsets = [len(body), len(body) + len(data)]
        header[f'old.t{number}"é'] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        wanted[f'new.t{number}"é'] = (dtype, shape, data)
        body += data
    (tmp_path / "in.safetensors").write_bytes(framed(json.dumps(header).encode(), body))
    surgeon.save(surgeon.rename(surgeon.open(tmp_path / "in.safetensors"), "old.", "new."), tmp_path / "out")
    paths = list((tmp_path / "out").glob("*.safetensors"))
    written = [item for path in paths for item in theirs(path.read_bytes()).items()]
    assert sorted(written) == sorted(wanted.items())
    for path in paths:
        assert ours(path).metadata == {"format": "pt"}
        assert all(t.origin.offset % (BITS[t.dtype] // 8) == 0 for t in ours(path).tensors.values())


def test_undecodable_dtypes_are_copied_as_bytes(tmp_path):
    header = {
        "a.x": {"dtype": "F4", "shape": [2, 4], "data_offsets": [0, 4]},
        "a.y": {"dtype": "F8_E8M0", "shape": [3], "data_offsets": [4, 7]},
    }
    (tmp_path / "in.safetensors").write_bytes(framed(json.dumps(header).encode(), b"abcdefg"))
    surgeon.save(surgeon.rename(surgeon.open(tmp_path / "in.safetensors"), "a.", "b."), tmp_path / "out")
    (path,) = (tmp_path / "out").glob("*.safetensors")
    assert {name: bytes(t["data"]) for name, t in safetensors.deserialize(path.read_bytes())} == {
        "b.x": b"abcd",
        "b.y": b"efg",
    }
