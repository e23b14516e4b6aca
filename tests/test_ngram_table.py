"""Flash-Next's n-gram table: quantizing, taking, declaring and counting it."""

import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import oracles
import pytest
import releases
import tiny
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from releases import TABLE

import ckpt_surgeon as surgeon
from ckpt_surgeon.analysis.memory import serving_memory
from ckpt_surgeon.engines.serve import Load

RECIPE = Path(__file__).parents[1] / "examples/qwen3.8-flash-next-spark.toml"
SHARDS = [f"{TABLE}.shard_{number}" for number in range(3)]
KEY = "ple_embedding_dtype"


def table_of(tensors):
    """The rows as vLLM computes them."""
    rows = torch.cat([tensors[f"{shard}.weight"] for shard in SHARDS])
    if rows.dtype == torch.float8_e4m3fn:
        return rows.float() * tensors[f"{TABLE}.weight_scale"].bfloat16().float()
    if rows.dtype != torch.uint8:
        return rows.float()
    scales = torch.cat([tensors[f"{shard}.weight_scale"].float() for shard in SHARDS]).repeat_interleave(16, 1)
    return unpack_fp4_from_uint8(rows, *scales.shape, dtype=torch.float32) * scales * tensors[f"{TABLE}.weight_scale_2"]


def stated(folder):
    return oracles.config_of(folder)["text_config"].get(KEY)


def with_shard(change):
    model = releases.plain("flash_next")
    model.tensors[f"{SHARDS[1]}.weight"] = change(model.tensors[f"{SHARDS[1]}.weight"].clone())
    return model


@pytest.mark.parametrize("source", ["plain", "release"])
def test_nvfp4_decodes_to_the_source(cli, released, out, source):
    folder = released(source, "flash_next")
    report = cli("quantize", folder, "--select", "ple", "--scheme", "nvfp4", "-o", out, status=0)
    before, after = tiny.load(folder), tiny.load(out)
    error = oracles.relative_error(table_of(after), table_of(before))
    assert error < 0.09 and float(re.search(r"relative error ([\d.]+)%", report.err)[1]) == pytest.approx(
        100 * error, abs=0.01
    )
    assert stated(out) == "nvfp4" and f"{TABLE}.weight_scale" not in after and "0.35" in report.out + report.err
    assert all(tiny.same(tensor, after[name]) for name, tensor in before.items() if not name.startswith(TABLE))
    ours = surgeon.open(out).modules
    assert torch.equal(torch.cat([torch.from_numpy(ours[shard].values()) for shard in SHARDS]), table_of(after))
    assert cli("check", out, "--values", "--json", status=0).json == {"findings": []}


def test_fp8_has_the_codes_of_torch(cli, released, out):
    source = released("plain", "flash_next")
    cli("quantize", source, "--select", "ple", "--scheme", "fp8-block", "-o", out, status=0)
    before, after = tiny.load(source), tiny.load(out)
    for shard in SHARDS:
        wanted = (before[f"{shard}.weight"].float() / after[f"{TABLE}.weight_scale"]).to(torch.float8_e4m3fn)
        assert tiny.same(after[f"{shard}.weight"], wanted)
    assert oracles.relative_error(table_of(after), table_of(before)) < 0.028
    assert stated(out) == "float8_e4m3fn" and "quantization_config" not in oracles.config_of(out)


def test_a_table_in_one_tensor_is_cut_as_transformers_cuts_it(tmp_path, out):
    model = releases.plain("flash_next")
    shapes = [model.tensors[f"{shard}.weight"].shape for shard in SHARDS]
    whole = model.tensors[f"{TABLE}.weight"] = torch.cat([model.tensors.pop(f"{shard}.weight") for shard in SHARDS])
    surgeon.save(surgeon.quantize_ngram_table(surgeon.open(model.write(tmp_path / "in")), "fp8"), out)
    after = tiny.load(out)
    assert [after[f"{shard}.weight"].shape for shard in SHARDS] == shapes and f"{TABLE}.weight" not in after
    assert oracles.relative_error(table_of(after), whole) < 0.028


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_a_value_that_the_sample_missed_is_never_clipped(monkeypatch, tmp_path, out, scheme):
    monkeypatch.setattr(import_module("ckpt_surgeon.passes.quantize_ngram_table"), "_SAMPLED_BANDS", 1)
    source = surgeon.open(with_shard(lambda rows: rows.index_fill_(0, torch.tensor(5), -96)).write(tmp_path / "in"))
    with pytest.raises(surgeon.SurgeonError, match=r"shard_1 holds 96.* largest = 192"):
        surgeon.save(surgeon.quantize_ngram_table(source, scheme), out)
    assert not out.exists()
    surgeon.save(surgeon.quantize_ngram_table(source, scheme, largest=192), out)
    assert table_of(tiny.load(out)).min() == pytest.approx(-96, rel=0.01)


