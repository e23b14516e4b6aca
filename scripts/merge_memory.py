"""Measure merge-lora's peak memory on Qwen3.5-35B-A3B's largest tensors: both tables, and stacked experts.

    python scripts/merge_memory.py FOLDER [--layers 2] [--rank 64] [--jobs 8]

The base's files are sparse, so they take no space. The output takes 2 GB, and 1.6 GB more for each layer.
"""

import argparse
import json
import resource
import subprocess
import sys
from math import prod
from pathlib import Path

HIDDEN, VOCABULARY, EXPERTS, EXPERT_WIDTH = 2048, 248_320, 256, 512
ITEM_BYTES = {"BF16": 2, "F32": 4}


def write_zeros(path: Path, shapes: dict[str, tuple[int, ...]], dtype: str) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in header.values():  # One value that is not 0, since an adapter of zeros is refused.
            file.seek(8 + len(text) + entry["data_offsets"][0])
            file.write(b"\x3f" * ITEM_BYTES[dtype])
        file.truncate(8 + len(text) + end)


def write_inputs(folder: Path, layers: int, rank: int) -> None:
    shards = [{"model.embed_tokens.weight": (VOCABULARY, HIDDEN)}, {"lm_head.weight": (VOCABULARY, HIDDEN)}]
    factors = {
        "model.embed_tokens.lora_embedding_A": (rank, VOCABULARY),
        "model.embed_tokens.lora_embedding_B": (HIDDEN, rank),
        "lm_head.lora_A.weight": (rank, HIDDEN),
        "lm_head.lora_B.weight": (VOCABULARY, rank),
    }
    stacks = {"gate_up_proj": (".base_layer", 2 * EXPERT_WIDTH, HIDDEN), "down_proj": ("", HIDDEN, EXPERT_WIDTH)}
    for layer in range(layers):
        experts = f"model.layers.{layer}.mlp.experts"
        for leaf, (wrapper, outputs, inputs) in stacks.items():
            shards.append({f"{experts}.{leaf}": (EXPERTS, outputs, inputs)})
            factors[f"{experts}{wrapper}.lora_A.weight"] = (rank * EXPERTS, inputs)
            factors[f"{experts}{wrapper}.lora_B.weight"] = (outputs, rank * EXPERTS)
    weight_map = {}
    for number, shapes in enumerate(shards):
        write_zeros(folder / f"base/part-{number}.safetensors", shapes, "BF16")
        weight_map |= dict.fromkeys(shapes, f"part-{number}.safetensors")
    (folder / "base/model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "base/config.json").write_text(json.dumps({"model_type": "some_layers", "hidden_size": HIDDEN}))
    write_zeros(folder / "adapter/adapter_model.safetensors", factors, "F32")
    (folder / "adapter/adapter_config.json").write_text(json.dumps({"r": rank, "peft_version": "0.22.0"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rank", type=int, default=64)
    parser.add_argument("--jobs", type=int, default=8)
    options = parser.parse_args()
    write_inputs(options.folder, options.layers, options.rank)
    command = ["merge-lora", "--base", "base", "--adapter", "adapter", "-o", "merged", "-j", str(options.jobs)]
    subprocess.run([sys.executable, "-m", "ckpt_surgeon", *command], cwd=options.folder, check=True)
    # Linux counts kibibytes, and macOS bytes.
    unit = 1 if sys.platform == "darwin" else 1024
    print(f"Peak resident memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
