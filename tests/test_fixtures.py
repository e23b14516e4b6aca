"""On checkpoints that upstream tools wrote, where they lie beside the checkout."""

import json
import subprocess
import sys

import oracles
import pytest
import tiny
import transformers

TEXT = (
    "A function definition creates a function object and binds it to a name in the current namespace. "
    "If the class defines this method, it is called when an attribute of the instance is not found."
)
PAIRS = [("tiny-moe", "int4"), ("tiny-moe", "int4-mtp-int4"), ("tiny-dense", "int4"), ("tiny-moe-ba", "int4-ar0.12")]


def kl_from_twin(family, folder, **options):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    model = oracles.loaded(folder, **options)
    assert str(model.dtype) == "torch.bfloat16"
    twin = family / ("bf16" if (family / "bf16").exists() else "fp8")
    return oracles.kl(oracles.loaded(twin, dtype="bfloat16"), model, ids)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "base"), PAIRS)
def test_hybrid_runs_in_stock_transformers(cli, shared, out, family, base):
    family = shared / "fixtures" / family
    command = ["hybrid", "--int4", family / base, "--fp8", family / "fp8", "-o", out]
    assert "warning" not in cli(*command, status=0).err
    assert kl_from_twin(family, out) < 0.02
    assert kl_from_twin(family, out, experts_implementation="eager") < 0.02
    assert tiny.load(out)["mtp.fc.weight"].itemsize == 2
    first = oracles.contents(out)
    cli(*command, "--force", status=0)
    assert oracles.contents(out) == first


def test_community_hybrid_is_repaired(cli, shared, out):
    family = shared / "fixtures/tiny-moe"
    cli("check", family / "community-hybrid", status=1)
    cli("repair", family / "community-hybrid", "-o", out, status=0)
    cli("check", out, "--values", status=0)
    assert kl_from_twin(family, out) < 0.02


@pytest.mark.slow
def test_healthy_fixtures_have_no_error(cli, shared):
    folders = [folder for folder in shared.glob("fixtures/*/*") if folder.name != "community-hybrid"]
    assert [cli("check", folder, "--values").status for folder in folders] == [0] * 9


@pytest.mark.slow
def test_broken_examples_come_out_as_listed(cli, shared, tmp_path):
    subprocess.run(
        [sys.executable, "-B", shared / "tools/break_checkpoint.py", shared / "fixtures", tmp_path], check=True
    )
    cases = json.loads((tmp_path / "cases.json").read_text())
    assert len(cases) >= 26
    for name, case in cases.items():
        folder, flags = (
            tmp_path / case["path"],
            ["--values"] * (case["shows_in"] == "values" or case["severity"] == "clean"),
        )
        faults = [f for f in cli("check", folder, "--json", *flags).json["findings"] if f["severity"] != "note"]
        # The INT4 fixture's own experts are one group wide, which `repair` mends along the way.
        also_regroups = any(fault["code"] == "marlin-scales" for fault in faults)
        faults = [fault for fault in faults if fault["code"] != "marlin-scales"]
        assert (faults[0]["severity"] if faults else "clean") in (case["severity"], case["also_accept"]), name
        assert not faults or any(word in f["message"] for f in faults for word in case["names"]), name
        mended = tmp_path / f"{name}-mended"
        blocking = [fault for fault in faults if fault["severity"] == "error" or not also_regroups]
        cli("repair", folder, "-o", mended, *flags, status=int(bool(blocking) and not case["repairable"]))
        if case["repairable"]:
            assert {f["severity"] for f in cli("check", mended, "--values", "--json").json["findings"]} <= {"note"}, (
                name
            )
