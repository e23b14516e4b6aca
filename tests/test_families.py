import json
import re

import oracles
import pytest
import tiny
import torch

from ckpt_surgeon.families.layers import expect
from ckpt_surgeon.families.table import family_of

CASES = [
    *((family, "auto-round", "fp8") for family in tiny.FAMILIES if family != "nemotron"),
    ("nemotron", "auto-round", "bf16"),
    ("moe", "gptq", "bf16"),
    ("qwen3_moe", "ct", "ct-fp8"),
    ("qwen2", "awq", "ct-fp8"),
    ("llama", "nvfp4", "fp8"),
    ("qwen3_moe", "nvfp4", "bf16"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "base", "donor"), CASES)
def test_hybrid_decodes_to_its_sources_and_loads(cli, made, out, family, base, donor):
    report = cli("hybrid", "--int4", made(base, family), "--fp8", made(donor, family), "-o", out, status=0)
    assert "warning" not in report.err and "unknown" not in report.err
    from_base, from_donor = (tiny.make(dialect, family).values for dialect in (base, donor))
    decoded = oracles.decompressed(out)
    assert decoded.keys() == from_base.keys()
    for name, values in decoded.items():
        in_head = name.startswith("mtp.") or (family in ("deepseek", "glm") and ".layers.2." in name)
        swapped = re.search(f"{tiny.SIDE}|{tiny.SHARED}", name.removesuffix(".weight")) and not in_head
        wanted = (from_donor if swapped else from_base)[name].float()
        tolerance = 0.03 if name == "lm_head.weight" or (swapped and donor == "bf16") else 0.004
        assert (values.float() - wanted).norm() <= tolerance * wanted.norm(), name
    cli("check", out, "--values", status=0)
    # transformers cannot load NVFP4 experts, nor those of Gemma 4 one by one, whoever wrote them.
    if family != "gemma4" and (family, base) != ("qwen3_moe", "nvfp4"):
        assert oracles.kl(oracles.loaded(made("bf16", family)), oracles.loaded(out)) < 0.02


def native(model):
    """The same weights as Mistral ships them."""
    renames = {
        r"^model\.": "",
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        r"mlp\.(?=\w+_proj)": "feed_forward.",
        r"mlp\.": "",
        "self_attn": "attention",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
        "kv_a_proj_with_mqa": "wkv_a_with_mqa",
        r"(q_a|q_b|kv_b|o)_proj": r"w\1",
        "_a_layernorm": "_a_norm",
    }
    tensors = {}
    for name, tensor in model.tensors.items():
        for old, new in renames.items():
            name = re.sub(old, new, name)
        tensors[name] = tensor
    moe = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "expert_hidden_dim": 128,
        "num_shared_experts": 1,
        "first_k_dense_replace": 1,
    }
    params = {"dim": 128, "n_layers": 2, "n_heads": 2, "hidden_dim": 256, "vocab_size": 256, "moe": moe} | tiny._LATENT
    quantization = model.config["quantization_config"] | {"ignore": ["lm_head", "re:.*attn.*", "re:.*gate$"]}
    return {n: t for n, t in tensors.items() if "e_score" not in n}, params | {"quantization_config": quantization}


