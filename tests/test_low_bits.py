"""Integers of 2, 3, 5, 6 and 7 bits: their packing against compressed-tensors, their defaults, and their rules."""

import numpy as np
import oracles
import pytest
import scoring
import tiny
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams

import ckpt_surgeon as cs
from ckpt_surgeon.codecs.weights import decode
from ckpt_surgeon.core import tensor
from ckpt_surgeon.core.dtypes import pack, unpack
from ckpt_surgeon.runtime import decoding

DOWN = "model.layers.0.mlp.down_proj"
WIDTHS = range(2, 9)
WRITTEN = [2, 3, 5, 6]


@pytest.mark.parametrize("bits", WIDTHS)
def test_packing_is_the_librarys_at_any_length(bits):
    chance = np.random.default_rng(bits)
    for columns in (1, 7, 32, 33, *chance.integers(2, 300, 12)):
        codes = chance.integers(0, 1 << bits, (chance.integers(1, 5), columns))
        words = pack(codes, bits)
        assert np.array_equal(words, pack_to_int32(torch.tensor(codes - (1 << bits - 1)).to(torch.int8), bits))
        assert np.array_equal(unpack(words, bits)[:, :columns], codes)


def release(folder, bits, symmetric, shape, group):
    """One layer as compressed-tensors itself quantizes and stores it, and the values that it decodes."""
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(bits))
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": group}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, format="pack-quantized")
    groups = weight.view(shape[0], -1, group)
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    parts = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    declared = QuantizationConfig(config_groups={"all": scheme}, format="pack-quantized").model_dump(mode="json")
    tensors = {f"{DOWN}.{part}": values.contiguous() for part, values in parts.items()}
    tiny.Model(tensors, {"model_type": "x", "quantization_config": declared}).write(folder, shards=1)
    return compressor.decompress(dict(parts), scheme)["weight"].numpy()


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("shape", "group"), [((64, 128), 32), ((75, 48), 16)])
def test_the_librarys_releases_decode_check_and_diff(tmp_path, out, monkeypatch, bits, symmetric, shape, group):
    monkeypatch.setattr(tensor, "BAND_ELEMENTS", 1000)
    wanted = release(tmp_path / "in", bits, symmetric, shape, group)
    opened = cs.open(tmp_path / "in")
    module = opened.modules[DOWN]
    assert np.array_equal(module.values(), wanted)

    reader, on_device = decoding.Reader([]), torch.empty(1, *shape)
    stack = decoding.stack_of([module.scheme.codec.coded(module)], reader)
    reader.read()
    stack.decode_into(on_device)
    assert np.array_equal(on_device[0], wanted)

    assert not [each for each in cs.check(opened, values=True)["findings"] if each["severity"] == "error"]
    words = module.weight.numpy()
    words[3, 1] ^= 1
    cs.save(cs.put_tensors(opened, {f"{DOWN}.weight_packed": words}), out)
    assert not cs.diff(opened, out)["identical"]


@pytest.mark.parametrize("bits", WRITTEN)
def test_the_library_decodes_what_is_written_and_each_bit_halves_the_error(cli, made, out, bits):
    source = made("bf16", "llama")
    options = ["--select", "mlp", "--scheme", f"int{bits}", "--calibration", "none"]
    result = cli("quantize", source, *options, "-o", out, status=0)
    assert ("without data ruins" in result.err) == (bits < 4)
    theirs = oracles.decompressed(out)[f"{DOWN}.weight"]
    assert np.array_equal(cs.open(out).modules[DOWN].values(), theirs)
    assert oracles.relative_error(theirs, tiny.load(source)[f"{DOWN}.weight"]) == pytest.approx(1.6 / 2**bits, rel=0.12)
    cli("check", out, "--values", "--against", source, status=0)


@pytest.mark.parametrize("bits", [2, 3])
def test_below_four_bits_the_model_writes_a_text_unless_told_not_to(cli, tmp_path, out, bits):
    shape = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "max_position_embeddings": 32}
    source = scoring.write_model(tmp_path / "in", **shape)
    common = ["quantize", source, "--select", "mlp", "--scheme", f"int{bits}", "--group-size", 32]
    assert "own writing" in cli(*common, "-o", out, "--json", status=0).json["calibration"]["text_read_as"]
    cli(*common, "--calibration", "none", "-o", tmp_path / "plain", status=0)
    ids = torch.randint(2, 62, (16, 32), generator=torch.Generator().manual_seed(0))
    original, calibrated, plain = map(oracles.loaded, (source, out, tmp_path / "plain"))
    assert oracles.kl(original, calibrated, ids) < 0.9 * oracles.kl(original, plain, ids)


