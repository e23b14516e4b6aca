"""The faults of fine-tunes and conversions: tokenizer, template, class name, norms and scales."""

import json
import re
import shutil
import subprocess
import sys

import chat
import oracles
import pytest
import tiny
import torch
import transformers
from oracles import config_of, editing
from tiny import LAYERS

import ckpt_surgeon as surgeon
from ckpt_surgeon import limits

OFFSET_NORM = re.compile(r"(layernorm|[qk]_norm|(model|mtp)\.norm|pre_fc_norm_\w+)\.weight")


@pytest.fixture
def write(tmp_path):
    return lambda model, name="model": chat.equipped(model.write(tmp_path / name))


@pytest.fixture
def faults(cli):
    def run(folder, *flags):
        findings = cli("check", folder, "--json", *flags).json["findings"]
        return [finding for finding in findings if finding["severity"] != "note"]

    return run


@pytest.fixture
def only_fault(faults):
    def run(folder, code, severity, *flags):
        found = faults(folder, *flags)
        assert [(finding["code"], finding["severity"]) for finding in found] == [(code, severity)], found
        return found[0]

    return run


@pytest.fixture
def mend(cli, faults, out):
    def run(folder, *flags):
        cli("repair", folder, "-o", out, *flags, status=0)
        assert faults(out, "--values") == []
        return out

    return run


def changed(model, pattern, function):
    model.tensors = {n: function(t) if re.search(pattern, n) else t for n, t in model.tensors.items()}
    return model


def assert_close(folder, wanted, atol):
    found = tiny.load(folder)
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        torch.testing.assert_close(found[name].float(), tensor.float(), rtol=0, atol=atol, msg=name)


# Names and classes


@pytest.mark.parametrize("wrapper", ["_orig_module", "_fsdp_wrapped_module._checkpoint_wrapped_module"])
def test_a_wrapper_inside_the_names_is_one_finding(write, only_fault, mend, wrapper):
    model = tiny.make("bf16", "deepseek")
    sound = model.tensors
    model.tensors = {re.sub(r"(layers\.\d+)\.", rf"\1.{wrapper}.", name): t for name, t in sound.items()}
    assert wrapper in only_fault(folder := write(model), "surplus-prefix", "error")["message"]
    assert_close(mend(folder), sound, atol=0)


@pytest.mark.parametrize(
    ("family", "stale"),
    [
        ("moe", "Qwen3_5ForConditionalGeneration"),
        ("gemma4", "Gemma4ForConditionalGeneration"),
        ("llama", "LlavaForConditionalGeneration"),
        ("dense", "Qwen3VLForConditionalGeneration"),
        ("qwen2", "FSDPQwen2ForCausalLM"),
        ("qwen3_moe", "Qwen3ForCausalLM"),
    ],
)
def test_a_stale_class_name(write, only_fault, mend, family, stale):
    model = tiny.make("bf16", family)
    right, model.config["architectures"] = model.config["architectures"], [stale]
    only_fault(folder := write(model), "architecture-stale", "error")
    assert config_of(mend(folder))["architectures"] == right


@pytest.mark.parametrize("name", ["MistralForCausalLM", "LlamaForSequenceClassification", "MyOwnForCausalLM"])
def test_other_classes_that_fit_are_no_fault(write, faults, name):
    model = tiny.make("bf16", "llama")
    model.config["architectures"] = [name]
    assert faults(write(model)) == []


# Tokenizer, template and processor


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_a_lost_stop_token(write, only_fault, mend, has_generation_config):
    folder = write(tiny.make("bf16", "llama", overrides={"eos_token_id": chat.END_ID}))
    with editing(folder / "tokenizer_config.json") as settings:
        settings["eos_token"] = {"__type": "AddedToken", "content": chat.END}
    with editing(folder / "generation_config.json") as generation:
        generation["eos_token_id"] = chat.END_ID
    if not has_generation_config:
        (folder / "generation_config.json").unlink()
    assert only_fault(folder, "stop-token-lost", "warning")["subjects"] == [chat.END_OF_TURN]
    stops = transformers.GenerationConfig.from_pretrained(mend(folder)).eos_token_id
    assert stops == [chat.END_OF_TURN_ID, chat.END_ID]


