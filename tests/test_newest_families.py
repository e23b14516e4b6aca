"""Flash-Next, GLM-5.3-Flash, DeepSeek-V4 and gpt-oss, in the layouts of their releases."""

import re
import shutil
from contextlib import closing
from pathlib import Path

import oracles
import pytest
import releases
import scoring
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ckpt_surgeon as surgeon
from ckpt_surgeon.evaluation.prediction import predict_and_score
from ckpt_surgeon.runtime.device import Arithmetic
from ckpt_surgeon.runtime.memory import state_bytes
from ckpt_surgeon.runtime.model import Model

WITH_HEAD = ["flash_next", "glm5", "v4"]
FAMILIES = [*WITH_HEAD, "gpt_oss"]
INDEXER = f"{tiny.LAYERS}.3.self_attn.indexer.index_qk_proj"


def codes(cli, folder, *flags):
    return [finding["code"] for finding in cli("check", folder, *flags, "--json").json["findings"]]


def read_per_token(model):
    """By the tensors' names and transformers' config alone."""
    settings = model.config.get("text_config", model.config)
    experts = next(settings[key] for key in ("num_experts", "n_routed_experts", "num_local_experts") if key in settings)
    unread = rf"^mtp|layers\.{settings['num_hidden_layers']}\.|visual|embed|tid2eid|\.ape$"
    total = 0
    for name, tensor in model.tensors.items():
        if name.endswith(".shard_0.weight"):
            total += (settings["ngram_size"] - 1) * settings["heads_per_ngram"] * tensor[0].nbytes
        elif not re.search(unread, name):
            total += tensor.nbytes * (settings["num_experts_per_tok"] / experts if ".experts." in name else 1)
    return round(total)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", ["plain", "release"])
def test_a_release_is_sound_and_its_bytes_per_token_are_right(cli, released, family, layout):
    folder = released(layout, family)
    assert codes(cli, folder, "--values") == []
    report = cli("inspect", folder, "--json", status=0).json
    assert report["bytes_per_token"] == read_per_token(getattr(releases, layout)(family))
    assert "unknown" not in {row["role"] for row in report["roles"]}
    assert report["mtp"]["present"] == (family in WITH_HEAD) and not report["mtp"]["problem"]


def test_gpt_oss_20b_has_the_size_of_transformers_model(cli, tmp_path):
    model = releases.release("gpt_oss", real=True)
    report = cli("inspect", releases.write_sparse(model, tmp_path / "in"), "--json", status=0).json
    assert report["parameters"] == releases.built("gpt_oss", real=True).num_parameters()
    assert report["bytes_per_token"] == read_per_token(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_gives_the_values_of_the_release(cli, released, out, family):
    cli("quantize", released("release", family), "--select", "*", "--scheme", "bf16", "-o", out, status=0)
    decoded, wanted = tiny.load(out), releases.release(family).values
    assert decoded.keys() == wanted.keys() and codes(cli, out) == []
    for name, tensor in decoded.items():
        assert tiny.same(tensor, wanted[name].to(releases.plain(family).tensors[name].dtype)), name


@pytest.mark.parametrize("seed", range(3))
def test_any_mxfp4_codes_decode_as_in_transformers(tmp_path, seed):
    model, stack = releases.release("gpt_oss"), "model.layers.0.mlp.experts.gate_up_proj"
    generator = torch.Generator().manual_seed(seed)
    blocks = model.tensors[f"{stack}_blocks"].random_(0, 256, generator=generator)
    scales = model.tensors[f"{stack}_scales"].random_(100, 150, generator=generator)
    ours = surgeon.open(model.write(tmp_path / "in")).modules[stack].values()
    assert torch.equal(torch.from_numpy(ours), convert_moe_packed_tensors(blocks, scales).float())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("original_format", [False, True])
def test_what_transformers_saves_is_sound(cli, tmp_path, family, original_format):
    model = releases.built(family)
    model.config.get_text_config().update({"num_nextn_predict_layers": 0, "mtp_num_hidden_layers": 0})
    model.save_pretrained(tmp_path, save_original_format=original_format)
    findings = cli("check", tmp_path, "--json").json["findings"]
    assert [finding for finding in findings if finding["severity"] == "error"] == []
    is_unreadable = family == "v4" or (family == "glm5" and not original_format)
    assert ("names-unsupported" in [finding["code"] for finding in findings]) == is_unreadable


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("flash_next", f"{releases.TABLE}.shard_2.weight"),
        ("glm5", f"{tiny.LAYERS}.1.self_attn.k_conv1d.weight"),
        ("v4", "layers.1.attn.compressor.ape"),
        ("v4", "layers.2.ffn.experts.3.w2.scale"),
        ("v4", "mtp.0.hnorm.weight"),
        ("gpt_oss", "model.layers.1.mlp.experts.down_proj_scales"),
        ("gpt_oss", "model.layers.1.mlp.experts.down_proj_bias"),
    ],
)
def test_check_names_what_is_missing(cli, tmp_path, family, name):
    model = releases.release(family)
    del model.tensors[name]
    assert re.sub(r"[._](weight|scales?|bias)$", "", name) in cli("check", model.write(tmp_path / "in"), status=1).out