def test_a_hybrid_takes_the_experts_scheme(cli, made, out):
    result = cli(
        "hybrid", "--bf16", made(), "--experts", "int3", "--calibration", "none", "-o", out, "--json", status=0
    )
    # Marlin's fault with experts that are one group wide does not concern a width that only Humming computes.
    assert {module.label for module in cs.open(out).select("routed-experts")} == {"INT3 g128"}
    assert result.json["min_version"] == "0.29"
    assert (
        "goes with --bf16" in cli("hybrid", "--int4", out, "--experts", "int2", "-o", out.with_name("x"), status=2).err
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--engine", "sglang"], "4 and 8 bits only"),
        (["--engine", "vllm@0.28"], "cannot load experts in INT5"),
        (["--group-size", 8], "multiple of 16"),
        (["--calibration", "none", "--calibration", "self"], "does not go with a text"),
    ],
)
def test_what_no_engine_would_run_is_refused(cli, made, out, options, message):
    assert message in cli("quantize", made(), "--select", "experts", "--scheme", "int5", *options, "-o", out).error


def test_experts_with_one_scale_a_row_get_groups_on_every_gpu(made, out):
    cs.save(cs.quantize(cs.open(made()), "routed-experts", "int6", group_size=-1), out)
    assert {module.label for module in cs.open(out).select("routed-experts")} == {"INT6 g128"}


def test_llama_4_keeps_its_experts_off_humming_and_marlin(tmp_path):
    options = {"num_local_experts": 2, "hidden_size": 64, "intermediate_size": 128, "intermediate_size_mlp": 64}
    source = cs.open(scoring.write_model(tmp_path / "in", kind="llama4_text", dtype=torch.bfloat16, **options))
    with pytest.raises(cs.SurgeonError, match="weighs the inputs"):
        cs.quantize(source, "routed-experts", "int5", group_size=32)
    int4 = cs.quantize(source, "routed-experts", "int4", group_size=32)
    for gpu in (None, "hopper", "spark"):
        assert "--moe-backend triton" in cs.inspect(int4, serve=True, gpu=gpu)["serve"]["command"]
    # Triton's kernel came in 0.27, and expert parallelism is no help.
    older = cs.inspect(int4, serve=True, engine="vllm@0.26", tp=2)["serve"]
    assert "--moe-backend" not in older["command"] and "fails or answers wrongly" in " ".join(older["cautions"])
    by_rows = cs.quantize(source, "routed-experts", "int4", group_size=-1)
    assert "marlin" not in cs.inspect(by_rows, serve=True, gpu="hopper")["serve"]["command"]


def test_repair_does_not_round_a_lost_layer_to_three_bits_without_data(made, tmp_path, out):
    source = made("bf16", "llama")
    cs.save(cs.quantize(cs.open(source), "mlp", "int3", calibration="none"), tmp_path / "whole")
    tensors = {name: values for name, values in tiny.load(tmp_path / "whole").items() if not name.startswith(DOWN)}
    damaged = tiny.Model(tensors, oracles.config_of(tmp_path / "whole")).write(tmp_path / "damaged")
    cs.save(cs.repair(damaged, original=source), out)
    assert cs.open(out).modules[DOWN].label == "BF16"


def test_llama_4s_gptq_experts_move_to_the_dialect_that_triton_takes(tmp_path, out):
    options = {"num_local_experts": 2, "hidden_size": 64, "intermediate_size": 128, "intermediate_size_mlp": 64}
    source = cs.open(scoring.write_model(tmp_path / "in", kind="llama4_text", dtype=torch.bfloat16, **options))
    stored = {name: each.torch() for name, each in source.tensors.items()}
    tensors = tiny.split_experts({name: t.mT.contiguous() if t.ndim == 3 else t for name, t in stored.items()})
    gptq = tiny.quantized(tensors, source.config, "gptq", pattern=r"\.experts\.", group=32)
    cs.save(cs.repair(gptq.write(tmp_path / "gptq")), out)
    repacked = cs.open(out)
    assert repacked.config["quantization_config"]["quant_method"] == "compressed-tensors"
    assert "--moe-backend triton" in cs.inspect(repacked, serve=True)["serve"]["command"]
    experts = repacked.select("routed-experts")
    assert len(experts) == 3 * 2 * source.config["num_hidden_layers"]
    for module in experts:
        wanted = gptq.values[f"{module.name}.weight"].float().numpy()
        np.testing.assert_allclose(decode(module).floats(), wanted, rtol=0.01)
