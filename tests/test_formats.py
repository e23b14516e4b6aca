import numpy as np
import oracles
import pytest
import tiny
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize

import ckpt_surgeon as surgeon
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import operations, tensor

UP = "model.layers.0.mlp.up_proj"
INTEGERS = [
    (dialect, {"bits": bits, "group": group, "symmetric": symmetric})
    for dialect in ("auto-round", "auto-round-awq", "gptq", "gptq_v2", "awq", "ct")
    for bits, group, symmetric in ((4, 128, True), (4, 32, False), (8, 64, False), (8, -1, True))
]
FLOATS = [("fp8", {}), ("fp8", {"block": (64, 64)}), ("nvfp4", {}), ("modelopt", {})]
FLOATS += [("ct-fp8", {"block": block}) for block in ((128, 128), (1, 0), (0, 0))]


@pytest.fixture
def small_bands(monkeypatch):
    """So that tiny tensors take the paths of large ones."""
    monkeypatch.setattr(tensor, "BAND_ELEMENTS", 3000)
    monkeypatch.setattr(operations, "_TRANSPOSE_BYTES", 5000)


@pytest.mark.parametrize(("dialect", "options"), INTEGERS + FLOATS)
def test_decodes_to_the_makers_values(tmp_path, small_bands, dialect, options):
    model = tiny.make(dialect, "llama", **options)
    checkpoint = surgeon.open(model.write(tmp_path / "in"))
    modules = [module for module in checkpoint.modules.values() if module.scheme.quantized]
    assert len(modules) == 14
    for module in modules:
        wanted, values = model.values[f"{module.name}.weight"].numpy(), weights.decode(module)
        np.testing.assert_allclose(values.floats(), wanted, rtol=1e-6)
        np.testing.assert_allclose(values.floats(13, 99), wanted[13:99], rtol=1e-6)
        np.testing.assert_allclose(weights.sample(module), wanted[:64, :256], rtol=1e-6)


@pytest.mark.parametrize(("dialect", "options"), INTEGERS)
def test_repacking_changes_no_code(tmp_path, out, small_bands, dialect, options):
    model = tiny.make(dialect, "llama", **options)
    surgeon.save(surgeon.int4_experts(surgeon.open(model.write(tmp_path / "in"))), out)
    decoded, stored = oracles.decompressed(out), tiny.load(out)
    assert stored[f"{UP}.weight_scale"].dtype == torch.bfloat16
    assert decoded.keys() == model.values.keys()
    for name, wanted in model.values.items():
        torch.testing.assert_close(decoded[name].float(), wanted.float(), rtol=2**-8, atol=0)


