"""Rearranged and pruned experts, and the losses that only the original shows. Training must never be lost."""

import json
import re
import shutil
from copy import deepcopy

import chat
import oracles
import peft
import pytest
import tiny
import torch
from oracles import config_of, editing
from tiny import LAYERS

import ckpt_surgeon as surgeon

STACK = re.compile(r"model\..*\.experts\.(gate_up|down)_proj")


def trained(model):
    """Its matrices have moved off the original's by a third of their size."""
    generator = torch.Generator().manual_seed(1)

    def moved(tensor):
        return (tensor + 0.01 * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)

    tensors = {name: moved(t) if t.ndim > 1 and t.dtype == torch.bfloat16 else t for name, t in model.tensors.items()}
    return tiny.Model(tensors, deepcopy(model.config))


def without(model, pattern):
    kept = {name: tensor for name, tensor in model.tensors.items() if not re.search(pattern, name)}
    return tiny.Model(kept, deepcopy(model.config))


def settings(model):
    return model.config.get("text_config", model.config)


def all_same(found, wanted):
    return found.keys() == wanted.keys() and all(tiny.same(found[name], wanted[name]) for name in wanted)


@pytest.fixture
def faults(cli):
    def run(folder, *flags):
        findings = cli("check", folder, "--json", *flags).json["findings"]
        return {finding["code"]: finding for finding in findings if finding["severity"] != "note"}

    return run


@pytest.fixture
def pair(tmp_path):
    return lambda model, original: (model.write(tmp_path / "model"), original.write(tmp_path / "original"))


@pytest.fixture
def restored(cli, pair, faults, out):
    def run(model, original, code):
        folder, origin = pair(model, original)
        assert code in faults(folder, "--against", origin, "--values")
        cli("repair", folder, "--from", origin, "-o", out, status=0)
        assert faults(out, "--against", origin, "--values") == {}
        return tiny.load(out)

    return run


@pytest.fixture
def refusal(cli, pair, out):
    def run(model, original):
        folder, origin = pair(model, original)
        error = cli("repair", folder, "--from", origin, "-o", out).error
        assert not out.exists()
        return error

    return run


# Rearranged experts


def interleaved(stack):
    return torch.stack(stack.chunk(2, 1), 2).flatten(1, 2)


