"""The INT4, INT8 and NVFP4 encoders against the compressed-tensors library, regrouping, and operations as values."""

import dataclasses
import pickle
import pkgutil
from importlib import import_module

import numpy as np
import oracles
import pytest
import tiny
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import ckpt_surgeon as surgeon
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import tensor
from ckpt_surgeon.core.tensor import Computed, Op

DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr(tensor, "BAND_ELEMENTS", 3000)


def one_layer(folder, weight, **others):
    return surgeon.open(tiny.Model({f"{DOWN}.weight": weight, **others}, {"model_type": "x"}).write(folder, shards=1))


def random_weight(seed):
    """Any height and magnitude, with outliers, zeros, and values on a coarse grid, which give ties."""
    rng = np.random.default_rng(seed)
    values = rng.standard_t(3, (rng.integers(2, 90), 32 * rng.integers(1, 9)))
    if seed % 2:
        # Adding 0 removes -0, whose sign only our codes keep. Both codes mean zero.
        values = np.round(values * 2) / 2 + 0.0
    values[rng.integers(len(values)), :32] = 0
    return torch.from_numpy(values * 2.0 ** rng.integers(-12, 8)).bfloat16()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("scheme", "group_size"), [("int4", 32), ("int8", 32), ("int8", -1), ("nvfp4", 128)])
def test_codes_are_the_librarys_and_no_group_has_more_error(tmp_path, out, scheme, group_size, seed):
    weight = random_weight(seed)
    surgeon.save(surgeon.quantize(one_layer(tmp_path / "in", weight), "mlp", scheme, group_size=group_size), out)
    stored = {name.removeprefix(f"{DOWN}."): value for name, value in tiny.load(out).items()}
    group = oracles.group_for(QuantizationConfig.model_validate(oracles.config_of(out)["quantization_config"]), DOWN)
    weight, scales = weight.float(), stored["weight_scale"].float()

    given = {"weight": weight, "weight_scale": scales}
    if scheme == "nvfp4":
        given["weight_global_scale"] = stored["weight_global_scale"]
        torch.testing.assert_close(stored["weight_global_scale"], generate_gparam(weight.min(), weight.max()))
    theirs = BaseCompressor.get_value_from_registry(group.format).compress(dict(given), group)
    assert torch.equal(stored["weight_packed"], theirs["weight_packed"])

    groups = weight.reshape(*scales.shape, -1)
    wanted, _ = calculate_qparams(groups.amin(2), groups.amax(2), group.weights, given.get("weight_global_scale"))
    wanted = wanted.to(stored["weight_scale"].dtype).float()
    plain = fake_quantize(weight, wanted, None, group.weights, global_scale=given.get("weight_global_scale"))
    ours = torch.from_numpy(surgeon.open(out).modules[DOWN].values())
    searched, unsearched = ((each - weight).reshape(groups.shape).square().sum(2) for each in (ours, plain))
    if scheme == "int4":  # The library's own scale is not among those that are tried.
        assert searched.sum() < 0.85 * unsearched.sum()
        assert (scales < 0).any()
    else:
        assert (searched <= unsearched * 1.001).all()
        assert (scales > 0).all()
    torch.testing.assert_close(ours, oracles.decompressed(out)[f"{DOWN}.weight"].float(), rtol=2**-7, atol=0)


@pytest.mark.parametrize(("scheme", "family", "limit"), [("int8", "moe", 0.001), ("nvfp4", "dense", 0.03)])
def test_transformers_loads_the_output(cli, made, out, scheme, family, limit):
    source = made("bf16", family)
    cli("quantize", source, "--select", "*", "--scheme", scheme, "-o", out, status=0)
    cli("check", out, "--values", status=0)
    assert 0 < oracles.kl(oracles.loaded(source), oracles.loaded(out)) < limit


