"""ModelOpt releases as a base and as a donor. The samples in golden/ are ModelOpt's own, with its own decoding."""

import json
import re
import shutil
from pathlib import Path

import chat
import numpy as np
import oracles
import pytest
import tiny
import torch
from oracles import config_of, editing
from safetensors.torch import load_file
from tiny import LAYERS

import ckpt_surgeon as surgeon

GOLDEN = Path(__file__).parent / "golden"
FILE = "hf_quant_config.json"
EXPERT, SHARED = f"{LAYERS}.0.mlp.experts.1.up_proj", f"{LAYERS}.0.mlp.shared_expert.up_proj"
ATTENTION = f"{LAYERS}.3.self_attn"
# The algorithms of NVIDIA's Qwen3.6 release.
USUAL = {r"\.experts\.": "W4A16_NVFP4", tiny.SHARED: "W4A16_NVFP4", tiny.SIDE: "FP8", "lm_head": "W4A16_NVFP4"}


def stored_parts(weight, algorithm):
    if "NVFP4" in algorithm:
        return tiny.nvfp4_parts(weight, True, torch.tensor(0.2))
    block = {"FP8": (0, 0), "FP8_PER_CHANNEL_PER_TOKEN": (1, 0)}.get(algorithm, (128, 128))
    parts, values = tiny.fp8_parts(weight, "weight_scale", block)
    scale = parts.pop("weight_scale").float()
    if algorithm == "FP8":
        return parts | {"weight_scale": scale[0], "input_scale": torch.tensor(0.02)}, values
    if algorithm == "FP8_BLOCK_SCALES":
        return parts | {"weight_scale_inv": scale}, values
    return parts | {"weight_scale": scale[:, None, :, None] if algorithm == "FP8_PB_WO" else scale[:, 0]}, values


def release(folder, algorithms=USUAL, where="both", family="moe", mtp=True, cache="FP8"):
    """A mixed release in ModelOpt's layout. `where` its settings are: config, file, both, or split between them."""
    tensors, config = tiny.model(family, mtp=mtp)
    values, layers = dict(tensors), {}
    for name in [n.removesuffix(".weight") for n, t in tensors.items() if t.ndim == 2]:
        algorithm = next((a for pattern, a in algorithms.items() if re.search(pattern, name)), None)
        if algorithm and not name.startswith(("mtp.", "model.visual")):
            parts, values[f"{name}.weight"] = stored_parts(tensors.pop(f"{name}.weight"), algorithm)
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
            layers[re.sub(r"(?<=experts)\.\d.*", "", name)] = {"quant_algo": algorithm}
        if cache and name.endswith((".k_proj", ".v_proj")) and not name.startswith("mtp."):
            tensors[f"{name}.{name[-6]}_scale"] = torch.tensor(0.25 if name[-6] == "k" else 0.5)
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    embedded = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    if where in ("config", "both"):
        embedded |= settings | {"ignore": []}
    if where == "config" and cache:
        embedded["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"} if cache == "FP8" else cache
    model = tiny.Model(tensors, config if where == "file" else config | {"quantization_config": embedded}, values)
    model.write(folder)
    if where != "config":
        settings |= {"kv_cache_quant_algo": cache, "exclude_modules": []}
        (folder / FILE).write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": settings}))
    return model


def group_of(folder, name):
    return oracles.group_for(oracles.QuantizationConfig.model_validate(config_of(folder)["quantization_config"]), name)


def assert_same_values(folder, model, pattern):
    """As the compressed-tensors library decodes them, which for NVFP4 is to BF16."""
    decoded = oracles.decompressed(folder)
    names = [name for name in model.values if re.search(pattern, name) and name.endswith(".weight")]
    assert names
    for name in names:
        assert oracles.relative_error(decoded[name], model.values[name]) < 3e-3, name


