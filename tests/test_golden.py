"""Our decoders against samples that GPTQModel, auto-round and ModelOpt wrote and decoded (scripts/make_golden.py).

The values must be equal, with no tolerance. The integer tools decode to float16, which rounds each exact product once,
so ours are rounded to the sample's dtype before they are compared.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import ckpt_surgeon as surgeon

GOLDEN = Path(__file__).parent / "golden"
DOWN, UP = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.up_proj"
SAMPLES = sorted(path.parent.name for path in GOLDEN.glob("*/origin.json"))
ACT_ORDER = "gptq-v1-act-order"
# test_modelopt.py repacks ModelOpt's samples.
REPACKABLE = [name for name in SAMPLES if not name.startswith("modelopt") and name != ACT_ORDER]


def tools_values(sample):
    with np.load(GOLDEN / sample / "decoded.npz") as archive:
        return {name: archive[name] for name in (DOWN, UP)}


def assert_has_the_tools_values(checkpoint, sample):
    for name, wanted in tools_values(sample).items():
        module = checkpoint.modules[name]
        assert module.scheme.quantized
        np.testing.assert_array_equal(module.values().astype(wanted.dtype), wanted, strict=True)


def test_every_tool_has_samples():
    tools = {json.loads((GOLDEN / sample / "origin.json").read_text())["tool"] for sample in SAMPLES}
    assert tools == {"gptqmodel", "auto-round", "nvidia-modelopt"}


@pytest.mark.parametrize("sample", SAMPLES)
def test_decodes_to_the_tools_values(sample):
    assert_has_the_tools_values(surgeon.open(GOLDEN / sample), sample)


@pytest.mark.parametrize("sample", SAMPLES)
def test_check_finds_nothing_wrong(cli, sample):
    findings = cli("check", GOLDEN / sample, "--values", "--json").json["findings"]
    codes = {f["code"] for f in findings if f["severity"] != "note"} - {"tokenizer-absent"}
    assert codes == ({"activation-order"} if sample == ACT_ORDER else set())


@pytest.mark.parametrize("sample", REPACKABLE)
def test_repacking_keeps_the_tools_values(out, sample):
    surgeon.save(surgeon.int4_experts(surgeon.open(GOLDEN / sample)), out)
    repacked = surgeon.open(out)
    assert repacked.config["quantization_config"]["quant_method"] == "compressed-tensors"
    assert {f"{DOWN}.weight_packed", f"{UP}.weight_packed"} <= repacked.tensors.keys()
    assert_has_the_tools_values(repacked, sample)


def test_act_order_is_not_repacked(out):
    with pytest.raises(surgeon.SurgeonError, match="act-order"):
        surgeon.save(surgeon.int4_experts(surgeon.open(GOLDEN / ACT_ORDER)), out)
    assert not out.exists()


def test_the_samples_hold_the_hard_cases():
    def stored(sample, part):
        return load_file(GOLDEN / sample / "model.safetensors")[f"{DOWN}.{part}"]

    assert (np.diff(stored(ACT_ORDER, "g_idx")) < 0).any()
    # Rows 2 and 3 are the third and fourth 4-bit fields of the first word. Row 2 has the zero point 0, which GPTQModel
    # stores in v1 as 15 with a borrow from row 3.
    v1, v2 = stored("gptq-v1-4bit-asym", "qzeros")[0, 0], stored("gptq-v2-4bit-asym", "qzeros")[0, 0]
    assert (v2 >> 8 & 15, v1 >> 8 & 15) == (0, 15)
    assert v1 >> 12 & 15 == (v2 >> 12 & 15) - 2