def test_a_turn_may_end_in_several_special_tokens(write, cli):
    folder = write(tiny.make("bf16", "llama"))
    (folder / "chat_template.jinja").write_text(chat.TEMPLATE.replace(chat.END_OF_TURN, chat.START + chat.END_OF_TURN))
    assert cli("check", folder, "--json").json["findings"] == []


def test_a_base_model_may_state_an_empty_template(write, faults):
    folder = write(tiny.make("bf16", "llama"))
    (folder / "chat_template.jinja").unlink()
    with editing(folder / "tokenizer_config.json") as settings:
        settings["chat_template"] = ""
    assert faults(folder) == []


@pytest.mark.parametrize("switch", ["truncation", "padding"])
def test_a_tokenizer_that_truncates_or_pads(write, only_fault, mend, switch):
    folder, backend = write(tiny.make("bf16", "llama")), chat.tokenizer().backend_tokenizer
    backend.enable_truncation(8) if switch == "truncation" else backend.enable_padding(length=64)
    backend.save(str(folder / "tokenizer.json"))
    assert switch in only_fault(folder, "tokenizer-truncates", "warning")["message"]
    assert len(chat.Tokenizer.from_file(str(mend(folder) / "tokenizer.json")).encode("a" * 20)) == 20


@pytest.mark.parametrize("file", ["tokenizer.json", "added_tokens.json"])
@pytest.mark.parametrize(("added", "severity"), [(13, None), (14, "warning"), (16, "error")])
def test_tokens_past_the_embedding(write, faults, file, added, severity):
    folder, tokenizer = write(tiny.make("bf16", "llama")), chat.tokenizer()
    tokenizer.add_tokens([f"<new {number}>" for number in range(added)])
    if file == "tokenizer.json":
        tokenizer.save_pretrained(folder)
    else:
        (folder / file).write_text(json.dumps(tokenizer.get_added_vocab()))
    found = [(finding["code"], finding["severity"], finding["count"]) for finding in faults(folder)]
    assert found == ([("tokens-past-embedding", severity, added - 13)] if severity else [])


def test_an_unknown_family_may_have_spare_tokens_past_the_embedding(write, only_fault):
    folder = write(tiny.make("bf16", "llama"))
    with editing(folder / "config.json") as config:
        config |= {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"]}
    (folder / "added_tokens.json").write_text(json.dumps({"<spare 0>": 256, "<spare 1>": 257}))
    only_fault(folder, "tokens-past-embedding", "warning")
    (folder / "chat_template.jinja").write_text("<spare 1>" + chat.TEMPLATE)
    only_fault(folder, "tokens-past-embedding", "error")


@pytest.mark.parametrize("pattern", ["tokenizer*", "preprocessor*"])
def test_an_absent_tokenizer_or_processor_alone_leaves_repair_nothing_to_do(write, cli, out, pattern):
    folder = write(tiny.make("bf16", "dense"))
    for path in folder.glob(pattern):
        path.unlink()
    result = cli("repair", folder, "-o", out, status=0)
    assert "Nothing to do" in result.out and "--from ORIGINAL" in result.err and not out.exists()


def test_an_absent_processor_or_tokenizer(write, only_fault, faults):
    folder = write(tiny.make("bf16", "dense"))
    (folder / "preprocessor_config.json").rename(folder / "video_preprocessor_config.json")
    only_fault(folder, "processor-absent", "warning")
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": chat.PROCESSOR}))
    assert faults(folder) == []
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
        only_fault(folder, "tokenizer-absent", "warning")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "ByT5Tokenizer"}))
    assert faults(folder) == []


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("chat_template.jinja", "{{ messages | no_such_filter }}"),
        ("additional_chat_templates/tool_use.jinja", "{% if tools %}"),
        ("tokenizer_config.json", "{{ messages[0] }"),
        ("chat_template.json", "{% endfor %}"),
    ],
)
def test_a_broken_template_wherever_it_is(write, only_fault, cli, out, file, text):
    folder = write(tiny.make("bf16", "llama"))
    (folder / "chat_template.jinja").unlink()
    (folder / file).parent.mkdir(exist_ok=True)
    stored = json.dumps({"chat_template": [{"name": "default", "template": text}]})
    (folder / file).write_text(stored if file.endswith(".json") else text)
    assert only_fault(folder, "template-broken", "error")["subjects"] == [file]
    assert "--from" in cli("repair", folder, "-o", out, status=1).out


