"""EAGLE3 and DFlash drafters: inspect, check, repair, quantize and trim-drafter."""

import json
import random
import shlex
from collections import Counter

import chat
import drafters
import oracles
import pytest
import tiny
import torch
from drafters import FORMS, VOCABULARY
from flags import with_defaults
from safetensors.torch import load_file

import ckpt_surgeon as surgeon
from ckpt_surgeon.core import tensor as tensors

EVEN = list(range(0, VOCABULARY, 2))
SPECIAL = {2, 240, 241, 242}  # The first is the config's end token.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat.equipped(tiny.make("bf16", "llama").write(tmp_path_factory.mktemp("target") / "model"))


@pytest.fixture
def drafter(tmp_path):
    return lambda form, kept=None: drafters.write(drafters.make(form, kept), tmp_path / "drafter")


@pytest.fixture
def text(tmp_path):
    """Later letters are more frequent, so that the lowest ids are not the answer."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    (path := tmp_path / "text.txt").write_text("".join(random.Random(0).choices(letters, range(1, 27), k=5000)))
    return path


def ids_of(text):
    return chat.tokenizer()(text, add_special_tokens=False, verbose=False)["input_ids"]


def kept_in(folder):
    """By vLLM's formula."""
    offsets = tiny.load(folder)["d2t"]
    return (torch.arange(len(offsets)) + offsets).tolist()


def codes(cli, folder):
    return [finding["code"] for finding in cli("check", folder, "--values", "--json").json["findings"]]


@pytest.mark.parametrize(("form", "tokens"), list(zip(FORMS, (3, 4, 4, 7, 3), strict=True)))
def test_a_sound_drafter_is_described_and_served(cli, model, drafter, form, tokens):
    folder, method = drafter(form), form.partition("-")[0]
    assert codes(cli, folder) == []
    facts = cli("inspect", folder, "--json").json
    assert (facts["drafter"]["method"], facts["drafter"]["drafts"]) == (method, tokens)
    stored = load_file(folder / "model.safetensors")
    assert facts["bytes_per_token"] == sum(t.nbytes for name, t in stored.items() if "embed" not in name)
    serve = cli("inspect", model, "--drafter", folder, "--json").json["serve"]
    wanted = {"method": method, "model": str(folder), "num_speculative_tokens": tokens}
    assert json.loads(shlex.split(serve["command"])[-1]) == wanted and serve["cautions"] == []


@pytest.mark.parametrize(
    ("top", "nested", "tokens"),
    [(None, {"block_size": 10}, 9), (8, {"sample_from_anchor": True}, 8), (None, {}, 15)],
)
def test_the_block_size_is_read_and_never_assumed_in_silence(cli, model, drafter, top, nested, tokens):
    with oracles.editing((folder := drafter("dflash")) / "config.json") as config:
        config["block_size"] = top
        config["dflash_config"] |= nested
    report = cli("inspect", model, "--drafter", folder, status=0).out
    assert f'"num_speculative_tokens": {tokens}}}' in report and ("no block_size" in report) == (tokens == 15)


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda m: m.tensors.pop("d2t"), ["module-missing"]),
        (lambda m: m.tensors.pop("lm_head.weight"), ["module-missing"]),
        (lambda m: m.tensors.pop("midlayer.hidden_norm.weight"), ["module-missing"]),
        (lambda m: m.tensors.pop("t2d"), []),
        (lambda m: m.tensors.update({"fc.weight": torch.ones(128, 256).bfloat16()}), ["tensor-shape"]),
        (lambda m: m.tensors.update(d2t=torch.tensor(EVEN)), ["draft-vocabulary"]),
        (lambda m: m.tensors.update(d2t=-torch.arange(128)), ["draft-vocabulary"]),
        (lambda m: m.tensors.update(d2t=m.tensors["d2t"].bfloat16()), ["draft-vocabulary"]),
        (lambda m: m.tensors.update(d2t=m.tensors["d2t"][:100]), ["draft-vocabulary"]),
        (lambda m: m.tensors.update(d2t=torch.zeros(300).long()), ["draft-vocabulary"]),
        (lambda m: m.tensors.update(d2t=m.tensors["d2t"].reshape(2, 64)), ["draft-vocabulary"]),
        (lambda m: m.tensors.update(t2d=~m.tensors["t2d"]), ["draft-vocabulary"]),
    ],
)
def test_check_finds_damage(cli, tmp_path, change, found):
    change(damaged := drafters.make("eagle3", EVEN))
    assert codes(cli, drafters.write(damaged, tmp_path / "in")) == found


