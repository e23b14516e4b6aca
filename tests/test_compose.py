import re
import shutil
import subprocess
import sys
from pathlib import Path

import oracles
import pytest
import tiny
import torch
from oracles import config_of
from tiny import LAYERS

import ckpt_surgeon as surgeon
from ckpt_surgeon.recipe import PASSES

EXAMPLES = Path(__file__).parents[1] / "examples"


def history(cli, folder):
    return [step["name"] for build in cli("inspect", folder, "--json").json["history"] for step in build["passes"]]


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4, 5), (3, 2, 5, 1, 4, 0)])
def test_saving_after_each_pass_equals_saving_once(cli, made, tmp_path, out, order):
    donor = surgeon.open(made("fp8"))
    passes = [
        surgeon.int4_experts,
        lambda c: surgeon.fp8_dense(c, donor, attention=False),
        surgeon.fp8_lm_head,
        lambda c: surgeon.graft_mtp(c, donor),
        lambda c: surgeon.quantize(c, "*.self_attn.o_proj", "bf16"),
        lambda c: surgeon.rescale_conv1d(c, layers=[1], target_sigma=0.04),
    ]
    folder = made("auto-round", mtp=False)
    chain = surgeon.open(folder)
    for number in order:
        chain, step = passes[number](chain), passes[number](surgeon.open(folder))
        surgeon.save(step, folder := tmp_path / str(number))
        cli("check", folder, status=0)
    surgeon.save(chain, out)
    stepwise, at_once = tiny.load(folder), tiny.load(out)
    assert stepwise.keys() == at_once.keys() and all(tiny.same(stepwise[name], at_once[name]) for name in at_once)
    assert history(cli, folder) == history(cli, out) and len(history(cli, out)) == 6
    assert (folder / "README.md").read_text().count("## Checkpoint surgery") == 1


def test_a_pass_leaves_its_argument_alone(made):
    checkpoint = surgeon.open(made("auto-round"))
    before = dict(checkpoint.tensors), repr(checkpoint.config)
    assert surgeon.hybrid(checkpoint, mtp="none").tensors.keys() != before[0].keys()
    assert (checkpoint.tensors, repr(checkpoint.config)) == before


def run_example(name, *arguments):
    return subprocess.run([sys.executable, EXAMPLES / name, *arguments], check=True, stdout=subprocess.PIPE, text=True)


def test_the_example_that_averages(made, out):
    run_example("average.py", made("bf16"), made("fp8"), out)
    name, stored = f"{LAYERS}.3.self_attn.q_proj.weight", tiny.load(out)
    assert torch.equal(stored[name], ((tiny.model()[0][name] + tiny.make("fp8").values[name]) / 2).bfloat16())