# For each layout: what becomes of a layer's two stacks.
LAYOUTS = {
    "transposed": lambda both, down: {"gate_up_proj": both.mT, "down_proj": down.mT},
    "as modules": lambda both, down: {"gate_up_proj.weight": both, "down_proj.weight": down},
    "flat": lambda both, down: {"gate_up_proj": both.flatten(0, 1), "down_proj": down.flatten(0, 1)},
    "three stacks": lambda both, down: dict(
        zip(("gate_proj", "up_proj", "down_proj"), (*both.chunk(2, 1), down), strict=True)
    ),
    "numbered stacks": lambda both, down: dict(zip(("w1", "w3", "w2"), (*both.chunk(2, 1), down), strict=True)),
    "numbered": lambda both, down: {
        f"{number}.{leaf}.weight": stack[number]
        for leaf, stack in zip(("w1", "w3", "w2"), (*both.chunk(2, 1), down), strict=True)
        for number in range(4)
    },
}
# These do not show the order of gate and up, or show no fault at all, without the original.
OBSCURE_LAYOUTS = {
    "megatron": lambda both, down: {
        f"linear_fc{index}.weight{number}": stack[number]
        for index, stack in ((1, both), (2, down))
        for number in range(4)
    },
    "interleaved": lambda both, down: {"gate_and_up_projs": interleaved(both).mT, "down_projs": down.mT},
    "swapped": lambda both, down: {"gate_up_proj": both.roll(both.shape[1] // 2, 1), "down_proj": down},
    "square transposed": lambda both, down: {"gate_up_proj": both, "down_proj": down.mT},
    "only one transposed": lambda both, down: {"gate_up_proj": both.mT, "down_proj": down},
}


def laid_out(model, layout):
    result = without(model, STACK)
    for parent in {name.rpartition(".")[0] for name in model.tensors if STACK.fullmatch(name)}:
        stacks = (model.tensors[f"{parent}.{leaf}"] for leaf in ("gate_up_proj", "down_proj"))
        result.tensors |= {f"{parent}.{name}": tensor for name, tensor in layout(*stacks).items()}
    return result


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rearranged_experts_are_put_back_without_the_original(layout, faults, cli, tmp_path, out):
    folder = laid_out(tiny.make(), LAYOUTS[layout]).write(tmp_path / "model")
    found = faults(folder)
    assert found.keys() == {"experts-rearranged"} and "--from" not in found["experts-rearranged"]["fix"]
    cli("repair", folder, "-o", out, status=0)
    assert all_same(tiny.load(out), tiny.make().tensors)


@pytest.mark.parametrize("layout", ["transposed", *OBSCURE_LAYOUTS])
def test_the_original_shows_how_to_read_experts_and_replaces_none(layout, restored):
    model = trained(tiny.make())
    found = restored(laid_out(model, (LAYOUTS | OBSCURE_LAYOUTS)[layout]), tiny.make(), "experts-rearranged")
    assert all_same(found, model.tensors)


def test_a_repair_that_would_fail_is_not_advised(faults, cli, tmp_path, out):
    folder = laid_out(tiny.make(), OBSCURE_LAYOUTS["megatron"]).write(tmp_path / "model")
    assert "--from ORIGINAL" in faults(folder)["experts-rearranged"]["fix"]
    cli("repair", folder, "-o", out, status=1)


def test_trained_neurons_show_whether_a_square_stack_is_transposed(cli, tmp_path, out):
    model, strengths = tiny.make(), torch.rand(4, 128, generator=torch.Generator().manual_seed(0)).bfloat16() + 0.5
    for name in filter(STACK.fullmatch, list(model.tensors)):
        factors = strengths[:, None] if "down" in name else strengths.repeat(1, 2)[..., None]
        model.tensors[name] = model.tensors[name] * factors
    cli(
        "repair", laid_out(model, OBSCURE_LAYOUTS["only one transposed"]).write(tmp_path / "model"), "-o", out, status=0
    )
    assert all_same(tiny.load(out), model.tensors)


def test_a_renamed_or_transposed_module_keeps_its_training(restored):
    original = tiny.make(family="llama")
    model, name = trained(original), "model.layers.1.self_attn.o_proj.weight"
    changed = without(model, name)
    changed.tensors[name.replace("o_proj", "dense")] = model.tensors[name]
    changed.tensors["model.layers.0.mlp.up_proj.weight"] = model.tensors["model.layers.0.mlp.up_proj.weight"].T
    assert all_same(restored(changed, original, "tensor-shape"), model.tensors)


def test_modules_that_may_be_there_in_another_form_are_not_replaced(refusal):
    original = tiny.make(family="llama")
    model, attention = trained(original), "model.layers.1.self_attn"
    fused = torch.cat([model.tensors.pop(f"{attention}.{leaf}_proj.weight") for leaf in "qkv"])
    model.tensors[f"{attention}.qkv_proj.weight"] = fused
    assert "under another name" in refusal(model, original)


@pytest.mark.parametrize(
    ("start", "length", "value", "experts"),
    [(5, 1, torch.nan, [1]), (5, 1, 1e9, [1]), (5, 3000, 0, [1]), (-100, 3000, 0, [0, 1])],
)
def test_only_the_damaged_experts_of_a_stack_are_replaced(cli, pair, out, start, length, value, experts):
    original, name = tiny.make(), f"{LAYERS}.1.mlp.experts.down_proj"
    model, wanted = trained(original), trained(original).tensors
    stack = model.tensors[name] = model.tensors[name].contiguous()
    stack.view(-1)[stack[0].numel() + start :][:length] = value
    wanted[name][experts] = original.tensors[name][experts]
    folder, origin = pair(model, original)
    cli("repair", folder, "--from", origin, "-o", out, status=0)
    assert all_same(tiny.load(out), wanted)


def test_a_damaged_bias_leaves_the_trained_weight(restored):
    original, name = tiny.make(family="qwen2"), "model.layers.1.self_attn.q_proj.bias"
    model = trained(original)
    model.tensors[name] = model.tensors[name] * torch.nan
    assert all_same(restored(model, original, "not-finite"), trained(original).tensors)


@pytest.mark.parametrize(
    ("name", "resized"),
    [
        ("model.embed_tokens.weight", lambda t: torch.cat([t, t[:8]])),
        ("model.layers.1.mlp.up_proj.weight", lambda t: t[:64]),
    ],
)
def test_a_resized_module_is_not_replaced(refusal, faults, tmp_path, name, resized):
    original = tiny.make(family="llama")
    model = trained(original)
    model.tensors[name] = resized(model.tensors[name])
    assert "is not replaced" in refusal(model, original)
    assert "refuses" in faults(tmp_path / "model", "--against", tmp_path / "original")["tensor-shape"]["fix"]


def test_an_empty_module_is_replaced(restored):
    original, model = tiny.make(family="llama"), tiny.make(family="llama")
    model.tensors["model.layers.1.mlp.up_proj.weight"] = torch.empty(0, dtype=torch.bfloat16)
    assert all_same(restored(model, original, "tensor-shape"), original.tensors)


@pytest.mark.parametrize(
    ("lost", "stray"),
    [
        (r"1\.self_attn\.q_proj\.bias", "self_attn.q_bias"),
        (r"1\.self_attn\.._proj\.bias", "self_attn.qkv_bias"),
        (r"1\.mlp\.", "mlp._flat_param"),
    ],
)
def test_values_in_a_stray_vector_are_not_replaced(refusal, lost, stray):
    original = tiny.make(family="qwen2")
    model = without(trained(original), lost)
    held = [tensor.flatten() + 1 for name, tensor in original.tensors.items() if re.search(lost, name)]
    model.tensors[f"model.layers.1.{stray}"] = torch.cat(held)
    assert "under another name" in refusal(model, original)


@pytest.mark.parametrize(("name", "kind"), [("lm_head.0", "Llama"), ("lm_head.0", "Novel"), ("my_head", "Novel")])
def test_a_model_is_untied_only_with_a_head_that_loaders_read(cli, tmp_path, out, name, kind):
    model = tiny.make(family="llama")
    model.config |= {"model_type": kind.lower(), "architectures": [f"{kind}ForCausalLM"], "tie_word_embeddings": True}
    wanted = dict(model.tensors)
    model.tensors[f"{name}.weight"] = model.tensors.pop("lm_head.weight")
    cli("repair", model.write(tmp_path / "model"), "--values", "-o", out, status=2 if name == "my_head" else 0)
    assert name == "my_head" or (all_same(tiny.load(out), wanted) and not config_of(out)["tie_word_embeddings"])


# Pruning

KEPT = [0, 2, 3]


def pruned(model, where=""):
    """Three experts of four remain in the tensors that match, and in the config."""
    tensors = {}
    for name, tensor in model.tensors.items():
        single = re.search(r"experts\.(\d)\.", name)
        if not re.search(where, name):
            tensors[name] = tensor
        elif not single:
            tensors[name] = tensor[KEPT] if re.search(r"\.experts\.|\.gate\.", name) else tensor
        elif int(single[1]) in KEPT:
            tensors[name.replace(single[0], f"experts.{KEPT.index(int(single[1]))}.")] = tensor
    result = tiny.Model(tensors, deepcopy(model.config))
    settings(result).update(
        {key: 3 for key, value in settings(result).items() if key.endswith("_experts") and value == 4}
    )
    return result


@pytest.mark.parametrize("stated", [3, 4])
def test_a_head_that_pruning_left_whole_is_dropped(faults, cli, tmp_path, out, stated):
    model = pruned(tiny.make(), "^model")
    settings(model)["num_experts"] = stated
    folder = model.write(tmp_path / "model")
    assert "ckpt-surgeon repair" in faults(folder)["mtp-unpruned"]["fix"]
    cli("repair", folder, "-o", out, status=0)
    assert faults(out) == {} and all_same(tiny.load(out), without(model, "^mtp").tensors)
    oracles.loaded(out)


def test_the_originals_head_is_left_out_of_a_pruned_model(restored):
    model = without(pruned(tiny.make()), "^mtp")
    assert all_same(restored(model, tiny.make(), "lost-mtp"), model.tensors)


@pytest.mark.parametrize(
    ("family", "lost"),
    [("glm", r"s\.1\.mlp\.experts\.1\."), ("glm", r"s\.1\.mlp\.gate\."), ("moe", rf"{LAYERS}\.1\.mlp\.experts\.down")],
)
def test_a_pruned_model_gets_the_experts_that_it_kept(restored, family, lost):
    original = tiny.make(family=family)
    model = pruned(trained(original))
    wanted = model.tensors | {name: t for name, t in pruned(original).tensors.items() if re.search(lost, name)}
    assert all_same(restored(without(model, lost), original, "module-missing"), wanted)


@pytest.mark.parametrize("pruned_parts", [r"\.experts\.", r"\.experts\.|gate\.weight"])
def test_a_router_that_was_left_whole_keeps_its_own_rows(restored, pruned_parts):
    original = tiny.make(family="glm", mtp=False)
    model = trained(original)
    model.tensors["model.layers.1.mlp.gate.e_score_correction_bias"] = torch.arange(4.0)
    assert all_same(restored(pruned(model, pruned_parts), original, "router-unpruned"), pruned(model).tensors)


def test_experts_that_kept_their_old_numbers_are_renumbered(faults, cli, tmp_path, out):
    whole = tiny.make(family="qwen3_moe")
    folder = without(pruned(whole, r"\.gate\."), r"experts\.1\.").write(tmp_path / "model")
    assert faults(folder).keys() == {"experts-rearranged"}
    cli("repair", folder, "-o", out, status=0)
    assert all_same(tiny.load(out), pruned(whole).tensors)


def test_one_pruned_layer_is_not_filled_up(faults, cli, pair, out):
    original = tiny.make(family="qwen3_moe")
    folder, origin = pair(tiny.Model(pruned(original, r"layers\.1\.").tensors, original.config), original)
    assert faults(folder).keys() == {"experts-pruned"}
    cli("repair", folder, "--from", origin, "-o", out, status=1)


def without_layer_1(model):
    kept = without(model, r"layers\.1\.")
    kept.tensors = {
        re.sub(r"(?<=layers\.)[23]", lambda n: str(int(n[0]) - 1), name): t for name, t in kept.tensors.items()
    }
    kept.config["num_hidden_layers"] = 3
    return kept


def test_a_layer_is_found_by_its_values(restored):
    original, name = tiny.make(family="llama", overrides={"num_hidden_layers": 4}), "layers.{}.mlp.up_proj.weight"
    found = restored(without(without_layer_1(trained(original)), name.format(1)), original, "module-missing")
    assert tiny.same(found[f"model.{name.format(1)}"], original.tensors[f"model.{name.format(2)}"])


def test_a_lost_layer_beside_a_pruned_one_is_not_guessed(refusal):
    original = tiny.make(family="llama", overrides={"num_hidden_layers": 4})
    assert "pruned or renumbered" in refusal(without(without_layer_1(original), r"layers\.1\."), original)


def test_nothing_is_taken_by_the_number_of_a_renumbered_token(made, cli, tmp_path, out):
    original = chat.equipped(shutil.copytree(made("bf16", "llama"), tmp_path / "original"))
    for name, lost in (("headless", "lm_head"), ("whole", "^$")):
        folder = chat.equipped(without(tiny.make(family="llama"), lost).write(tmp_path / name))
        (folder / "generation_config.json").unlink()
        with editing(folder / "tokenizer.json") as tokenizer:
            for token in tokenizer["added_tokens"]:
                token["id"] += 5
    assert "another vocabulary" in cli("repair", tmp_path / "headless", "--from", original, "-o", out).error
    cli("repair", folder, "--from", original, "-o", out, status=0)
    stops = [chat.read(side, "generation_config.json")["eos_token_id"] for side in (out, original)]
    assert {number + 5 for number in stops[1]} <= set(stops[0]) and set(stops[0]).isdisjoint(stops[1])


# What only the original shows

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


@pytest.mark.parametrize("training", [0, 1])
def test_lost_bits_come_back_unless_the_tensor_was_trained(restored, training):
    original, model = tiny.make(family="glm"), tiny.make(family="glm")
    original.tensors[BIAS] = 7 + torch.arange(4) / 300
    model.tensors[BIAS] = (original.tensors[BIAS] + training).bfloat16()
    wanted = model.tensors[BIAS].float() if training else original.tensors[BIAS]
    assert tiny.same(restored(model, original, "lost-precision")[BIAS], wanted)


def test_a_model_that_was_cast_as_a_whole_has_lost_nothing(pair, faults):
    model = tiny.make(family="llama")
    folder, origin = pair(model, tiny.Model({name: t.float() for name, t in model.tensors.items()}, model.config))
    assert faults(folder, "--against", origin) == {}


def test_a_head_that_was_lost_to_tying_comes_back(restored, out):
    original = tiny.make(family="llama")
    model = without(original, "lm_head")
    model.config["tie_word_embeddings"] = True
    assert all_same(restored(model, original, "lost-tensor"), original.tensors)
    assert torch.equal(oracles.loaded(out).lm_head.weight, original.tensors["lm_head.weight"])


@pytest.mark.parametrize("lost", [r"\.bias$", "post_attention_layernorm"])
def test_what_every_layer_of_an_unlisted_family_lost_comes_back_alone(restored, lost):
    original = tiny.make(family="qwen2")
    original.config |= {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
    model = trained(original)
    assert all_same(restored(without(model, lost), original, "lost-tensor"), model.tensors)


def test_a_value_head_is_reported_and_dropped(restored):
    original, model = tiny.make(family="llama"), tiny.make(family="llama")
    model.tensors |= {"v_head.summary.weight": torch.ones(1, tiny.H), "v_head.summary.bias": torch.ones(1)}
    assert all_same(restored(model, original, "surplus-module"), original.tensors)


def test_lost_code_comes_back(pair, faults, cli, out):
    model = tiny.make(family="llama")
    model.config["auto_map"] = {"AutoConfig": "configuration_mine.MyConfig"}
    folder, origin = pair(model, model)
    (origin / "configuration_mine.py").write_text("raise SystemExit\n")
    assert faults(folder, "--against", origin).keys() == {"lost-file"}
    cli("repair", folder, "--from", origin, "-o", out, status=0)
    assert (out / "configuration_mine.py").read_text() == "raise SystemExit\n"


def shifted(model, amount):
    is_norm = re.compile(r"(?<!linear_attn\.)norm\w*\.weight").search
    tensors = {n: t + amount if is_norm(n) and "visual" not in n else t for n, t in model.tensors.items()}
    return tiny.Model(tensors, model.config)


@pytest.mark.parametrize(("family", "amount"), [("llama", 1), ("gemma4", -1), ("dense", 1), ("dense", -1)])
def test_the_original_shows_shifted_norms_in_any_family(restored, family, amount):
    original = tiny.make(family=family)
    found = restored(shifted(original, amount), original, "norms-shifted")
    assert all(torch.allclose(found[name], tensor, atol=0.01) for name, tensor in original.tensors.items())


def test_shifted_norms_show_without_values(faults, cli, tmp_path, out):
    folder = shifted(tiny.make(family="dense"), 1).write(tmp_path / "model")
    assert faults(folder).keys() == {"norms-shifted"}
    cli("repair", folder, "-o", out, status=0)
    assert faults(out, "--values") == {}


@pytest.mark.parametrize("command", ["quantize", "merge-lora", "hybrid"])
def test_a_build_refuses_shifted_norms(cli, tmp_path, out, command):
    folder, adapter = shifted(tiny.make(family="dense"), 1).write(tmp_path / "model"), tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    name = f"base_model.model.{LAYERS}.3.self_attn.v_proj"
    factors = {f"{name}.lora_A.weight": torch.ones(2, 128), f"{name}.lora_B.weight": torch.ones(128, 2)}
    tiny.save(adapter / "adapter_model.safetensors", factors)
    arguments = {
        "quantize": [folder, "--select", "mlp", "--scheme", "fp8-channel"],
        "merge-lora": ["--base", folder, "--adapter", adapter],
        "hybrid": ["--bf16", folder],
    }
    error = cli(command, *arguments[command], "-o", out).error
    assert "is damaged" in error and "norm" in error.replace(str(tmp_path), "") and not out.exists()


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("is_merged", [False, True])
def test_an_adapter_counts_once(made, cli, tmp_path, out, is_merged, use_dora):
    original = made("bf16", "llama")
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, use_dora=use_dora)
    model = peft.get_peft_model(oracles.loaded(original), lora)
    if is_merged:
        model.merge_adapter()
    folder = tiny.Model(model.state_dict(), config_of(original)).write(tmp_path / "model")
    (folder / "adapter_config.json").write_text(json.dumps(lora.to_dict(), default=list))
    if not use_dora:
        cli("repair", folder, "-o", out, "--dry-run", status=2 if is_merged else 0)
    surgeon.save(surgeon.repair(folder, original=original), out)
    found, wanted = tiny.load(out), model.merge_and_unload().state_dict()
    assert max(oracles.relative_error(found[name], tensor) for name, tensor in wanted.items()) < 0.01


def test_layers_that_kept_their_old_numbers_are_renumbered(faults, cli, tmp_path, out):
    whole = tiny.make(family="llama", overrides={"num_hidden_layers": 4})
    model = without(whole, r"layers\.1\.")
    model.config["num_hidden_layers"] = 3
    assert faults(model.write(tmp_path / "model")).keys() == {"surplus-prefix"}
    cli("repair", tmp_path / "model", "-o", out, status=0)
    assert all_same(tiny.load(out), without_layer_1(whole).tensors)


def test_experts_that_were_renumbered_without_their_router_are_not_filled_up(refusal):
    original = tiny.make(family="qwen3_moe")
    model = tiny.Model(pruned(trained(original), r"\.experts\.").tensors, original.config)
    assert "pruned or renumbered" in refusal(model, original)


@pytest.mark.parametrize(
    ("old", "new"),
    [("model.layers.1.mlp.up_proj.weight", "model.layers.1.mlp.up_proj.weight_orig"), ("lm_head.weight", "lm_head")],
)
def test_a_renamed_tensor_gets_its_whole_name_back(restored, old, new):
    original = tiny.make(family="llama")
    model = trained(original)
    wanted = dict(model.tensors)
    model.tensors[new] = model.tensors.pop(old)
    assert all_same(restored(model, original, "module-missing" if "." in new else "tensor-missing"), wanted)


@pytest.mark.parametrize("turned", ["_proj", "o_proj"])
def test_transposed_matrices_are_turned_back_even_if_square(restored, turned):
    original = tiny.make(family="llama", overrides={"head_dim": 64, "num_attention_heads": 4, "hidden_size": 256})
    wanted = trained(original).tensors
    assert len(set(wanted["model.layers.0.self_attn.o_proj.weight"].shape)) == 1
    tensors = {name: t.T.contiguous() if turned in name and t.ndim == 2 else t for name, t in wanted.items()}
    assert all_same(restored(tiny.Model(tensors, original.config), original, "tensor-shape"), wanted)
