"""check --against and repair --from, and the structural edits whose removals they respect."""

import json
import os
import shutil
import subprocess
import sys

import chat
import oracles
import pytest
import tiny
import torch
import transformers
from mock_hub import MockHub
from oracles import config_of, contents, editing
from test_merge_lora import factors, write_adapter

import ckpt_surgeon as surgeon


@pytest.fixture
def original(copy):
    return chat.equipped(copy("bf16", "dense"))


@pytest.fixture
def tuned(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tuned")


@pytest.fixture
def compare(cli, original):
    def run(folder):
        messages = {}
        for finding in cli("check", folder, "--against", original, "--json").json["findings"]:
            messages[finding["code"]] = f"{messages.get(finding['code'], '')} {finding['message']}"
        return messages

    return run


@pytest.fixture
def restore(cli, compare, original, out):
    def run(folder):
        before = contents(folder), contents(original)
        cli("repair", folder, "--from", original, "-o", out, status=0)
        assert compare(out).keys() <= {"changed"} and (contents(folder), contents(original)) == before
        cli("verify", out, status=0)
        return out

    return run


def test_an_untouched_copy_has_lost_nothing(tuned, compare, cli, original, out):
    assert compare(tuned) == {}
    assert "Nothing to do" in cli("repair", tuned, "--from", original, "-o", out, status=0).out


@pytest.mark.parametrize("model_class", [transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM])
def test_what_saving_through_transformers_loses_comes_back(original, compare, restore, tmp_path, model_class):
    model = model_class.from_pretrained(original)
    with torch.no_grad():
        model.lm_head.weight *= 1.25
    model.save_pretrained(tuned := tmp_path / "tuned")
    lost = {"lost-mtp", "lost-processor", "lost-tokenizer", "lost-template"}
    if model_class is transformers.AutoModelForCausalLM:
        lost.add("lost-vision")
    assert compare(tuned).keys() - {"changed"} == lost
    out = restore(tuned)
    wanted, found = tiny.load(original) | {"lm_head.weight": model.lm_head.weight.data}, tiny.load(out)
    assert found.keys() == wanted.keys() and all(tiny.same(found[name], wanted[name]) for name in wanted)
    assert oracles.kl(model, oracles.loaded(out)) < 1e-4 and chat.rendered(out) == chat.rendered(original)


def test_the_users_own_changes_stay(tuned, compare, restore):
    tokenizer = chat.tokenizer()
    tokenizer.add_tokens(["<mine>"])
    tokenizer.chat_template, tokenizer.pad_token = "Mine: " + chat.TEMPLATE, chat.START
    tokenizer.save_pretrained(tuned)
    with editing(tuned / "tokenizer_config.json") as settings:
        del settings["model_max_length"]
    with editing(tuned / "generation_config.json") as generation:
        generation |= {"eos_token_id": 243, "top_k": 5}
    with editing(tuned / "config.json") as config:
        del config["text_config"]["rope_parameters"]["mrope_section"], config["image_token_id"]
        config["text_config"]["max_position_embeddings"] = 99
    found = compare(tuned)
    assert all(word in found["changed"] for word in ("<mine>", "template", "pad_token", "top_k", "max_position"))
    assert all(word in found["lost-setting"] for word in ("model_max_length", "mrope_section", "image_token_id"))
    assert chat.END in found["lost-stop-token"]

    out = restore(tuned)
    restored = transformers.AutoTokenizer.from_pretrained(out)
    assert (restored.encode("<mine>"), restored.pad_token, restored.model_max_length) == ([243], chat.START, 512)
    generation, settings = chat.read(out, "generation_config.json"), config_of(out)["text_config"]
    assert (sorted(generation["eos_token_id"]), generation["top_k"]) == ([chat.END_ID, chat.END_OF_TURN_ID, 243], 5)
    assert (settings["max_position_embeddings"], settings["rope_parameters"]["mrope_section"]) == (99, [3, 3, 2])
    assert chat.rendered(out).startswith("Mine: ")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "chat_template.jinja", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["absent", "cut short"])
def test_a_lost_or_broken_file_comes_back(tuned, original, restore, name, damage):
    if damage == "absent":
        (tuned / name).unlink()
    else:
        (tuned / name).write_bytes((original / name).read_bytes()[:40])
    read = str if name.endswith(".jinja") else json.loads
    assert read((restore(tuned) / name).read_text()) == read((original / name).read_text())


