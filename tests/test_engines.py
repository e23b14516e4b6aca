"""One test for each rule about an engine, and the builds that adapt to a target."""

import json
import shlex
from itertools import pairwise

import numpy as np
import oracles
import pytest
import tiny
import torch
from oracles import config_of, contents, editing
from tiny import LAYERS

import ckpt_surgeon as surgeon
from ckpt_surgeon.core.catalogue import CATALOGUE
from ckpt_surgeon.engines.rules import RULES

UP, DOWN = (f"{LAYERS}.0.mlp.experts.1.{leaf}_proj" for leaf in ("up", "down"))
SHARED_UP = f"{LAYERS}.0.mlp.shared_expert.up_proj"
# Marlin's fault needs a hidden size of more than one group.
NARROW = {"group": 64, "overrides": {"moe_intermediate_size": 64}}
WITH_HEAD = {"pattern": f"{tiny.EXPERTS}|{tiny.SIDE}|lm_head"}


@pytest.fixture
def found(cli):
    """The severity and message of what `check` finds, by code."""

    def run(folder, *flags):
        findings = cli("check", folder, *flags, "--json").json["findings"]
        codes = {rule.code for rule in RULES}
        return {f["code"]: (f["severity"], f["message"]) for f in findings if f["code"] in codes}

    return run


@pytest.fixture
def serve(cli):
    def run(folder, *flags):
        result = cli("inspect", folder, "--serve", *flags, "--json", status=0).json["serve"]
        return result | {"words": shlex.split(result["command"]), "text": " ".join(result["cautions"])}

    return run


def label(folder, name):
    return surgeon.open(folder).modules[name].label


def assert_same_values(one, other, pattern="*"):
    modules = surgeon.open(other).modules
    for module in surgeon.open(one).select(pattern):
        np.testing.assert_array_equal(module.values(), modules[module.name].values())


def test_every_rule_is_complete():
    for rule in RULES:
        assert rule.evidence and (rule.module_test or rule.model_test)
        assert not rule.code or (rule.code in CATALOGUE and bool(rule.needs) == bool(rule.fixed_in))


# Marlin


def test_check_reports_a_slice_of_one_group(found, made):
    severity, message = found(made("ct", **NARROW))["marlin-scales"]
    assert severity == "warning" and "--moe-backend triton" in message
    assert found(made("ct", **NARROW), "--tp", 1)["marlin-scales"][0] == "error"
    wide = made("auto-round", group=64)
    severity, message = found(wide, "--tp", 2)["marlin-scales"]
    assert not found(wide) and severity == "error" and "--enable-expert-parallel" in message
    assert not found(made("ct", group=-1), "--tp", 2) and not found(made("nvfp4"), "--tp", 2)


def test_in_sglang_only_the_other_dialects_have_that_fault(found, made):
    assert "marlin-scales" in found(made("gptq", **NARROW), "--engine", "sglang")
    assert "marlin-scales" not in found(made("ct", **NARROW), "--engine", "sglang")


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_default_hybrid_gets_smaller_groups_with_the_same_values(cli, found, made, out, symmetric):
    base = made("ct", symmetric=symmetric, **NARROW)
    result = cli("hybrid", "--int4", base, "-o", out, status=0)
    assert "g32" in result.err and "with the same values" in result.err and " more)" in result.err
    before, after = oracles.decompressed(base), oracles.decompressed(out)
    experts = [name for name in before if ".experts." in name]
    assert "mtp.layers.0.mlp.experts.0.up_proj.weight" in experts
    assert all(torch.equal(before[name], after[name]) for name in experts)
    assert tiny.load(out)[f"{UP}.weight_scale"].shape == (64, 4) and not found(out, "--tp", 1)
    assert "g64" in label(out, f"{LAYERS}.3.self_attn.q_proj")


@pytest.mark.parametrize("dialect", ["auto-round", "gptq", "awq", "ct"])
def test_repair_mends_it_in_the_same_dialect(cli, found, made, out, dialect):
    source = made(dialect, group=64)
    assert "Nothing to do" in cli("repair", source, "-o", out, status=0).out
    assert "marlin-scales" in cli("repair", source, "--tp", 2, "-o", out, status=0).out
    assert label(out, UP) == "INT4 g32" and not found(out, "--tp", 2)
    cli("check", out, "--values", "--tp", 2, status=0)
    assert (
        config_of(out)["quantization_config"]["quant_method"]
        == config_of(source)["quantization_config"]["quant_method"]
    )
    assert_same_values(source, out)