def test_the_example_of_a_task_vector(made, out):
    run_example("task_vector.py", *(made(dialect, "llama") for dialect in ("fp8", "gptq", "bf16")), out)
    target, tuned, base = (tiny.make(dialect, "llama").values for dialect in ("fp8", "gptq", "bf16"))
    name, stored = "model.layers.1.mlp.up_proj.weight", tiny.load(out)
    assert torch.equal(stored[name], (target[name] + (tuned[name] - base[name]).bfloat16()).bfloat16())
    assert stored["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn


def test_the_example_that_edits_weights(made, out):
    run_example("edit_weights.py", made("auto-round", "dense"), out)
    stored = tiny.load(out)
    table, weight = stored["model.language_model.embed_tokens.weight"], stored[f"{LAYERS}.1.mlp.down_proj.weight"]
    assert table.dtype == torch.bfloat16 and table[0].abs().max() < 0.01
    assert (table[1].float() @ weight.float()).norm() < 0.01 * (table[2].float() @ weight.float()).norm()
    assert f"{LAYERS}.2.mlp.down_proj.qweight" in stored


def test_the_example_that_reports(made):
    lines = run_example("report.py", made("bf16", "dense")).stdout.splitlines()
    assert re.fullmatch(r"A token reads [5-9]\d% of the bytes that it did.", lines[0])
    assert sum("BF16 -> INT8 g128, error 0." in line for line in lines) == 9


def test_the_example_of_ones_own_pass(cli, made, out):
    run_example("own_pass.py", made("bf16"), out)
    name = f"{LAYERS}.0.linear_attn.conv1d.weight"
    assert torch.equal(tiny.load(out)[name], tiny.load(made("bf16"))[name].clamp(-0.125, 0.125))
    assert history(cli, out) == ["clip_conv1d", "drop_vision"]


@pytest.mark.parametrize(
    "recipe", sorted(p.name for p in EXAMPLES.glob("*.toml") if not re.search("mistral|spark", p.name))
)
def test_example_recipes_run(cli, made, tmp_path, out, recipe):
    family = "dense" if "27b" in recipe else "moe"
    sources = {"int4": made("auto-round", family, mtp=family == "moe"), "fp8": made("fp8", family)}
    sources |= {"model": made("fp8", mtp=False), "bf16": made("bf16", family)}
    text = re.sub(
        r'^(int4|fp8|bf16|model) = ".*"',
        lambda m: f'{m[1]} = "{sources[m[1]]}"',
        (EXAMPLES / recipe).read_text(),
        flags=re.M,
    )
    (tmp_path / recipe).write_text(text)
    assert "speculative-config" in cli("run", tmp_path / recipe, "-o", out, status=0).out
    assert oracles.kl(oracles.loaded(made("bf16", family)), oracles.loaded(out)) < 0.02


@pytest.mark.parametrize(
    "recipe, labels", [("qwen3.5-122b-spark-64gb.toml", {"INT2", "INT3"}), ("glm-5.3-flash-spark.toml", {"INT2"})]
)
def test_example_recipes_below_four_bits_run(cli, made, tmp_path, out, recipe, labels):
    text = re.sub(r'^(bf16|model) = ".*"', rf'\1 = "{made("bf16")}"', (EXAMPLES / recipe).read_text(), flags=re.M)
    (tmp_path / recipe).write_text(text.replace("calibration.jsonl", "none"))
    cli("run", tmp_path / recipe, "-o", out, status=0)
    assert {module.label[:4] for module in surgeon.open(out).select("routed-experts")} == labels


@pytest.fixture
def run(cli, made, tmp_path):
    for name in ("gptq", "fp8", "bf16"):
        shutil.copytree(made(name), tmp_path / name)

    def with_passes(*passes, encode=str.encode):
        text = 'output = "out"\n[sources]\nbase = "gptq"\nfp8 = "fp8"\nbf16 = "./bf16"\n' + "".join(
            f"[[pass]]\n{p}\n" for p in passes
        )
        (tmp_path / "recipe.toml").write_bytes(encode(text))
        return cli("run", tmp_path / "recipe.toml")

    return with_passes


def test_take_drop_and_rename(run, made, out):
    result = run(
        'name = "take"\nsource = "fp8"\nselect = "*.3.self_attn.k_proj"',
        'name = "take"\nsource = "bf16"\nselect = ["layers.0.mlp.experts.*"]',
        'name = "drop"\nselect = ["vision", "mtp"]',
        'name = "rename"\nold = "model.language_model."\nnew = "language_model.model."',
        encode=lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    )
    assert result.status == 0 and "widens" in result.err and "--language-model-only" in result.out
    tensors, layers = tiny.load(out), "language_model.model.layers"
    assert all(name.startswith(("language_model.model.", "lm_head")) for name in tensors)
    assert tiny.same(
        tensors[f"{layers}.3.self_attn.q_proj.weight"], tiny.load(made("fp8"))[f"{LAYERS}.3.self_attn.q_proj.weight"]
    )
    assert tiny.same(
        tensors[f"{layers}.0.mlp.experts.3.up_proj.weight"], tiny.model()[0][f"{LAYERS}.0.mlp.experts.3.up_proj.weight"]
    )
    assert (
        f"{layers}.1.mlp.experts.3.up_proj.weight_packed" in tensors
        and "mtp_num_hidden_layers" not in config_of(out)["text_config"]
    )


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ('name = "tkae"', "Did you mean 'take'"),
        ('name = "add-mtp"', "graft_mtp"),
        ('name = "hybrid"\ntp = 2', "at the top of the file"),
        ('name = "drop"\nselect = "self_attn"', "Did you mean 'self_attn.*'"),
        ('name = "drop"\nselcet = "mtp"', "Did you mean 'select'"),
        ('name = "drop"\nselect = "atention"', "Did you mean 'attention'"),
        ('name = "drop"\nselect = "*.self_atn.q_proj"', "Did you mean '*.self_attn.q_proj'"),
        ('name = "take"\nsource = "fp9"\nselect = "mtp"', "Did you mean 'fp8'"),
        ('name = "hybrid"\nattention = "kepe"', "Did you mean 'keep'"),
        ('name = "rename"\nold = "modle."\nnew = ""', "Did you mean 'model.'"),
        ('name = "rename"\nold = "mtp.norm"\nnew = "lm_head"', "taken"),
        ('name = "take"\nselect = "mtp"', "needs the key 'source'"),
        ('name = "rescale_conv1d"\nlayers = "36"', "must be a list"),
        ('name = "drop"\nselect = "*.layers.2.*"', "would be broken"),
        ('name = "rescale_conv1d"\nlayers = [1.5]', "each item a whole number, not [1.5]"),
        ('name = "rescale_conv1d"\nthreshold = true', "must be a number"),
        (f'name = "rescale_conv1d"\nthreshold = {"9" * 400}', "must be a number"),
        ('name = "drop"\nselect = 2026-01-01', "must be text or a list"),
        ('name = "take"\nsource = ["fp8"]\nselect = "mtp"', "'source' must be text"),
        ("name = drop", "not valid TOML"),
    ],
)
def test_recipe_errors(run, out, entry, words):
    assert words in run(entry).error and not out.exists()


