"""The Python API for reading weights, and for putting in one's own."""

import json
import pickle
import subprocess
import sys

import numpy as np
import oracles
import pytest
import tiny
import torch
from oracles import config_of
from tiny import LAYERS

import ckpt_surgeon as surgeon

Q, K, V = (f"{LAYERS}.3.self_attn.{letter}_proj" for letter in "qkv")
DTYPES = [
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool),
]


def samples(dtype):
    values = torch.rand(3, 4, 5, generator=torch.Generator().manual_seed(0)) * 100
    shapes = {"cube": values, "transposed": values[0].T, "vector": values[0, :, 0], "scalar": values[0, 0, 0]}
    return {name: tensor.to(dtype) for name, tensor in (shapes | {"empty": values[:0]}).items()}


def manifest_text(folder):
    return (folder / "provenance.json").read_text()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tensors_are_read_and_put_in_every_dtype(tmp_path, out, dtype):
    wanted = samples(dtype)
    tiny.save(tmp_path / "x.safetensors", wanted)
    checkpoint = surgeon.open(tmp_path / "x.safetensors")
    arrays = {}
    for name, tensor in checkpoint.tensors.items():
        assert tiny.same(tensor.torch(), wanted[name])
        array = tensor.numpy()
        assert array.flags.writeable and array.shape == wanted[name].shape
        assert array.tolist() == wanted[name].double().tolist()
        arrays[f"new_{name}"] = wanted[name]
        if dtype != torch.float8_e5m2:
            arrays[name] = array
    surgeon.save(surgeon.put_tensors(checkpoint, arrays), out)
    stored = tiny.load(out)
    assert all(tiny.same(stored[name], wanted[name.removeprefix("new_")]) for name in arrays)


@pytest.mark.parametrize("dialect", ["bf16", "gptq", "awq", "ct", "fp8", "nvfp4", "modelopt"])
def test_values_are_the_decoded_weights(made, dialect):
    model = tiny.make(dialect)
    wanted = model.tensors if dialect == "bf16" else model.values
    for name, module in surgeon.open(made(dialect)).modules.items():
        weight = wanted[name] if name in wanted else wanted[f"{name}.weight"]
        assert module.values().dtype == np.float32
        np.testing.assert_allclose(module.values(), weight.float().numpy(), rtol=1e-6)


def test_the_api_does_not_import_torch(made, out):
    program = (
        "import sys, ckpt_surgeon as surgeon; checkpoint = surgeon.open(sys.argv[1]);"
        "arrays = {'lm_head': checkpoint.modules['lm_head'].values() * 2};"
        "surgeon.save(surgeon.put_tensors(checkpoint, arrays), sys.argv[2]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, made(), out], check=True)
    assert torch.equal(tiny.load(out)["lm_head.weight"], tiny.load(made())["lm_head.weight"] * 2)


def test_a_put_array_is_copied_and_fingerprinted_by_its_content(made):
    checkpoint, array = surgeon.open(made()), np.arange(4000, dtype=">f4")

    def put():
        return surgeon.put_tensors(checkpoint, {"extra": array}).tensors["extra"]

    first, again = put(), put()
    array[2000] = -1
    fingerprints = [tensor.origin.op.fingerprint() for tensor in (first, again, put())]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(first)).numpy(), np.arange(4000))


@pytest.mark.parametrize("how", ["put", "map"])
@pytest.mark.parametrize("dialect", ["auto-round", "ct", "fp8"])
def test_changing_one_quantized_weight_decodes_its_fused_group(cli, made, out, dialect, how):
    checkpoint, values = surgeon.open(made(dialect)), tiny.make(dialect).values
    if how == "put":
        result = surgeon.put_tensors(checkpoint, {Q: -checkpoint.modules[Q].values()})
    else:
        result = surgeon.map_weights(checkpoint, "layers.3.self_attn.q_proj", np.negative, name="negate")
    assert any("fused with a changed module" in note for note in surgeon.save(result, out))
    stored = tiny.load(out)
    for name, sign in ((Q, -1), (K, 1), (V, 1)):
        assert torch.equal(stored[f"{name}.weight"], sign * values[f"{name}.weight"].bfloat16())
    assert surgeon.open(out).modules[f"{LAYERS}.3.self_attn.o_proj"].label != "BF16"
    cli("check", out, status=0)