@pytest.mark.parametrize(
    ("kept", "change", "code"),
    [
        (EVEN, lambda m: m.config.pop("draft_vocab_size"), "config-dimension"),
        (EVEN, lambda m: m.config["transformer_layer_config"].update(intermediate_size=512), "config-dimension"),
        (EVEN, lambda m: m.tensors.update({"model.fc.weight": m.tensors.pop("fc.weight")}), "surplus-prefix"),
        (list(range(VOCABULARY)), lambda m: None, "drafter-config"),
    ],
)
def test_repair_mends_a_drafter(cli, tmp_path, out, kept, change, code):
    sound, damaged = (drafters.make("eagle3-speculators", kept) for _ in range(2))
    change(damaged)
    assert codes(cli, source := drafters.write(damaged, tmp_path / "in")) == [code]
    cli("repair", source, "-o", out, status=0)
    assert codes(cli, out) == [] and oracles.config_of(out) == sound.config
    assert tiny.load(out).keys() == sound.tensors.keys() - ({"d2t"} if len(kept) == VOCABULARY else set())


@pytest.mark.parametrize("form", ["eagle3", "eagle3-qwen3", "dflash-speculators"])
def test_quantize_declares_the_names_that_vllm_asks_about(cli, drafter, tmp_path, out, form):
    source = drafter(form, EVEN)
    report = cli("quantize", source, "--select", "attention,lm-head", "--scheme", "int8", "-o", out, status=0)
    assert "warning" not in report.err and codes(cli, out) == []
    config = oracles.config_of(out)
    quantization = oracles.QuantizationConfig.model_validate(config["quantization_config"])
    for name in ("model.layers.36.self_attn.qkv_proj", "model.layers.36.qkv_proj", "lm_head"):
        assert oracles.group_for(quantization, name).weights.num_bits == 8
    for name in ("model.layers.36.mlp.gate_up_proj", "model.fc"):
        assert oracles.group_for(quantization, name) is None
    assert config.get("transformer_layer_config", {}).get("has_own_lm_head") == ("dflash" in form or None)
    before, decoded = load_file(source / "model.safetensors"), oracles.decompressed(out)
    assert decoded.keys() == before.keys()
    assert all(oracles.relative_error(decoded[name], before[name]) < 0.01 for name in before)
    cli("quantize", out, "--select", "*", "--scheme", "bf16", "-o", tmp_path / "back", status=0)
    assert all(tiny.same(tiny.load(tmp_path / "back")[name], before[name]) for name in ("d2t", "t2d"))


def test_the_engine_version_is_enough_for_the_drafter_too(cli, model, drafter, out):
    def version(folder):
        return cli("inspect", model, "--drafter", folder, "--json").json["serve"]["min_version"]

    cli("quantize", folder := drafter("dflash"), "--select", "mlp", "--scheme", "int8", "-o", out, status=0)
    assert (version(folder), version(out)) == ("0.20", "0.32")
    assert "has no DFlash" in cli("check", folder, "--engine", "vllm@0.19", status=1).out
    with oracles.editing(folder / "config.json") as config:
        config["architectures"] = ["DFlash2DraftModel"]
    assert version(folder) == "0.32"


def test_a_trimmed_dflash_drafter_is_untried_in_sglang(cli, model, drafter):
    report = cli("inspect", model, "--drafter", drafter("dflash-speculators", EVEN), "--engine", "sglang", status=0)
    assert "reduced head has not been tried" in report.out