def test_a_graft_in_place_is_not_adapted_and_says_so(cli, copy, made, out):
    target, source = copy("ct", mtp=False, **NARROW), made("bf16", overrides=NARROW["overrides"])
    cli("add-mtp", "--target", target, "--source", source, "-o", out, status=0)
    before = contents(target)
    result = cli("add-mtp", "--target", target, "--source", source, status=0)
    assert "Marlin" in result.err and "--moe-backend triton" in result.out
    assert all(contents(target)[name] == digest for name, digest in before.items() if name.endswith(".safetensors"))
    assert (label(target, UP), label(out, UP)) == ("INT4 g64", "INT4 g32")


def test_where_no_smaller_group_exists_the_command_has_the_workaround(cli, made, out):
    base = made("ct", group=32, overrides={"moe_intermediate_size": 32})
    report = cli("hybrid", "--int4", base, "-o", out, "--json", status=0).json
    assert "--moe-backend triton" in report["serve"]["command"] and report["min_version"] == "0.27"
    assert any(note.startswith("warning") and "Marlin" in note for note in report["notes"])


def test_act_order_experts_are_left_as_they_are(cli, tmp_path, out):
    model = tiny.make("gptq", **NARROW)
    model.tensors |= {name: tensor.flip(0) for name, tensor in model.tensors.items() if name.endswith("g_idx")}
    result = cli(
        "quantize", model.write(tmp_path / "in"), "--select", "attention", "--scheme", "bf16", "-o", out, status=0
    )
    assert "warning" in result.err and "Marlin" in result.err and label(out, UP) == "INT4 g64"


def test_compressed_tensors_had_no_such_fault_before_0_23(found, made):
    assert not found(made("ct", **NARROW), "--engine", "vllm@0.22")
    assert "marlin-scales" in found(made("gptq", **NARROW), "--engine", "vllm@0.22")


# Tensor parallelism


@pytest.mark.parametrize("flags", [["--tp", "2"], ["--tp", "2", "--engine", "sglang", "--gpu", "ampere"]])
def test_the_printed_fix_works(cli, made, out, flags):
    findings = cli("check", made("ct-fp8"), *flags, "--json", status=1).json["findings"]
    (fix,) = {finding["fix"] for finding in findings if finding["severity"] == "error"}
    cli(*shlex.split(fix)[1:-1], out, status=0)
    cli("check", out, *flags, status=0)


def test_a_size_that_the_heads_forbid_is_one_finding(cli, serve, made):
    (finding,) = cli("check", made("fp8"), "--tp", 4, "--json", status=1).json["findings"]
    assert "allow TP 1, 2" in finding["fix"] and "fails or answers" in serve(made("fp8"), "--tp", 4)["text"]


def test_a_short_last_group_is_divided_at_tp_1(cli, found, tmp_path, out):
    """Experts of 192 columns in groups of 128, as AutoRound writes them."""
    model = tiny.make("auto-round", group=64, overrides={"moe_intermediate_size": 192}, pattern=tiny.EXPERTS)
    model.tensors |= {
        name: tensor[::2] for name, tensor in model.tensors.items() if name.endswith(("scales", "qzeros"))
    }
    model.config["quantization_config"]["group_size"] = 128
    source = model.write(tmp_path / "in")
    assert "192 inputs are no multiple of 128" in found(source)["tensor-parallel"][1]
    assert "--enable-expert-parallel" not in found(source, "--tp", 2)["tensor-parallel"][1]
    cli("repair", source, "-o", out, status=0)
    assert label(out, DOWN) == "INT4 g64" and not found(out, "--tp", 1)
    assert_same_values(source, out)


def test_a_fused_layer_needs_whole_blocks_at_tp_1(cli, found, made, out):
    source = made("ct-fp8", "llama", overrides={"intermediate_size": 192})
    assert "gate_proj" in found(source, "--tp", 1)["tensor-parallel"][1]
    cli("repair", source, "-o", out, status=0)
    labels = [label(out, f"model.layers.0.mlp.{leaf}_proj") for leaf in ("gate", "up", "down")]
    assert labels == ["FP8 channel", "FP8 channel", "FP8 block"]