def test_a_working_copy_of_the_template_mends_the_broken_one(write, mend):
    folder = write(tiny.make("bf16", "llama"))
    wanted = chat.rendered(folder)
    (folder / "chat_template.jinja").write_text("{% for")
    with editing(folder / "tokenizer_config.json") as settings:
        settings["chat_template"] = chat.TEMPLATE
    assert chat.rendered(mend(folder)) == wanted


def test_transformers_own_tags_and_functions_are_known(write, faults, cli):
    folder = write(tiny.make("bf16", "llama"))
    (folder / "chat_template.jinja").write_text(
        "{{ strftime_now('%Y') }}{% for m in messages %}{% if m.role == 'x' %}{% continue %}{% endif %}"
        "{% generation %}{{ m.role | tojson(ensure_ascii=False) }}{{ m.content }}{{ eos_token }}{% endgeneration %}"
        "{% endfor %}"
    )
    assert chat.rendered(folder) and cli("check", folder, "--json").json["findings"] == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "longer than the limit"),
    ],
)
def test_a_template_stays_in_the_sandbox_and_within_its_time(write, cli, monkeypatch, text, words):
    if "range" in text:
        monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.3)
    folder = write(tiny.make("bf16", "llama"))
    (folder / "chat_template.jinja").write_text(text)
    (finding,) = cli("check", folder, "--json", status=0).json["findings"]
    assert finding["code"] == "checks-skipped" and words in finding["message"]


# Quantization


def test_a_quantized_router_is_decoded(write, only_fault, mend):
    model = tiny.make("fp8", pattern=rf"{tiny.EXPERTS}|mlp\.gate$")
    only_fault(folder := write(model), "router-quantized", "error")
    name = f"{LAYERS}.0.mlp.gate.weight"
    assert tiny.same(tiny.load(mend(folder))[name], model.values[name].bfloat16())


def test_a_hybrid_has_16_bit_routers(write, cli, out):
    model = tiny.make("ct", pattern=rf"{tiny.EXPERTS}|mlp\.gate$")
    cli("hybrid", "--int4", write(model), "-o", out, status=0)
    assert {module.label for module in surgeon.open(out).select("router")} == {"BF16"}


@pytest.mark.parametrize(
    ("size", "strategy", "is_fault"),
    [(1, "tensor", False), (2, "tensor", True), (2, "attn_head", False), (128, "attn_head", True)],
)
def test_the_scales_of_the_kv_cache(write, faults, size, strategy, is_fault):
    model = tiny.make("ct-fp8", "llama")
    model.tensors |= {f"model.layers.{n}.self_attn.{part}_scale": torch.ones(size) for n in (0, 1) for part in "kv"}
    model.config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": strategy}
    assert [finding["code"] for finding in faults(write(model))] == (["kv-scale-shape"] if is_fault else [])


@pytest.mark.parametrize("dialect", ["nvfp4", "modelopt"])
def test_global_scales_that_fused_modules_do_not_share(write, only_fault, mend, dialect):
    model = tiny.make(dialect, "llama")
    parts, decoded = tiny.nvfp4_parts(model.values["model.layers.0.mlp.up_proj.weight"] * 3, dialect == "modelopt")
    model.tensors |= {f"model.layers.0.mlp.up_proj.{part}": tensor for part, tensor in parts.items()}
    assert only_fault(folder := write(model), "global-scales-unshared", "warning", "--values")["count"] == 2
    modules = surgeon.open(mend(folder, "--values")).modules
    assert torch.allclose(torch.from_numpy(modules["model.layers.0.mlp.up_proj"].values()), decoded)
    gate = torch.from_numpy(modules["model.layers.0.mlp.gate_proj"].values())
    assert oracles.relative_error(gate, model.values["model.layers.0.mlp.gate_proj.weight"]) < 0.04


