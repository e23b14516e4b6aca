"""merge-lora, held against peft's own merge and against the adapted model's forward pass."""

import json
import shutil

import chat
import huggingface_hub
import oracles
import peft
import pytest
import tiny
import torch
import transformers
from oracles import config_of, contents, editing
from tiny import LAYERS

import ckpt_surgeon as surgeon
from ckpt_surgeon.adapters import merging

pytestmark = pytest.mark.filterwarnings("ignore")
ATTENTION = ["q_proj", "v_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
UNGATED_STACKS = ["experts.up_proj", "experts.down_proj"]
ADAPTER_FILE = "adapter_model.safetensors"


def adapted(base, folder, model_class=None, vocabulary=None, **settings):
    """A PEFT model in float32 whose trainable weights are all moved, with its adapter saved in `folder`."""
    model = (model_class or tiny.model_class(config_of(base))).from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(0)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12} | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * 0.03
    model.save_pretrained(folder)
    return model.eval()


def assert_merged(folder, model):
    """Each weight is peft's, rounded once to 16 bits."""
    wanted = model.merge_and_unload().state_dict()
    found = type(model.get_base_model()).from_pretrained(folder, dtype=torch.float32).state_dict()
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        # A trained bias is rounded before the adapter's own is added to it.
        torch.testing.assert_close(found[name], tensor, rtol=2**-8, atol=5e-4 if "bias" in name else 1e-6, msg=name)


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


@pytest.fixture
def merge(cli, adapter, out):
    return lambda base, status=0: cli("merge-lora", "--base", base, "--adapter", adapter, "-o", out, status=status)


PATTERNS = {
    "rank_pattern": {"v_proj": 2, r"layers\.1\.self_attn\.q_proj": 8},
    "alpha_pattern": {"0.self_attn.v_proj": 5},
}
SETTINGS = {
    "all linear layers, the tower's too": ("dense", {"target_modules": "all-linear"}),
    "patterns": ("llama", {"target_modules": ATTENTION, **PATTERNS}),
    "rsLoRA": ("llama", {"target_modules": ATTENTION, "use_rslora": True, **PATTERNS}),
    "DoRA": ("llama", {"target_modules": ["down_proj", "embed_tokens", "lm_head"], "use_dora": True}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved modules": ("dense", {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "biases": ("qwen2", {"target_modules": ATTENTION, "bias": "all", "lora_bias": True}),
    "token rows": ("llama", {"target_modules": ATTENTION, "trainable_token_indices": [7, 250, 3]}),
    "convolution": ("dense", {"target_modules": ["patch_embed.proj"]}),
    "stacked experts": ("moe", {"target_modules": [], "target_parameters": [*STACKS, "mlp.gate.weight"]}),
    "a square stack alone": ("moe", {"target_modules": ATTENTION, "target_parameters": STACKS[1:]}),
    "experts stored one by one": (
        "qwen3_moe",
        {"target_modules": [], "target_parameters": STACKS, "rank_pattern": {"experts.down_proj": 2}},
    ),
    "experts without a gate": ("nemotron", {"target_modules": [], "target_parameters": UNGATED_STACKS}),
    "their first stack alone": ("nemotron", {"target_modules": [], "target_parameters": UNGATED_STACKS[:1]}),
    "another trunk prefix": ("nemotron", {"target_modules": ["q_proj", "in_proj"]}),
}


@pytest.mark.parametrize(("family", "settings"), SETTINGS.values(), ids=SETTINGS)
def test_the_result_is_pefts(made, merge, adapter, out, family, settings):
    model = adapted(made("bf16", family), adapter, **settings)
    merge(made("bf16", family))
    assert_merged(out, model)


def test_a_text_only_adapter_leaves_the_head_and_the_tower_as_they_are(made, merge, adapter, out, cli):
    base = made("bf16", "dense")
    model = adapted(base, adapter, transformers.AutoModelForCausalLM, target_modules=ATTENTION)
    assert not any("language_model" in name for name in tiny.load_file(adapter / ADAPTER_FILE))
    before = contents(adapter)
    assert "index" not in merge(base).err
    assert_merged(out, model)
    old, new = tiny.load(base), tiny.load(out)
    assert old.keys() == new.keys() and contents(adapter) == before
    changed = {name for name in old if not tiny.same(old[name], new[name])}
    assert changed == {f"{LAYERS}.3.self_attn.{name}.weight" for name in ATTENTION}
    cli("verify", out, status=0)


@pytest.mark.parametrize("block_bytes", [1_000, 13_000])
def test_factors_are_read_in_several_blocks(made, merge, adapter, out, monkeypatch, block_bytes):
    monkeypatch.setattr(merging, "_BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(merging, "band_rows", lambda columns: 50)
    model = adapted(made(), adapter, target_modules=["embed_tokens"], target_parameters=STACKS)
    merge(made())
    assert_merged(out, model)


def write_adapter(folder, tensors, **settings):
    folder.mkdir()
    tiny.save(folder / ADAPTER_FILE, {f"base_model.model.{name}": tensor for name, tensor in tensors.items()})
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2} | settings))