def test_mistrals_native_layout_stays_native(cli, tmp_path, out):
    tensors, params = native(tiny.make("nvfp4", "deepseek", mtp=False, pattern=f"{tiny.EXPERTS}|{tiny.SHARED}"))
    (source := tmp_path / "in").mkdir()
    tiny.save(source / "consolidated.safetensors", tensors)
    (source / "params.json").write_text(json.dumps(params))
    (source / "tekken.json").write_text("{}")
    assert cli("check", source, "--json", status=0).json == {"findings": []}
    assert "--load-format mistral" in cli("hybrid", "--int4", source, "-o", out, status=0).out
    assert {"params.json", "tekken.json", "consolidated.safetensors.index.json"} < {path.name for path in out.iterdir()}
    result, expert = tiny.load(out), "layers.1.experts.2.w1.weight_packed"
    assert (
        tiny.same(result[expert], tensors[expert])
        and result["layers.0.attention.wo.weight"].dtype == torch.float8_e4m3fn
    )
    quantization = oracles.QuantizationConfig.model_validate(
        json.loads((out / "params.json").read_text())["quantization_config"]
    )
    bits = {"model.layers.0.self_attn.o_proj": 8, "model.layers.1.mlp.experts.0.gate_proj": 4}
    assert {name: oracles.group_for(quantization, name).weights.num_bits for name in bits} == bits
    # vLLM's class for this layout renames only output.weight, so a head with a scale would not load.
    assert oracles.group_for(quantization, "lm_head") is None
    assert tiny.same(result["output.weight"], tensors["output.weight"]) and "output.weight_scale" not in result
    assert "Mistral" in cli("add-mtp", "--target", source, "--source", source).error


def test_two_sets_side_by_side_are_no_duplicates(cli, copy, out):
    source = copy("gptq", "llama")
    tiny.save(source / "consolidated.safetensors", {"output.weight": torch.ones(2, 2)})
    (source / "params.json").write_text('{"dim": 128, "n_layers": 2}')
    assert [f["severity"] for f in cli("check", source, "--json", status=0).json["findings"]] == ["note"]
    assert "consolidated.safetensors" in cli("hybrid", "--int4", source, "-o", out, status=0).err
    assert not list(out.glob("consolidated*")) and not (out / "params.json").exists()


def test_ple_table_and_unknown_modules_are_carried_untouched(cli, tmp_path, out):
    model = tiny.make("gptq", mtp=False)
    model.config["model_type"] = "qwen4_exp"
    table = f"{tiny.LAYERS}.1.ple.ple_embedding.ngram_embedding"
    extra = {f"{table}.shard_{i}.weight": torch.randn(64, 16).to(torch.float8_e4m3fn) for i in range(2)}
    extra |= {f"{table}.weight_scale": torch.ones(1), f"{tiny.LAYERS}.1.ple.conv1d.weight": torch.randn(8, 1, 4)}
    extra[f"{tiny.LAYERS}.1.novelty.weight"] = torch.randn(128, 128)
    model.tensors |= extra
    source = model.write(tmp_path / "in")
    assert "layers.1.novelty" in cli("hybrid", "--int4", source, "-o", out, status=0).err
    result, config = tiny.load(out), oracles.config_of(out)
    assert all(tiny.same(result[name], tensor) for name, tensor in extra.items())
    quantization = oracles.QuantizationConfig.model_validate(config["quantization_config"])
    assert oracles.group_for(quantization, table) is oracles.group_for(quantization, f"{tiny.LAYERS}.1.novelty") is None
    assert config["text_config"]["ple_embedding_dtype"] == "float8_e4m3fn"
    assert len(cli("audit-sigma", source, "--json").json["tensors"]) == 3


def test_blueprints_agree_with_transformers_on_public_configs(shared):
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    from ckpt_surgeon.families.naming import locate

    paths = sorted(shared.glob("public-configs/*/config.json"))
    for path in paths:
        config = json.loads(path.read_text())
        config.pop("quantization_config", None)
        settings = config.get("text_config", config)
        settings |= {key: 12 for key in ("num_experts", "n_routed_experts") if key in settings}
        with torch.device("meta"):
            model = tiny.model_class(config).from_config(transformers.AutoConfig.for_model(**config))
        state = tiny.split_experts(revert_weight_conversion(model, model.state_dict()))
        shapes = {locate(name.removesuffix(".weight")).key[:3]: tuple(t.shape) for name, t in state.items()}
        for section, parts in expect(family_of(config), config, 0).sections.items():
            for part, shape in parts.items():
                assert shapes[(*section, part)] == shape or shape is None, (path.parent.name, section, part)
    assert paths
