"""MTP heads, against drafts that are made one at a time by a one-layer model in plain transformers."""

import json
import re
import shutil
from functools import partial

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from scoring import FLASH_NEXT, SPARSE_GLM, TOKENS, evaluate, load, write_model, write_tiny

from ckpt_surgeon.evaluation.prediction import predict_and_score
from ckpt_surgeon.evaluation.scores import acceptance
from ckpt_surgeon.runtime import mtp_head
from ckpt_surgeon.runtime.device import Arithmetic
from ckpt_surgeon.runtime.model import Model
from ckpt_surgeon.runtime.source import open_runnable

WINDOW = torch.tensor(TOKENS[:14])
DRAFTS = 3


@pytest.fixture
def run(cli, tmp_path):
    return partial(evaluate, cli, tmp_path)


def our_drafts(folder):
    arithmetic = Arithmetic(torch.device("cpu"), torch.float32)
    model = Model(open_runnable(folder), arithmetic, with_mtp_head=True)
    return predict_and_score(model, [WINDOW], None, DRAFTS)[0].drafts[0]


def norm(values, weight, offset, eps):
    return values * (values.pow(2).mean(-1, keepdim=True) + eps).rsqrt() * (weight + offset)


def one_layer_model(trunk, tensors, folder, **settings):
    """`tensors` are named as those of a model with one layer."""
    config = trunk.config.get_text_config().to_dict() | {"num_hidden_layers": 1, "per_layer_config": None} | settings
    shared = {"model.embed_tokens.weight": trunk.get_input_embeddings().weight, "lm_head.weight": trunk.lm_head.weight}
    tiny.Model(tensors | shared, config).write(folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


@torch.no_grad()
def assert_drafts(folder, trunk, head, join, before_norm=False):
    """Each draft comes from a run over all that an engine's cache would hold for it."""

    def states_and_logits(model, **inputs):
        kept = []
        last = model.get_decoder().layers[-1] if before_norm else model.get_decoder()
        with last.register_forward_hook(lambda _, inputs, output: kept.append(output if before_norm else output[0])):
            logits = model(**inputs, use_cache=False).logits[0]
        return kept[0][0], logits

    found, embeddings = our_drafts(folder), trunk.get_input_embeddings()(WINDOW)
    states, _ = states_and_logits(trunk, input_ids=WINDOW[None])
    for start in range(len(WINDOW) - DRAFTS):
        inputs = [join(embeddings[at + 1], states[at], at) for at in range(start + 1)]
        for step in range(DRAFTS):
            joined = torch.stack(inputs)[None]
            with head.model.layers[0].register_forward_pre_hook(lambda *_, joined=joined: (joined,)):
                own_states, logits = states_and_logits(head, input_ids=WINDOW[None, : len(inputs)])
            assert found[step, start] == logits[-1].argmax(), (start, step)
            if step + 1 < DRAFTS:
                inputs.append(join(embeddings[start + step + 2], own_states[-1], start + step + 1))


def sharpened(tensors):
    """Larger attention weights, so that a wrong key or position changes the drafts."""
    return {name: t.float() * 6 if re.search(r"self_attn\..*proj", name) else t.float() for name, t in tensors.items()}


@pytest.mark.parametrize("family", ["moe", "dense", "qwen3_next"])
def test_qwen(tmp_path, monkeypatch, family):
    monkeypatch.setattr(mtp_head, "_QUERIES_AT_A_TIME", 5)
    tensors, config = tiny.model(family)
    tensors = sharpened(tensors)
    stored = tiny.stack_experts(tensors, "model.") if family == "moe" else tensors
    folder = tiny.Model(stored, config).write(tmp_path / "model")
    trunk = load(folder, dtype=torch.float32)
    own = {name.replace("mtp.", "model."): t for name, t in tensors.items() if name.startswith("mtp.")}
    head = one_layer_model(
        trunk, tiny.stack_experts(own) if family == "moe" else own, tmp_path / "head", layer_types=["full_attention"]
    )

    def join(embedding, state, position):
        parts = (embedding, "embedding"), (state, "hidden")
        normed = [norm(values, tensors[f"mtp.pre_fc_norm_{name}.weight"], 1, 1e-6) for values, name in parts]
        return tensors["mtp.fc.weight"] @ torch.cat(normed)

    assert_drafts(folder, trunk, head, join)


def tensors_and_config(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def random_like(tensors, old, new):
    generator = torch.Generator().manual_seed(1)
    chosen = {new + name.removeprefix(old): t for name, t in tensors.items() if name.startswith(old)}
    return {name: t + 0.2 * torch.randn(t.shape, generator=generator) for name, t in chosen.items()}


@pytest.mark.parametrize("family", ["deepseek", "glm", "sparse"])
def test_deepseek_and_glm(tmp_path, family):
    settings = {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"], "indexer_types": ["full"]}
    if family == "sparse":
        tensors, config = tensors_and_config(write_model(tmp_path / "trunk", **SPARSE_GLM))
        tensors |= random_like(tensors, "model.layers.1.", "model.layers.3.")
        joining = {f"{name}.weight": torch.ones(16) for name in ("enorm", "hnorm", "shared_head.norm")}
        tensors |= random_like(joining | {"eh_proj.weight": torch.zeros(16, 32)}, "", "model.layers.3.")
        config["num_nextn_predict_layers"] = 1
        settings["layer_types"] = config["layer_types"][:1]
    else:
        tensors, config = tiny.model(family)
        tensors = {name: t + 1 if t.ndim == 1 else t for name, t in sharpened(tensors).items()}
    prefix = f"model.layers.{config['num_hidden_layers']}."
    folder = tiny.Model(tensors, config).write(tmp_path / "model")
    trunk = load(folder, dtype=torch.float32)
    own = {name.replace(prefix, "model.layers.0."): t for name, t in tensors.items() if name.startswith(prefix)}
    own["model.norm.weight"] = tensors[f"{prefix}shared_head.norm.weight"]

    def join(embedding, state, position):
        parts = (embedding if position else torch.zeros_like(embedding), "enorm"), (state, "hnorm")
        normed = [norm(values, tensors[f"{prefix}{name}.weight"], 0, config["rms_norm_eps"]) for values, name in parts]
        return tensors[f"{prefix}eh_proj.weight"] @ torch.cat(normed)

    assert_drafts(folder, trunk, one_layer_model(trunk, own, tmp_path / "head", **settings), join)


def test_flash_next(tmp_path):
    tensors, config = tensors_and_config(write_model(tmp_path / "trunk", **FLASH_NEXT))
    own = random_like(tensors, "model.layers.3.", "mtp.layers.0.")
    own |= random_like(tensors, "model.hyper_connection_mixer.", "mtp.hyper_connection_mixer.")
    shapes = {
        "pre_fc_norm_embedding": [16],
        "pre_fc_norm_hidden": [32],
        "fc_embedding": [16, 16],
        "fc_hidden": [16, 16],
    }
    own |= random_like({f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}, "", "mtp.")
    folder = tiny.Model(tensors | own, config | {"mtp_num_hidden_layers": 1}).write(tmp_path / "model")
    trunk = load(folder)
    renamed = {name.replace("mtp.", "model."): t for name, t in own.items()}
    head = one_layer_model(trunk, renamed, tmp_path / "head", layer_types=config["layer_types"][3:], ple_layer_ids=[])

    def join(embedding, state, position):
        streams = norm(state, own["mtp.pre_fc_norm_hidden.weight"], 1, 1e-6).view(2, 16) @ own["mtp.fc_hidden.weight"].T
        embedding = own["mtp.fc_embedding.weight"] @ norm(embedding, own["mtp.pre_fc_norm_embedding.weight"], 1, 1e-6)
        return (streams + embedding).flatten()

    assert_drafts(folder, trunk, head, join, before_norm=True)


def test_steps_start_where_the_accepted_drafts_end():
    choices = torch.ones(9, dtype=torch.long)
    # The steps from positions 0, 3, 4 and 6 accept 2, 0, 1 and 0 drafts.
    drafts = torch.tensor([[1, 1, 1, 0, 1, 1, 0, 1, 1, 1], [1, 1, 1, 1, 0, 1, 1, 1, 1, 1]])
    result = acceptance([drafts], [choices])
    assert (result["mtp_acceptance"], result["mtp_tokens_per_step"]) == (3 / 8, 1.75)
    assert result["mtp_acceptance_by_position"] == [0.5, 0.25]


def with_perfect_head():
    """The layers add nothing, so the next token depends on the last alone, and the head passes that one through."""
    tensors, config = tiny.model("dense")
    tensors = {name: t * 0 if re.search(r"(o|out|down)_proj|norm", name) else t for name, t in tensors.items()}
    tensors["mtp.fc.weight"] = torch.eye(tiny.H, 2 * tiny.H).bfloat16()
    return tiny.Model(tensors, config)


def test_a_perfect_head_and_one_from_another_model(run, tmp_path):
    model = with_perfect_head()
    perfect = write_tiny(tmp_path / "perfect", model)
    model.tensors |= {name: t for name, t in tiny.model("dense", seed=1)[0].items() if name.startswith("mtp.")}
    report = run(perfect, write_tiny(tmp_path / "grafted", model), "--drafts", 2, "--dtype", "float32", "--context", 40)
    good, (bad,) = report["reference"], report["candidates"]
    assert (good["mtp_acceptance"], good["mtp_acceptance_by_position"], good["mtp_tokens_per_step"]) == (1, [1, 1], 3)
    assert bad["mtp_acceptance"] < 0.03 and bad["kl"] == 0
    assert "grafted: hardly any drafts" in report["warnings"][-1]
    assert "100.0%" in run(perfect, "--drafts", 2, "--dtype", "float32", as_json=False)


def test_a_head_with_shifted_norms_is_named_although_its_drafts_are_accepted(run, tmp_path):
    model = with_perfect_head()
    sound = write_tiny(tmp_path / "sound", model)
    model.tensors |= {name: t + 1 for name, t in model.tensors.items() if re.match(r"mtp\..*norm", name)}
    report = run(sound, write_tiny(tmp_path / "shifted", model), "--drafts", 1, "--dtype", "float32")
    assert report["candidates"][0]["mtp_acceptance"] == 1
    (warning,) = [warning for warning in report["warnings"] if "1 + w" in warning]
    assert warning.startswith(f"{tmp_path / 'shifted'}: 7 norms") and "repair --values" in warning


@pytest.mark.parametrize(
    ("dropped", "cause"), [("mtp.", "it has no MTP head"), ("mtp.norm.", "1 missing tensor (norm.weight)")]
)
def test_a_head_that_cannot_run_is_named(run, tmp_path, dropped, cause):
    tensors, config = tiny.model("dense")
    kept = {name: t for name, t in tensors.items() if not name.startswith(dropped)}
    report = run(write_tiny(tmp_path / "model", tiny.Model(kept, config)), "--drafts", 1)
    assert report["reference"]["mtp_acceptance"] is None
    assert cause in report["warnings"][-1]


def test_trained_heads(run, shared, tmp_path):
    models = shared / "fixtures/tiny-moe"
    tensors, config = tiny.load(models / "bf16"), json.loads((models / "bf16/config.json").read_text())
    other = {name: t for name, t in tiny.load(shared / "fixtures/tiny-dense/bf16").items() if "mtp.fc" in name}
    grafted = tiny.Model(tensors | other, config).write(tmp_path / "grafted")
    for path in (models / "bf16").glob("tokenizer*"):
        shutil.copyfile(path, grafted / path.name)
    text = "A function definition creates a function object and binds it to a name in the current namespace. " * 8
    report = run(models / "bf16", models / "int4-mtp-int4", grafted, "--drafts", 1, text=text)
    sound, int4, wrong = (result["mtp_acceptance"] for result in (report["reference"], *report["candidates"]))
    assert sound > 0.3 and int4 == pytest.approx(sound, abs=0.1) and wrong < sound / 4