def factors(module, outputs, inputs, rank=2):
    torch.manual_seed(0)
    return {f"{module}.lora_A.weight": torch.randn(rank, inputs), f"{module}.lora_B.weight": torch.randn(outputs, rank)}


def test_an_adapter_on_single_experts_goes_into_the_stack(made, merge, adapter, out):
    tensors = factors("model.layers.1.mlp.experts.2.up_proj", 128, 128)
    write_adapter(adapter, tensors)
    merge(made())
    a, b = tensors.values()
    name = f"{LAYERS}.1.mlp.experts.gate_up_proj"
    wanted = tiny.load(made())[name].float()
    wanted[2, 128:] += b @ a
    torch.testing.assert_close(tiny.load(out)[name].float(), wanted, rtol=2**-8, atol=1e-6)
    assert tiny.load(out).keys() == tiny.load(made()).keys()


@pytest.mark.parametrize(("leaf", "outputs"), [("gate_up_proj", 256), ("down_proj", 128)])
def test_stacked_experts_in_the_layout_of_peft_before_0_19(made, merge, adapter, out, leaf, outputs):
    tensors = factors(f"{LAYERS}.0.mlp.experts", 128, outputs, rank=2 * 4)
    write_adapter(adapter, tensors, peft_version="0.18.1")
    merge(made())
    a, b = tensors.values()
    name = f"{LAYERS}.0.mlp.experts.{leaf}"
    wanted = tiny.load(made())[name] + torch.einsum("ore,eri->eio", b.reshape(128, 2, 4), a.reshape(4, 2, -1))
    torch.testing.assert_close(tiny.load(out)[name].float(), wanted, rtol=2**-8, atol=1e-5)


def test_weights_with_a_row_for_each_input(merge, adapter, out, tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=99)
    transformers.GPT2LMHeadModel(config).save_pretrained(base := tmp_path / "gpt2")
    model = adapted(base, adapter, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, use_dora=True)
    merge(base)
    assert_merged(out, model)


def test_an_embedding_that_grew_brings_its_tokenizer(copy, merge, adapter, out, cli):
    base = chat.equipped(copy("bf16", "dense"))
    saved = ["embed_tokens", "lm_head"]
    model = adapted(base, adapter, vocabulary=272, target_modules=ATTENTION, modules_to_save=saved)
    tokenizer = chat.tokenizer()
    tokenizer.add_tokens([f"<new {number}>" for number in range(20)])
    tokenizer.chat_template = None
    tokenizer.save_pretrained(adapter)
    merge(base)
    assert_merged(out, model)
    assert config_of(out)["text_config"]["vocab_size"] == 272
    assert transformers.AutoTokenizer.from_pretrained(out).encode("<new 19>") == [262]
    assert chat.rendered(out) == chat.rendered(base)
    assert all(f["severity"] == "note" for f in cli("check", out, "--values", "--json").json["findings"])