def test_a_build_says_at_which_sizes_it_is_right(cli, made, out):
    arguments = ["hybrid", "--int4", made("auto-round"), "--fp8", made("fp8"), "-o", out, "--dry-run"]
    assert "It runs on 1 GPU. For 2 GPUs, build or repair it with --tp." in cli(*arguments, status=0).out
    assert cli(*arguments, "--tp", 2, "--json", status=0).json["tp_sizes"] == [1, 2]
    assert "num_attention_heads is 2" in (error := cli(*arguments, "--tp", 4).error) and "allow TP 1, 2." in error


def test_cut_blocks_become_rows_from_the_most_exact_weights(cli, found, made, out):
    result = cli("hybrid", "--int4", made("auto-round"), "--fp8", made("fp8"), "--tp", 2, "-o", out, status=0)
    assert "--tensor-parallel-size 2" in result.out and not found(out, "--tp", 2)
    assert "rounded from the 16-bit weights" in result.err and "rounded a second time" in result.err
    assert (label(out, SHARED_UP), label(out, DOWN)) == ("FP8 channel", "INT4 g32")
    decoded, original = oracles.decompressed(out), tiny.model()[0]
    # The base holds the shared expert in 16 bits, so it is rounded once. Twice would give 3.7%.
    assert oracles.relative_error(decoded[f"{SHARED_UP}.weight"], original[f"{SHARED_UP}.weight"]) < 0.03
    assert oracles.kl(oracles.loaded(made("bf16")), oracles.loaded(out)) < 0.02


def test_a_fine_tuned_donor_is_not_replaced_by_the_base(cli, made, tmp_path, out):
    tensors, config = tiny.model()
    tensors = {name: t * 1.2 if "shared_expert." in name else t for name, t in tensors.items()}
    donor = tiny.quantized(tensors, config, "fp8").write(tmp_path / "donor")
    cli("hybrid", "--int4", made("auto-round"), "--fp8", donor, "--tp", 2, "-o", out, status=0)
    name = f"{SHARED_UP}.weight"
    assert oracles.relative_error(oracles.decompressed(out)[name], tensors[name]) < 0.05


def test_qwens_fp8_keeps_its_experts(cli, found, serve, made, out):
    cli("repair", made("fp8"), "--tp", 2, "-o", out, status=0)
    assert (label(out, UP), label(out, SHARED_UP)) == ("FP8 block", "BF16") and not found(out, "--tp", 2)
    assert serve(out, "--tp", 2)["min_version"] == "0.29"
    assert "tensor-parallel" in found(out, "--tp", 2, "--engine", "vllm@0.28")


def test_the_target_is_the_same_in_a_command_a_recipe_and_python(cli, made, tmp_path):
    base, donor = made("auto-round", "deepseek"), made("fp8", "deepseek")
    cli("hybrid", "--int4", base, "--fp8", donor, "--tp", 2, "--engine", "sglang", "-o", tmp_path / "a", status=0)
    (recipe := tmp_path / "recipe.toml").write_text(
        'tp = 1\nengine = "sglang"\n'
        f'[sources]\nbase = "{base}"\nfp8 = "{donor}"\n[[pass]]\nname = "hybrid"\ndonor = "fp8"'
    )
    cli("run", recipe, "--tp", 2, "-o", tmp_path / "b", status=0)
    surgeon.save(surgeon.hybrid(surgeon.open(base), surgeon.open(donor)), tmp_path / "c", tp=2, engine="sglang")
    wanted = tiny.load(tmp_path / "a")
    assert wanted["lm_head.weight"].dtype == torch.bfloat16
    for name in "bc":
        tensors = tiny.load(tmp_path / name)
        assert tensors.keys() == wanted.keys() and all(tiny.same(tensors[key], wanted[key]) for key in wanted)
        assert config_of(tmp_path / name) == config_of(tmp_path / "a")


@pytest.mark.parametrize("settings", [{"tp": 0}, {"tp": "2"}, {"tp": True}, {"gpu": "h300"}, {"engine": "vllm@new"}])
def test_a_wrong_target_is_refused(made, out, settings):
    with pytest.raises(surgeon.SurgeonError):
        surgeon.save(surgeon.open(made()), out, **settings)
    assert not out.exists()


