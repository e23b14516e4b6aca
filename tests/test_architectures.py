"""Architectures that have no family. transformers' own models are the oracle for roles, layouts and predictions."""

import re
import sys
from pathlib import Path

import pytest
import scoring
import tiny
import torch
import transformers
from oracles import relative_error
from safetensors.torch import load_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

import ckpt_surgeon as surgeon
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.roles import Layout
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.dialects.assembly import assemble

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from tiny_models import model_class, save_tiny_model, tiny_config

# Encoders, translation models and research models that transformers also lists as causal. vLLM generates with none.
NOT_SERVED = re.compile(
    r".*(bert|bart|bird|pegasus|blenderbot|prophetnet|xlm|xlnet|musicgen|_assistant).*"
    r"|blt|cpmant|ctrl|data2vec-text|electra|ernie|git|marian|moshi|mvp|reformer|roformer|rwkv|trocr|whisper|xlstm|xmod"
)
# These have stacks that are not cut, or blocks of a kind of their own, of which some is left in 16 bits.
NOT_PLACED = re.compile("dbrx|doge|ergo|inkling2|jetmoe|recurrent_gemma|zamba")
SIDES = {"colwise": False, "rowwise": True}


def on_meta_device(model_type):
    config = tiny_config(model_type)
    with torch.device("meta"):
        return model_class(config)(config)


def placed_modules(model):
    """The modules of its checkpoint, each with the name of the parameter that it fills, if just one."""
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    owners = {id(tensor): name for name, tensor in state.items()}
    stored = revert_weight_conversion(model, dict(state))
    headers = {name: Tensor("BF16", tuple(tensor.shape), None) for name, tensor in stored.items()}
    modules = assemble(headers, model.config.to_dict(), {}).values()
    return [(module, owners.get(id(stored[module.tensor_name(module.weight_part)]))) for module in modules]


def disagreements(model, placed):
    total = sum(module.nbytes for module, _ in placed)
    if (unknown := sum(module.nbytes for module, _ in placed if module.role == roles.UNKNOWN)) > 0.02 * total:
        yield f"{unknown / total:.0%} unknown"
    plan = model.config.get_text_config().base_model_tp_plan or {}
    for module, parameter in placed:
        if parameter is None or module.role == roles.VISION:
            continue
        path = parameter.rpartition(".")[0]
        owner, place = model.get_submodule(path), module.place
        if owner is model.get_input_embeddings() and module.role != roles.EMBEDDING and len(module.shape) == 2:
            yield f"{module.name} is the embedding"
        if (owner is model.get_output_embeddings()) != module.is_lm_head and len(module.shape) == 2:
            yield f"{module.name} is wrongly taken for the LM head, or for none"
        if module.is_stack and stacks.splittable(module):
            layout = Layout.TRANSPOSED if getattr(owner, "is_transposed", True) else Layout.USUAL
            if place.layout != (layout if getattr(owner, "is_concatenated", True) else Layout.INTERLEAVED):
                yield f"{module.name} is not {place.layout}"
        elif module.is_stack:
            yield f"{module.name} cannot be split"
        elif module.role in roles.PROJECTIONS and module.is_matrix:
            if not isinstance(owner, Conv1D if place.layout.is_transposed else torch.nn.Linear):
                yield f"{module.name} is a {type(owner).__name__}"
            side = plan.get(re.sub(r"^.*?layers\.[0-9]+\.", "layers.*.", path))
            if SIDES.get(side, place.is_output) != place.is_output:
                yield f"{module.name} is {side}"


def test_roles_agree_with_all_of_transformers_causal_models():
    found, built = {}, 0
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if NOT_SERVED.fullmatch(model_type):
            continue
        try:
            model = on_meta_device(model_type)
        except Exception:  # Some default configs describe no model.
            continue
        placed = placed_modules(model)
        built += 1
        if wrong := next(disagreements(model, placed), None):
            found[model_type] = wrong
    assert built > 130
    assert not {name: wrong for name, wrong in found.items() if not NOT_PLACED.match(name)}


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(scoring.TEXT)
    return path


def saved(model_type, folder, **settings):
    return scoring.write_tokenizer(save_tiny_model(model_type, folder / model_type, **settings))


