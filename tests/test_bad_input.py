"""Whatever the files hold, the answer is a result or one clear error. An escaping exception fails these tests."""

import json
import os
import random
import shutil

import pytest
import tiny
import torch
from oracles import contents, editing
from tiny import INDEX

from ckpt_surgeon import limits

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 25))
ODD = [
    None,
    True,
    0,
    -1,
    3,
    1.5,
    10**30,
    99_999,
    float("nan"),
    "",
    "x",
    "re:(",
    "\x1b[2J",
    [],
    [0],
    [[]],
    ["*"],
    [None],
    {},
    {"a": {}},
]


def mutated(value, rng):
    """One value somewhere in a JSON document replaced, or one key removed."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.08:
        return rng.choice(ODD)
    keys = list(value) if isinstance(value, dict) else list(range(len(value)))
    key = rng.choice(keys + [key for key in keys if isinstance(value[key], dict)] * 5)
    result = value.copy()
    if rng.random() < 0.1:
        del result[key]
    else:
        result[key] = mutated(value[key], rng)
    return result


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["auto-round", "gptq", "awq", "fp8", "ct", "modelopt"])
def test_fuzzed_files(cli, made, tmp_path, out, dialect):
    family = {"awq": "deepseek", "gptq": "nemotron"}.get(dialect, "moe")
    cli(
        "audit-sigma",
        made(dialect, family),
        "--match",
        "*.mlp.gate" if family == "deepseek" else "conv1d",
        "--fix",
        "--layers",
        int(family != "nemotron"),
        "-o",
        out,
        status=0,
    )
    folder, rng, statuses = out.rename(tmp_path / "in"), random.Random(dialect), set()
    shard = sorted(folder.glob("*.safetensors"))[1]
    for _ in range(ROUNDS):
        path = rng.choice([folder / "config.json"] * 4 + [folder / INDEX, folder / "provenance.json", shard])
        original = path.read_bytes()
        if path == shard:
            end = 8 + int.from_bytes(original[:8], "little")
            header = json.loads(original[8:end])
            entry = header[rng.choice(list(header))]
            sides = entry.get("shape", [])
            entry["shape"] = rng.choice([sides[::-1], [1, *sides], [torch.Size(sides).numel()], mutated(sides, rng)])
            text = json.dumps(header).encode()
            path.write_bytes(len(text).to_bytes(8, "little") + text + original[end:])
        else:
            path.write_text(json.dumps(mutated(json.loads(original), rng)))
        for command in (
            ["check", folder, "--values", "--tp", 2],
            ["inspect", folder],
            ["repair", folder, "-o", out, "--dry-run"],
            ["hybrid", "--int4", folder, "--fp8", made("bf16", family), "-o", out, "--dry-run"],
            ["add-mtp", "--target", folder, "--source", made("fp8", family), "--replace", "-o", out, "--dry-run"],
            ["verify", folder],
        ):
            result = cli(*command)
            assert "\x1b" not in result.out + result.err and (result.status != 2 or result.error)
            statuses.add(result.status)
        path.write_bytes(original)
    assert statuses == {0, 1, 2}


def test_fuzzed_recipes(cli, made, tmp_path, out):
    rng, values = (
        random.Random(0),
        [
            '""',
            '"base"',
            '"mtp"',
            "1",
            "-1",
            "1e999",
            "nan",
            "true",
            "[]",
            "[1]",
            '["x"]',
            "{}",
            "1979-05-27",
            '"\\u0000"',
        ],
    )
    lines = [
        "version = 1",
        'base = "base"',
        "[sources]",
        f'base = "{made()}"',
        "[[pass]]",
        'name = "quantize"',
        'select = "mtp"',
        'scheme = "int4"',
        "group_size = 32",
    ]
    lines += [
        "[[pass]]",
        'name = "rescale_conv1d"',
        "layers = [1]",
        "target_sigma = 0.1",
        'match = "conv1d"',
        "threshold = 2",
        'reference = "base"',
    ]
    statuses = set()
    for _ in range(ROUNDS * 6):
        changed, position = list(lines), rng.randrange(len(lines))
        changed[position] = rng.choice(
            ["", *[f"{lines[position].split(' ')[0].strip('[]')} = {rng.choice(values)}"] * 5]
        )
        (tmp_path / "r.toml").write_text("\n".join(changed))
        statuses.add(cli("run", tmp_path / "r.toml", "-o", out, "--dry-run").status)
    assert statuses == {0, 2}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_gives_the_same_output(cli, made, copy, tmp_path, out, encoding):
    folder = copy("gptq", "llama")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding)
    cli("hybrid", "--int4", folder, "-o", out, status=0)
    cli("hybrid", "--int4", made("gptq", "llama"), "-o", tmp_path / "clean", status=0)
    assert contents(out) == contents(tmp_path / "clean")


@pytest.mark.parametrize(
    ("name", "size", "start"),
    [
        ("config.json", limits.JSON_BYTES + 1, b"{"),
        (INDEX, limits.INDEX_BYTES + 1, b"{"),
        ("model-00001-of-00003.safetensors", 1 << 31, (1 << 30).to_bytes(8, "little")),
    ],
)
def test_oversized_files_are_refused_unread(cli, copy, name, size, start):
    (path := (folder := copy("gptq", "llama")) / name).write_bytes(start)
    os.truncate(path, size)
    assert "limit" in cli("diff", folder, folder).error


@pytest.mark.parametrize("depth", [limits.JSON_DEPTH + 1, 200_000])
def test_deep_nesting_is_refused(cli, copy, depth):
    ((folder := copy("gptq", "llama")) / "config.json").write_text('{"a":' + "[" * depth + "]" * depth + "}")
    assert "nested deeper" in cli("diff", folder, folder).error


def test_too_many_tensors_are_refused(cli, copy, monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 50)
    folder = copy("gptq", "llama")
    assert "limit of 50 tensors" in cli("check", folder).error


@pytest.mark.parametrize(
    "pattern",
    [
        r"(.*)(.*)(.*)(.*)(.*)(.*)(.*)\7\6\5\4\3\2\1(?<!.)",
        "(?x)(a{1 0 0 0 0 0})",
        "(?R)",
        "((a{1000}){1000}){1000}",
        "(",
    ],
)
def test_no_pattern_hangs_the_tool(cli, copy, monkeypatch, pattern):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.05)
    with editing((folder := copy("ct")) / "config.json") as config:
        config["quantization_config"]["ignore"].append(f"re:{pattern}")
    assert "quantization config cannot be used" in cli("check", folder, status=1).out


def test_names_stay_text(cli, tmp_path, out):
    model, nasty = tiny.make("gptq", "llama"), "x\x1b]0;title\x07\n\u202e<script>`"
    model.tensors[f"{nasty}.weight"] = torch.full((2, 2), float("nan"))
    model.config["architectures"] = [nasty]
    folder = model.write(tmp_path / nasty)
    for command in (
        ["inspect", folder],
        ["inspect", folder, "--tensors", "x*"],
        ["check", folder, "--values"],
        ["hybrid", "--int4", folder, "-o", out],
    ):
        result = cli(*command)
        assert "\\x1b]0;title" in result.out + result.err and not set(result.out + result.err) & set("\x1b\x07\u202e")
    assert "<script>" not in (out / "README.md").read_text()


def test_sources_that_are_none(cli, made, tmp_path):
    shutil.copytree(made("gptq", "llama"), tmp_path / "model")
    (tmp_path / "pickled").mkdir()
    (tmp_path / "pickled/pytorch_model.bin").write_bytes(b"x")
    assert "Did you mean 'model'" in cli("inspect", tmp_path / "modle").error
    assert "subfolder 'model'" in cli("inspect", tmp_path).error
    assert "never opened" in cli("inspect", tmp_path / "pickled").error
    assert "neither" in cli("inspect", tmp_path / "model/config.json").error
    assert "no such file" in cli("check", tmp_path / "nothing", "--json").json["error"]
    assert "Did you mean 'hybrid'" in cli("hybird").error