def test_a_full_head_in_another_order_is_a_fault_that_trimming_ends(cli, model, drafter, text, out):
    source = drafter("eagle3", list(reversed(range(VOCABULARY))))
    assert codes(cli, source) == ["draft-vocabulary"]
    cli("trim-drafter", source, "--model", model, "--text", text, "--tokens", 16, "-o", out, status=0)
    wanted = load_file(source / "model.safetensors")["lm_head.weight"].flip(0)[kept_in(out)]
    assert tiny.same(tiny.load(out)["lm_head.weight"], wanted) and codes(cli, out) == []


def test_a_head_is_not_trimmed_by_offsets_of_another_length(cli, model, text, tmp_path, out):
    damaged = drafters.make("eagle3")
    damaged.tensors["d2t"] = drafters.make("eagle3", EVEN).tensors["d2t"]
    arguments = ("--model", model, "--text", text, "--tokens", 16, "-o", out)
    assert "the head's 256 rows" in cli("trim-drafter", drafters.write(damaged, tmp_path / "in"), *arguments).error


def test_a_drafter_is_not_run_as_a_model(cli, drafter, text, out):
    flags = ("--select", "mlp", "--scheme", "int4", "--calibration", text, "-o", out)
    assert "runs only beside its model" in cli("quantize", drafter("eagle3"), *flags).error


def test_schemes_that_differ_between_layers_are_refused(cli, drafter, out):
    refusal = cli("quantize", drafter("dflash"), "--select", "layers.0", "--scheme", "int4", "-o", out).error
    assert "differs between this drafter's layers" in refusal and not out.exists()


@pytest.mark.parametrize(
    ("targets", "ignore", "found"),
    [
        (["Linear"], ["re:.*fc$"], []),
        (["Linear"], ["fc"], ["drafter-config"]),
        ([r"re:.*\.(q|k|v|o|gate|up|down)_proj$"], ["re:.*fc$"], ["drafter-config"]),
        ([r"re:.*layers\.(0|1)\..*_proj$"], ["re:.*fc$"], ["drafter-config"]),
    ],
)
def test_another_tools_config_is_judged_as_vllms_loader_did(cli, drafter, tmp_path, out, targets, ignore, found):
    surgeon.save(surgeon.quantize(surgeon.open(drafter("dflash")), "*", "fp8-channel"), source := tmp_path / "in")
    with oracles.editing(source / "config.json") as config:
        config["quantization_config"]["config_groups"]["group_0"]["targets"] = targets
        config["quantization_config"]["ignore"] = ignore
    (source / "provenance.json").unlink()
    assert codes(cli, source) == found
    if found:
        cli("repair", source, "-o", out, status=0)
        assert codes(cli, out) == []


@pytest.mark.parametrize("form", FORMS)
def test_trim_keeps_the_special_and_the_frequent_tokens(cli, model, drafter, text, tmp_path, out, form):
    source, held_out = drafter(form), tmp_path / "held-out.txt"
    held_out.write_text("the quick brown fox jumps over the lazy dog")
    arguments = ("--model", model, "--text", text, "--held-out", held_out, "--tokens", 16)
    report = cli("trim-drafter", source, *arguments, "-o", out, "--json", status=0).json["vocabulary"]
    wanted = sorted(SPECIAL | {token for token, _ in Counter(ids_of(text.read_text())).most_common(12)})
    result, before = tiny.load(out), load_file(source / "model.safetensors")
    head = before.pop("lm_head.weight", tiny.load(model)["lm_head.weight"])
    assert kept_in(out) == wanted == result["t2d"].nonzero()[:, 0].tolist()
    assert tiny.same(result["lm_head.weight"], head[wanted]) and all(tiny.same(result[n], before[n]) for n in before)
    measured = ids_of(held_out.read_text())
    assert report["coverage"] == sum(token in wanted for token in measured) / len(measured)
    assert oracles.config_of(out)["draft_vocab_size"] == 16 and codes(cli, out) == []