@pytest.mark.parametrize("family", WITH_HEAD)
def test_a_hybrid_decodes_to_its_sources(cli, released, out, family):
    report = cli(
        "hybrid", "--int4", released("int4", family), "--fp8", released("release", family), "-o", out, status=0
    )
    assert "warning" not in report.err and codes(cli, out, "--values") == []
    base, donor, decoded = releases.int4(family).values, releases.release(family).values, oracles.decompressed(out)
    assert decoded.keys() == base.keys()
    for name, values in decoded.items():
        tolerance = 0.004 if ".experts." in name else 0.03
        wanted = (base if ".experts." in name or re.match(r"mtp|.*layers\.4\.", name) else donor)[name].float()
        is_as_in_base = tiny.same(values, base[name]) and not re.search(r"shared_exp|q_b_proj|\.attn\.wq_b", name)
        assert is_as_in_base or (values.float() - wanted).norm() <= tolerance * wanted.norm(), name
    # vLLM takes a quantized head except in DeepSeek-V4.
    assert any(name.endswith("head.weight_scale") for name in tiny.load(out)) == (family in ("glm5", "flash_next"))


@pytest.mark.parametrize("family", WITH_HEAD)
def test_the_head_of_a_release_grafts_back(cli, released, out, family):
    folder = released("release", family)
    surgeon.save(surgeon.graft_mtp(surgeon.drop_mtp(surgeon.open(folder)), surgeon.open(folder)), out)
    before, after = tiny.load(folder), tiny.load(out)
    assert before.keys() == after.keys() and all(tiny.same(before[name], after[name]) for name in before)
    assert codes(cli, out) == []


@pytest.mark.parametrize(
    ("family", "name"), [("v4", "model.layers.4.ffn.experts"), ("glm5", "layers.4.self_attn.o_proj")]
)
def test_a_16_bit_head_is_listed_under_the_drafters_names(released, out, family, name):
    without = surgeon.drop_mtp(surgeon.open(released("release", family)))
    surgeon.save(surgeon.graft_mtp(without, surgeon.open(released("plain", family))), out)
    assert name in oracles.config_of(out)["quantization_config"]["modules_to_not_convert"]


@pytest.mark.parametrize(
    ("family", "scheme", "plain", "quantized"),
    [
        ("v4", "int4", "layers.1.attn.wo_a", "layers.1.attn.wo_b"),
        ("glm5", "fp8-block", f"{tiny.LAYERS}.3.self_attn.kv_b_proj", f"{tiny.LAYERS}.3.self_attn.o_proj"),
    ],
)
def test_layers_that_vllm_needs_in_16_bits_stay_so(cli, released, out, family, scheme, plain, quantized):
    source = released("plain", family)
    cli("quantize", source, "--select", "routed-experts,attention", "--scheme", scheme, "-o", out, status=0)
    assert tiny.same(tiny.load(out)[f"{plain}.weight"], tiny.load(source)[f"{plain}.weight"])
    assert surgeon.open(out).modules[quantized].scheme.quantized and codes(cli, out) == []


def test_expert_dtype_follows_the_experts(cli, released, tmp_path, out):
    source = shutil.copytree(released("release", "v4", fp8_experts=True), tmp_path / "in")
    assert codes(cli, source) == []
    with oracles.editing(source / "config.json") as config:
        del config["expert_dtype"]
    assert codes(cli, source) == ["expert-dtype"]
    cli("repair", source, "-o", out, status=0)
    assert oracles.config_of(out)["expert_dtype"] == "fp8"