@pytest.mark.parametrize("sample", sorted(path.name for path in GOLDEN.glob("modelopt-*")))
def test_a_conversion_keeps_modelopts_own_values(cli, out, sample):
    cli("quantize", GOLDEN / sample, "--select", "lm-head", "--scheme", "int8", "--group-size", 32, "-o", out, status=0)
    cli("check", out, "--values", status=0)
    assert not (out / FILE).exists()
    before, after, ours = load_file(GOLDEN / sample / "model.safetensors"), tiny.load(out), surgeon.open(out)
    with np.load(GOLDEN / sample / "decoded.npz") as archive:
        for name, wanted in archive.items():
            # A reciprocal in float32 is exact to one part in ten million.
            np.testing.assert_allclose(ours.modules[name].values(), wanted, rtol=3e-7, atol=0)
            state = {n.removeprefix(f"{name}."): t for n, t in after.items() if n.startswith(f"{name}.weight")}
            group = group_of(out, name)
            theirs = oracles.BaseCompressor.get_value_from_registry(group.format).decompress(dict(state), group)
            assert oracles.relative_error(theirs["weight"], torch.from_numpy(wanted)) < 3e-3
            assert tiny.same(state.get("weight_packed", state.get("weight")), before[f"{name}.weight"])
            assert tiny.same(state["weight_scale"].flatten(), before[f"{name}.weight_scale"].flatten())


def test_activation_scales_become_reciprocals_only_for_nvfp4(out, tmp_path):
    down, query = "model.layers.0.mlp.down_proj", "model.layers.0.self_attn.q_proj"
    surgeon.save(surgeon.hybrid(surgeon.open(GOLDEN / "modelopt-nvfp4")), out)
    before = load_file(GOLDEN / "modelopt-nvfp4/model.safetensors")
    assert tiny.same(tiny.load(out)[f"{down}.input_global_scale"], 1 / before[f"{down}.input_scale"].reshape(1))
    assert group_of(out, down).input_activations.num_bits == 4
    assert "kv_cache_scheme" not in config_of(out)["quantization_config"]

    surgeon.save(surgeon.hybrid(surgeon.open(GOLDEN / "modelopt-mixed")), mixed := tmp_path / "mixed")
    before, after = load_file(GOLDEN / "modelopt-mixed/model.safetensors"), tiny.load(mixed)
    assert tiny.same(after[f"{query}.input_scale"], before[f"{query}.input_scale"].reshape(1))
    assert group_of(mixed, query).input_activations.dynamic is False and not group_of(mixed, down).input_activations
    # transformers has a place for every tensor, the scales of the KV cache included.
    attention = oracles.loaded(mixed).model.layers[0].self_attn
    wanted = before["model.layers.0.self_attn.v_proj.v_scale"].item()
    assert attention.v_scale.item() == pytest.approx(wanted, rel=2**-8)


@pytest.mark.parametrize("where", ["config", "file", "both", "split"])
def test_hybrid_of_a_mixed_release(cli, tmp_path, out, where):
    model = release(source := tmp_path / "in", where=where)
    cli("check", source, status=0)
    result = cli("hybrid", "--int4", source, "-o", out, status=0)
    cli("check", out, "--values", status=0)
    assert_same_values(out, model, "proj|lm_head")
    after = tiny.load(out)
    assert [after[f"{ATTENTION}.{kind}_scale"].tolist() for kind in "kv"] == [[0.25], [0.5]]
    cache = oracles.QuantizationConfig.model_validate(config_of(out)["quantization_config"]).kv_cache_scheme
    assert (cache.num_bits, cache.type, cache.strategy, cache.symmetric) == (8, "float", "tensor", True)
    # Weight-only layers stay so, although the release stores scales for their inputs. vLLM takes those of experts.
    assert group_of(out, EXPERT).input_activations is group_of(out, SHARED).input_activations is None
    assert f"{EXPERT}.input_global_scale" in after and f"{SHARED}.input_global_scale" not in after
    assert "input_scale is left out" in result.err


def test_an_fp8_donor_replaces_the_dense_layers(cli, made, tmp_path, out):
    model = release(source := tmp_path / "in", mtp=False)
    cli("hybrid", "--int4", source, "--fp8", made("fp8"), "-o", out, status=0)
    after, donor = tiny.load(out), tiny.load(made("fp8"))
    assert tiny.same(after[f"{EXPERT}.weight_packed"], model.tensors[f"{EXPERT}.weight"])
    for name in (SHARED, f"{ATTENTION}.q_proj", "mtp.layers.0.self_attn.q_proj"):
        assert tiny.same(after[f"{name}.weight"], donor[f"{name}.weight"])
    assert f"{ATTENTION}.q_proj.input_scale" not in after and f"{ATTENTION}.k_scale" in after


def test_a_mixed_release_gives_a_hybrid_what_it_has_in_fp8(cli, made, tmp_path, out):
    model = release(donor := tmp_path / "donor")
    result = cli("hybrid", "--int4", made("auto-round"), "--fp8", donor, "-o", out, status=0)
    assert "The donor has shared-experts in NVFP4" in result.err
    assert_same_values(out, model, r"language_model.*self_attn\.._proj")
    assert surgeon.open(out).modules[SHARED].label == "FP8 block"


