import json
import random
import shlex
import subprocess

import oracles
import pytest
import tiny
import torch
from oracles import editing
from tiny import LAYERS


def test_the_table_adds_up(cli, made):
    facts, tensors = cli("inspect", made("auto-round"), "--json", status=0).json, tiny.load(made("auto-round"))
    assert facts["bytes"] == sum(tensor.nbytes for tensor in tensors.values()) and facts["tensors"] == len(tensors)
    assert facts["parameters"] == sum(tensor.numel() for tensor in tiny.model()[0].values())
    read = {
        n: t.nbytes for n, t in tensors.items() if not any(word in n for word in ("mtp.", "visual", "embed_tokens"))
    }
    assert facts["bytes_per_token"] == sum(size // 2 if ".experts." in name else size for name, size in read.items())
    assert len(cli("inspect", made("auto-round")).out.splitlines()) < 35


def test_lists_tensors(cli, made):
    listed = cli("inspect", made("fp8"), "--tensors", "layers.3.*.k_proj.*", "--json").json["tensors"]
    assert [(entry["dtype"], entry["shape"]) for entry in listed] == [("F8_E4M3", [128, 128]), ("BF16", [1, 1])]
    assert "Did you mean" in cli("inspect", made("fp8"), "--tensors", "lm_haed.weight").error


def serve_words(cli, *arguments):
    return shlex.split(cli("inspect", *arguments, "--serve", "--json", status=0).json["serve"]["command"])


def test_speculation_only_with_a_head_that_engines_will_find(cli, made, copy):
    drafting = {"method": "mtp", "num_speculative_tokens": 2}
    assert json.loads(serve_words(cli, made("fp8"))[-1]) == drafting | {"draft_sample_method": "probabilistic"}
    assert json.loads(serve_words(cli, made("fp8"), "--engine", "vllm@0.20")[-1]) == drafting
    with editing((undeclared := copy("fp8")) / "config.json") as config:
        del config["text_config"]["mtp_num_hidden_layers"]
    for folder in (made("fp8", mtp=False), made("fp8", sidecar="unindexed"), undeclared):
        assert "--speculative-config" not in serve_words(cli, folder)


@pytest.mark.parametrize("name", ["it's $(a) `b`", "modèle\n;x"])
def test_the_command_is_ascii_and_survives_a_shell(cli, copy, tmp_path, name):
    folder = copy("bf16", "llama").rename(tmp_path / name)
    command = cli("inspect", folder, "--serve").out.splitlines()[0]
    echoed = subprocess.run(["bash", "-c", f'vllm() {{ printf %s "$2"; }}; {command}'], capture_output=True, check=True)
    assert command.isascii() and echoed.stdout.decode() == str(folder)


def test_engine_versions(cli, made, out):
    assert (
        cli("hybrid", "--int4", made("gptq"), "--lm-head", "keep", "-o", out, "--dry-run", "--json").json["min_version"]
        == "0.19"
    )
    assert (
        cli("hybrid", "--int4", made("awq", symmetric=False), "-o", out, "--dry-run", "--json").json["min_version"]
        == "0.24"
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"hidden_size": 64}, "hidden size"),
        ({"vocab_size": 99}, "vocabulary"),
        ({"num_target_layers": 40}, "depth"),
        ({"dflash_config": {"target_layer_ids": [1, 4]}}, "reads layers"),
        ({"dflash_config": None}, "no DFlash"),
    ],
)
def test_a_drafter_must_fit(cli, made, tmp_path, change, words):
    config = {
        "hidden_size": 128,
        "vocab_size": 256,
        "num_target_layers": 4,
        "block_size": 8,
        "dflash_config": {"target_layer_ids": [0, 3]},
    }
    drafter = tiny.Model({"fc.weight": torch.ones(128, 256)}, config | change).write(tmp_path / "drafter", shards=1)
    if words:
        assert words in cli("inspect", made(), "--drafter", drafter).error
    else:
        wanted = {"method": "dflash", "model": str(drafter), "num_speculative_tokens": 7}
        assert json.loads(serve_words(cli, made(), "--drafter", drafter)[-1]) == wanted


def test_diff_of_a_hybrid_and_its_base(cli, made, out):
    cli(
        "hybrid",
        "--int4",
        made("auto-round", symmetric=False),
        "--fp8",
        made("fp8"),
        "--mtp",
        "none",
        "-o",
        out,
        status=0,
    )
    result = cli("diff", made("auto-round", symmetric=False), out, "--json", status=1).json
    roles = {row["role"]: row for row in result["roles"]}
    assert roles["routed-experts"]["status"] == "repacked" and 0 < roles["routed-experts"]["worst_error"] < 2**-8
    assert [roles[role]["status"] for role in ("attention", "norm", "mtp norm")] == [
        "scheme changed",
        "identical",
        "removed",
    ]
    name = f"{LAYERS}.3.self_attn.o_proj"
    wanted = oracles.relative_error(
        *(tiny.make(dialect, symmetric=False).values[f"{name}.weight"] for dialect in ("fp8", "auto-round"))
    )
    errors = {module["name"]: module["error"] for module in result["modules"] if module["error"]}
    assert errors[name] == pytest.approx(wanted, rel=1e-4) and list(errors.values()) == sorted(
        errors.values(), reverse=True
    )
    assert {"key": "text_config.mtp_num_hidden_layers", "a": 1, "b": None} in result["config"]