def test_an_expert_dtype_that_vllm_does_not_know_is_mended(cli, tmp_path, out):
    model = releases.release("v4", fp8_experts=True)
    model.config["expert_dtype"] = "float8_e4m3fn"
    source = model.write(tmp_path / "in")
    assert codes(cli, source) == ["expert-dtype"]
    cli("repair", source, "-o", out, status=0)
    assert oracles.config_of(out)["expert_dtype"] == "fp8"


def test_fp8_experts_in_the_trunk_leave_no_mxfp4_in_the_head(cli, released, out):
    cli("quantize", released("release", "v4"), "--select", "routed-experts", "--scheme", "fp8-block", "-o", out)
    name = "mtp.0.ffn.experts.1.w2.weight"
    assert tiny.same(tiny.load(out)[name], releases.release("v4").values[name].bfloat16())
    assert oracles.config_of(out)["expert_dtype"] == "fp8" and codes(cli, out) == []


def test_a_head_with_fp8_experts_is_decoded_beside_mxfp4_ones(cli, released, out):
    target, source = released("release", "v4"), released("release", "v4", fp8_experts=True)
    surgeon.save(surgeon.graft_mtp(surgeon.drop_mtp(surgeon.open(target)), surgeon.open(source)), out)
    name, after = "mtp.0.ffn.experts.1.w2.weight", tiny.load(out)
    assert tiny.same(after[name], releases.release("v4", fp8_experts=True).values[name].bfloat16())
    assert after["layers.0.ffn.experts.1.w2.weight"].dtype == torch.int8
    assert oracles.config_of(out)["expert_dtype"] == "fp4" and codes(cli, out) == []


@pytest.mark.parametrize("layer", [0, 2])
def test_scales_that_vllm_would_round_are_found_in_any_layer(cli, tmp_path, layer):
    model, name = releases.release("v4"), f"layers.{layer}.attn.wq_b.scale"
    model.tensors[name] = 1.3 * model.tensors[name].float()
    assert codes(cli, model.write(tmp_path / "in")) == ["scales-rounded"]


def test_scales_that_vllm_would_round_are_not_written(cli, released, tmp_path, out):
    base = surgeon.take(surgeon.open(released("release", "v4")), surgeon.open(released("plain", "v4")), "attention")
    surgeon.save(base, tmp_path / "in")
    report = cli("quantize", tmp_path / "in", "--select", "attention", "--scheme", "fp8-block", "-o", out, status=0)
    assert "powers of two" in report.err and tiny.load(out)["layers.0.attn.wkv.weight"].dtype == torch.bfloat16


def test_a_quantized_hyper_connection_is_decoded(cli, tmp_path, out):
    source = releases.int4("flash_next", pattern=r"^model.*(\.experts\.\d|mix_weight_down)").write(tmp_path / "in")
    assert set(codes(cli, source)) == {"scheme-unsupported"}
    cli("hybrid", "--int4", source, "-o", out, status=0)
    assert not [name for name in tiny.load(out) if "mix_weight_down.weight_" in name]


def with_quantized(family, dialect, pattern):
    source = releases.plain(family)
    return tiny.quantized(source.tensors, source.config, dialect, rf"^(?!mtp).*(\.experts\.\d|{pattern})")


@pytest.mark.parametrize(("part", "stays"), [("wk", False), ("weights_proj", False), ("wq_b", True)])
def test_glms_indexer_keeps_int4_only_where_vllm_loads_it(cli, tmp_path, out, part, stays):
    source = with_quantized("glm5", "ct", f"indexer.{part}").write(tmp_path / "in")
    assert set(codes(cli, source)) == (set() if stays else {"scheme-unsupported"})
    cli("hybrid", "--int4", source, "-o", out, status=0)
    assert (f"{tiny.LAYERS}.3.self_attn.indexer.{part}.weight_packed" in tiny.load(out)) == stays


@pytest.mark.parametrize("attention", ["keep", "fp8"])
def test_flash_nexts_indexer_stays_quantized_only_like_its_attention(cli, released, tmp_path, out, attention):
    source = with_quantized("flash_next", "auto-round", r"self_attn\.\w_proj|index_qk_proj").write(tmp_path / "in")
    donor = released("plain", "flash_next")
    cli("hybrid", "--int4", source, "--fp8", donor, "--attention", attention, "-o", out, status=0)
    assert surgeon.open(out).modules[INDEXER].scheme.quantized == (attention == "keep") and codes(cli, out) == []


