"""Small 16-bit checkpoints for tests of files and folders, written without torch."""

import json
from hashlib import sha256

import numpy as np
from safetensors.numpy import save_file

SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
INDEX = "model.safetensors.index.json"


def write(folder):
    folder.mkdir(parents=True)
    random, weight_map = np.random.default_rng(0), {}
    for layer, shard in enumerate(SHARDS):
        name = f"model.layers.{layer}.mlp.down_proj.weight"
        save_file({name: random.standard_normal((128, 128)).astype(np.float16)}, folder / shard, {"format": "pt"})
        weight_map[name] = shard
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 3 * 128 * 128 * 2}, "weight_map": weight_map}))
    (folder / "config.json").write_text('{"model_type": "plain", "dtype": "float16"}')
    (folder / "tokenizer.json").write_text("{}")
    (folder / "chat_template.jinja").write_text("Hello")
    return folder


def quantize(source, output):
    """The arguments of a build that computes every shard."""
    return ["quantize", source, "--select", "mlp", "--scheme", "fp8-channel", "--jobs", "1", f"--output={output}"]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): sha256(path.read_bytes()).hexdigest() for path in files}