# The LM head


def test_qwen3_next_keeps_a_16_bit_head(cli, found, made, out):
    assert "The LM head stays BF16" in cli("hybrid", "--int4", made("gptq", "qwen3_next"), "-o", out, status=0).err
    assert label(out, "lm_head") == "BF16"
    assert (
        "cannot load"
        in cli("quantize", made("bf16", "qwen3_next"), "--select", "lm-head", "--scheme", "int4", "-o", out / "x").error
    )
    source = made("ct", "qwen3_next", **WITH_HEAD)
    assert found(source)["lm-head-unsupported"][0] == "error"
    cli("repair", source, "-o", out, "--force", status=0)
    assert label(out, "lm_head") == "BF16" and not found(out)


def test_flash_nexts_drafter_needs_one_too_before_0_36(found, serve, copy):
    folder, older = copy("ct", **WITH_HEAD), ("--engine", "vllm@0.35")
    with editing(folder / "config.json") as config:
        config["model_type"] = "qwen4_exp"
    assert "without MTP" in found(folder, *older)["lm-head-unsupported"][1]
    assert "The command leaves MTP off, because" in serve(folder, *older)["text"]
    assert "lm-head-unsupported" not in found(folder) and serve(folder)["min_version"] == "0.36"


def test_a_head_in_blocks_becomes_rows(cli, found, made, out):
    source = made("ct-fp8", "llama", **WITH_HEAD)
    assert "in blocks" in found(source)["lm-head-unsupported"][1]
    cli("repair", source, "-o", out, status=0)
    assert label(out, "lm_head") == "FP8 channel"


@pytest.mark.parametrize(
    ("flags", "family", "head", "version"),
    [
        ([], "moe", "FP8 channel", "0.23"),
        (["--gpu", "hopper"], "moe", "FP8 channel", "0.23"),
        (["--gpu", "ampere"], "moe", "FP8 channel", "0.31"),
        (["--gpu", "ampere", "--lm-head", "int4"], "moe", "INT4 g128", "0.23"),
        (["--gpu", "ampere", "--engine", "vllm@0.28.1"], "moe", "BF16", "0.19"),
        (["--engine", "vllm@0.19"], "moe", "BF16", "0.19"),
        ([], "nemotron", "FP8 channel", "0.30"),
        (["--engine", "sglang"], "moe", "FP8 channel", "1.0.1"),
        (["--engine", "sglang", "--lm-head", "int4"], "moe", "BF16", "1.0.1"),
        (["--engine", "sglang"], "glm", "BF16", "1.0.1"),
        (["--engine", "sglang", "--mtp", "none"], "glm", "FP8 channel", "1.0.1"),
    ],
)
def test_the_head_and_the_version_follow_the_target(cli, made, out, flags, family, head, version):
    report = cli("hybrid", "--int4", made("gptq", family), *flags, "-o", out, "--json", status=0).json
    assert (label(out, "lm_head"), report["min_version"]) == (head, version)
    assert any("0.31" in caution for caution in report["serve"]["cautions"]) == (not flags)


def test_an_int4_head_is_rounded_from_16_bits(cli, made, out):
    cli("hybrid", "--int4", made("gptq"), "--fp8", made("fp8"), "--lm-head", "int4", "-o", out, status=0)
    error = oracles.relative_error(oracles.decompressed(out)["lm_head.weight"], tiny.model()[0]["lm_head.weight"])
    assert 0.05 < error < 0.13


def test_a_release_that_is_too_old_is_refused(cli, found, made, copy, out):
    asymmetric = made("awq", symmetric=False)
    assert "0.24 or later" in cli("hybrid", "--int4", asymmetric, "--engine", "vllm@0.20", "-o", out).error
    assert found(made(), "--engine", "vllm@0.15")["engine-version"][0] == "warning"
    with editing((text_only := copy("bf16", "dense")) / "config.json") as config:
        config.update(config.pop("text_config"))
    assert "0.27" in found(text_only, "--engine", "vllm@0.26")["engine-version"][1] and not found(text_only)


# Mistral's native layout