def test_the_help_of_run_names_every_pass(cli):
    assert PASSES.keys() <= set(re.findall(r"\w+", cli("run", "--help", status=0).out.partition("Passes:")[2]))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version = 2\nnew_key = 1", "reads version = 1"),
        ("ouput = 'x'", "Did you mean 'output'"),
        ("", "[sources] table"),
        ("[sources]\na = 'a'", "at least one [[pass]]"),
        ("[sources]\na = 'a'\n[pass]\nname = 'drop_mtp'", "at least one [[pass]]"),
        ("[sources]\na = 1\n[[pass]]", "'a' must be a line of text"),
        ("tp = '2'\n[sources]\na = 'a'\n[[pass]]", "'tp' must be a whole number"),
        ("base = 'bse'\n[sources]\nbase = 'a'\n[[pass]]", "Did you mean 'base'"),
        ("[sources]\na = 'a'\n[[pass]]", "pass 1: it needs a name"),
    ],
)
def test_errors_at_a_recipes_top_level(cli, tmp_path, out, text, words):
    (tmp_path / "recipe.toml").write_text(text)
    assert words in cli("run", tmp_path / "recipe.toml", "-o", out).error


def test_an_unused_source_is_protected_too(run, cli, tmp_path):
    run('name = "drop_mtp"')
    assert "inside the input" in cli("run", tmp_path / "recipe.toml", "-o", tmp_path / "fp8/x").error


def test_a_new_tensor_made_from_a_reused_shard_is_written(made, out):
    checkpoint = surgeon.open(made("bf16", "llama"))
    surgeon.save(checkpoint.edit("value_head", put=[checkpoint.modules["lm_head"]._replace(name="value_head")]), out)
    assert tiny.same(tiny.load(out)["value_head.weight"], tiny.load(out)["lm_head.weight"])


def test_the_patched_layout_takes_no_fp8_head(made):
    with pytest.raises(surgeon.SurgeonError, match="patched vLLM"):
        surgeon.fp8_lm_head(surgeon.hybrid(surgeon.open(made("auto-round")), layout="patched-vllm"))


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["bf16", "auto-round", "ct", "fp8", "modelopt"])
@pytest.mark.parametrize("then", [None, "fp8-block", "int4", "graft"])
def test_the_dialect_goes_with_the_last_quantized_module(made, copy, tmp_path, out, dialect, then):
    folder = copy(dialect)
    if dialect == "modelopt":
        (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    passes = [lambda c: surgeon.quantize(c, "attention, experts", "fp8-block")] * (dialect == "bf16")
    passes.append(lambda c: surgeon.quantize(c, "*", "bf16"))
    if then == "graft":
        passes.append(lambda c: surgeon.graft_mtp(c, surgeon.open(made("auto-round")), replace=True))
    elif then:
        passes.append(lambda c: surgeon.quantize(c, "experts,attention", then))
    chain = surgeon.open(folder)
    for number, apply in enumerate(passes):
        chain = apply(chain)
        surgeon.save(apply(surgeon.open(folder)), folder := tmp_path / str(number))
    assert not [remark for remark in surgeon.save(chain, out) if remark.startswith("warning")]
    stepwise, at_once = tiny.load(folder), tiny.load(out)
    assert stepwise.keys() == at_once.keys() and all(tiny.same(stepwise[name], at_once[name]) for name in at_once)
    assert ("quantization_config" in config_of(out)) == (then in ("fp8-block", "int4"))
    assert not (out / "hf_quant_config.json").exists()
    assert oracles.kl(oracles.loaded(made("bf16")), oracles.loaded(out)) < 0.05


def test_keep_is_not_taken_for_true(made):
    with pytest.raises(surgeon.SurgeonError, match="True or False"):
        surgeon.fp8_dense(surgeon.open(made("gptq")), attention="keep")
