"""Every format and family, one layer at a time, against the whole decoded model in transformers."""

from functools import partial

import pytest
import tiny
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from safetensors.torch import load_file
from scoring import (
    FLASH_NEXT,
    SPARSE_GLM,
    TOKENS,
    assert_scores,
    evaluate,
    exact,
    load,
    split,
    twin,
    write_model,
    write_tiny,
)

import ckpt_surgeon as surgeon
from ckpt_surgeon.codecs.fp8 import MAGNITUDES
from ckpt_surgeon.core.coded import InputRounding
from ckpt_surgeon.runtime import decoding, stream
from ckpt_surgeon.runtime.activations import rounded
from ckpt_surgeon.runtime.decoding import Reader
from ckpt_surgeon.runtime.device import Arithmetic, fast_products

WINDOWS = split(TOKENS, 80)
FORMATS = [
    ("auto-round", {}),
    ("auto-round-awq", {}),
    ("gptq", {"symmetric": False, "group": 32}),
    ("gptq_v2", {"bits": 8, "group": -1}),
    ("awq", {"symmetric": False}),
    ("ct", {"symmetric": False}),
    ("ct", {"bits": 8}),
    ("fp8", {}),
    ("ct-fp8", {"block": (1, 0)}),
    ("ct-fp8", {"block": (0, 0)}),
    ("ct-fp8", {"block": (96, 96)}),
    ("nvfp4", {}),
    ("modelopt", {}),
]


@pytest.fixture
def run(cli, tmp_path):
    return partial(evaluate, cli, tmp_path, "--context", 80, "--dtype", "float32")


def assert_like_twin(run, tmp_path, family, model):
    reference = write_tiny(tmp_path / "reference", tiny.make("bf16", family))
    (result,) = run(reference, write_tiny(tmp_path / "candidate", model), "--weights-only")["candidates"]
    assert_scores(result, exact(reference, twin(model).write(tmp_path / "twin"), WINDOWS, dtype=torch.float32))
    assert result["kl"] > 0 and not result["rounds_activations"]


@pytest.mark.parametrize(("dialect", "options"), FORMATS, ids=str)
@pytest.mark.parametrize("at_a_time", [1 << 20, 5000])
def test_the_decoder_gives_the_codecs_values(made, monkeypatch, dialect, options, at_a_time):
    monkeypatch.setitem(decoding._ELEMENTS_AT_A_TIME, "cpu", at_a_time)
    checkpoint = surgeon.open(made(dialect, "qwen3_moe", **options))
    modules = [module for module in checkpoint.modules.values() if module.scheme.quantized]
    decoded = [torch.empty(module.shape) for module in modules]
    reader = Reader([])
    stacks = [decoding.stack_of([module.scheme.codec.coded(module)], reader) for module in modules]
    reader.read()
    for stack, destination in zip(stacks, decoded, strict=True):
        stack.decode_into(destination[None])
    assert modules and all(
        (found.numpy() == module.values()).all() for found, module in zip(decoded, modules, strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["auto-round", "gptq", "awq", "ct", "fp8", "ct-fp8", "nvfp4", "modelopt"])
def test_formats(run, tmp_path, dialect):
    assert_like_twin(run, tmp_path, "qwen3_moe", tiny.make(dialect, "qwen3_moe"))


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_families(run, tmp_path, family):
    assert_like_twin(run, tmp_path, family, tiny.make("auto-round", family))


def test_columns_in_activation_order(run, tmp_path):
    model = tiny.make("gptq", "llama", group=32)
    name = "model.layers.0.mlp.up_proj"
    scales, groups = model.tensors[f"{name}.scales"].T.float(), model.tensors[f"{name}.g_idx"].long()
    shuffled = groups[torch.randperm(128, generator=torch.Generator().manual_seed(0))]
    model.tensors[f"{name}.g_idx"] = shuffled.int()
    model.values[f"{name}.weight"] = model.values[f"{name}.weight"] / scales[:, groups] * scales[:, shuffled]
    assert_like_twin(run, tmp_path, "llama", model)


def test_experts_whose_format_differs_by_layer(cli, run, made, tmp_path):
    first, mixed, decoded = (tmp_path / name for name in ("first", "mixed", "decoded"))
    reference = write_tiny(tmp_path / "reference", tiny.make("bf16", "qwen3_moe"))
    cli("quantize", reference, "--select", "*.0.mlp.experts.*", "--scheme", "nvfp4", "-o", first, status=0)
    cli("quantize", first, "--select", "*.1.mlp.experts.*", "--scheme", "fp8-block", "-o", mixed, status=0)
    values = {f"{name}.weight": torch.tensor(each.values()) for name, each in surgeon.open(mixed).modules.items()}
    tiny.Model(values, tiny.make("bf16", "qwen3_moe").config).write(decoded)
    (result,) = run(reference, mixed, "--weights-only")["candidates"]
    assert_scores(result, exact(reference, decoded, WINDOWS, dtype=torch.float32))


_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_SHARED_KEYS = {"kind": "gemma4_text", "num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 8}
_SHARED_KEYS |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 8}
_SHARED_KEYS |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 64}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"kind": "gpt2"},  # learned positions, and matrices that are stored transposed
        {"kind": "opt", "ffn_dim": 32, "word_embed_proj_dim": 8},
        {"kind": "mixtral"} | _EXPERTS,  # renamed by transformers
        {"kind": "granitemoe"} | _EXPERTS,
        {"kind": "gpt_oss", "sliding_window": 8} | _EXPERTS,
        _SHARED_KEYS,
        FLASH_NEXT,  # an n-gram table in shards
        SPARSE_GLM | {"index_topk": 16},  # layers pass their choice of tokens on
    ],
    ids=lambda options: options["kind"],
)
def test_other_architectures(cli, tmp_path, monkeypatch, options):
    monkeypatch.delattr("ckpt_surgeon.evaluation.prediction._run_whole")
    pair = write_model(tmp_path / "a", **options), write_model(tmp_path / "b", 0.02, **options)
    # Windows of one length need no padding, which would change how a random indexer's equal scores are ranked.
    (result,) = evaluate(cli, tmp_path, *pair, "--context", 75, "--dtype", "float32")["candidates"]
    assert_scores(result, exact(*pair, split(TOKENS, 75)))