@pytest.mark.parametrize("base", ["bf16", "auto-round", "fp8", "ct", "modelopt"])
def test_any_base_takes_modules_from_a_mixed_release(cli, made, tmp_path, out, base):
    model = release(donor := tmp_path / "donor")
    surgeon.save(surgeon.take(surgeon.open(made(base)), surgeon.open(donor), "experts,attention,lm-head"), out)
    assert not [f for f in surgeon.check(out, values=True)["findings"] if f["severity"] == "error"]
    assert_same_values(out, model, r"language_model.*(self_attn\.._proj|\.experts\.)|lm_head")


@pytest.mark.parametrize("where", ["config", "file", "both", "split"])
def test_add_mtp_keeps_the_dialect_and_both_copies_true(cli, made, tmp_path, where):
    release(target := tmp_path / "in", where=where, mtp=False)
    before = tiny.load(target)
    cli("add-mtp", "--target", target, "--source", made("fp8"), status=0)
    cli("check", target, status=0)
    after = tiny.load(target)
    assert all(tiny.same(after[name], tensor) for name, tensor in before.items())
    assert after["mtp.layers.0.self_attn.q_proj.weight"].dtype == torch.bfloat16


def test_a_graft_into_a_release_with_only_the_file_names_the_method(cli, copy, made):
    target = copy("modelopt", mtp=False)
    with editing(target / "config.json") as config:
        settings = {"quant_algo": "NVFP4", "exclude_modules": config.pop("quantization_config")["ignore"]}
    (target / FILE).write_text(json.dumps({"quantization": settings}))
    cli("add-mtp", "--target", target, "--source", made("bf16"), status=0)
    embedded, file = config_of(target)["quantization_config"], json.loads((target / FILE).read_text())
    assert embedded == {"quant_method": "modelopt"} | file
    assert {"mtp.fc", "mtp.layers.0.mlp.experts"} < set(file["quantization"]["exclude_modules"])


def test_experts_that_are_excluded_one_by_one_are_plain(cli, tmp_path):
    """ModelOpt 0.49 lists an MTP head that way."""
    model = tiny.make("modelopt", pattern=rf"language_model.*({tiny.EXPERTS})")
    ignore = model.config["quantization_config"]["ignore"]
    ignore.remove("mtp.layers.0.mlp.experts")
    cli("check", model.write(tmp_path / "unlisted"), status=1)
    ignore += [name.removesuffix(".weight") for name in model.tensors if name.startswith("mtp.layers.0.mlp.experts")]
    cli("check", model.write(tmp_path / "listed"), status=0)


def test_unlisted_experts_get_their_neighbours_algorithm_until_repaired(cli, tmp_path, out):
    release(source := tmp_path / "in", {tiny.SHARED: "NVFP4", tiny.SIDE: "FP8"})
    assert "stored as BF16, while the config declares NVFP4" in cli("check", source, status=1).out
    cli("repair", source, "-o", out, status=0)
    assert f"{LAYERS}.0.mlp.experts" in json.loads((out / FILE).read_text())["quantization"]["exclude_modules"]
    cli("check", out, status=0)


def test_repair_lists_a_layer_that_the_config_lost(cli, tmp_path, out):
    model = release(source := tmp_path / "in")
    with editing(source / "config.json") as config:
        del config["quantization_config"]["quantized_layers"][f"{ATTENTION}.o_proj"]
    cli("repair", source, "-o", out, status=0)
    assert config_of(out)["quantization_config"]["quantized_layers"][f"{ATTENTION}.o_proj"] == {"quant_algo": "FP8"}
    assert all(tiny.same(tensor, model.tensors[name]) for name, tensor in tiny.load(out).items())


@pytest.mark.parametrize(
    ("experts", "side", "loads"),
    [
        ("FP8_BLOCK_SCALES", "FP8_PB_WO", True),
        ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", True),
        ("FP8_PB_WO", "FP8", False),
        ("FP8_PER_CHANNEL_PER_TOKEN", "FP8", False),
        ("NVFP4", "FP8_BLOCK_SCALES", False),
    ],
)
def test_what_vllm_cannot_load_under_modelopts_config_is_repacked(cli, tmp_path, out, experts, side, loads):
    model = release(source := tmp_path / "in", {r"\.experts\.": experts, tiny.SIDE: side})
    codes = {finding["code"] for finding in surgeon.check(source)["findings"]}
    assert codes == (set() if loads else {"scheme-unsupported"})
    if not loads:
        cli("repair", source, "-o", out, status=0)
        cli("check", out, status=0)
        assert_same_values(out, model, "proj")