def test_likely_mistakes_are_named(copy, merge, adapter, out, cli, tmp_path):
    write_adapter(adapter, factors("model.layers.0.self_attn.o_proj", 128, 128), base_model_name_or_path="org/base")
    assert "--base org/base " in cli("check", adapter).out
    (adapter / "README.md").write_text("Mine")
    tokenizer = chat.tokenizer()
    tokenizer.add_tokens(["<mine>"])
    tokenizer.save_pretrained(adapter)
    first = merge(chat.equipped(copy("bf16", "llama"))).err
    assert "adds <mine>" in first and "README.md is not carried over" in first and "twice" not in first
    second = cli("merge-lora", "--base", out, "--adapter", adapter, "-o", tmp_path / "again", status=0).err
    assert "counts twice" in second and "<mine>" not in second


def test_a_vocabulary_alone_leaves_the_bases_tokenizer_config(copy, merge, adapter, out):
    write_adapter(adapter, factors("model.layers.0.self_attn.o_proj", 128, 128))
    chat.tokenizer().backend_tokenizer.save(str(adapter / "tokenizer.json"))
    merge(chat.equipped(copy("bf16", "llama")))
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token == chat.END_OF_TURN


def test_a_template_in_the_adapters_tokenizer_config_is_not_hidden_by_the_bases_file(copy, merge, adapter, out):
    base = chat.equipped(copy("bf16", "llama"))
    write_adapter(adapter, factors("model.layers.0.self_attn.q_proj", 128, 128))
    tokenizer = chat.tokenizer()
    tokenizer.chat_template = "Mine: " + chat.TEMPLATE
    tokenizer.save_pretrained(adapter, save_jinja_files=False)
    merge(base)
    assert chat.rendered(out).startswith("Mine: ")


TIED = {
    "elsewhere": ({"target_modules": ATTENTION}, True),
    "grown": ({"target_modules": ATTENTION, "vocabulary": 264}, True),
    "token rows": ({"target_modules": ATTENTION, "trainable_token_indices": [5]}, True),
    "rows of the head": ({"target_modules": ATTENTION, "trainable_token_indices": {"lm_head": [5, 7]}}, False),
    "other rows of each": (
        {"target_modules": ATTENTION, "trainable_token_indices": {"embed_tokens": [3, 9], "lm_head": [5, 7]}},
        False,
    ),
    "the same rows of both": (
        {"target_modules": ATTENTION, "trainable_token_indices": {"embed_tokens": [5], "lm_head": [5]}},
        True,
    ),
    "kept tied": ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "DoRA": ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True, "use_dora": True}, False),
    "saved and kept tied": (
        {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        True,
    ),
    "head": ({"target_modules": ["lm_head"]}, False),
    "embedding": ({"target_modules": ["embed_tokens"]}, False),
    "saved embedding": ({"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"]}, False),
    "both saved": ({"target_modules": ATTENTION, "modules_to_save": ["embed_tokens", "lm_head"]}, False),
}


@pytest.mark.parametrize(("settings", "stays_tied"), TIED.values(), ids=TIED)
def test_a_tied_model_computes_what_it_did_in_training(made, merge, adapter, out, settings, stays_tied):
    base = made("bf16", "llama", overrides={"tie_word_embeddings": True})
    model = adapted(base, adapter, **settings)
    merge(base)
    assert config_of(out)["tie_word_embeddings"] == stays_tied == ("lm_head.weight" not in tiny.load(out))
    found, wanted = map(oracles.log_probabilities, (oracles.loaded(out, dtype=torch.float32), model))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0.02)


@pytest.mark.parametrize("settings", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_a_flag_for_tying_that_peft_ignored_does_not_drop_the_head(made, merge, adapter, out, settings):
    base = made("bf16", "llama", overrides={"tie_word_embeddings": True})
    model = adapted(base, adapter, **{"target_modules": ATTENTION} | settings)
    with editing(adapter / "adapter_config.json") as config:
        config["ensure_weight_tying"] = True
    merge(base)
    found, wanted = map(oracles.log_probabilities, (oracles.loaded(out, dtype=torch.float32), model))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0.02)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_a_fine_tune_gets_a_card_of_its_own(made, merge, adapter, out, tmp_path, encoding, newline):
    write_adapter(adapter, factors("model.layers.0.self_attn.o_proj", 128, 128))
    base = shutil.copytree(made("bf16", "llama"), tmp_path / "models--org--base/snapshots" / ("ab" * 20))
    card = "---\nlicense: mit\ntags:\n- old\nlanguage:\n- en\n- de\nbase_model: org/older\n---\n# Old title\n"
    (base / "README.md").write_text(card, encoding, newline=newline)
    assert "has a new one" in merge(base).err
    found = huggingface_hub.ModelCard.load(out / "README.md")
    lineage = {"base_model": ["org/base"], "base_model_relation": "finetune"}
    assert found.data.to_dict() == {"license": "mit", "language": ["en", "de"]} | lineage and "Old" not in found.text


