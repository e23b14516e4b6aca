"""An output holds the model's files, and nothing private. No input is replaced."""

import json

import numpy as np
import plain
import pytest
from safetensors.numpy import load_file, save_file

import ckpt_surgeon as surgeon

MARK = "acme"
TOKEN = "hf_" + MARK * 9
OF_RELEASES = """
    tokenizer.model tokenizer.model.v3 tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json
    vocab.txt merges.txt tekken.json tiktoken.model qwen.tiktoken spiece.model sentencepiece.bpe.model source.spm
    chat_template.json tool_chat_template.jinja additional_chat_templates/tool_use.jinja SYSTEM_PROMPT.txt
    generation_config.json preprocessor_config.json video_preprocessor_config.json processor_config.json
    audio_tokenizer_config.json configuration.json modules.json sentence_bert_config.json 1_Pooling/config.json
    modeling_deepseek.py configuration_kimi_k2.py tokenization_kimi.py image_processing_x.py qwen3coder_tool_parser.py
    LICENSE LICENSE.txt LICENSE-MODEL LICENSE-APACHE-2.0 MODEL_LICENSE Notice.md USE_POLICY.md USAGE_POLICY README_zh.md
    licenses/Apache-2.0.txt
"""
OF_USERS = """
    train.jsonl args.json trainer_state.json training_config.json all_results.json hf_token.txt token.json train.py
    tokenized.json vocab_stats.csv acme.txt notes.md predictions.parquet loss.png .env nohup.out reference.ref
    license_texts.jsonl licenses/train.jsonl chat_templates/samples.json runs/events.acme tokenizer.json.bak
"""


@pytest.fixture
def source(tmp_path):
    return plain.write(tmp_path / "source")


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def leaks(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and MARK.encode() in path.read_bytes()]


def test_only_the_models_files_are_carried_and_the_others_are_named(cli, source, out):
    put(source, dict.fromkeys(OF_RELEASES.split(), "{}") | dict.fromkeys(OF_USERS.split(), MARK))
    assert "Not carried over (no part of the model): " in cli(*plain.quantize(source, out), status=0).err
    assert set(OF_RELEASES.split()) <= plain.contents(out).keys() and not leaks(out)
    left = json.loads((out / "provenance.json").read_text())["predicate"]["buildDefinition"]["internalParameters"]
    assert {"train.jsonl", "*.txt"} <= left["files_left_behind"].keys()


def test_what_the_code_and_the_card_need_is_carried(source, out):
    needed = {
        "net.py": "from .blocks import Block\nfrom . import (\n  rope,\n)\nWORDS = 'words_v2.txt'\nopen('train.jsonl')",
        "blocks.py": "from .kernels.fast import run",
        **dict.fromkeys(("rope.py", "kernels/fast.py", "words_v2.txt", "figures/scores.png", "bias.md"), ""),
    }
    put(source, needed | dict.fromkeys(("train.py", "train.jsonl", "figures/loss.png"), MARK))
    put(source, {"config.json": {"model_type": "plain", "auto_map": {"AutoModel": "net.Net"}}})
    put(source, {"README.md": '<img src="./figures/scores.png"> [Bias](bias.md), [data](train.jsonl), [how](train.py)'})
    surgeon.save(surgeon.open(source), out)
    assert needed.keys() <= plain.contents(out).keys() and not leaks(out)


def test_private_values_in_carried_files_are_removed(source, out):
    home = f"/home/{MARK}/model"
    public = {"model_type": "plain", "vision_tower": "org/clip", "drop_path": 0.1, "hub": {"_name_or_path": "org/x"}}
    private = {
        "_name_or_path": f"outputs/{MARK}/checkpoint-5",
        "text_config": {"_name_or_path": f"/data/{MARK}/base", "origin": f"C:\\{MARK}\\base"},
        "run": {"output_dir": f"runs/{MARK}", "dataset": f"{MARK}.txt", "calibration_texts": [f"Dear {MARK},"]},
        "made_with": {"dataset": [f"Minutes of {MARK}."], "api_key": MARK, "command": f"q.py --model {home}"},
    }
    tokens = {"eos_token": "/a/b", "added_tokens_decoder": {"1": {"content": "/no/think"}}, "chat_template": "/x/y"}
    files = {
        "config.json": public | private,
        "tokenizer_config.json": tokens | {"token": MARK, "vocab_file": f"../{MARK}/vocab.json"},
        "README_zh.md": f"path: /mnt/{MARK}/train.jsonl",
        "modeling_x.py": f"login('{TOKEN}')",
        "README.md": f"---\nbase_model: /mnt/{MARK}\nlicense: mit\n---\nFrom [/mnt/{MARK}](x) on {home}.csv. {TOKEN}",
    }
    put(source, files)
    shard = source / plain.SHARDS[0]
    save_file(load_file(shard), shard, {"format": "pt", "output_dir": home})
    notes = " ".join(surgeon.save(surgeon.open(source).edit("mine", parameters={"text": f"{home}/a.txt"}), out))
    assert not leaks(out) and "Not carried over (private): " in notes
    assert public.items() <= json.loads((out / "config.json").read_text()).items()
    assert tokens.items() <= json.loads((out / "tokenizer_config.json").read_text()).items()
    assert (out / "README.md").read_text().startswith("---\nlicense: mit\n---\n")
    assert all(np.array_equal(load_file(out / shard.name)[name], wanted) for name, wanted in load_file(shard).items())
    assert surgeon.verify(out)["ok"]


def test_a_path_that_is_asked_for_stays(source, out):
    surgeon.save(surgeon.set_config(surgeon.open(source), {"tower": "/models/clip"}), out)
    assert json.loads((out / "config.json").read_text())["tower"] == "/models/clip"


UNSEALABLE = [
    ("config.json", None),
    ("tokenizer.json", None),
    ("config.json", "{"),
    ("tokenizer_config.json", {"name_or_path": "/home/me/model"}),
    ("README.md", f"Log in with {TOKEN}"),
    ("serve.sh", f"HF_TOKEN={TOKEN}"),
    *((name, "x") for name in (".env", ".ssh/notes.md", "train.jsonl", "trainer_state.json", "id_rsa", "optimizer.pt")),
]


@pytest.mark.parametrize(("name", "content"), UNSEALABLE)
def test_seal_vouches_for_no_broken_model_and_no_private_file(cli, source, out, name, content):
    surgeon.save(surgeon.open(source), out)
    before = (out / "provenance.json").read_bytes()
    (out / name).unlink() if content is None else put(out, {name: content})
    assert name in cli("seal", out).error and (out / "provenance.json").read_bytes() == before


def test_seal_takes_documents_scores_and_a_template(cli, source, out):
    surgeon.save(surgeon.open(source), out)
    put(out, dict.fromkeys(("README.md", "figures/kl.png", "eval_results.json", "LICENSE", "chat_template.jinja"), "1"))
    cli("seal", out, status=0)
    cli("verify", out, status=0)


@pytest.mark.parametrize("through_link", [False, True])
def test_force_does_not_delete_the_recipe_that_it_runs(cli, source, out, tmp_path, through_link):
    surgeon.save(surgeon.open(source), out)
    recipe = out / "README.md"
    recipe.write_text(f'[sources]\nmodel = "{source}"\n[[pass]]\nname = "set_config"\nvalues = {{ a = 1 }}\n')
    (tmp_path / "link.toml").symlink_to(recipe)
    before = plain.contents(out)
    assert (
        "holds the input" in cli("run", tmp_path / "link.toml" if through_link else recipe, "-o", out, "--force").error
    )
    assert plain.contents(out) == before