@pytest.mark.parametrize(
    ("dialect", "pattern"),
    [("nvfp4", "o_proj.weight_global"), ("modelopt", "weight_scale_2"), ("modelopt", "input_scale")],
)
def test_inverted_global_scales(write, only_fault, mend, dialect, pattern):
    folder = write(changed(tiny.make(dialect, "llama"), pattern, lambda scale: 1 / scale))
    only_fault(folder, "global-scale-inverted", "error", "--values")
    assert_close(mend(folder, "--values"), tiny.make(dialect, "llama").tensors, atol=0.01)


@pytest.mark.parametrize(("dialect", "block"), [("fp8", (128, 128)), ("ct-fp8", (1, 0))])
def test_fp8_that_was_cast_without_its_scales(write, only_fault, cli, mend, out, dialect, block):
    model, name = tiny.make(dialect, "llama", block=block), "model.layers.1.self_attn.k_proj"
    model.tensors[f"{name}.weight"] = model.values[f"{name}.weight"].to(torch.float8_e4m3fn)
    assert only_fault(folder := write(model), "fp8-unscaled", "error", "--values")["subjects"] == [name]
    cli("repair", folder, "--values", "-o", out, status=1)
    mended = surgeon.open(mend(folder, "--from", write(tiny.make("bf16", "llama"), "original"))).modules[name]
    assert mended.label.startswith("FP8")
    assert oracles.relative_error(torch.from_numpy(mended.values()), model.values[f"{name}.weight"]) < 0.05


def test_fp8_under_a_scale_of_one_is_sound(write, faults):
    model, name = tiny.make("fp8", "llama"), "model.layers.1.self_attn.o_proj"
    model.tensors[f"{name}.weight"] = model.values[f"{name}.weight"].to(torch.float8_e4m3fn)
    assert faults(write(changed(model, f"{name}.weight_scale", torch.ones_like)), "--values") == []


@pytest.mark.parametrize(
    ("dialect", "name", "value"),
    [
        ("bf16", "mlp.experts.down_proj", -3e6),
        ("bf16", "input_layernorm.weight", 1e20),
        ("fp8", "linear_attn.in_proj_z.weight_scale_inv", 1e9),
        ("gptq", "linear_attn.out_proj.scales", 60_000),
        ("nvfp4", "linear_attn.out_proj.weight_global_scale", 1e-25),
    ],
)
def test_a_huge_weight_or_scale(write, only_fault, mend, dialect, name, value):
    model, name = tiny.make(dialect), f"{LAYERS}.1.{name}"
    model.tensors[name] = model.tensors[name].contiguous().clone()
    model.tensors[name].view(-1)[-1] = value
    assert name.startswith(*only_fault(folder := write(model), "weight-huge", "error", "--values")["subjects"])
    assert_close(mend(folder, "--from", write(tiny.make(dialect), "original")), tiny.make(dialect).tensors, atol=0)


# Norms and the tied head


def shifted(model, scope, amount=1):
    return changed(model, rf"^(?={scope}).*{OFFSET_NORM.pattern}", lambda weight: weight + amount)


@pytest.mark.parametrize(
    ("family", "scope", "code", "severity"),
    [
        ("qwen3_next", "model", "norms-shifted", "error"),
        ("dense", r"model.*layernorm", "norms-shifted", "error"),
        ("moe", "mtp", "mtp-norms-shifted", "warning"),
        ("moe", r"mtp\.(layers|norm)", "mtp-norms-shifted", "warning"),
        ("moe", r"mtp\.(pre_fc|norm)", "mtp-norms-shifted", "warning"),
    ],
)
def test_norms_that_hold_one_more(write, only_fault, mend, family, scope, code, severity):
    only_fault(folder := write(shifted(tiny.make("bf16", family), scope)), code, severity, "--values")
    assert_close(mend(folder, "--values"), tiny.make("bf16", family).tensors, atol=0.004)


