"""An output holds the model's files, and nothing private. No input is replaced."""

import json

import numpy as np
import plain
import pytest
from safetensors.numpy import load_file, save_file

import ckpt_surgeon as surgeon
from ckpt_surgeon.core.text import Calibration
from ckpt_surgeon.storage.privacy import public_settings, without_paths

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
    licenses/Apache-2.0.txt NOTICE notice.txt third_party_notices.txt ThirdPartyNotices.txt LICENSE_DEEPSEEK license.md
    Falcon_License.txt license-apache-2.0.txt DATA_LICENSE.txt entity_vocab.json vocab-src.json target_vocab.json
"""
OF_USERS = """
    train.jsonl args.json trainer_state.json training_config.json all_results.json hf_token.txt token.json train.py
    tokenized.json vocab_stats.csv acme.txt notes.md predictions.parquet loss.png .env nohup.out reference.ref
    license_texts.jsonl licenses/train.jsonl chat_templates/samples.json runs/events.acme tokenizer.json.bak
    notices_train.txt eviction_notices.txt driver_licenses.txt license_plates.txt customer_vocab.txt vocab-clients.txt
    processing_data.py configuration_train.py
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


@pytest.mark.parametrize("is_reached", [False, True])
def test_code_publishes_only_what_a_loader_needs(source, out, is_reached):
    code = 'open("words.txt"), open("hf_token.txt"), open("train.txt"), open("args.json")\n'
    put(source, {"modeling_x.py": code + 'if __name__ == "__main__":\n\n    open("samples.json")\n'})
    put(source, dict.fromkeys(("hf_token.txt", "train.txt", "samples.json"), MARK) | {"args.json": {"token": MARK}})
    put(source, dict.fromkeys(("words.txt", "system_prompt.txt", "LICENSE"), f"a {TOKEN}"))
    (source / "NOTICE").write_text(TOKEN, "utf-16")
    classes = {"AutoTokenizer": [None, "modeling_x.Fast"]}
    put(source, {"tokenizer_config.json": {"auto_map" if is_reached else "other": classes}})
    surgeon.save(surgeon.open(source), out)
    assert not leaks(out) and (out / "words.txt").exists() == is_reached
    assert (out / "LICENSE").read_text() == "a REMOVED" and (out / "NOTICE").read_text() == "REMOVED"


def test_a_text_of_the_build_is_not_carried_under_any_name(source, out):
    put(source, dict.fromkeys(("dict.txt", "NOTICE", "licenses/a.txt"), MARK))
    checkpoint = surgeon.open(source).with_input_files(source / "dict.txt", source / "licenses")
    surgeon.save(checkpoint.with_calibration(Calibration((source / "NOTICE",))), out)
    assert not leaks(out)


@pytest.mark.parametrize(
    "private",
    [
        *({key: MARK} for key in ("wandb_token", "modelscope_token", "token", "accessToken")),
        {"dataset": [{"text": MARK}]},
        {"calibration": {"prompts": [f"Dear {MARK},"]}},
        {"cmd": f"q.py --data /mnt/{MARK}/x.txt"},
        {"cmd": f"q.py --out=~/{MARK}"},
        {"model": f"./{MARK}"},
        {"_name_or_path": f"outputs/{MARK}"},
        {"mixture": {f"/mnt/{MARK}/a.jsonl": 0.5}},
        {"source": f"data/{MARK}.jsonl"},
    ],
    ids=str,
)
def test_a_private_setting_is_emptied_at_any_depth(private):
    assert MARK not in str(public_settings(private | {"train": private})[0])


def test_public_settings_stay():
    settings = {
        "hubs": [{"_name_or_path": name} for name in ("meta-llama/Llama-3.1-8B", "model-org/x", "gpt2")],
        "processor": {"tile_token": "TILE", "tile_global_token": "TILE_GLOBAL"},
        "more": {"unk_token": "UNKNOWN", "image_token": "<image>", "token": "<|a|>", "think_token": "/think"},
        "extra_special_tokens": {"mine_token": "MINE"},
        "quantization_config": {"dataset": "NeelNanda/pile-10k", "ignore": ["re:.*gate$"], "note": "a / b, and/or c/d"},
    }
    assert public_settings(settings) == (settings, [])


def test_a_card_loses_only_private_paths():
    private = f"/root/{MARK}/train.json\noutput_dir: /workspace/{MARK}/out\n- data/{MARK}.jsonl\n'/a/{MARK}'"
    private += f" s3://{MARK}/a.bin ../{MARK}/a.json home/{MARK}/run [a](data/{MARK}.csv)"
    assert MARK.encode() not in without_paths(private.encode())
    public = b"""POST /v1/chat/completions https://a.org/data/x /path/to/model /usr/local/cuda </a></b> tokens/s/GPU
        -v ~/.cache/huggingface:/root/.cache/huggingface [a](/org/model) <a href="/org/model"> $HOME/a/b /think"""
    assert without_paths(public) == public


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


@pytest.mark.parametrize("values", [{"vision": {"tower": "/models/clip"}}, {"vision.tower": "/models/clip"}])
def test_a_path_that_is_asked_for_stays_in_later_builds(cli, source, out, tmp_path, values):
    surgeon.save(surgeon.set_config(surgeon.open(source), values), out)
    (out / "config.json").write_text((out / "config.json").read_text() + "\n")
    cli("seal", out, status=0)
    surgeon.save(surgeon.open(out), tmp_path / "later")
    assert json.loads((tmp_path / "later/config.json").read_text())["vision"] == {"tower": "/models/clip"}
    assert "/models/clip" not in (tmp_path / "later/provenance.json").read_text()


def test_an_emptied_value_that_a_loader_may_need_gives_a_warning(source, out):
    put(source, {"config.json": {"model_type": "plain", "mm_vision_tower": "/models/clip", "_name_or_path": "/a/b"}})
    (warning,) = (line for line in surgeon.save(surgeon.open(source), out) if "set_config" in line)
    assert warning.startswith("warning") and warning.endswith(": mm_vision_tower in config.json.")


UNSEALABLE = [
    ("config.json", None),
    ("tokenizer.json", None),
    ("config.json", "{"),
    ("tokenizer_config.json", {"name_or_path": "/home/me/model"}),
    ("README.md", f"Log in with {TOKEN}"),
    ("serve.sh", f"HF_TOKEN={TOKEN}"),
    ("serve.yaml", "wandb_api_key: " + "0a" * 20),
    ("fit-recipe.toml", 'calibration = "../../home/someone/minutes.txt"'),
    ("eval_results.json", {"model": "/home/someone/model"}),
    ("Modelfile", "FROM /mnt/client/model"),
    *((name, "x") for name in ("train.txt", "calibration_set.json", "hf_token.txt", "data/test.json")),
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
    put(out, dict.fromkeys(("serve.yaml", "mine.json", "Modelfile", "scores.csv", "train_results.json"), "{}"))
    put(out, {"imatrix.dat": "\0\1", "serve.sh": "#!/usr/bin/env bash\nvllm serve /models/mine 2> /dev/null"})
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
