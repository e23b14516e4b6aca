"""The commands of docs/finetune.md, and sealing."""

import json
import re
import shlex

import chat
import pytest
import tiny
import torch
import transformers
from oracles import contents
from test_merge_lora import adapted

import ckpt_surgeon as surgeon


def history(folder):
    definition = chat.read(folder, "provenance.json")["predicate"]["buildDefinition"]
    builds = [*definition["internalParameters"]["history"], definition["externalParameters"]]
    return [step for build in builds for step in build["passes"]]


@pytest.mark.slow
@pytest.mark.parametrize(("start", "other_start"), [("./adapter", "./finetune"), ("./finetune", "./adapter")])
def test_the_walk_through(request, copy, cli, tmp_path, monkeypatch, start, other_start):
    base = chat.equipped(copy("bf16"))
    model = adapted(base, tmp_path / "adapter", transformers.AutoModelForCausalLM, target_modules=["q_proj"])
    model.merge_and_unload().to(torch.bfloat16).save_pretrained(tmp_path / "finetune")
    (tmp_path / "other.jsonl").write_text(json.dumps({"text": "Pack my box with five dozen liquor jugs. " * 3}))
    (tmp_path / "train.jsonl").write_text(json.dumps({"text": "The quick brown fox jumps over the lazy dog. " * 9}))
    monkeypatch.chdir(tmp_path)

    page = (request.config.rootpath / "docs/finetune.md").read_text()
    results = {}
    for line in re.findall(r"^ckpt-surgeon (.*)$", page, re.MULTILINE):
        words = [base if word == "$BASE" else word for word in shlex.split(line)]
        if words[0] == "seal":
            with (tmp_path / "release/README.md").open("a") as card:
                card.write("\nA model for testing.\n")
        if other_start not in words and "demo/" not in line:
            results[words[0]] = cli(*words, "--json", status=0).json

    assert {finding["severity"] for finding in results["check"]["findings"]} <= {"note"}
    (scores,) = results["eval"]["candidates"]
    assert 0 < scores["kl"] < 0.05 and "mtp_acceptance" in scores
    assert results["seal"]["changed"] == ["README.md"] and "--speculative-config" in json.dumps(results["inspect"])
    release = surgeon.open(tmp_path / "release")
    assert {"INT4 g128", "FP8 block"} <= {module.label for module in release.modules.values()}
    assert tiny.same(tiny.load(tmp_path / "release")["mtp.fc.weight"], tiny.load(base)["mtp.fc.weight"])
    assert release.select("vision") and chat.rendered(tmp_path / "release") == chat.rendered(base)
    assert "INT4 g128" in (tmp_path / "release/README.md").read_text()


@pytest.fixture
def build(cli, made, out):
    flags = ("--select", "mlp", "--scheme", "fp8-block", "-o", out)
    return lambda *more: cli("quantize", made("bf16", "llama"), *flags, *more, status=0)


def test_sealing_records_the_edits_and_writes_only_the_manifest(build, cli, out, tmp_path):
    build()
    assert cli("seal", out, "--json", status=0).json["written"] is False
    (out / "README.md").write_text("Mine.\n")
    (out / "chat_template.jinja").write_text(chat.TEMPLATE)
    (out / "LICENSE").unlink()
    cli("verify", out, status=1)
    before = contents(out)
    cli("seal", out, status=0)
    cli("verify", out, status=0)
    assert [name for name, digest in contents(out).items() if before.get(name) != digest] == ["provenance.json"]
    first, second = history(out)
    assert (first["name"], second["name"]) == ("quantize", "seal")
    assert second["parameters"] == {"changed": ["README.md"], "added": ["chat_template.jinja"], "removed": ["LICENSE"]}
    assert "seal" in cli("inspect", out, "--verbose", status=0).out
    build("--force")
    assert (tmp_path / "out.edited/README.md").read_text() == "Mine.\n"


def test_changed_weights_are_not_sealed(build, cli, out):
    build()
    shard = next(out.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-2] + b"\x01\x02")
    before = contents(out)
    assert shard.name in cli("seal", out).error and contents(out) == before
