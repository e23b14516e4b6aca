"""Names, shapes and configs of releases that transformers does not have, in tiny form."""

import re

import pytest
import tiny
import torch
from oracles import config_of

import ckpt_surgeon as surgeon

H, INNER, EXPERTS, VOCABULARY = 128, 64, 4, 256
NORMS = {"input_layernorm": (H,), "post_attention_layernorm": (H,)}
ATTENTION = {f"self_attn.{name}_proj": (H, H) for name in "qkvo"}
OUTSIDE = {"model.embed_tokens": (VOCABULARY, H), "model.norm": (H,), "lm_head": (VOCABULARY, H)}


def mlp(parent):
    return {f"{parent}.gate_proj": (INNER, H), f"{parent}.up_proj": (INNER, H), f"{parent}.down_proj": (H, INNER)}


def moe(parent="mlp.experts", count=EXPERTS, router="mlp.gate"):
    return {router: (count, H)} | {name: s for expert in range(count) for name, s in mlp(f"{parent}.{expert}").items()}


def stacks(**shapes):
    return {"mlp.gate": (EXPERTS, H)} | {f"mlp.experts.{name}": (EXPERTS, *shape) for name, shape in shapes.items()}


def layers(each, prefix="model.layers"):
    return {f"{prefix}.{number}.{path}": shape for number, layer in enumerate(each) for path, shape in layer.items()}


@pytest.fixture
def write(tmp_path):
    def write(*blocks, outside=OUTSIDE, **settings):
        """One layer for each block, beside norms and attention."""
        shapes = outside | layers([NORMS | ATTENTION | block for block in blocks])
        tensors = {
            name if re.search(r"experts\.\w+$", name) else f"{name}.weight": torch.randn(shape).bfloat16()
            for name, shape in shapes.items()
        }
        config = {"model_type": "new", "architectures": ["NewForCausalLM"], "hidden_size": H, "dtype": "bfloat16"}
        config |= {"vocab_size": VOCABULARY, "num_hidden_layers": len(blocks), "num_experts": EXPERTS}
        config = {key: value for key, value in (config | settings).items() if value is not None}
        return tiny.Model(tensors, config).write(tmp_path / "model")

    return write


def rounded(folder, out, select="routed-experts"):
    surgeon.save(surgeon.quantize(surgeon.open(folder), select, "int4", group_size=32), out)
    return surgeon.open(out).modules


def errors(folder):
    return {finding["code"] for finding in surgeon.check(folder)["findings"] if finding["severity"] == "error"}


@pytest.mark.parametrize(
    "block",
    [
        stacks(w1=(INNER, H), w2=(INNER, H), w3=(INNER, H)),
        stacks(gate_up_proj=(H, 2 * INNER), down_proj=(INNER, H), gate_up_proj_bias=(2 * INNER,), down_proj_bias=(H,)),
    ],
    ids=["all one way round", "perhaps interleaved"],
)
def test_stacks_are_not_cut_by_a_guess(write, out, block):
    with pytest.raises(surgeon.SurgeonError):
        rounded(write(block, block), out)
    assert not out.exists()


def test_experts_on_a_latent_width_are_not_transposed(write, out):
    block = stacks(up_proj=(H, INNER), down_proj=(INNER, H))
    assert rounded(write(block, moe_latent_size=INNER), out)["model.layers.0.mlp.experts.0.up_proj"].shape == (H, INNER)


def test_routers_and_gates_of_any_name_stay_in_16_bits(write, out):
    block = moe(router="mlp.gating") | mlp("mlp.shared_expert") | {"mlp.coefficient": (1, H)}
    modules = rounded(write(block, num_experts=None), out, "*")
    assert [modules[f"model.layers.0.mlp.{name}"].label for name in ("gating", "coefficient")] == ["BF16", "BF16"]


@pytest.mark.parametrize("parent", ["mlp.routed_experts", "mlp.experts.local_experts"])
def test_experts_under_another_parent_are_declared(write, out, parent):
    assert rounded(write(moe(parent)), out)[f"model.layers.0.{parent}.3.up_proj"].label == "INT4 g32"
    assert not errors(out)


def test_an_mtp_head_inside_the_model_is_not_taken_for_the_trunk(write, out):
    folder = write(mlp("mlp"), outside=OUTSIDE | layers([NORMS | ATTENTION | mlp("mlp")], "model.mtp.layers"))
    rounded(folder, out, "mlp")
    (group,) = config_of(out)["quantization_config"]["config_groups"].values()
    names = "model.layers.0.mlp.up_proj", "model.mtp.layers.0.mlp.up_proj"
    assert [any(re.match(target[3:], name) for target in group["targets"]) for name in names] == [True, False]


def test_an_encoder_beside_the_language_model_is_a_tower(write):
    folder = write(*[mlp("mlp")] * 2, outside=OUTSIDE | layers([mlp("ff1")], "encoder.layers"), text_config={})
    assert surgeon.open(folder).modules["encoder.layers.0.ff1.up_proj"].role == "vision"


def test_a_padded_vocabulary_shows_the_embedding_and_the_lm_head(write):
    tables = {"model.embedding.word_embeddings": (VOCABULARY, H), "model.output_layer": (VOCABULARY, H)}
    modules = surgeon.open(write(mlp("mlp"), outside=tables, vocab_size=None, padded_vocab_size=VOCABULARY)).modules
    assert [modules[name].role for name in tables] == ["embedding", "lm-head"]


def test_experts_that_vllm_loads_with_its_own_code_are_refused(write, out):
    with pytest.raises(surgeon.SurgeonError, match="does not load this architecture's experts"):
        rounded(write(moe(), model_type="minicpm"), out)


@pytest.mark.parametrize(
    ("blocks", "settings", "wanted"),
    [
        ([moe()] * 2, {"num_hidden_layers": 4}, {"module-missing"}),
        ([moe()] * 2, {"num_hidden_layers": 4, "num_layers": 2}, set()),
        ([{}, moe(), moe()], {}, {"module-missing"}),
        ([moe(), moe(), {}, {}], {}, {"module-missing"}),
        ([moe(count=2), moe()], {"num_experts_per_layer": [2, 4]}, set()),
    ],
    ids=["half the layers", "blocks are counted", "first MLP", "last MLPs", "experts by layer"],
)
def test_large_losses_are_found_and_designs_are_not(write, blocks, settings, wanted):
    assert errors(write(*blocks, **settings)) == wanted