def test_the_held_out_tenth_is_not_counted(model, drafter, text, out):
    text.write_text("ab" * 450 + "z" * 95 + "a" * 5)
    trimmed = surgeon.trim_drafter(surgeon.open(drafter("eagle3")), text, tokens=7, model=surgeon.open(model))
    assert "cover 5.00% of 100 held-out tokens" in " ".join(surgeon.save(trimmed, out))
    assert set(kept_in(out)) == {0, *SPECIAL, *ids_of("ab")}


def test_of_a_chat_only_the_replies_count(cli, model, drafter, tmp_path, out):
    messages = [{"role": "user", "content": "q" * 900}, {"role": "assistant", "content": "r" * 200}]
    (text := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    cli("trim-drafter", drafter("eagle3"), "--model", model, "--text", text, "--tokens", 5, "-o", out, status=0)
    assert set(kept_in(out)) == {*SPECIAL, *ids_of("r")}


def test_a_reduced_and_quantized_head_is_trimmed_further(model, drafter, text, out, monkeypatch):
    monkeypatch.setattr(tensors, "BAND_ELEMENTS", 5 * tiny.H)
    quantized = surgeon.quantize(surgeon.open(drafter("eagle3", EVEN)), "*", "fp8-channel")
    notes = " ".join(surgeon.save(surgeon.trim_drafter(quantized, text, tokens=12, model=surgeon.open(model)), out))
    assert "already lacked 1 special token" in notes and "decoded from FP8 channel" in notes
    kept, values = kept_in(out), torch.from_numpy(quantized.modules["lm_head"].values()).bfloat16()
    assert len(kept) == 12 and set(kept) < set(EVEN)
    assert tiny.same(tiny.load(out)["lm_head.weight"], values[[token // 2 for token in kept]])


def test_a_recipe_trims_and_quantizes(cli, model, drafter, text, tmp_path, out):
    drafter("dflash")
    (tmp_path / "recipe.toml").write_text(
        f'[sources]\ndrafter = "./drafter"\nmodel = "{model}"\n'
        '[[pass]]\nname = "trim_drafter"\ntext = "text.txt"\nmodel = "model"\ntokens = 64\n'
        '[[pass]]\nname = "quantize"\nselect = "*"\nscheme = "fp8-channel"\n'
    )
    cli("run", tmp_path / "recipe.toml", "-o", out, status=0)
    head = tiny.load(model)["lm_head.weight"][kept_in(out)]
    assert oracles.relative_error(oracles.decompressed(out)["lm_head.weight"], head) < 0.03
    assert oracles.config_of(out)["has_own_lm_head"] and str(tmp_path) not in (out / "provenance.json").read_text()


def test_trim_refuses_what_it_cannot_do(cli, model, made, drafter, text, tmp_path, out):
    def refusal(source, *flags):
        return cli("trim-drafter", source, "--text", text, *with_defaults(flags, "--tokens", 16), "-o", out).error

    folder, own = drafter("dflash"), drafters.write(drafters.make("eagle3"), tmp_path / "own")
    assert "no reduced vocabulary for an MTP head" in refusal(made())
    assert "no head of its own. Name the model that it drafts for as --model" in refusal(folder)
    assert "no tokenizer.json. Name the model" in refusal(own)
    assert "tokenizer.json cannot be read" in refusal(own, "--model", made("bf16", "llama"))
    assert "special tokens alone are 4" in refusal(own, "--model", model, "--tokens", 3)
    assert "under the 256" in refusal(own, "--model", model, "--tokens", 256)
    assert "the same as --text" in refusal(own, "--model", model, "--held-out", text)
    assert "itself a drafter" in refusal(own, "--model", folder)
    with oracles.editing(folder / "config.json") as config:
        config["architectures"] = ["DFlash2DraftModel"]
    assert "DFlash2" in refusal(folder, "--model", model)
    text.write_text("short")
    assert "at least 100" in refusal(own, "--model", model) and not out.exists()