def test_put_replaces_scales_and_adds_a_bias(made, out):
    checkpoint = surgeon.open(made("gptq"))
    scales, bias = checkpoint.tensors[f"{Q}.scales"].numpy(), torch.ones(256, requires_grad=True)
    surgeon.save(surgeon.drop_mtp(surgeon.put_tensors(checkpoint, {f"{Q}.scales": scales * 2, f"{Q}.bias": bias})), out)
    np.testing.assert_array_equal(surgeon.open(out).modules[Q].values(), checkpoint.modules[Q].values() * 2)
    assert tiny.same(tiny.load(out)[f"{Q}.bias"], bias.detach())


def test_a_put_head_is_untied(made, out):
    checkpoint = surgeon.open(made("bf16", "llama", overrides={"tie_word_embeddings": True}))
    surgeon.save(surgeon.put_tensors(checkpoint, {"lm_head.weight": np.ones((256, 128))}, dtype="BF16"), out)
    assert (oracles.loaded(out).lm_head.weight == 1).all()


def test_the_vocabulary_can_grow(made, out):
    checkpoint = surgeon.open(made("bf16", "llama"))
    tables = {m.name: np.pad(m.values(), ((0, 8), (0, 0))) for m in checkpoint.select("embedding,lm-head")}
    grown = surgeon.put_tensors(checkpoint, tables)
    with pytest.raises(surgeon.SurgeonError, match="vocab_size"):
        surgeon.save(grown, out)
    surgeon.save(grown.edit("vocab_size", config=grown.config | {"vocab_size": 264}), out)
    assert oracles.loaded(out).lm_head.weight.shape == (264, 128)


@pytest.mark.parametrize(
    ("dialect", "arrays", "words"),
    [
        ("fp8", {f"{Q}.weight": np.ones((256, 128), np.float32)}, "ambiguous"),
        ("gptq", {f"{Q}.scales": np.ones((3, 3))}, "would be broken: scales has shape"),
        ("gptq", {f"{Q}.scales": np.full((1, 256), 1e6)}, "F16 cannot store"),
        ("gptq", {f"{Q}.g_idx": np.full(128, 0.5)}, "I32 cannot store"),
        ("bf16", {"x": [1, 2]}, "got a list"),
        ("bf16", {"x": np.array(["text"])}, "cannot hold the dtype"),
        ("bf16", {"x..y": np.ones(1)}, "cannot be the name"),
    ],
)
def test_put_refusals(made, dialect, arrays, words):
    with pytest.raises(surgeon.SurgeonError, match=words):
        surgeon.put_tensors(surgeon.open(made(dialect)), arrays)


@pytest.mark.parametrize(
    ("ours", "theirs", "family"),
    [("bf16", "gptq", "moe"), ("awq", "bf16", "moe"), ("ct", "fp8", "moe"), ("bf16", "ct", "qwen2")],
)
def test_combines_across_formats_and_stacks(cli, made, out, ours, theirs, family):
    first, second = (surgeon.open(made(dialect, family)) for dialect in (ours, theirs))
    result = surgeon.combine_weights(first, second, "*", lambda a, b: 0.25 * a + b, name="blend")
    with pytest.raises(surgeon.SurgeonError, match="inside the input"):
        surgeon.save(result, made(theirs, family) / "out")
    surgeon.save(result, out)
    stored = tiny.split_experts(tiny.load(out))
    a, b = (tiny.make(dialect, family).values for dialect in (ours, theirs))
    assert stored.keys() == a.keys()
    for name, tensor in stored.items():
        assert torch.equal(tensor, (0.25 * a[name].float() + b[name].float()).to(tensor.dtype)), name
    (build,) = cli("inspect", out, "--json").json["history"]
    assert [source["name"] for source in build["sources"]] == [ours, theirs]
    oracles.loaded(out)


def test_combining_refusals(made):
    checkpoint = surgeon.open(made())

    def combine(other, select="*", **options):
        return surgeon.combine_weights(checkpoint, surgeon.open(other), select, np.add, name="sum", **options)

    with pytest.raises(surgeon.SurgeonError, match="'!mtp' leaves it out"):
        combine(made(mtp=False))
    with pytest.raises(surgeon.SurgeonError, match="cannot be combined"):
        combine(made(overrides={"moe_intermediate_size": 256}), allow_different_model=True)
    with pytest.raises(surgeon.SurgeonError, match="not the same model"):
        combine(made(seed=1))
    assert combine(made(seed=1), allow_different_model=True).steps