def test_a_quantized_embedding_is_decoded_for_compressed_tensors(cli, tmp_path, out):
    model = release(source := tmp_path / "in", USUAL | {"embed_tokens": "W4A16_NVFP4"})
    assert "cannot load an embedding in NVFP4" in cli("hybrid", "--int4", source, "-o", out, status=0).err
    assert_same_values(out, model, "embed_tokens")


def test_a_decoded_release_loses_its_cache_scales_and_says_so(cli, out):
    result = cli("quantize", GOLDEN / "modelopt-mixed", "--select", "*", "--scheme", "bf16", "-o", out, status=0)
    assert "Dropped model.layers.0.self_attn.k_proj.k_scale" in result.err
    oracles.loaded(out)


def test_latent_attention_keeps_modelopts_names_for_cache_scales(tmp_path, out):
    model, name = tiny.make("modelopt", "deepseek"), "model.layers.0.self_attn.k_proj.k_scale"
    model.tensors[name] = torch.tensor(0.5)
    surgeon.save(surgeon.hybrid(surgeon.open(model.write(tmp_path / "in"))), out)
    assert tiny.load(out)[name] == 0.5


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ({"quant_algo": "NVFP4_AWQ"}, "ModelOpt NVFP4_AWQ"),
        ({"quant_algo": "W4A8_NVFP4_FP8", "group_size": 32}, "ModelOpt W4A8_NVFP4_FP8"),
        ({"quant_algo": "NVFP4", "weight_scale_encoding": "csf"}, "ModelOpt NVFP4 with csf scales"),
    ],
)
def test_other_algorithms_are_refused_by_name(cli, made, tmp_path, out, entry, named):
    release(source := tmp_path / "in", where="config")
    with editing(source / "config.json") as config:
        layers = config["quantization_config"]["quantized_layers"]
        layers |= {name: entry for name in layers if "shared_expert" in name}
    assert named in cli("inspect", source, status=0).out
    assert f"is {named}, which cannot be converted" in cli("hybrid", "--int4", source, "-o", out).error
    assert not out.exists()


def test_a_factor_for_the_inputs_is_never_dropped(cli, tmp_path, out):
    model = tiny.make("modelopt", "llama")
    model.tensors["model.layers.0.mlp.down_proj.pre_quant_scale"] = torch.ones(256)
    assert "pre_quant_scale" in cli("hybrid", "--int4", model.write(tmp_path / "in"), "-o", out).error


def test_a_cache_in_nvfp4_is_refused(cli, tmp_path, out):
    release(source := tmp_path / "in", where="config", cache="NVFP4")
    assert "NVFP4 KV cache" in cli("hybrid", "--int4", source, "-o", out).error


def test_groups_without_activations_make_nvfp4_weight_only(tmp_path, out):
    source = shutil.copytree(GOLDEN / "modelopt-nvfp4", tmp_path / "in")
    with editing(source / "config.json") as config:
        del config["quantization_config"]["config_groups"]["group_0"]["input_activations"]
    surgeon.save(surgeon.int4_experts(surgeon.open(source)), out)
    assert group_of(out, "model.layers.0.mlp.down_proj").input_activations is None


@pytest.mark.slow
def test_fit_takes_a_releases_modules_where_they_lose_nothing(cli, tmp_path, out):
    """The source is the decoded release, so no rounding that is done here can match the release's own codes."""
    model = release(tmp_path / "release", {r"\.experts\.": "W4A16_NVFP4"}, mtp=False, cache=None)
    surgeon.save(surgeon.quantize(surgeon.open(tmp_path / "release"), "*", "bf16"), tmp_path / "source")
    (text := tmp_path / "text.txt").write_text("".join(f"{number} squared is {number**2}. " for number in range(200)))
    budget = surgeon.open(tmp_path / "release").nbytes + 100
    flags = ("--with", tmp_path / "release", "--size", budget, "--calibration", text)
    cli("fit", chat.equipped(tmp_path / "source"), *flags, "-o", out, status=0)
    assert tiny.same(tiny.load(out)[f"{EXPERT}.weight_packed"], model.tensors[f"{EXPERT}.weight"])
    assert_same_values(out, model, r"\.experts\.")