def test_bad_tables_are_refused(tmp_path, made, released):
    with_nan = surgeon.open(with_shard(lambda rows: rows.fill_(torch.nan)).write(tmp_path / "nan"))
    model = releases.release("flash_next")
    del model.tensors[f"{TABLE}.weight_scale"]
    unscaled = surgeon.open(model.write(tmp_path / "unscaled"))
    for source, words in ((with_nan, "NaN"), (unscaled, "lacks the scale"), (surgeon.open(made()), "no n-gram table")):
        with pytest.raises(surgeon.SurgeonError, match=words):
            surgeon.quantize_ngram_table(source, "nvfp4")
    with pytest.raises(surgeon.SurgeonError, match="only FP8 or NVFP4"):
        surgeon.quantize(surgeon.open(released("plain", "flash_next")), "ple", "int4")


@pytest.mark.parametrize(
    ("name", "stored", "finding", "refusal"),
    [
        (f"{TABLE}.shard_3.weight", lambda rows: rows[:299], "only 3 shards", None),
        (f"{TABLE}.weight", lambda rows: rows, "both whole and in shards", "both whole and in shards"),
        (f"{SHARDS[1]}.weight", lambda rows: rows[None, :299], "only as a matrix", "a shard is a matrix"),
        (f"{TABLE}.weight_scale", lambda rows: torch.tensor([torch.nan]), None, "is NaN or infinity"),
    ],
)
def test_a_damaged_table_is_named(cli, tmp_path, out, name, stored, finding, refusal):
    model = releases.release("flash_next")
    model.tensors[name] = stored(torch.cat([model.tensors[f"{shard}.weight"] for shard in SHARDS])).clone()
    source = model.write(tmp_path / "in")
    if finding:
        assert finding in cli("check", source, status=1).out
    for scheme in ("nvfp4", "bf16") if refusal else ():
        assert refusal in cli("quantize", source, "--select", "ple", "--scheme", scheme, "-o", out).error


@pytest.mark.parametrize(("outlier", "largest", "is_lost"), [(0, None, False), (3000, None, True), (0, 1e6, True)])
def test_a_scale_that_loses_most_rows_is_warned_of(tmp_path, out, outlier, largest, is_lost):
    model = with_shard(lambda rows: rows.index_fill_(0, torch.tensor(5), outlier))
    source = surgeon.open(model.write(tmp_path / "in"))
    remarks = surgeon.save(surgeon.quantize_ngram_table(source, "nvfp4", largest=largest), out)
    assert any(remark.startswith("warning") and "half of the rows" in remark for remark in remarks) == is_lost
    first_shard = [table_of(tensors)[:299] for tensors in (tiny.load(out), model.tensors)]
    assert (oracles.relative_error(*first_shard) > 0.2) == is_lost


def test_a_zero_scale_is_found(cli, tmp_path):
    model = releases.release("flash_next")
    model.tensors[f"{TABLE}.weight_scale"] = torch.zeros(1)
    assert "zero-scale" in cli("check", model.write(tmp_path / "in"), "--values", status=1).out


def test_a_table_that_is_in_the_form_already_is_named_so(cli, released, out):
    source = released("release", "flash_next")
    assert "FP8 tensor already" in cli("quantize", source, "--select", "ple", "--scheme", "fp8-block", "-o", out).error


def test_two_tables_are_sized_in_the_order_of_their_layers(cli, monkeypatch, tmp_path, out):
    monkeypatch.setitem(releases._SMALL_TEXT["flash_next"], "ple_layer_ids", [1, 2])
    model = releases.built("flash_next")
    model.config.text_config.mtp_num_hidden_layers = 0
    model.save_pretrained(tmp_path / "in")
    with oracles.editing(tmp_path / "in/config.json") as config:
        config["text_config"]["ple_layer_ids"] = [2, 1, 2]
    cli("quantize", tmp_path / "in", "--select", "ple", "--scheme", "nvfp4", "-o", out, status=0)
    assert sum(name.endswith("ngram_embedding.weight_scale_2") for name in surgeon.open(out).tensors) == 2
    assert [f for f in cli("check", out, "--json").json["findings"] if f["severity"] == "error"] == []


