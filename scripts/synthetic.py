"""Write a Qwen3.5-MoE pair with random weights: an AutoRound INT4 checkpoint and its FP8 release.

    python scripts/synthetic.py FOLDER [--size tiny|narrow|35b]

tiny has about the proportions of a real model. narrow has experts one group wide, which dominate its output.
Both sides quantize the same matrices, so they pass for one model. At 35b every layer repeats those matrices and the
donor's routed experts are holes in sparse files, so that pair measures time and memory, never quality.
"""

import argparse
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckpt_surgeon.core.dtypes import Array, from_float, pack, to_float

TRUNK = "model.language_model"
Shape = tuple[int, ...]
VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *VISION_TOKENS.values())
PLAIN_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
TOKEN_IDS = {token: number for number, token in enumerate(SPECIAL_TOKENS + PLAIN_TOKENS, 256)}
CHAT_TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}
To use a tool, write <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call><|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>{% if enable_thinking is defined and not enable_thinking %}</think>{% endif %}{% endif %}"""


@dataclass(frozen=True)
class Size:
    layers: int
    experts: int
    active_experts: int
    hidden: int
    expert_width: int
    vocabulary: int
    heads: int
    key_value_heads: int
    linear_heads: int
    vision_depth: int
    vision_width: int
    vision_inner: int
    shard_bytes: int
    repeats: bool = False
    expert_sigma: float = 0.02


SIZES = {
    "tiny": Size(8, 16, 2, 256, 256, 8192, 2, 1, 8, 1, 64, 128, 10_000_000),
    # Every expert is active, so that no rounding can change which of them run.
    "narrow": Size(4, 4, 4, 256, 128, 512, 2, 1, 8, 1, 64, 128, 3_000_000, expert_sigma=0.06),
    "35b": Size(40, 256, 8, 2048, 512, 248_320, 16, 2, 32, 27, 1152, 4304, 2_000_000_000, repeats=True),
}


class Stored(NamedTuple):
    dtype: str
    array: Array
    hole: bool = False


def normal(key: str, shape: Shape, sigma: float = 0.02) -> Array:
    """As BF16. A large matrix repeats its first rows."""
    generator = np.random.default_rng(zlib.crc32(key.encode()))
    rows = generator.standard_normal((min(shape[0], 8192), *shape[1:]), np.float32) * np.float32(sigma)
    return np.resize(from_float(rows, "BF16"), shape)


@cache
def parts(scheme: str, key: str, shape: Shape, sigma: float, tuned: bool = False) -> dict[str, Stored]:
    if scheme == "bf16":
        return {"weight": Stored("BF16", normal(key, shape, sigma))}
    values, (rows, columns) = to_float(normal(key, shape, sigma), "BF16"), shape
    if scheme == "int4":
        groups = values.reshape(rows, -1, 128)
        # Like a release's, tuned scales use all the bits of F16, so a hybrid has to round them.
        largest = np.take_along_axis(groups, np.abs(groups).argmax(2)[..., None], 2)
        scales = (largest / (-8.1 if tuned else -8)).astype(np.float16)
        codes = np.clip(np.rint(groups / scales), -8, 7).reshape(shape) + 8
        return {
            "qweight": Stored("I32", pack(codes, 4).T.copy()),
            "qzeros": Stored("I32", np.full((columns // 128, rows // 8), 0x77777777, np.int32)),
            "scales": Stored("F16", scales[..., 0].T.copy()),
        }
    blocks = values.reshape(rows // 128, 128, -1, 128)
    scales = from_float(np.abs(blocks).max((1, 3)) / 448, "BF16")
    codes = from_float(blocks / to_float(scales, "BF16")[:, None, :, None], "F8_E4M3").reshape(shape)
    return {
        "weight": Stored("F8_E4M3", codes, scheme == "hole"),
        "weight_scale_inv": Stored("BF16", scales, scheme == "hole"),
    }


class Side:
    """Intel's layer choices for "int4", Qwen's for "fp8"."""

    def __init__(self, scheme: str, size: Size) -> None:
        self.scheme, self.size = scheme, size

    def modules(self, prefix: str, scheme: str, **shapes: Shape) -> Iterator[tuple[str, Stored]]:
        for leaf, shape in shapes.items():
            key = leaf if self.size.repeats else f"{prefix}{leaf}"
            sigma = self.size.expert_sigma if ".experts." in prefix else 0.02
            for part, stored in parts(scheme, key, shape, sigma, self.size.repeats).items():
                yield f"{prefix}{leaf}.{part}", stored

    def layer(self, prefix: str, index: int | None) -> Iterator[tuple[str, Stored]]:
        size, hidden, is_int4 = self.size, self.size.hidden, self.scheme == "int4"
        yield from self.modules(prefix, "bf16", input_layernorm=(hidden,), post_attention_layernorm=(hidden,))
        if index is None or index % 4 == 3:
            inner, shared = size.heads * 256, (size.key_value_heads * 256, hidden)
            shapes = {"q_proj": (2 * inner, hidden), "k_proj": shared, "v_proj": shared, "o_proj": (hidden, inner)}
            yield from self.modules(f"{prefix}self_attn.", self.scheme, **shapes)
            yield from self.modules(f"{prefix}self_attn.", "bf16", q_norm=(256,), k_norm=(256,))
        else:
            parent, heads, inner = f"{prefix}linear_attn.", size.linear_heads, size.linear_heads * 128
            shapes = {"in_proj_qkv": (2 * inner, hidden), "in_proj_z": (inner, hidden), "out_proj": (hidden, inner)}
            yield from self.modules(parent, self.scheme, **shapes)
            yield from self.modules(
                parent, "int4" if is_int4 else "bf16", in_proj_a=(heads, hidden), in_proj_b=(heads, hidden)
            )
            # The one norm that is not stored less 1.
            yield f"{parent}norm.weight", Stored("BF16", from_float(np.ones(128, np.float32), "BF16"))
            sigma = 0.102 if size.layers - index in (3, 4) else 0.063
            yield f"{parent}conv1d.weight", Stored("BF16", normal(parent, (2 * inner, 1, 4), sigma))
            yield from ((parent + name, Stored("BF16", normal(name, (heads,), 1))) for name in ("A_log", "dt_bias"))
        wide = (size.expert_width, hidden)
        mlp = {"gate_proj": wide, "up_proj": wide, "down_proj": wide[::-1]}
        yield from self.modules(f"{prefix}mlp.", "bf16", gate=(size.experts, hidden), shared_expert_gate=(1, hidden))
        yield from self.modules(f"{prefix}mlp.shared_expert.", "bf16" if is_int4 else "fp8", **mlp)
        routed = "hole" if size.repeats and not is_int4 and index is not None else self.scheme
        for expert in range(size.experts):
            yield from self.modules(f"{prefix}mlp.experts.{expert}.", routed, **mlp)

    def vision(self) -> Iterator[tuple[str, Stored]]:
        width, inner = self.size.vision_width, self.size.vision_inner
        block = {"attn.proj": (width, width), "attn.qkv": (3 * width, width), "norm1": (width,), "norm2": (width,)}
        block |= {"mlp.linear_fc1": (inner, width), "mlp.linear_fc2": (width, inner)}
        rest = {"merger.linear_fc1": (4 * width, 4 * width), "merger.linear_fc2": (self.size.hidden, 4 * width)}
        rest |= {"merger.norm": (width,), "patch_embed.proj": (width, 3, 2, 16, 16)}
        for parent, shapes in (*((f"blocks.{number}.", block) for number in range(self.size.vision_depth)), ("", rest)):
            for name, stored in self.modules(f"model.visual.{parent}", "bf16", **shapes):
                yield name, stored
                yield name.replace(".weight", ".bias"), Stored("BF16", normal(name, stored.array.shape[:1]))
        yield from self.modules("model.visual.", "bf16", pos_embed=(2304, width))

    def tensors(self) -> Iterator[tuple[str, Stored]]:
        hidden, table = self.size.hidden, (self.size.vocabulary, self.size.hidden)
        yield from self.modules(f"{TRUNK}.", "bf16", embed_tokens=table, norm=(hidden,))
        for index in range(self.size.layers):
            yield from self.layer(f"{TRUNK}.layers.{index}.", index)
        yield from self.vision()
        yield from self.modules("", "bf16", lm_head=table)
        norms = dict.fromkeys(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), (hidden,))
        yield from self.modules("mtp.", "bf16", fc=(hidden, 2 * hidden), **norms)
        yield from self.layer("mtp.layers.0.", None)

    def config(self, tensors: dict[str, Stored]) -> dict[str, object]:
        size = self.size
        text = {
            "hidden_size": size.hidden, "vocab_size": size.vocabulary, "num_hidden_layers": size.layers,
            "layer_types": ["full_attention" if i % 4 == 3 else "linear_attention" for i in range(size.layers)],
            "num_attention_heads": size.heads, "num_key_value_heads": size.key_value_heads, "head_dim": 256,
            "linear_num_key_heads": size.linear_heads // 2, "linear_num_value_heads": size.linear_heads,
            "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
            "num_experts": size.experts, "num_experts_per_tok": size.active_experts,
            "moe_intermediate_size": size.expert_width, "shared_expert_intermediate_size": size.expert_width,
            "mtp_num_hidden_layers": 1, "model_type": "qwen3_5_moe_text", "dtype": "bfloat16",
            "eos_token_id": TOKEN_IDS["<|im_end|>"],
        }  # fmt: skip
        vision = {"depth": size.vision_depth, "hidden_size": size.vision_width, "num_heads": 16}
        vision |= {"intermediate_size": size.vision_inner, "out_hidden_size": size.hidden}
        plain = [
            name[:-7]
            for name, t in tensors.items()
            if name.endswith(".weight") and t.dtype == "BF16" and t.array.ndim > 1
        ]
        if self.scheme == "fp8":
            quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
            quantization["modules_to_not_convert"] = plain
        else:
            quantization = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "sym": True}
            quantization |= {"bits": 4, "group_size": 128, "block_name_to_quantize": f"{TRUNK}.layers,mtp.layers"}
            quantization["extra_config"] = {
                name: {"bits": 16} for name in plain if ".mlp." in name and "visual" not in name
            }
        model = {
            "architectures": ["Qwen3_5MoeForConditionalGeneration"],
            "model_type": "qwen3_5_moe",
            "dtype": "bfloat16",
        }
        return model | {
            "tie_word_embeddings": False,
            "text_config": text,
            "vision_config": vision,
            **{key: TOKEN_IDS[token] for key, token in VISION_TOKENS.items()},
            "quantization_config": quantization,
        }

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        tensors, shards, filled = dict(self.tensors()), [{}], 0
        head = {name: t for name, t in tensors.items() if name.startswith("mtp.") and self.scheme == "int4"}
        for name, stored in tensors.items():
            if name not in head:
                if shards[-1] and filled + stored.array.nbytes > self.size.shard_bytes:
                    shards, filled = [*shards, {}], 0
                shards[-1][name] = stored
                filled += stored.array.nbytes
        files = {f"model-{number:05}-of-{len(shards):05}.safetensors": s for number, s in enumerate(shards, 1)}
        files |= {"model_extra_tensors.safetensors": head} if head else {}
        for name, shard in files.items():
            write_shard(folder / name, shard)
        weight_map = {name: file for file, shard in files.items() for name in shard}
        index = {"metadata": {"total_size": sum(t.array.nbytes for t in tensors.values())}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        (folder / "config.json").write_text(json.dumps(self.config(tensors), indent=2))
        write_side_files(folder)
        print(f"{folder}: {len(tensors):,} tensors, {index['metadata']['total_size'] / 1e6:,.0f} MB")


def write_side_files(folder: Path) -> None:
    """A tokenizer with one token a byte, a chat template and the processors' settings, so that a server starts."""
    # A byte-level tokenizer spells the bytes that are not printable with the characters from 256 on.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    characters = [*map(chr, printable), *(chr(256 + number) for number in range(256 - len(printable)))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    pixels = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "processor_class": "Qwen3VLProcessor"}
    pixels["size"] = {"shortest_edge": 4096, "longest_edge": 65536}
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": number, "content": token, "special": token in SPECIAL_TOKENS, **flags}
                for token, number in TOKEN_IDS.items()
            ],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": {text: number for number, text in enumerate(characters)}, "merges": []},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "unk_token": None,
        },
        "generation_config.json": {"eos_token_id": [TOKEN_IDS["<|im_end|>"], TOKEN_IDS["<|endoftext|>"]]},
        "preprocessor_config.json": pixels | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config.json": pixels | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def write_shard(path: Path, tensors: dict[str, Stored]) -> None:
    """In the official writer's order. That writer itself cannot leave holes."""
    names = sorted(tensors, key=lambda name: (-tensors[name].array.itemsize, tensors[name].dtype, name))
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name in names:
        dtype, array, _ = tensors[name]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [end, end := end + array.nbytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array, hole in map(tensors.__getitem__, names):
            file.seek(array.nbytes, 1) if hole else file.write(array.data)
        file.truncate()


def write_pair(folder: Path, size: Size) -> None:
    for scheme in ("int4", "fp8"):
        if not (folder / scheme / "config.json").exists():
            Side(scheme, size).write(folder / scheme)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=SIZES, default="tiny")
    arguments = parser.parse_args()
    write_pair(arguments.folder, SIZES[arguments.size])