def tensors_of(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def log_probabilities(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = model_class(config).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    with torch.no_grad():
        return model(input_ids=torch.tensor([scoring.TOKENS]), use_cache=False).logits[0, :-1].double().log_softmax(-1)


@pytest.mark.parametrize(
    "model_type",
    [
        "granitemoe",  # stacks under other names, scaled logits
        "gpt_oss",  # interleaved stacks with biases
        "gpt2",  # transposed linear layers, in a list that is called `h`
        pytest.param("llama4_text", marks=pytest.mark.slow),  # transposed stacks, run by code of their own
        pytest.param("step3p7", marks=pytest.mark.slow),  # a stack for each projection
        pytest.param("mixtral", marks=pytest.mark.slow),  # w1, w2 and w3
        pytest.param("muse_glimmer", marks=pytest.mark.slow),  # scaled and capped logits
        pytest.param("falcon", marks=pytest.mark.slow),  # linear layers that multiply with `@`
    ],
)
def test_a_calibrated_hybrid_is_what_transformers_computes_from_its_decoded_weights(cli, tmp_path, text, model_type):
    source, hybrid, plain, decoded = saved(model_type, tmp_path), *(tmp_path / name for name in "abc")
    assert "error" not in {finding["severity"] for finding in cli("check", source, "--json").json["findings"]}
    cli("hybrid", "--bf16", source, "--calibration", text, "-o", hybrid, status=0)
    cli("hybrid", "--bf16", source, "-o", plain, status=0)
    modules = surgeon.open(hybrid).modules.values()
    bulk = [m for m in modules if m.role == roles.EXPERTS] or [m for m in modules if m.role == roles.MLP]
    assert {module.scheme.bits for module in bulk} == {4}

    cli("quantize", plain, "--select", "*", "--scheme", "bf16", "-o", decoded, status=0)
    original, restored = tensors_of(source), tensors_of(decoded)
    assert original.keys() == restored.keys()
    assert max(relative_error(restored[name], tensor) for name, tensor in original.items() if tensor.any()) < 0.13

    wanted, found = log_probabilities(source), log_probabilities(decoded)
    options = {"dtype": "float32", "weights_only": True}
    calibrated, rounded = surgeon.evaluate(source, hybrid, plain, text=text, **options)["candidates"]
    assert rounded["kl"] == pytest.approx((wanted.exp() * (wanted - found)).sum(-1).mean().item(), rel=0.03)
    assert calibrated["kl"] < rounded["kl"]

    size = sum(tensor.nbytes for tensor in original.values()) * 3 // 4
    plan = cli("fit", source, "--size", size, "--calibration", text, "--dry-run", status=0)
    assert "cannot be measured" not in plan.err


def renamed(source, folder, old, new):
    tensors = {re.sub(old, new, name): tensor for name, tensor in tensors_of(source).items()}
    return tiny.Model(tensors, transformers.AutoConfig.from_pretrained(source).to_dict()).write(folder)


def test_a_refusal_names_the_share_of_unknown_bytes_and_those_can_be_selected(cli, tmp_path, text, out):
    source = renamed(saved("olmo2", tmp_path), tmp_path / "odd", r"mlp\.(\w)\w+", r"block.\1")
    for command in (["hybrid", "--bf16", source], ["fit", source, "--size", "900kB", "--calibration", text]):
        assert re.search(r"4[0-9]% of the bytes .* unknown, such as .*block", cli(*command, "-o", out).error)
    cli("quantize", source, "--select", "*", "--scheme", "int4", "-o", out, status=0)
    assert not any(module.scheme.quantized for module in surgeon.open(out).select("*.block.*"))
    cli("quantize", source, "--select", "*.block.*", "--scheme", "int4", "-o", out, "--force", status=0)
    assert {module.label for module in surgeon.open(out).select("*.block.*")} == {"INT4 g128"}


def test_a_stack_whose_layout_nothing_shows_is_not_cut(cli, tmp_path, text, out):
    source = renamed(saved("granitemoe", tmp_path), tmp_path / "odd", "input_linear", "w13")
    for command in (["hybrid", "--bf16", source], ["fit", source, "--size", "2MB", "--calibration", text]):
        assert "neither its name nor its shape shows" in cli(*command, "-o", out).error


def test_a_range_of_layers_selects_in_a_list_of_any_name(tmp_path):
    selected = surgeon.open(saved("gpt2", tmp_path)).select("layers.1-:mlp")
    assert {module.name for module in selected} == {
        f"transformer.h.{layer}.mlp.{leaf}" for layer in (1, 2) for leaf in ("c_fc", "c_proj")
    }