def test_taking_a_shard_takes_the_table_with_its_scale(released, tmp_path, out):
    fp8, plain = released("release", "flash_next"), released("plain", "flash_next")
    base = surgeon.quantize_ngram_table(surgeon.open(released("int4", "flash_next")), "nvfp4")
    for donor, folder, key in ((fp8, out, "float8_e4m3fn"), (plain, tmp_path / "plain", None)):
        surgeon.save(surgeon.take(base, surgeon.open(donor), "shard_0"), folder)
        ours, theirs = ({n: t for n, t in tiny.load(f).items() if n.startswith(TABLE)} for f in (folder, donor))
        assert ours.keys() == theirs.keys() and all(tiny.same(ours[name], theirs[name]) for name in ours)
        assert stated(folder) == key


def test_qwens_config_leaves_out_what_stays_in_16_bits(cli, released, out):
    """vLLM would take the table, the PLE projections and the indexer for FP8."""
    cli("quantize", released("plain", "flash_next"), "--select", "routed-experts", "--scheme", "fp8-block", "-o", out)
    listed = oracles.config_of(out)["quantization_config"]["modules_to_not_convert"]
    assert {TABLE, f"{tiny.LAYERS}.1.ple.key_proj", f"{tiny.LAYERS}.3.self_attn.indexer.index_qk_proj"} < set(listed)
    assert cli("check", out, "--json", status=0).json == {"findings": []}


def test_a_decoded_table_loads_in_transformers(cli, released, out):
    cli("quantize", released("release", "flash_next"), "--select", "*", "--scheme", "bf16", "-o", out, status=0)
    table = oracles.loaded(out).get_submodule(TABLE).weight
    assert torch.equal(table, table_of(releases.release("flash_next").tensors).bfloat16()) and stated(out) is None


def test_check_and_repair_mend_the_key(cli, released, tmp_path, out):
    source = shutil.copytree(released("modelopt"), tmp_path / "in")
    with oracles.editing(source / "config.json") as config:
        del config["text_config"][KEY]
    assert [f["code"] for f in cli("check", source, "--json", status=1).json["findings"]] == ["ngram-table-format"]
    cli("repair", source, "-o", out, status=0)
    assert stated(out) == "float8_e4m3fn"


def test_the_same_codes_under_another_scale_differ(cli, released, tmp_path):
    model = releases.release("flash_next")
    model.tensors[f"{TABLE}.weight_scale"] = 2 * model.tensors[f"{TABLE}.weight_scale"]
    assert "shard_0" in cli("diff", released("release", "flash_next"), model.write(tmp_path / "in"), status=1).out


def run_recipe(cli, source, tmp_path, *flags):
    text = re.sub(r'(?m)^base = ".*"', lambda _: f"base = {json.dumps(str(source))}", RECIPE.read_text())
    (tmp_path / "recipe.toml").write_text(text)
    return cli("run", tmp_path / "recipe.toml", *flags, status=0)


def test_the_recipe_keeps_the_experts_and_the_head(cli, released, tmp_path, out):
    assert "warning" not in run_recipe(cli, released("modelopt"), tmp_path, "-o", out).err
    source, result, expert = releases.modelopt(), tiny.load(out), f"{tiny.LAYERS}.2.mlp.experts.1.up_proj.weight"
    assert tiny.same(result[f"{expert}_packed"], source.tensors[expert])
    assert result["mtp.layers.0.mlp.experts.0.up_proj.weight"].dtype == torch.float8_e4m3fn
    assert oracles.relative_error(table_of(result), table_of(source.tensors)) < 0.09 and stated(out) == "nvfp4"
    assert cli("check", out, "--values", "--gpu", "spark", "--json", status=0).json == {"findings": []}


def test_the_recipe_works_from_an_int4_release(cli, released, tmp_path, out):
    run_recipe(cli, released("int4", "flash_next"), tmp_path, "-o", out)
    assert oracles.relative_error(table_of(tiny.load(out)), table_of(releases.plain("flash_next").tensors)) < 0.09
    assert cli("check", out, "--values", "--gpu", "spark", "--json", status=0).json == {"findings": []}


@pytest.mark.slow
def test_the_recipe_fits_a_spark_at_the_real_shapes(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**12, 0, 10**12))
    source = releases.write_sparse(releases.modelopt(real=True), tmp_path / "in")
    plan = run_recipe(cli, source, tmp_path, "--dry-run", "--json").json
    sizes = {row["role"]: row["bytes"] for row in plan["roles"]}
    # 320 million rows of 160 values at 4.5 bits, and 66 MB of projections.
    assert sizes["ple"] == pytest.approx(28.87e9, rel=0.001)
    beside_weights = serving_memory(surgeon.open(source), Load(262_144, text_only=True)).beside_weights
    assert sum(sizes.values()) + beside_weights < 120e9