def test_an_nvfp4_indexer_needs_the_global_scale_of_its_attention(cli, tmp_path):
    model = with_quantized("flash_next", "nvfp4", r"self_attn\.\w_proj|index_qk_proj")
    model.config["quantization_config"]["ignore"].append("mtp.fc_embedding")
    assert codes(cli, model.write(tmp_path / "same")) == []
    model.tensors[f"{INDEXER}.weight_global_scale"] = 2 * model.tensors[f"{INDEXER}.weight_global_scale"]
    assert codes(cli, model.write(tmp_path / "other")) == ["scheme-unsupported"]


def test_flash_nexts_hybrid_keeps_the_cache_scales_and_declares_no_cache(cli, tmp_path, out):
    model, attention = releases.modelopt(), f"{tiny.LAYERS}.3.self_attn"
    model.config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "dynamic": False}
    model.tensors |= {f"{attention}.{part}_proj.{part}_scale": torch.tensor(0.25) for part in "kv"}
    cli("hybrid", "--int4", model.write(tmp_path / "in"), "-o", out, status=0)
    assert "kv_cache_scheme" not in oracles.config_of(out)["quantization_config"] and codes(cli, out) == []
    assert tiny.load(out)[f"{attention}.k_scale"] == 0.25


def test_under_modelopts_nvfp4_the_indexer_must_be_plain(cli, tmp_path):
    source = with_quantized("flash_next", "modelopt", "index_qk_proj").write(tmp_path / "in")
    assert "builds self_attn.indexer.index_qk_proj in 16 bits" in cli("check", source, status=1).out


def test_a_nan_among_mxfp8_exponents_is_found(cli, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "golden/modelopt-mxfp8", tmp_path / "in")
    assert "not-finite" not in codes(cli, folder, "--values")
    tensors = load_file(folder / "model.safetensors")
    next(tensor for name, tensor in tensors.items() if name.endswith(".weight_scale"))[0, 0] = 255
    save_file(tensors, folder / "model.safetensors")
    assert "not-finite" in codes(cli, folder, "--values")


def test_gpt_oss_is_not_quantized_to_what_vllm_cannot_load(cli, released, out):
    assert "cannot be converted" in cli("hybrid", "--int4", released("release", "gpt_oss"), "-o", out).error


@pytest.mark.parametrize(("family", "version"), [("glm5", "0.29"), ("v4", "0.19")])
def test_older_releases_of_vllm_lack_the_family(cli, released, family, version):
    assert codes(cli, released("release", family), "--engine", f"vllm@{version}") == ["engine-version"]


def test_taking_routers_keeps_the_experts_of_each_token_as_integers(released):
    base, name = surgeon.open(released("int4", "v4")), "layers.0.ffn.gate.tid2eid"
    taken = surgeon.take(base, surgeon.open(released("release", "v4")), "router")
    assert tiny.same(taken.tensors[name].torch(), releases.release("v4").tensors[name])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_eval_scores_a_release_as_transformers_scores_its_values(cli, tmp_path, family):
    model = releases.release(family)
    reference = scoring.write_tiny(tmp_path / "plain", releases.plain(family))
    candidate = scoring.write_tiny(tmp_path / "release", model)
    options = ("--dtype", "float32", "--weights-only")
    (result,) = scoring.evaluate(cli, tmp_path, reference, candidate, "--context", 80, *options)["candidates"]
    twin = scoring.twin(model).write(tmp_path / "twin")
    windows = scoring.split(scoring.TOKENS, 80)
    scoring.assert_scores(result, scoring.exact(reference, twin, windows, dtype=torch.float32), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_estimate_of_memory_has_the_width_of_the_states_between_layers(tmp_path, family):
    arithmetic = Arithmetic(torch.device("cpu"), torch.float32)
    model = Model(surgeon.open(scoring.write_tiny(tmp_path / "in", releases.plain(family))), arithmetic)
    prediction, _ = predict_and_score(model, [torch.tensor(scoring.TOKENS[:8])], None, by_layer=True)
    with closing(prediction):
        assert prediction.samples[1].nbytes == 8 * state_bytes(model.config, arithmetic)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm5", "v4"])
def test_eval_says_that_it_cannot_run_the_head(cli, tmp_path, family):
    folder = scoring.write_tiny(tmp_path / "in", releases.plain(family))
    report = scoring.evaluate(cli, tmp_path, folder, folder, "--drafts", 1, text=scoring.TEXT[:100])
    assert report["candidates"][0]["mtp_acceptance"] is None