@pytest.mark.parametrize("dialect", ["auto-round", "fp8", "ct"])
def test_on_a_quantized_base_the_touched_groups_end_in_16_bits(made, merge, adapter, out, cli, dialect):
    tensors = factors(f"{LAYERS}.3.self_attn.v_proj", 128, 128)
    write_adapter(adapter, tensors | factors(f"{LAYERS}.0.mlp.experts", 256, 128, rank=2 * 4), peft_version="0.22.0")
    assert "16 bits" in merge(made(dialect)).err
    a, b = tensors.values()
    values, merged = tiny.make(dialect).values, tiny.load(out)
    k, v = (f"{LAYERS}.3.self_attn.{letter}_proj.weight" for letter in "kv")
    torch.testing.assert_close(merged[v].float(), values[v] + b @ a, rtol=2**-8, atol=1e-5)
    assert tiny.same(merged[k], values[k].bfloat16())
    assert surgeon.open(out).modules[f"{LAYERS}.3.self_attn.o_proj"].scheme.quantized
    findings = cli("check", out, "--json", status=0).json["findings"]
    assert not [finding for finding in findings if finding["code"].startswith(("scheme", "fused"))]


@pytest.mark.parametrize("dialect", ["awq", "gptq"])
def test_a_base_that_may_be_rescaled_is_warned_of(made, merge, adapter, dialect):
    write_adapter(adapter, factors(f"{LAYERS}.3.self_attn.v_proj", 128, 128))
    assert ("usually rescaled" in merge(made(dialect)).err) == (dialect == "awq")