def test_an_n_gram_table_in_fp8(run, tmp_path):
    reference = write_model(tmp_path / "reference", **FLASH_NEXT)
    config, tensors = (
        transformers.AutoConfig.from_pretrained(reference).to_dict(),
        load_file(reference / "model.safetensors"),
    )
    codes = {name: (tensor * 64).to(torch.float8_e4m3fn) for name, tensor in tensors.items() if ".shard_" in name}
    scale = {f"{next(iter(codes)).partition('.shard_')[0]}.weight_scale": torch.tensor([1 / 64])}
    fp8 = write_tiny(tmp_path / "fp8", tiny.Model(tensors | codes | scale, config))
    decoded = tiny.Model(tensors | {name: each.float() / 64 for name, each in codes.items()}, config)
    assert_scores(run(reference, fp8)["candidates"][0], exact(reference, decoded.write(tmp_path / "decoded"), WINDOWS))


def test_a_model_that_reuses_earlier_layers_outputs_runs_whole(run, tmp_path, monkeypatch):
    model_class = transformers.LlamaModel
    plain_forward = model_class.forward

    def with_skip_connection(self, *arguments, **keywords):
        first = []
        with (
            self.layers[0].register_forward_hook(lambda _, inputs, output: first.append(output)),
            self.norm.register_forward_pre_hook(lambda _, inputs: inputs[0] + first[0]),
        ):
            return plain_forward(self, *arguments, **keywords)

    monkeypatch.setattr(model_class, "forward", with_skip_connection)
    pair = write_model(tmp_path / "a"), write_model(tmp_path / "b", 0.02)
    (result,) = run(*pair, "--by-layer")["candidates"]
    assert_scores(result, exact(*pair, WINDOWS))
    assert len(result["by_layer"]) == 3
    monkeypatch.setattr(stream.Stream, "_require_separable", lambda *_: None)
    assert run(*pair)["candidates"][0]["kl"] != pytest.approx(result["kl"], rel=1e-2)


def test_a_format_without_a_codec_goes_through_transformers(run, tmp_path):
    plain = tiny.make("bf16", "llama")
    name, tensors = "model.layers.0.mlp.down_proj", dict(plain.tensors)
    scale = tensors[f"{name}.weight"].float().abs().amax(1, keepdim=True) / 127
    tensors |= {
        f"{name}.weight": (tensors[f"{name}.weight"] / scale).round().to(torch.int8),
        f"{name}.weight_scale": scale,
    }
    eight = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {"targets": [name], "weights": eight | {"strategy": "channel"}}
    group["input_activations"] = eight | {"strategy": "token", "dynamic": True}
    declared = {"quant_method": "compressed-tensors", "format": "int-quantized", "quantization_status": "compressed"}
    config = plain.config | {"quantization_config": declared | {"config_groups": {"int8": group}}}
    pair = write_tiny(tmp_path / "a", plain), write_tiny(tmp_path / "b", tiny.Model(tensors, config))
    (result,) = run(*pair)["candidates"]
    assert_scores(result, exact(*pair, WINDOWS, dtype=torch.float32), rel=1e-2)
    assert result["rounds_activations"]
    changed = surgeon.quantize(surgeon.open(pair[1]), select="*.up_proj", scheme="int4", group_size=32)
    with pytest.raises(surgeon.SurgeonError, match="lack your changes"):
        surgeon.evaluate(pair[0], changed, text=tmp_path / "text.txt", device="cpu")