@pytest.mark.parametrize("shape", [(300, 700), (2, 40_000), (600, 64)])
def test_transposes_in_bands(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(operations, "_TRANSPOSE_BYTES", 30_000)
    matrix = torch.arange(shape[0] * shape[1], dtype=torch.int32).reshape(shape)
    tiny.save(tmp_path / "x.safetensors", {"x": matrix})
    result = operations.transposed(surgeon.open(tmp_path / "x.safetensors").tensors["x"])
    assert b"".join(map(bytes, result.chunks())) == matrix.T.contiguous().numpy().tobytes()
    np.testing.assert_array_equal(result.rows(7, 61), matrix.T[7:61])


def test_gptqmodel_borrows_across_zero_points(tmp_path):
    model = tiny.make("gptq_v2", "llama", symmetric=False)
    model.tensors[f"{UP}.qzeros"] &= ~0xF
    wanted = weights.decode(surgeon.open(model.write(tmp_path / "v2")).modules[UP]).floats()
    model.tensors[f"{UP}.qzeros"] -= 0x11111111
    model.config["quantization_config"] |= {"checkpoint_format": "gptq", "meta": {"quantizer": ["gptqmodel:7.6.0"]}}
    np.testing.assert_array_equal(
        weights.decode(surgeon.open(model.write(tmp_path / "v1")).modules[UP]).floats(), wanted
    )


def test_act_order_is_decoded_but_not_repacked(tmp_path, out, cli):
    model, name = tiny.make("gptq", "llama"), "model.layers.1.mlp.down_proj"
    model.tensors[f"{name}.g_idx"] = order = torch.arange(256, dtype=torch.int32) % 2
    source, scales = model.write(tmp_path / "in"), model.tensors[f"{name}.scales"].T.float()
    assert "act-order" in cli("hybrid", "--int4", source, "-o", out).error
    assert list(tmp_path.iterdir()) == [source]
    cli("quantize", source, "--select", "*", "--scheme", "bf16", "-o", out, status=0)
    codes = (model.values[f"{name}.weight"] / scales.repeat_interleave(128, 1)).round()
    assert torch.equal(tiny.load(out)[f"{name}.weight"], (codes * scales[:, order.long()]).bfloat16())
    assert "quantization_config" not in oracles.config_of(out)


def test_zero_points_that_are_not_symmetric_are_never_dropped(tmp_path, out, cli):
    model = tiny.make("auto-round", "llama")
    model.tensors["model.layers.1.mlp.up_proj.qzeros"][0, 3] = 0x77777577
    assert "layers.1.mlp.up_proj.qzeros" in cli("hybrid", "--int4", model.write(tmp_path / "in"), "-o", out).error
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(("scheme", "block"), [("fp8-block", (128, 128)), ("fp8-channel", (1, 128))])
def test_fp8_encoder_is_torchs_cast(made, out, small_bands, scheme, block):
    surgeon.save(surgeon.quantize(surgeon.open(made("bf16", "llama")), "mlp", scheme), out)
    weight, stored = tiny.load(made("bf16", "llama"))[f"{UP}.weight"].float(), tiny.load(out)
    scale = weight.reshape(-1, block[0], 128).abs().amax((1, 2))[:, None] / 448
    assert tiny.same(stored[f"{UP}.weight_scale"], scale)
    codes = (weight / scale.repeat_interleave(block[0], 0)).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert tiny.same(stored[f"{UP}.weight"], codes)


@pytest.mark.parametrize("group", [32, 128])
def test_int4_codes_are_those_of_compressed_tensors_for_our_scales(made, out, small_bands, group):
    surgeon.save(surgeon.quantize(surgeon.open(made("bf16", "llama")), "mlp", "int4", group_size=group), out)
    weight = tiny.load(made("bf16", "llama"))[f"{UP}.weight"].float()
    scale = tiny.load(out)[f"{UP}.weight_scale"].float()
    wanted = fake_quantize(weight, scale, torch.zeros_like(scale), QuantizationArgs(num_bits=4, group_size=group))
    assert torch.equal(oracles.decompressed(out)[f"{UP}.weight"], wanted)
    assert oracles.relative_error(wanted, weight) < 0.11


def test_zero_rows_stay_zero_and_nan_is_refused(tmp_path, out, cli):
    model = tiny.make("bf16", "llama")
    model.tensors["lm_head.weight"] = head = model.tensors["lm_head.weight"].clone()
    head[5] = 0
    cli(
        "quantize",
        model.write(tmp_path / "zero"),
        "--select",
        "lm-head",
        "--scheme",
        "fp8-channel",
        "-o",
        out,
        status=0,
    )
    assert tiny.load(out)["lm_head.weight_scale"].min() > 0 and not oracles.decompressed(out)["lm_head.weight"][5].any()
    head[6, 0] = float("nan")
    source = model.write(tmp_path / "nan")
    assert (
        "lm_head holds NaN"
        in cli("quantize", source, "--select", "lm-head", "--scheme", "int4", "-o", tmp_path / "x").error
    )


def test_compressed_tensors_act_order_is_refused_too(tmp_path, out, cli):
    model = tiny.make("ct", "llama", group=64)
    for name in [name for name in model.tensors if name.endswith("packed")]:
        model.tensors[name.replace("packed", "g_idx")] = (
            torch.arange(model.tensors[name].shape[1] * 8, dtype=torch.int32) % 2
        )
    assert "act-order" in cli("hybrid", "--int4", model.write(tmp_path / "in"), "-o", out).error


@pytest.mark.parametrize(
    ("dialect", "options"),
    [
        ("nvfp4", {}),
        ("ct", {"symmetric": False, "group": 32}),
        ("ct", {"bits": 8}),
        *(("ct-fp8", {"block": b}) for b in ((128, 128), (1, 0), (0, 0))),
    ],
)
def test_decodes_as_the_compressed_tensors_library_does(made, dialect, options):
    folder = made(dialect, "llama", **options)
    ours = torch.from_numpy(weights.decode(surgeon.open(folder).modules[UP]).floats())
    torch.testing.assert_close(ours, oracles.decompressed(folder)[f"{UP}.weight"].float(), rtol=2**-7, atol=0)