def test_fused_nvfp4_modules_share_their_global_scale(made, out):
    surgeon.save(surgeon.quantize(surgeon.open(made()), "*", "nvfp4"), out)
    stored, original = tiny.load(out), tiny.model()[0]
    fused = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "in_proj_z": "in_proj_qkv"}
    matrices = {}
    for name in [name.removesuffix(".weight_global_scale") for name in stored if name.endswith("global_scale")]:
        parent, _, leaf = name.rpartition(".")
        matrices.setdefault((parent, fused.get(leaf, leaf)), []).append(name)
    assert len(matrices[f"{tiny.LAYERS}.0.mlp.experts.2", "gate_proj"]) == 2
    for names in matrices.values():
        largest = max(original[f"{name}.weight"].float().abs().max() for name in names)
        (scale,) = {stored[f"{name}.weight_global_scale"].item() for name in names}
        assert scale == pytest.approx(448 * 6 / largest.item())


@pytest.mark.parametrize("scheme", ["int8", "nvfp4"])
def test_zeros_stay_zero_and_nan_is_refused(tmp_path, out, scheme):
    weight = torch.zeros(4, 128, dtype=torch.bfloat16)
    surgeon.save(surgeon.quantize(one_layer(tmp_path / "zero", weight), "mlp", scheme), out)
    assert (oracles.decompressed(out)[f"{DOWN}.weight"] == 0).all()
    weight[3, 5] = torch.nan
    with pytest.raises(surgeon.SurgeonError, match="NaN"):
        surgeon.quantize(one_layer(tmp_path / "nan", weight), "mlp", scheme)


@pytest.mark.parametrize(("scheme", "value"), [("int4", 1e6), ("int8", 1e8)])
def test_a_scale_that_f16_cannot_hold_is_refused(cli, tmp_path, out, scheme, value):
    weight = torch.ones(4, 128, dtype=torch.bfloat16)
    weight[1, 1] = value
    one_layer(tmp_path / "in", weight, **{"model.embed_tokens.weight": torch.ones(4, 4).half()})
    assert (
        "too large for the F16" in cli("quantize", tmp_path / "in", "--select=mlp", "--scheme", scheme, "-o", out).error
    )
    assert not out.exists()


def test_a_row_past_the_limit_is_refused(cli, tmp_path, out):
    one_layer(tmp_path / "in", torch.ones(1, (1 << 20) + 128, dtype=torch.bfloat16))
    for scheme in ("fp8-channel", "fp8-block", "int4", "nvfp4"):
        assert "past the limit" in cli("quantize", tmp_path / "in", "--select=mlp", "--scheme", scheme, "-o", out).error


@pytest.mark.parametrize(
    ("dialect", "flags"),
    [("ct", ("int4", "--group-size", 64)), ("auto-round", ("int4", "--group-size", 64)), ("fp8", ("fp8-channel",))],
)
def test_the_plan_says_repacked_only_of_unchanged_codes(cli, made, out, dialect, flags):
    arguments = ("--select", "attention", "--scheme", *flags, "--dry-run", "--json", "-o", out)
    sources = {row["role"]: row["source"] for row in cli("quantize", made(dialect), *arguments).json["roles"]}
    assert sources["attention"] == [f"{dialect}, quantized"]
    assert dialect != "auto-round" or sources["routed-experts"] == ["auto-round, repacked"]
    assert dialect != "fp8" or sources["routed-experts"] == ["fp8, repacked"]


@pytest.mark.parametrize("dialect", ["auto-round", "gptq", "gptq_v2", "awq", "ct"])
@pytest.mark.parametrize(("bits", "group", "symmetric"), [(4, 128, True), (4, 64, False), (8, -1, False)])
def test_regrouping_keeps_every_value(made, out, dialect, bits, group, symmetric):
    options = {"bits": bits, "group": group, "symmetric": symmetric}
    checkpoint, wanted = surgeon.open(made(dialect, "llama", **options)), tiny.make(dialect, "llama", **options).values
    quantized = [module for module in checkpoint.modules.values() if module.scheme.quantized]
    regrouped = [module.scheme.codec.regrouped(module, 32) for module in quantized]
    surgeon.save(checkpoint.edit("regroup", put=regrouped), out)
    reopened = surgeon.open(out)
    for module in regrouped:
        for form in (module, reopened.modules[module.name]):
            assert form.label.startswith(f"INT{bits} g32")
            np.testing.assert_allclose(form.values(), wanted[f"{module.name}.weight"], rtol=1e-6)