def library_rounding(inputs, global_scale=None, **settings):
    arguments = QuantizationArgs(symmetric=True, **settings)
    scale, zero = compute_dynamic_scales_and_zp(inputs, arguments, torch.nn.Identity(), global_scale)
    return fake_quantize(inputs, scale, zero, arguments, global_scale=global_scale)


FP8_GROUPS = {"num_bits": 8, "type": "float", "dynamic": True, "strategy": "group", "group_size": 128}


def test_rounding_of_activations_agrees_with_compressed_tensors():
    inputs = torch.randn(2, 9, 256, generator=torch.Generator().manual_seed(0)) ** 3
    inputs[0, 0] = 0
    close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-7)
    close(rounded(inputs, InputRounding(MAGNITUDES, 128)), library_rounding(inputs, **FP8_GROUPS))
    by_token = FP8_GROUPS | {"strategy": "token", "group_size": None}
    close(rounded(inputs, InputRounding(MAGNITUDES)), library_rounding(inputs, **by_token))
    static = (inputs / 0.01).clamp(-448, 448).to(torch.float8_e4m3fn).float() * 0.01
    close(rounded(inputs, InputRounding(MAGNITUDES, static_scale=0.01)), static)
    four = {"num_bits": 4, "type": "float", "dynamic": "local", "strategy": "tensor_group", "group_size": 16}
    wanted = library_rounding(inputs, torch.tensor([32.0]), scale_dtype=torch.float8_e4m3fn, **four)
    close(rounded(inputs, InputRounding((0, 0.5, 1, 1.5, 2, 3, 4, 6), 16, 1 / 32, MAGNITUDES)), wanted)


def test_qwens_fp8_rounds_the_inputs_of_linear_layers_and_experts(run, tmp_path, monkeypatch):
    model = tiny.make("fp8", "qwen3_moe")
    reference = write_tiny(tmp_path / "reference", tiny.make("bf16", "qwen3_moe"))
    report = run(reference, write_tiny(tmp_path / "fp8", model))
    oracle = load(twin(model).write(tmp_path / "twin"), experts_implementation="eager")
    coded = {p.untyped_storage().data_ptr() for name, p in oracle.named_parameters() if "_proj" in name}
    linear = torch.nn.functional.linear

    def rounding_linear(inputs, weight, bias=None):
        if weight.untyped_storage().data_ptr() in coded:
            inputs = library_rounding(inputs, **FP8_GROUPS)
        return linear(inputs, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", rounding_linear)
    (result,) = report["candidates"]
    # A value next to a tie may round the other way, so this is less exact than weights alone.
    assert_scores(result, exact(reference, oracle, WINDOWS, dtype=torch.float32), rel=2e-2)
    assert result["rounds_activations"] and len(report["warnings"]) == 1


@pytest.mark.parametrize(("symmetric", "is_rounded"), [(True, True), (False, False)])
def test_int4_with_8_bit_activations(run, tmp_path, symmetric, is_rounded):
    model = tiny.make("ct", "llama")
    plain = write_tiny(tmp_path / "plain", model)
    inputs = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True, "symmetric": symmetric}
    model.config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = inputs
    report = run(plain, write_tiny(tmp_path / "rounding", model))
    (result,) = report["candidates"]
    assert (0 < result["kl"] < 1e-3) == result["rounds_activations"] == is_rounded
    assert ("is not applied" in report["warnings"][-1]) != is_rounded


def test_products_in_float32_round_like_torchs_own():
    generator = torch.Generator().manual_seed(0)
    inputs, weights = (torch.randn(shape, generator=generator).half() for shape in ((40, 2048), (3, 600, 2048)))
    ends = torch.tensor([15, 15, 40], dtype=torch.int32)
    with fast_products(Arithmetic(torch.device("cpu"), torch.float16)):
        linear = torch.nn.functional.linear(inputs, weights[0], weights[1, :, 0])
        grouped = torch._grouped_mm(inputs, weights.mT, offs=ends)
    products = inputs.double() @ weights.double().mT
    torch.testing.assert_close(linear, (products[0] + weights[1, :, 0]).half(), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(grouped, torch.cat([products[0, :15], products[2, 15:]]).half(), rtol=1e-3, atol=1e-3)