def two_stacks(folder, dtype, alike=False, prefixes=("model.encoder.", "model.decoder.")):
    generator = torch.Generator().manual_seed(0)
    paths = [f"layers.{layer}.self_attn.{letter}_proj.weight" for layer in (0, 1) for letter in "qkvo"]
    tensors = {}
    for prefix in prefixes:
        if alike:
            generator.manual_seed(0)
        tensors |= {prefix + path: torch.randn(32, 32, generator=generator).to(dtype) for path in paths}
    tiny.Model(tensors, {"model_type": "two_stacks"}).write(folder)
    return surgeon.open(folder), tensors


@pytest.mark.parametrize("alike", [True, False])
@pytest.mark.parametrize("stack", ["encoder", "decoder"])
@pytest.mark.parametrize("wrapper", ["model.", ""])
def test_take_tells_stacks_with_the_same_layer_numbers_apart(tmp_path, out, alike, stack, wrapper):
    base, ours = two_stacks(tmp_path / "a", torch.bfloat16, alike)
    donor, theirs = two_stacks(tmp_path / "b", torch.float32, alike, (f"{wrapper}encoder.", f"{wrapper}decoder."))
    surgeon.save(surgeon.take(base, donor, f"{stack}.layers.0.*"), out)
    stored = tiny.load(out)
    assert stored.keys() == ours.keys()
    for name, tensor in stored.items():
        is_taken = f"{stack}.layers.0." in name
        assert tiny.same(tensor, theirs[name.replace("model.", wrapper)] if is_taken else ours[name])


def test_other_passes_tell_such_stacks_apart_too(cli, tmp_path):
    base, _ = two_stacks(tmp_path / "a", torch.bfloat16)
    two_stacks(tmp_path / "renamed", torch.bfloat16, prefixes=("encoder.", "decoder."))
    assert cli("diff", tmp_path / "a", tmp_path / "renamed", "--json").json["identical"]
    audit = cli("audit-sigma", tmp_path / "a", "--match", "*", "--reference", tmp_path / "renamed", "--json").json
    assert {entry["ratio"] for entry in audit["tensors"]} == {1}
    quantized = surgeon.quantize(base, "decoder.layers.0.self_attn.q_proj", "fp8-channel")
    assert sum(module.label != "BF16" for module in quantized.modules.values()) == 3
    single, _ = two_stacks(tmp_path / "single", torch.bfloat16, prefixes=("model.",))
    for target, donor in ((base, single), (single, base)):
        with pytest.raises(surgeon.SurgeonError, match="several stacks"):
            surgeon.take(target, donor, "layers.0.*", allow_different_model=True)


def test_a_second_donor_of_the_same_model_is_protected(made):
    base, donor = surgeon.open(made("gptq")), surgeon.open(made("fp8"))
    mixed = surgeon.take(donor, surgeon.open(made()), "attention")
    result = surgeon.take(surgeon.take(base, donor, "shared-experts"), mixed, "attention")
    with pytest.raises(surgeon.SurgeonError, match="inside the input"):
        surgeon.save(result, made() / "out")


@pytest.mark.parametrize("how", ["in place", "shallow copy", "after a pass"])
def test_an_edit_of_the_config_is_saved(made, out, how):
    opened = surgeon.open(made())
    checkpoint = surgeon.drop_mtp(opened) if how == "after a pass" else opened
    config = dict(checkpoint.config) if how == "shallow copy" else checkpoint.config
    config["text_config"]["rope_parameters"]["rope_theta"] = 1234
    surgeon.save(checkpoint.edit("longer", config=config) if how == "shallow copy" else checkpoint, out)
    assert config_of(out)["text_config"]["rope_parameters"]["rope_theta"] == 1234
    assert how != "after a pass" or opened.config == config_of(made())


def test_an_edit_in_place_that_breaks_the_config_is_refused(made, out):
    checkpoint = surgeon.open(made())
    checkpoint.config["text_config"]["vocab_size"] = 7
    with pytest.raises(surgeon.SurgeonError, match="would be broken"):
        surgeon.save(checkpoint, out)


def test_modules_and_tensors_refuse_changes_in_place(made):
    checkpoint = surgeon.open(made())
    for mapping in (checkpoint.modules, checkpoint.tensors):
        with pytest.raises(surgeon.SurgeonError, match="in place"):
            del mapping[next(iter(mapping))]
        assert pickle.loads(pickle.dumps(mapping)).keys() == mapping.keys()
    head = checkpoint.modules["lm_head"]
    assert head.tensors.pop("lm_head.weight") == head.tensors["lm_head.weight"]