def cut_layer(folder, dialect, columns, order=None):
    """The down projection in groups of 128, without its last columns, so that its last group is short."""
    model = tiny.make(dialect, "llama", symmetric=False)
    parts = {name.removeprefix(f"{DOWN}."): value for name, value in model.tensors.items() if name.startswith(DOWN)}
    if dialect == "ct":
        parts |= {
            "weight_packed": parts["weight_packed"][:, : columns // 8],
            "weight_shape": torch.tensor([128, columns]),
        }
    else:
        parts["qweight"] = parts["qweight"][: columns if dialect == "awq" else columns // 8]
    if dialect != "awq":
        parts["weight_g_idx" if dialect == "ct" else "g_idx"] = (
            torch.arange(columns) // 128 if order is None else order
        ).int()
    config = {"quantization_config": model.config["quantization_config"]}
    tiny.Model({f"{DOWN}.{part}": value for part, value in parts.items()}, config).write(folder, shards=1)
    return surgeon.open(folder).modules[DOWN], model.values[f"{DOWN}.weight"][:, :columns]


@pytest.mark.parametrize("dialect", ["gptq", "awq", "ct"])
@pytest.mark.parametrize("columns", [160, 200])
def test_regrouping_a_short_last_group(tmp_path, dialect, columns):
    module, wanted = cut_layer(tmp_path / "in", dialect, columns)
    np.testing.assert_allclose(module.scheme.codec.regrouped(module, 64).values(), wanted, rtol=1e-6)


@pytest.mark.parametrize("dialect", ["gptq", "ct"])
def test_regrouping_refuses_act_order_and_sizes_that_do_not_divide(tmp_path, dialect):
    module, _ = cut_layer(tmp_path / "in", dialect, 256, order=torch.arange(256) % 2)
    with pytest.raises(surgeon.SurgeonError, match="act-order"):
        module.scheme.codec.regrouped(module, 64).values()
    with pytest.raises(surgeon.SurgeonError, match="do not divide"):
        module.scheme.codec.regrouped(module, 96)


def operation_classes():
    for package in ("core", "codecs", "passes"):
        for module in pkgutil.iter_modules(import_module(f"ckpt_surgeon.{package}").__path__):
            import_module(f"ckpt_surgeon.{package}.{module.name}")
    classes = [Op]
    for parent in classes:
        classes += parent.__subclasses__()
    return classes[1:]


def test_every_operation_is_frozen():
    classes = operation_classes()
    assert len(classes) > 15
    assert all(vars(cls)["__dataclass_params__"].frozen for cls in classes)


def test_operations_survive_pickling_with_equal_rows(made):
    plain = surgeon.open(made())
    results = [surgeon.quantize(plain, "layers.3:attention", scheme) for scheme in ("int4", "nvfp4", "fp8-block")]
    results.append(surgeon.put_tensors(plain, {"extra": np.arange(6.0)}))
    results.append(surgeon.combine_weights(plain, surgeon.open(made("awq")), "layers.0:experts", np.add, name="add"))
    results.append(
        surgeon.quantize(surgeon.map_weights(plain, "layers.0:experts", np.abs, name="abs"), "experts", "int8")
    )
    results.append(surgeon.rescale_conv1d(plain, layers=[1], target_sigma=0.04))
    pending = [value for result in results for value in result.tensors.values()]
    for dialect, options in (("gptq", {"symmetric": False}), ("awq", {"symmetric": False}), ("nvfp4", {})):
        module = surgeon.open(made(dialect, "llama", **options)).modules[DOWN]
        forms = [module, module.scheme.codec.repacked(module, "compressed-tensors", "BF16")]
        if module.scheme.codec.is_integer:
            forms.append(module.scheme.codec.regrouped(module, 32))
        pending += [value for form in forms for value in (*form.parts.values(), weights.decode(form))]

    seen = set()
    for value in pending:
        if isinstance(value.origin, Computed):
            pending += value.origin.inputs
            op = value.origin.op
            if (type(op), value.dtype) not in seen:
                seen.add((type(op), value.dtype))
                copy = pickle.loads(pickle.dumps(value))
                assert copy.origin.op == op and hash(copy.origin.op) == hash(op)
                assert copy.rows().tobytes() == value.rows().tobytes()
                with pytest.raises(dataclasses.FrozenInstanceError):
                    op.state = 1
    assert len({cls for cls, _ in seen}) >= 18