@pytest.mark.parametrize("means", [(-0.44, -0.17, 0.04, 0.21, 0.76, 1.27), (-0.73, -0.51, -0.1, 0.87, 0.77, 1.93)])
@pytest.mark.parametrize("amount", [1, -1])
def test_norms_as_large_as_those_of_full_size_heads(write, faults, only_fault, mend, means, amount):
    model = changed(tiny.make("bf16", "dense"), r"language_model\.norm", lambda weight: weight + means[-1] - 0.3)
    for kind, mean in zip(("embedding", "hidden", "input", "post", "[qk]_norm", "norm"), means, strict=True):
        changed(model, rf"^mtp(\.pre_fc_norm_|.*\.(?!\w*_norm_)){kind}\w*\.weight", lambda w, mean=mean: w + mean)
    sound = model.tensors
    assert faults(write(model, "sound"), "--values") == []
    only_fault(folder := write(shifted(model, "mtp", amount)), "mtp-norms-shifted", "warning", "--values")
    assert_close(mend(folder, "--values"), sound, atol=0.008)


def test_norms_that_awq_has_rescaled_are_not_shifted(write, faults, only_fault):
    smoothed = changed(tiny.make("fp8", "dense"), r"^model.*layernorm", lambda weight: (1 + weight) * 2.1 - 1)
    assert faults(write(smoothed, "smoothed"), "--values") == []
    only_fault(write(shifted(tiny.make("fp8", "dense"), "model")), "norms-shifted", "error", "--values")


@pytest.mark.parametrize(("amount", "held"), [(1, "1 + w"), (-1, "w - 1")])
@pytest.mark.parametrize("command", ["add-mtp", "hybrid"])
def test_a_grafted_head_gets_the_familys_convention(write, made, cli, out, command, amount, held):
    source, target = write(shifted(tiny.make("fp8"), "mtp", amount)), made("auto-round", mtp=False)
    flags = ("--target", target, "--source", source) if command == "add-mtp" else ("--int4", target, "--fp8", source)
    assert held in cli(command, *flags, "-o", out, status=0).err
    built = tiny.load(out)
    for name, tensor in tiny.make().tensors.items():
        if name.startswith("mtp.") and "norm" in name:
            torch.testing.assert_close(built[name], tensor, rtol=0, atol=0.004)


def test_a_tied_head_that_is_not_the_embedding(write, faults, only_fault, mend):
    model = tiny.make("bf16", "llama")
    model.config["tie_word_embeddings"] = True
    only_fault(folder := write(model), "tied-head-differs", "error", "--values")
    assert tiny.same(oracles.loaded(mend(folder, "--values")).lm_head.weight, model.tensors["lm_head.weight"])
    model.tensors["lm_head.weight"] = model.tensors["model.embed_tokens.weight"].half()
    assert faults(write(model, "copy"), "--values") == []


# Checkpoints that only look odd