Q = "model.layers.0.self_attn.q_proj"
REFUSED = {
    "layers.9.self_attn.q_proj has no place": (factors(Q.replace("0", "9"), 128, 128), {}),
    "score has no place": (factors(Q, 128, 128) | {"score.weight": torch.ones(2, 128)}, {}),
    "do not fit": (factors(Q, 128, 64), {}),
    "lacks the lora_B": ({f"{Q}.lora_A.weight": torch.ones(2, 128)}, {}),
    "lacks the lora_magnitude_vector": (factors(Q, 128, 128), {"use_dora": True}),
    "rank 16": (factors(Q, 128, 128), {"r": 16}),
    "no lm_head of that size": (factors(Q, 128, 128) | {"model.embed_tokens.weight": torch.ones(300, 128)}, {}),
    "only LoRA": (factors(Q, 128, 128), {"peft_type": "IA3"}),
    "pissa": (factors(Q, 128, 128), {"init_lora_weights": "pissa"}),
    "layer_replication": (factors(Q, 128, 128), {"layer_replication": [[0, 2], [1, 2]]}),
    "lora_alpha": (factors(Q, 128, 128), {"lora_alpha": "many"}),
    "no regular expression": (factors(Q, 128, 128), {"rank_pattern": {"(": 2}}),
    "NaN": (factors(Q, 128, 128) | {f"{Q}.lora_A.weight": torch.full((2, 128), torch.nan)}, {}),
    "NaN or infinity in lm_head": (factors(Q, 128, 128) | {"lm_head.weight": torch.full((256, 128), 3.4e38)}, {}),
    "NaN or infinity in model.embed_tokens": (
        factors(Q, 128, 128) | {"model.embed_tokens.trainable_tokens_delta": torch.full((1, 128), torch.nan)},
        {"trainable_token_indices": [5]},
    ),
    "changes nothing": (factors(Q, 128, 128) | {f"{Q}.lora_B.weight": torch.zeros(128, 2)}, {}),
    "lora_alpha is zero": (factors(Q, 128, 128), {"lora_alpha": 0}),
    "are empty": (factors(Q, 128, 128) | {"lm_head.weight": torch.ones(0)}, {}),
    "only zeros": (factors(Q, 128, 128) | {"lm_head.weight": torch.zeros(256, 128)}, {}),
    "lm_head under modules_to_save": (factors(Q, 128, 128), {"modules_to_save": ["score", "lm_head"]}),
    "trained rows are missing": (factors(Q, 128, 128), {"trainable_token_indices": [5]}),
    "has lora_bias": (factors(Q, 128, 128), {"lora_bias": True}),
    "lora_B_layout": (factors(Q, 128, 128), {"lora_B_layout": "diagonal"}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals(made, merge, adapter, out, words):
    tensors, settings = REFUSED[words]
    write_adapter(adapter, tensors, **settings)
    assert words in merge(made("bf16", "llama"), status=2).error and not out.exists()


def test_parts_that_were_not_trained_are_named(made, merge, adapter):
    o = Q.replace("q_proj", "o_proj")
    tensors = factors(Q, 128, 128) | factors(o, 128, 128) | {f"{o}.lora_B.weight": torch.zeros(128, 2)}
    write_adapter(adapter, tensors, target_modules=["q_proj", "o_proj", "v_proj", "c_attn"])
    notes = merge(made("bf16", "llama")).err
    assert "o_proj are zero in every layer" in notes and "targets v_proj, but" in notes


GROUPED = {"lora_B_layout": "grouped_by_expert"}
PACKINGS = [
    GROUPED,
    {"lora_B_layout": "rank_major", "unsloth_fused_expert_lora": {"parameters": {"gate_up_proj": GROUPED}}},
    {"auto_mapping": {"unsloth_fixed": True, "unsloth_fused_expert_lora": GROUPED}},
]


@pytest.mark.parametrize("record", PACKINGS)
def test_factors_in_unsloths_packing(made, merge, adapter, out, record):
    model = adapted(made(), adapter, target_modules=[], target_parameters=STACKS[:1])
    tensors = tiny.load_file(adapter / ADAPTER_FILE)
    regrouped = {name: b.unflatten(1, (-1, 4)).mT.flatten(1) for name, b in tensors.items() if "lora_B" in name}
    tiny.save(adapter / ADAPTER_FILE, {name: tensor.clone() for name, tensor in (tensors | regrouped).items()})
    with editing(adapter / "adapter_config.json") as config:
        config["auto_mapping"] = {"unsloth_fixed": True}
    assert "does not say how" in merge(made(), status=2).error
    with editing(adapter / "adapter_config.json") as config:
        config |= record
    merge(made())
    assert_merged(out, model)


def test_the_named_base_is_the_default_and_another_is_refused(made, cli, merge, adapter, out, tmp_path):
    base, other = made("bf16", "llama"), tmp_path / "instruct"
    model = adapted(base, adapter, target_modules=ATTENTION)
    surgeon.save(surgeon.map_weights(surgeon.open(base), "mlp", lambda rows: rows * 1.1, name="tune"), other)
    (other / "provenance.json").unlink()
    assert f"trained on {base}" in merge(other, status=2).error
    cli("merge-lora", "--base", other, "--adapter", adapter, "-o", out, "--allow-different-model", status=0)
    cli("merge-lora", "--adapter", adapter, "-o", out, "--force", status=0)
    assert_merged(out, model)
    assert str(base) not in "".join(path.read_text() for path in out.glob("*.json"))


@pytest.mark.parametrize(("folder", "warns"), [("Tiny-8B-Base", True), ("tiny-8b-bf16", False), ("model", False)])
def test_a_base_that_is_not_at_hand_is_judged_by_its_name(made, merge, adapter, tmp_path, folder, warns):
    write_adapter(adapter, factors(Q, 128, 128), base_model_name_or_path="org/Tiny-8B-bnb-4bit")
    notes = merge(shutil.copytree(made("bf16", "llama"), tmp_path / folder)).err
    assert "trained on org/Tiny-8B-bnb-4bit" in notes and ("another model" in notes) == warns


def in_hub_cache(folder, cache, hub_id):
    root = cache / f"models--{hub_id.replace('/', '--')}"
    snapshot = shutil.copytree(folder, root / "snapshots" / ("ab" * 20))
    (root / "refs").mkdir()
    (root / "refs/main").write_text(snapshot.name)
    return snapshot


def test_the_named_base_is_found_in_the_hub_cache(made, merge, adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    in_hub_cache(made("bf16", "llama"), tmp_path, "org/base")
    write_adapter(adapter, factors(Q, 128, 128), base_model_name_or_path="org/base")
    assert "has other weights" in merge(made("bf16", "llama", seed=1), status=2).error
    assert "weights agree" in merge(made("bf16", "llama")).err


def test_a_trainers_folder_leads_to_its_last_checkpoint(cli, tmp_path, out):
    for step in (4, 12, 8):
        write_adapter(tmp_path / f"checkpoint-{step}", factors(Q, 128, 128))
    assert "'checkpoint-12'" in cli("merge-lora", "--adapter", tmp_path, "-o", out).error


def test_inspect_shows_an_adapter_as_one(cli, adapter):
    write_adapter(adapter, factors(Q, 128, 128), base_model_name_or_path="org/base")
    shown = cli("inspect", adapter, status=0)
    assert "is an adapter" in cli("inspect", adapter, "--serve").error
    assert "org/base" in shown.out and "rank 2" in shown.out and "vLLM" not in shown.out and not shown.err


def test_base_and_adapter_cannot_be_swapped_or_be_one_model(made, cli, adapter, out):
    write_adapter(adapter, factors(Q, 128, 128))
    base = made("bf16", "llama")
    assert "cannot be the base" in cli("merge-lora", "--base", adapter, "--adapter", base, "-o", out).error
    assert "adapter_config.json is absent" in cli("merge-lora", "--base", base, "--adapter", base, "-o", out).error


def test_check_names_an_adapter_and_repair_merges_it(made, cli, adapter, out):
    base = made("bf16", "llama")
    model = adapted(base, adapter, target_modules=ATTENTION)
    for _ in ("without a config", "with one"):
        (finding,) = cli("check", adapter, "--json", status=1).json["findings"]
        assert finding["code"] == "adapter-only" and "merge-lora" in finding["fix"]
        cli("repair", adapter, "-o", out, status=1)
        shutil.copy(base / "config.json", adapter)
    cli("repair", adapter, "--from", base, "-o", out, status=0)
    assert_merged(out, model)


def test_a_model_that_was_saved_with_its_wrappers_is_merged_by_repair(made, cli, adapter, out, tmp_path):
    base = made("bf16", "qwen2")
    model = adapted(
        base, adapter, target_modules=[*ATTENTION, "embed_tokens"], modules_to_save=["lm_head"], use_dora=True
    )
    folder = tiny.Model(model.state_dict(), config_of(base)).write(tmp_path / "whole")
    (finding,) = cli("check", folder, "--json", status=1).json["findings"]
    assert finding["code"] == "lora-unmerged"
    assert "adapter_config.json" in cli("repair", folder, "-o", out, status=1).out
    shutil.copy(adapter / "adapter_config.json", folder)
    with editing(folder / "config.json") as config:
        config["dtype"] = "float32"
    cli("repair", folder, "-o", out, status=0)
    assert_merged(out, model)
    assert not (out / "adapter_config.json").exists()


def test_it_is_a_pass_of_recipes_and_can_be_followed_by_others(made, cli, adapter, out, tmp_path):
    base = made("bf16", "llama")
    write_adapter(adapter, factors(Q, 128, 128))
    (tmp_path / "recipe.toml").write_text(
        f'[sources]\nmodel = "{base}"\nlora = "adapter"\n[[pass]]\nname = "merge_lora"\nadapter = "lora"\n'
        '[[pass]]\nname = "quantize"\nselect = "attention"\nscheme = "fp8-block"\n'
    )
    cli("run", tmp_path / "recipe.toml", "-o", out, status=0)
    surgeon.save(surgeon.merge_lora(surgeon.open(base), surgeon.open(adapter)), tmp_path / "merged")
    surgeon.save(surgeon.quantize(surgeon.open(tmp_path / "merged"), "attention", "fp8-block"), tmp_path / "stepwise")
    stepwise = tiny.load(tmp_path / "stepwise")
    assert all(tiny.same(tensor, stepwise[name]) for name, tensor in tiny.load(out).items())