def test_lost_modules_come_back_in_a_quantized_checkpoint(restore, tmp_path, original):
    model = tiny.make("auto-round", "dense", mtp=False)
    lost = ("model.visual.", f"{tiny.LAYERS}.2.input_layernorm")
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(lost)}
    found = tiny.load(restore(chat.equipped(model.write(tmp_path / "int4"))))
    assert all(tiny.same(found[n], t) for n, t in tiny.load(original).items() if n.startswith((*lost, "mtp.")))
    assert all(tiny.same(found[name], tensor) for name, tensor in model.tensors.items())


def test_the_older_spelling_of_rope_settings_is_no_loss(copy, cli, tmp_path):
    new = copy("bf16", "llama")
    old = shutil.copytree(new, tmp_path / "old")
    with editing(old / "config.json") as config:
        config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "torch_dtype": config.pop("dtype")}
    for folder, other in ((new, old), (old, new)):
        assert cli("check", folder, "--against", other, "--json").json["findings"] == []


def test_lost_rope_scaling_comes_back(copy, cli, tmp_path, out):
    original, scaling = copy("bf16", "llama"), {"rope_type": "linear", "factor": 4.0}
    with editing(original / "config.json") as config:
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    tuned = shutil.copytree(original, tmp_path / "tuned")
    with editing(original / "config.json") as config:
        config["rope_scaling"] = scaling
    cli("repair", tuned, "--from", original, "-o", out, status=0)
    assert config_of(out)["rope_scaling"] == scaling


@pytest.mark.parametrize(("own_pieces", "is_lost"), [(b"pieces", True), (b"pieces, and mine", False)])
def test_the_originals_tokenizer_never_hides_another_vocabulary(original, tuned, compare, own_pieces, is_lost):
    (tuned / "tokenizer.json").unlink()
    (tuned / "tokenizer.model").write_bytes(own_pieces)
    (original / "tokenizer.model").write_bytes(b"pieces")
    assert ("lost-tokenizer" in compare(tuned)) == is_lost


def test_what_a_restored_file_cannot_bring_back_is_said(original, cli, tmp_path, out):
    tuned = chat.equipped(tiny.make("bf16", "dense", overrides={"vocab_size": 264}).write(tmp_path / "grown"))
    (tuned / "tokenizer.json").write_text("{")
    warnings = cli("repair", tuned, "--from", original, "-o", out, status=0).err
    assert "Any change of yours is lost" in warnings and "If you added tokens" in warnings


def test_a_template_that_cannot_place_images_is_named(original, tmp_path, cli, compare, out):
    with editing(original / "config.json") as config:
        config["image_token_id"] = chat.END_ID
    surgeon.save(surgeon.text_only(surgeon.open(original)), tmp_path / "text")
    (tmp_path / "text" / "provenance.json").unlink()
    (original / "chat_template.jinja").write_text(f"{{% if images %}}{chat.END}{{% endif %}}{chat.TEMPLATE}")
    assert f"has no {chat.END}" in cli("repair", tmp_path / "text", "--from", original, "-o", out, status=0).err
    assert "cannot hold images" in compare(out)["changed"]


@pytest.mark.parametrize("damage", [None, 7, [["mtp"]]])
def test_a_damaged_record_of_a_drop_excuses_no_loss(original, compare, out, damage):
    surgeon.save(surgeon.drop(surgeon.open(original), "mtp"), out)
    assert "lost-mtp" not in compare(out)
    with editing(out / "provenance.json") as record:
        record["predicate"]["buildDefinition"]["externalParameters"]["passes"][0]["modules"] = damage
    assert "lost-mtp" in compare(out)


def test_set_config_questions_a_key_that_looks_misspelt(original):
    edited = surgeon.set_config(surgeon.open(original), {"max_postion_embedings": 5, "mine": 1})
    (warning,) = (remark.text for remark in edited.remarks if remark.severity == "warning")
    assert "Did you mean 'max_position_embeddings'" in warning


def test_another_model_is_refused(tuned, made, cli, out):
    assert "not made from" in cli("check", tuned, "--against", made("bf16", "llama")).error
    headless, unrelated = made("bf16", "dense", mtp=False), made("bf16", "dense", seed=1)
    assert "Name the model that it was trained" in cli("repair", headless, "--from", unrelated, "-o", out).error