def test_the_manifest_records_what_was_rescaled(cli, made, out):
    flags = ("--fix", "--layers", 1, "--target-sigma", 0.05, "-o", out)
    cli("audit-sigma", made("bf16", "dense"), "--match", "*.mlp.down_proj", *flags, status=0)
    (step,) = json.loads(manifest_text(out))["predicate"]["buildDefinition"]["externalParameters"]["passes"]
    assert step["parameters"]["match"] == "*.mlp.down_proj"


@pytest.mark.parametrize("saved", [True, False])
@pytest.mark.parametrize("how", ["take", "graft", "combine"])
def test_a_donors_history_reaches_the_manifest(made, tmp_path, out, how, saved):
    donor = surgeon.map_weights(surgeon.open(made()), "*.self_attn.*", np.positive, name="my_clipping")
    if saved:
        surgeon.save(donor, tmp_path / "donor")
        donor = surgeon.open(tmp_path / "donor")
    base = surgeon.open(made("gptq"))
    if how == "take":
        result = surgeon.take(base, donor, "attention")
    elif how == "graft":
        result = surgeon.graft_mtp(base, donor, replace=True)
    else:
        result = surgeon.combine_weights(base, donor, "attention", np.maximum, name="maximum")
    surgeon.save(result, out)
    assert manifest_text(out).count("my_clipping") == 1
    # It stays on record when the output is a base in turn, and when it is a donor.
    surgeon.save(surgeon.drop_mtp(surgeon.open(out)), tmp_path / "as_base")
    surgeon.save(surgeon.take(base, surgeon.open(out), "attention"), tmp_path / "as_donor")
    assert all(manifest_text(tmp_path / name).count("my_clipping") == 1 for name in ("as_base", "as_donor"))


def test_the_history_of_a_donor_made_from_the_base_is_recorded(made, out):
    base = surgeon.open(made())
    surgeon.save(surgeon.take(base, surgeon.map_weights(base, "attention", np.positive, name="mine"), "attention"), out)
    assert '"mine"' in manifest_text(out)


def test_a_dropped_module_is_not_called_replaced_by_its_twin_in_another_stack(tmp_path, out):
    base, _ = two_stacks(tmp_path / "a", torch.bfloat16)
    surgeon.save(surgeon.drop(base, "decoder.layers.1"), out)
    (account,) = json.loads(manifest_text(out))["predicate"]["buildDefinition"]["internalParameters"]["tensors"]
    assert (account["dropped"], account["replaced"]) == (4, 0)


def test_a_module_that_fits_can_be_taken_from_a_model_of_other_shapes(made, out):
    base, other = made("bf16", "llama"), made("bf16", "llama", overrides={"intermediate_size": 384})
    ours, theirs = surgeon.open(base), surgeon.open(other)
    with pytest.raises(surgeon.SurgeonError, match=r"different models.*allow_different_model"):
        surgeon.take(ours, theirs, "lm-head")
    with pytest.raises(surgeon.SurgeonError, match="_proj has shape"):
        surgeon.take(ours, theirs, "layers.0.mlp.up_proj", allow_different_model=True)
    surgeon.save(surgeon.take(ours, theirs, "lm-head", allow_different_model=True), out)
    assert tiny.same(tiny.load(out)["lm_head.weight"], tiny.load(other)["lm_head.weight"])


def test_put_tensors_warns_of_likely_mistakes(made, out):
    arrays = {"lm_haed": np.ones((256, 128), np.float32)}
    notes = " ".join(surgeon.save(surgeon.put_tensors(surgeon.open(made()), arrays), out))
    assert "Did you mean 'lm_head'?" in notes


@pytest.mark.parametrize("value", [np.nan, -np.inf, 3.4e38])  # the last is infinite only in 16 bits
@pytest.mark.parametrize("dialect", ["bf16", "fp8"])
def test_values_that_are_no_numbers_are_never_written(made, out, dialect, value):
    base, name = surgeon.open(made(dialect)), f"{tiny.LAYERS}.3.self_attn.o_proj"
    for change in (
        lambda: surgeon.map_weights(base, name, lambda rows: np.full_like(rows, value), name="mine"),
        lambda: surgeon.combine_weights(base, base, name, lambda rows, _: np.full_like(rows, value), name="mine"),
        lambda: surgeon.put_tensors(base, {name: np.full((128, 128), value, np.float32)}),
    ):
        with pytest.raises(surgeon.SurgeonError, match=r"o_proj.*(NaN|cannot store)|NaN.*o_proj"):
            surgeon.save(surgeon.quantize(change(), "attention", "fp8-channel"), out)
        assert not out.exists()