def test_an_mlx_conversion_is_named_and_counted(write, cli, made, out):
    model = tiny.make("bf16", "dense", mtp=False)
    parameters = sum(tensor.numel() for tensor in model.tensors.values())
    model.config["quantization"] = {"group_size": 32, "bits": 4, "lm_head": {"group_size": 64, "bits": 8}}
    for name in [name for name in model.tensors if name.endswith(("_proj.weight", "lm_head.weight"))]:
        (rows, columns), module = model.tensors[name].shape, name.removesuffix(".weight")
        bits, group = (8, 64) if module == "lm_head" else (4, 32)
        model.tensors[name] = torch.ones(rows, columns * bits // 32, dtype=torch.uint32)
        model.tensors |= {f"{module}.{part}": torch.ones(rows, columns // group) for part in ("scales", "biases")}
    folder = write(shifted(changed(model, "conv1d", lambda weight: weight.transpose(1, 2)), "model"))
    (finding,) = cli("check", folder, "--values", "--json", status=0).json["findings"]
    overview = cli("inspect", folder, "--json").json
    assert "MLX" in finding["message"] and overview["dialect"] == "mlx" and overview["parameters"] == parameters
    assert {"MLX 4-bit g32", "MLX 8-bit g64"} <= {row["scheme"] for row in overview["roles"]}
    assert "MLX" in cli("add-mtp", "--target", folder, "--source", made("bf16", "dense"), "-o", out).error


def test_mxfp4_experts_are_named_and_counted(write, cli):
    stack = "model.layers.0.mlp.experts.down_proj"
    tensors = {f"{stack}_blocks": torch.ones(2, 8, 3, 16).byte(), f"{stack}_scales": torch.ones(2, 8, 3).byte()}
    folder = write(
        tiny.Model(
            tensors | {f"{stack}_bias": torch.ones(2, 8), "a.weight": torch.ones(5)},
            {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
        )
    )
    overview = cli("inspect", folder, "--json").json
    assert overview["parameters"] == 2 * 8 * 96 + 2 * 8 + 5 and overview["roles"][0]["scheme"] == "MXFP4"
    cli("check", folder, "--values", status=0)


@pytest.mark.parametrize("config", [{"architectures": ["DFlashDraftModel"]}, {}])
def test_a_draft_model_may_lack_what_it_borrows(tmp_path, cli, config):
    model = tiny.make("bf16", "llama")
    tensors = {name.removeprefix("model."): t for name, t in model.tensors.items() if "layers" in name}
    folder = tiny.Model(tensors | {"fc.weight": torch.ones(128, 256)}, model.config | config).write(tmp_path / "draft")
    (finding,) = cli("check", folder, "--values", "--json", status=0).json["findings"]
    assert finding["code"] == "other-format" and "draft" in finding["message"]


@pytest.mark.slow
def test_a_declaration_under_text_config_leaves_the_tower_alone(write, faults):
    model = tiny.make("ct", "dense")
    quantization = model.config["text_config"]["quantization_config"] = model.config.pop("quantization_config")
    quantization["ignore"] = [name for name in quantization["ignore"] if "visual" not in name]
    assert faults(write(model)) == []


@pytest.mark.slow
def test_the_shared_cases(shared, cli, faults, tmp_path):
    tool = shared / "tools/break_serving.py"
    subprocess.run([sys.executable, "-B", tool, shared / "fixtures", tmp_path / "cases"], check=True)
    for name, case in chat.read(tmp_path / "cases", "cases.json").items():
        folder, out = tmp_path / "cases" / case["path"], tmp_path / "out"
        flags = ["--values"] if case["shows_in"] == "values" else []
        inherited = [finding["code"] for finding in faults(shared / "fixtures" / case["source"])]
        found = [finding for finding in faults(folder, *flags) if finding["code"] not in inherited]
        if case["severity"] == "clean":
            assert found == [], name
            assert case["parameters"] in (None, cli("inspect", folder, "--json").json["parameters"])
            continue
        assert len({finding["code"] for finding in found}) == 1, (name, found)
        assert found[0]["severity"] == case["severity"], name
        assert any(word in found[0]["message"] for word in case["names"]), name
        if case["repairable"] is not True:
            cli("repair", folder, *flags, "-o", out, status=0 if case["kind"] == "processor-absent" else 1)
            assert not out.exists()
        if case["repairable"]:
            origin = ["--from", shared / "fixtures" / case["base"]] if case["base"] else []
            cli("repair", folder, *flags, *origin, "-o", out, status=0)
            assert [finding for finding in faults(out, "--values") if finding["code"] not in inherited] == [], name
            if name != "adapter_only":
                wanted = (
                    tmp_path / "cases" / case["original"] if case["original"] else shared / "fixtures" / case["source"]
                )
                assert_same_weights(out, wanted, case["tolerance"] or 0)
            shutil.rmtree(out)


def assert_same_weights(folder, wanted_folder, tolerance):
    found, wanted = surgeon.open(folder).modules, surgeon.open(wanted_folder).modules
    assert found.keys() == wanted.keys()
    for name, module in wanted.items():
        ours, theirs = torch.from_numpy(found[name].values()), torch.from_numpy(module.values())
        assert (
            (ours - theirs).abs().max() <= 0.008
            if "norm" in name
            else (ours - theirs).norm() <= tolerance * theirs.norm()
        ), name
