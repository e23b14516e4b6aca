import json

import pytest
import tiny
from oracles import editing

import ckpt_surgeon as surgeon


def as_printed(data):
    return json.loads(json.dumps(data))


def test_check_returns_what_the_command_prints(cli, copy, made):
    folder = copy("gptq")
    next(folder.glob("*00002*")).unlink()
    report = surgeon.check(folder, values=True, tp=2)
    assert report["findings"][0]["code"] == "file-missing"
    assert as_printed(report) == cli("check", folder, "--values", "--tp", 2, "--json", status=1).json
    headless = made(mtp=False)
    report = surgeon.check(surgeon.open(headless), against=made())
    assert report["findings"] and as_printed(report) == cli("check", headless, "--against", made(), "--json").json


@pytest.mark.parametrize(
    ("keywords", "flags"),
    [
        ({}, ()),
        ({"tensors": "lm_head.*"}, ("--tensors", "lm_head.*")),
        ({"serve": True, "tp": 2, "engine": "sglang"}, ("--serve", "--tp", 2, "--engine", "sglang")),
    ],
)
def test_inspect_returns_what_the_command_prints(cli, made, keywords, flags):
    assert as_printed(surgeon.inspect(made("fp8"), **keywords)) == cli("inspect", made("fp8"), *flags, "--json").json


def test_diff_returns_what_the_command_prints(cli, made):
    report = surgeon.diff(made(), surgeon.open(made("fp8")))
    assert report["modules"] and report == cli("diff", made(), made("fp8"), "--json").json


@pytest.mark.parametrize("dialect", ["bf16", "auto-round"])
def test_an_unsaved_result_is_described_as_it_will_be_saved(made, out, dialect):
    result = surgeon.quantize(surgeon.open(made(dialect)), "shared-experts", "fp8-channel")
    surgeon.save(result, out)
    assert surgeon.diff(result, out)["identical"]
    planned, stored = surgeon.inspect(result), surgeon.inspect(out)
    assert all(planned[key] == stored[key] for key in stored.keys() - {"history", "roles"})
    assert sorted(planned["roles"], key=str) == sorted(stored["roles"], key=str)
    assert not [finding for finding in surgeon.check(result)["findings"] if finding["severity"] == "error"]
    assert surgeon.check(surgeon.drop(result, "layers.1"))["findings"][0]["code"] == "module-missing"
    with pytest.raises(surgeon.SurgeonError, match="Save it first"):
        surgeon.check(result, values=True)


def test_repair_and_verify(cli, copy, out):
    folder = copy("gptq")
    with editing(folder / "config.json") as config:
        config["text_config"]["vocab_size"] = 512
    surgeon.save(surgeon.repair(folder), out)
    assert json.loads((out / "config.json").read_text())["text_config"]["vocab_size"] == 256
    assert surgeon.verify(out)["ok"]
    (out / tiny.INDEX).unlink()
    assert surgeon.verify(str(out)) == cli("verify", out, "--json", status=1).json
    next(folder.glob("*00002*")).unlink()
    with pytest.raises(surgeon.SurgeonError, match="cannot be mended"):
        surgeon.repair(folder)