def native_dense(folder, dialect="bf16", **options):
    model, tensors = tiny.make(dialect, "llama", **options), {}
    spellings = {
        "model.": "",
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
    }
    spellings |= {"post_attention_layernorm": "ffn_norm"} | {f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"}
    spellings |= {f"mlp.{x}_proj": f"feed_forward.w{n}" for n, x in enumerate(("gate", "down", "up"), 1)}
    for name, tensor in model.tensors.items():
        for old, new in spellings.items():
            name = name.replace(old, new)
        tensors[name] = tensor
    folder.mkdir()
    tiny.save(folder / "consolidated.safetensors", tensors)
    params = {"dim": 128, "n_layers": 2, "n_heads": 2, "n_kv_heads": 2, "head_dim": 64, "hidden_dim": 256}
    params |= {"vocab_size": 256} | {key: value for key, value in model.config.items() if key == "quantization_config"}
    (folder / "params.json").write_text(json.dumps(params))
    return folder


@pytest.mark.parametrize(("scheme", "wq"), [("int4", "BF16"), ("fp8-channel", "BF16"), ("fp8-block", "FP8 block")])
def test_native_wq_and_wk_stay_in_16_bits_where_vllm_would_reorder_them(cli, tmp_path, out, scheme, wq):
    source = native_dense(tmp_path / "in")
    result = cli("quantize", source, "--select", "attention", "--scheme", scheme, "-o", out, status=0)
    assert {label(out, f"layers.1.attention.w{x}") for x in "qkv"} == {wq}
    assert label(out, "layers.1.attention.wo") != "BF16" and ("RoPE" in result.err) == (wq == "BF16")
    if wq == "BF16":
        assert_same_values(source, out, "attention.w[qkv]")


def test_check_reports_anybodys_packed_wq(cli, found, tmp_path, out):
    source = native_dense(tmp_path / "in", "ct")
    assert "attention.wk" in found(source)["rope-rows"][1]
    cli("repair", source, "-o", out, status=0)
    assert not found(out)


# SGLang


@pytest.mark.parametrize("family", ["moe", "deepseek", "llama"])
def test_the_config_for_sglang_means_the_same_to_the_others(cli, found, made, tmp_path, family):
    usual, both = tmp_path / "usual", tmp_path / "both"
    arguments = ["hybrid", "--int4", made("gptq", family), "--fp8", made("fp8", family), "--lm-head", "keep"]
    cli(*arguments, "-o", usual, status=0)
    assert "sglang serve --model-path" in cli(*arguments, "--engine", "sglang", "-o", both, status=0).out
    assert found(usual, "--engine", "sglang")["sglang-config"][0] == "error"
    cli("check", both, "--engine", "sglang", status=0)
    cli("check", both, status=0)
    groups = config_of(both)["quantization_config"]["config_groups"].values()
    (by_class,) = [group for group in groups if "Linear" in group["targets"]]
    assert by_class["weights"]["block_structure"] == [128, 128]
    fused = "self_attn.fused_qkv_a_proj_with_mqa" if family == "deepseek" else "self_attn.qkv_proj"
    assert any(oracles.match_name(f"model.layers.1.{fused}", target) for target in by_class["targets"])
    assert oracles.kl(oracles.loaded(usual), oracles.loaded(both)) == 0


def test_the_names_for_sglang_survive_later_changes(cli, made, tmp_path, out):
    base, donor = made("ct", **NARROW), made("fp8", overrides=NARROW["overrides"])
    flags = ["--shared-experts", "keep", "--mtp", "none", "--engine", "sglang"]
    cli("hybrid", "--int4", base, "--fp8", donor, *flags, "-o", tmp_path / "first", status=0)
    cli("quantize", tmp_path / "first", "--select", "lm-head", "--scheme", "bf16", "-o", out, status=0)
    cli("add-mtp", "--target", out, "--source", made("bf16", overrides=NARROW["overrides"]), status=0)
    assert label(out, UP) == "INT4 g32"
    cli("check", out, "--engine", "sglang", status=0)


def test_sglangs_other_quirks(cli, serve, made, out):
    arguments = [
        "hybrid",
        "--int4",
        made("gptq", "qwen3_next"),
        "--fp8",
        made("fp8", "qwen3_next"),
        "--engine",
        "sglang",
    ]
    cli(*arguments, "--gpu", "ampere", "-o", out, status=0)
    assert not any("block" in module.label for module in surgeon.open(out).modules.values())
    words = serve(out, "--engine", "sglang")["words"]
    # The base's INT4 attention in the head is not the trunk's FP8.
    assert "--disable-shared-experts-fusion" in words and "NEXTN" not in words
    assert "NEXTN" in serve(made("fp8"), "--engine", "sglang")["words"]


# The serve command


@pytest.mark.parametrize("size", [8, 16])
def test_a_group_size_without_a_kernel_is_warned_of(cli, found, made, out, size):
    arguments = ["quantize", made("bf16", "dense"), "--select", "down_proj", "--scheme", "int4", "--group-size", size]
    assert "no standard kernel" in cli(*arguments, "-o", out, status=0).err
    assert found(out)["group-size"][0] == "warning"
    assert "Nothing to do" in cli("repair", out, "-o", out.with_name("mended"), status=0).out


def test_missing_tokenizer_and_processor_are_warned_of(cli, serve, copy, out):
    folder = copy("gptq")
    for name in ("tokenizer.json", "preprocessor_config.json"):
        (folder / name).unlink(missing_ok=True)
    result = cli("hybrid", "--int4", folder, "-o", out, status=0)
    assert "warning: There is no tokenizer" in result.err and "no processor config" in result.err
    assert "--language-model-only" in result.out and "no tokenizer" in serve(out)["text"]
    for name in ("tokenizer.json", "preprocessor_config.json"):
        (folder / name).write_text("{}")
    assert "There is" not in serve(folder)["text"] and "--language-model-only" not in serve(folder)["words"]


@pytest.mark.parametrize(
    ("family", "template", "reasoning", "tools"),
    [
        ("moe", "<think> <tool_call><function=f><parameter=p>", "qwen3", "qwen3_coder"),
        ("qwen3_moe", "<tool_call> enable_thinking <think>", "qwen3", "hermes"),
        ("qwen3_next", "<tool_call> content.split('<think>')", None, "hermes"),
        ("glm", "<think> <tool_call>{function-name}\n<arg_key>", "glm45", "glm45"),
        ("llama", "{{ messages }}", None, None),
    ],
)
def test_parsers_follow_the_family_and_its_template(serve, copy, family, template, reasoning, tools):
    with editing((folder := copy("bf16", family)) / "tokenizer_config.json") as settings:
        settings["chat_template"] = template
    words = serve(folder)["words"]
    flags = dict(pairwise(words))
    assert (flags.get("--reasoning-parser"), flags.get("--tool-call-parser")) == (reasoning, tools)
    assert ("--enable-auto-tool-choice" in words) == bool(tools) and "--default-chat-template-kwargs" not in words


def test_parsers_follow_a_template_for_tools_that_has_a_file_of_its_own(serve, copy):
    ((folder := copy("bf16", "llama")) / "chat_template.jinja").write_text("{{ messages }}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("<tool_call>")
    assert dict(pairwise(serve(folder)["words"])).get("--tool-call-parser") == "hermes"


def test_a_qwen_template_without_thinking_turns_it_off_in_the_parser(serve, copy):
    ((folder := copy()) / "chat_template.jinja").write_text("{{ messages }}")
    assert '{"enable_thinking": false}' in serve(folder)["words"]


def test_only_the_cautions_that_apply(serve, made):
    signed, blocks = made("auto-round"), made("fp8")
    assert "MARLIN_INPUT" in serve(signed, "--engine", "vllm@0.31")["text"]
    assert "MARLIN_INPUT" not in serve(signed)["text"] + serve(blocks, "--engine", "vllm@0.31")["text"]
    assert "On Hopper, DeepGEMM" in serve(blocks)["text"] and "DeepGEMM" in serve(blocks, "--gpu", "hopper")["text"]
    assert all("DeepGEMM" not in serve(blocks, "--gpu", gpu)["text"] for gpu in ("ada", "spark"))
    assert "DeepGEMM" in serve(blocks, "--gpu", "spark", "--engine", "vllm@0.28")["text"]
    assert "DeepGEMM" in serve(made("fp8", "glm"), "--gpu", "spark")["text"]
    assert "0% acceptance" in serve(made("auto-round", pattern=f"{tiny.EXPERTS}|mtp.fc"))["text"]


def test_the_command_has_the_variable_that_its_caution_names(serve, made):
    assert serve(made("fp8"), "--gpu", "hopper")["words"][:3] == ["VLLM_USE_DEEP_GEMM=0", "vllm", "serve"]
    assert serve(made("fp8"), "--gpu", "ada")["words"][0] == serve(made(), "--gpu", "hopper")["words"][0] == "vllm"


def test_integer_experts_need_groups_on_hopper_alone(cli, found, made, out):
    by_rows = made("ct", group=-1)
    assert not found(by_rows, "--gpu", "spark") and not found(by_rows, "--gpu", "hopper", "--engine", "vllm@0.31")
    severity, message = found(by_rows, "--gpu", "hopper")["scheme-unsupported"]
    assert severity == "error" and "--moe-backend marlin" in message
    cli("repair", by_rows, "--gpu", "hopper", "-o", out, status=0)
    assert not found(out, "--gpu", "hopper")
    assert_same_values(by_rows, out, "routed-experts")


@pytest.mark.parametrize(("pattern", "version"), [(r"self_attn\.._proj", "0.25"), (tiny.EXPERTS, "0.29")])
def test_other_widths_need_a_later_release(serve, made, pattern, version):
    assert serve(made("ct", bits=2, pattern=pattern))["min_version"] == version


def rotated(folder, location):
    with editing(folder / "config.json") as config:
        applied = [{"targets": ["Linear"], "location": place} for place in (location, "weight_input")]
        config["quantization_config"]["transform_config"] = {"config_groups": {"v": {"apply": applied}}}
    return folder


def test_decoding_is_refused_where_activations_are_rotated(cli, copy, out):
    folder, decoding = copy("ct"), ("--select", "*", "--scheme", "bf16", "-o", out)
    assert "rotates its activations" in cli("quantize", rotated(folder, "input"), *decoding).error
    cli("quantize", rotated(folder, "weight_output"), *decoding, status=0)


def test_the_card_says_what_transformers_gets_wrong(cli, made, out):
    cli("quantize", made(), "--select", "routed-experts", "--scheme", "nvfp4", "-o", out, status=0)
    assert "transformers cannot load NVFP4 experts" in (out / "README.md").read_text()


def test_a_default_hybrid_is_right_at_each_size_at_which_it_starts(cli, found, made, tmp_path, out):
    source, kept = (
        made("ct", pattern=tiny.EXPERTS, group=64),
        ("--attention", "keep", "--shared-experts", "keep"),
    )
    cli("quantize", source, "--select", "lm-head", "--scheme", "fp8-channel", "-o", tmp_path / "chosen", status=0)
    card = (tmp_path / "chosen" / "README.md").read_text()
    assert "On 2 GPUs, vLLM starts, and answers wrongly without `--moe-backend triton`" in card
    cli("hybrid", "--int4", source, *kept, "-o", out, status=0)
    assert not found(out, "--tp", 2) and "On 2 GPUs" not in (out / "README.md").read_text()
    assert_same_values(source, out, "routed-experts")
    cli("hybrid", "--int4", source, *kept, "--tp", 1, "-o", tmp_path / "one", status=0)
    assert (label(out, UP), label(tmp_path / "one", UP)) == ("INT4 g32", "INT4 g64")


def test_the_plan_lists_what_changes_and_with_verbose_the_rest(cli, made, out):
    arguments = ["quantize", made(), "--select", "attention", "--scheme", "fp8-channel", "-o", out, "--dry-run"]
    heading, changed = cli(*arguments, status=0).out.partition("\n\n")[0].splitlines()
    roles = cli(*arguments, "--json").json["roles"]
    assert heading.startswith("Role") and changed.startswith("attention")
    assert cli(*arguments, "--verbose").out.count("unchanged") == len(roles) - 1


def test_the_ngram_table_takes_gpu_memory_only_on_a_spark(cli, released):
    folder = released("plain", "flash_next")
    table = sum(module.nbytes for module in surgeon.open(folder).modules.values() if module.holds_ngram_rows)
    spark, hopper = (
        cli("inspect", folder, "--context", 64, "--gpu", gpu, "--json").json["memory"] for gpu in ("spark", "hopper")
    )
    assert spark["weights"] - hopper["weights"] == table > 0
    assert spark["total"] - hopper["total"] == table + spark["allowance"] - hopper["allowance"]