@pytest.mark.parametrize("seed", range(16))
def test_diff_of_equal_codes_with_other_scales_is_that_of_the_values(cli, tmp_path, seed):
    choose, name = random.Random(seed).choice, "model.layers.0.mlp.down_proj"
    torch.manual_seed(seed)
    weight = torch.randn(choose([8, 24, 520]), choose([256, 512]))
    options = {"bits": choose([4, 4, 8]), "group": choose([32, 128, 256, -1]), "symmetric": choose([True, False])}
    sides = []
    for side in ("a", "b"):
        dialect = choose(["gptq_v2", "ct", "auto-round-awq"])
        sides.append(tiny.quantized({f"{name}.weight": weight}, {"model_type": "plain"}, dialect, **options))
        sides[-1].write(tmp_path / side, shards=1)
        # A power of two changes the scales and leaves the codes.
        weight = weight * 2.0 ** torch.randint(-1, 2, (len(weight), 1))
    (module,) = cli("diff", tmp_path / "a", tmp_path / "b", "--json", status=1).json["modules"]
    wanted = oracles.relative_error(*(side.values[f"{name}.weight"] for side in reversed(sides)))
    assert module["error"] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("shape", [(0, 256), (8, 0)])
def test_diff_of_weights_without_values_finds_no_error(cli, tmp_path, shape):
    name, (rows, columns) = "model.layers.0.mlp.down_proj", shape
    model = tiny.quantized({f"{name}.weight": torch.randn(8, 256)}, {"model_type": "plain"}, "ct", group=128)
    for side, dtype in (("a", torch.float16), ("b", torch.bfloat16)):
        model.tensors[f"{name}.weight_packed"] = torch.zeros(rows, columns // 8, dtype=torch.int32)
        model.tensors[f"{name}.weight_scale"] = torch.zeros(rows, columns // 128, dtype=dtype)
        model.tensors[f"{name}.weight_shape"] = torch.tensor(shape)
        model.write(tmp_path / side, shards=1)
    (module,) = cli("diff", tmp_path / "a", tmp_path / "b", "--json", status=1).json["modules"]
    assert not module["error"]


def test_diff_sees_through_stacks_and_shards_but_not_one_value(cli, made, tmp_path):
    model = tiny.Model(*tiny.model())
    assert "identical" in cli("diff", made(), model.write(tmp_path / "same", shards=5), status=0).out
    name = f"{LAYERS}.2.mlp.experts.1.up_proj"
    model.tensors[f"{name}.weight"] = model.tensors[f"{name}.weight"].clone()
    model.tensors[f"{name}.weight"][-1, -1] = 1
    (module,) = cli("diff", made(), model.write(tmp_path / "other"), "--json", status=1).json["modules"]
    assert (module["name"], module["status"]) == (name, "changed")


@pytest.mark.parametrize(
    "shapes",
    [
        {"mlp.experts.down_proj_blocks": (32, 64, 2, 16), "mlp.experts.down_proj_scales": (32, 64, 2)},
        {"mlp.experts.gate_up_proj_bias": (32, 128)},
        {"block_sparse_moe.input_linear.weight": (32, 16, 64)},
        {f"mlp.experts.{number}.fc1.weight": (16, 64) for number in range(32)},
    ],
)
def test_a_token_reads_only_the_active_share_of_experts_with_unknown_names(cli, tmp_path, shapes):
    experts = {f"model.layers.0.{path}": torch.ones(shape, dtype=torch.uint8) for path, shape in shapes.items()}
    router = {"model.layers.0.mlp.router.weight": torch.ones(32, 64), "model.layers.0.mlp.router.bias": torch.ones(32)}
    config = {"model_type": "unlisted", "num_local_experts": 32, "num_experts_per_tok": 4}
    folder = tiny.Model(experts | router, config).write(tmp_path / "in", shards=1)
    wanted = sum(t.nbytes for t in experts.values()) * 4 // 32 + sum(t.nbytes for t in router.values())
    assert cli("inspect", folder, "--json").json["bytes_per_token"] == wanted


def test_the_serve_command_takes_a_context(made, cli):
    assert "--max-model-len 100 " in cli("inspect", made(), "--serve", "--context", 100, status=0).out