@pytest.mark.parametrize("dialect", ["bf16", "fp8", "ct", "auto-round", "gptq"])
def test_text_only(copy, cli, out, dialect):
    source = chat.equipped(copy(dialect, "dense"))
    surgeon.save(surgeon.text_only(surgeon.open(source)), out)
    assert config_of(out)["architectures"] == ["Qwen3_5ForCausalLM"] and not list(out.glob("*processor*"))
    assert "language_model" not in json.dumps(config_of(out))
    wanted = {n.replace("language_model.", ""): t for n, t in tiny.load(source).items() if "visual" not in n}
    found = tiny.load(out)
    assert found.keys() == wanted.keys() and all(tiny.same(found[name], wanted[name]) for name in wanted)
    findings = cli("check", out, "--against", source, "--json").json["findings"]
    assert [finding for finding in findings if finding["severity"] != "note"] == []
    if dialect in ("bf16", "ct"):
        assert oracles.kl(oracles.loaded(source), oracles.loaded(out)) < 1e-4
    with pytest.raises(surgeon.SurgeonError, match="text-only already"):
        surgeon.text_only(surgeon.open(out))


YARN = {"factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("family", ["moe", "llama"])
@pytest.mark.parametrize(
    "values",
    [{"rope_scaling": {"type": "yarn", **YARN}, "rope_theta": 5e5}, {"rope_parameters": {"rope_type": "yarn", **YARN}}],
)
def test_set_config_puts_settings_where_the_language_model_reads_them(made, out, family, values):
    base = made("bf16", family)
    surgeon.save(surgeon.set_config(surgeon.open(base), values | {"sliding_window": 32, "mine": 1}), out)
    old, new = (transformers.AutoConfig.from_pretrained(folder) for folder in (base, out))
    wanted = old.get_text_config().rope_parameters | YARN | {"rope_type": "yarn"}
    wanted["rope_theta"] = values.get("rope_theta", wanted["rope_theta"])
    assert wanted.items() <= new.get_text_config().rope_parameters.items()
    assert new.get_text_config().sliding_window == 32 and new.mine == 1


def test_set_config_in_a_recipe(original, cli, compare, out, tmp_path):
    (tmp_path / "recipe.toml").write_text(
        '[sources]\nmodel = "bf16"\n[[pass]]\nname = "set_config"\nremove = ["attention_dropout"]\n'
        "values = { max_position_embeddings = 777, rope_parameters.rope_theta = 5.0 }\n"
        '[[pass]]\nname = "set_config"\nfile = "generation_config.json"\nvalues = { top_k = 3 }\n'
    )
    cli("run", tmp_path / "recipe.toml", "-o", out, status=0)
    wanted = config_of(original)
    del wanted["text_config"]["attention_dropout"]
    wanted["text_config"]["max_position_embeddings"] = 777
    wanted["text_config"]["rope_parameters"]["rope_theta"] = 5.0
    assert config_of(out) == wanted and chat.read(out, "generation_config.json")["top_k"] == 3
    assert compare(out).keys() == {"changed"}


@pytest.mark.parametrize("value", [float("nan"), float("inf"), {"factor": [1, float("nan")]}])
def test_set_config_refuses_what_is_no_finite_number(original, value):
    checkpoint = surgeon.set_config(surgeon.open(original), {"time_step_limit": [0, float("inf")]})
    with pytest.raises(surgeon.SurgeonError, match="must be a finite number"):
        surgeon.set_config(checkpoint, {"mine": value})


def test_set_config_refuses_unknown_keys_and_a_broken_result(original, out):
    checkpoint = surgeon.open(original)
    with pytest.raises(surgeon.SurgeonError, match="attention_dropout"):
        surgeon.set_config(checkpoint, remove="attention_dropot")
    with pytest.raises(surgeon.SurgeonError, match="hidden_size"):
        surgeon.save(surgeon.set_config(checkpoint, {"hidden_size": 64}), out)
    assert checkpoint.config == config_of(original)


def test_sources_on_the_hub(made, cli, tmp_path, out):
    """Comparing reads no weight, and merging from there gives what it gives from a folder."""
    sizes = {"moe_intermediate_size": 1024}
    base, adapter = made(overrides=sizes), tmp_path / "adapter"
    write_adapter(adapter, factors(f"{tiny.LAYERS}.0.mlp.experts", 2048, 128, rank=8))

    def run(*args):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        command = [sys.executable, "-m", "ckpt_surgeon", *args]
        return subprocess.check_output(command, env=environment | hub.environment(tmp_path / "home"), text=True)

    with MockHub({"org/base": base, "org/adapter": adapter}) as hub:
        assert "lost-mtp" in run("check", made(mtp=False, overrides=sizes), "--against", "org/base")
        assert hub.sent < surgeon.open(base).nbytes / 10
        run("merge-lora", "--base", "org/base", "--adapter", "org/adapter", "-o", out)
    cli("merge-lora", "--base", base, "--adapter", adapter, "-o", tmp_path / "local", status=0)
    wanted = tiny.load(tmp_path / "local")
    assert all(tiny.same(tensor, wanted[name]) for name, tensor in tiny.load(out).items())
