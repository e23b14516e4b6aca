"""The kinds of text that `eval` takes, and the saved reference."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from scoring import TEXT, TOKENS, WORDS, assert_scores, evaluate, exact, load, write_model, write_tiny, write_tokenizer
from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer
from transformers import PreTrainedTokenizerFast

from ckpt_surgeon.core.text import Chat
from ckpt_surgeon.evaluation import compare
from ckpt_surgeon.runtime import windows
from ckpt_surgeon.texts.default import default_text
from ckpt_surgeon.texts.reading import read_text

RELEASED = Path(__file__).parent / "released/reference-v1"
TEMPLATE = "{{ bos_token }}{% for m in messages %} {{ 'a' if m.role == 'user' else 'b' }} {{ m.content }}{% endfor %}"
CHAT = {"messages": [{"role": "user", "content": "f g"}, {"role": "assistant", "content": "h"}]}


@pytest.fixture
def run(cli, tmp_path):
    return partial(evaluate, cli, tmp_path)


@pytest.fixture
def pair(tmp_path):
    folders = write_model(tmp_path / "reference"), write_model(tmp_path / "candidate", 0.02)
    return [write_tokenizer(folder, start=True, template=TEMPLATE) for folder in folders]


def lines(tmp_path, *records, name="text.jsonl"):
    (tmp_path / name).write_text("".join(f"{r if isinstance(r, str) else json.dumps(r)}\n" for r in records))
    return tmp_path / name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["text.jsonl", "text.txt"])
def test_each_record_begins_a_window_and_chats_go_through_the_template(run, pair, tmp_path, name):
    text = lines(tmp_path, {"text": "d e f", "id": 1}, "", CHAT, {"text": ""}, {"text": TEXT}, name=name)
    windows = [[1, 5, 6, 7], [1, 2, 7, 8, 3, 9], [1, *TOKENS[:99]], [1, *TOKENS[99:]]]
    assert_scores(run(*pair, "--context", 100, "--score", "all", text=text)["candidates"][0], exact(*pair, windows))
    assert run(*pair, "--max-tokens", 5, "--score", "all", text=text)["tokens"] == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "f g"}, {"from": "gpt", "value": "h"}]},
        {"conversations": CHAT["messages"]},
        {"instruction": "f", "input": "g", "output": "h"},
        {"instruction": "f g", "input": "", "output": "h"},
    ],
)
def test_training_data_in_other_layouts_is_read_as_chats(run, pair, tmp_path, record):
    assert_scores(
        run(*pair, "--score", "all", text=lines(tmp_path, record))["candidates"][0], exact(*pair, [[1, 2, 7, 8, 3, 9]])
    )


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"text": "b"', "line 2 is not JSON"),
        ("[" * 100_000, "line 2 is not JSON"),
        ('{"text": "\\ud83d"}', "line 2 holds half of a surrogate pair"),
        ({"prompt": "b"}, 'line 2 must be an object with a "text"'),
        (["b"], 'line 2 must be an object with a "text"'),
        ({"messages": [{"from": "human"}]}, 'line 2: "messages" must be a list'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_record_is_named(run, pair, tmp_path, record, cause):
    assert cause in run(*pair, text=lines(tmp_path, {"text": "b c"}, record), status=2)


def test_chats_need_a_template_that_takes_them(run, pair, tmp_path):
    write_tokenizer(pair[0], template="{{ raise_exception('Roles must alternate') }}")
    assert "line 1: the model's chat template refuses this chat: Roles" in run(
        *pair, text=lines(tmp_path, CHAT), status=2
    )
    (pair[0] / "chat_template.jinja").unlink()
    assert "no chat template" in run(*pair, text=lines(tmp_path, CHAT), status=2)


@pytest.mark.parametrize("arguments", [{"f": "g"}, '{"f": "g"}'], ids=["object", "openai"])
def test_a_template_gets_the_arguments_of_a_call_as_an_object(run, pair, tmp_path, arguments):
    template = "{% for k, v in messages[0].tool_calls[0].function.arguments|items %}{{ k }} {{ v }} h{% endfor %}"
    write_tokenizer(pair[0], template=template)
    call = {"type": "function", "function": {"name": "b", "arguments": arguments}}
    text = lines(tmp_path, {"messages": [{"role": "assistant", "content": None, "tool_calls": [call]}]})
    assert_scores(run(*pair, text=text)["candidates"][0], exact(*pair, [[7, 8, 9]]))


def test_a_template_gets_the_same_date_on_every_day(run, pair, tmp_path):
    write_tokenizer(pair[0], template="a b {{ 'c' if strftime_now('%Y-%m-%d') == '2025-01-01' else 'd' }}")
    assert_scores(run(*pair, text=lines(tmp_path, CHAT))["candidates"][0], exact(*pair, [[2, 3, 4]]))


def test_a_template_cannot_reach_python(run, pair, tmp_path):
    write_tokenizer(pair[0], template="{{ messages.__class__.__subclasses__() }}")
    assert "unsafe" in run(*pair, text=lines(tmp_path, CHAT), status=2)
    assert "Give a --text" in run(*pair, text=None, status=2)


@pytest.mark.slow
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_json_lines_from_other_systems(run, pair, tmp_path, newline):
    text = lines(tmp_path, CHAT, {"text": TEXT})
    before = run(*pair, text=text)
    text.write_text(text.read_text(), encoding="utf-8-sig", newline=newline)
    assert run(*pair, text=text) == before


def test_a_tokenizer_that_fails_gives_a_refusal(run, pair):
    path = pair[0] / "tokenizer.json"
    path.write_text(path.read_text().replace('"unk_token": "<unk>"', '"unk_token": "absent"'))
    assert "cannot split the text" in run(pair[0], pair[0], text="b unknown", status=2)


def test_a_candidate_with_another_template_is_named(run, pair, tmp_path):
    text = lines(tmp_path, CHAT, CHAT, {"text": "b c"})
    assert not any("template" in warning for warning in run(*pair, text=text)["warnings"][1:])
    write_tokenizer(pair[1], start=True, template="{{ messages[0].content }}")
    report = run(*pair, text=text)
    assert "lacks the reference's chat template" in report["warnings"][-1]
    assert report["text_read_as"] == "1 plain document and 2 chats"


def test_the_default_text(run, pair):
    documents = default_text().documents
    assert [isinstance(each, Chat) for each in documents] == [False, False, True] * 12
    assert all(code.startswith(("def ", "class ")) for code in documents[1::3])
    (pair[0] / "chat_template.jinja").unlink()
    report = run(*pair, text=None)
    assert "prose, code and chats" in report["text"] and report["windows"] >= 36


def without_names(report):
    return report | {"text": None, "reference": report["reference"] | {"source": None, "saved_from": None}}


@pytest.mark.slow
def test_a_saved_reference_gives_the_same_report(run, tmp_path):
    reference, saved = write_tiny(tmp_path / "fp8", tiny.make("ct-fp8", "dense", pattern="lm_head")), tmp_path / "saved"
    candidate = write_tiny(tmp_path / "int4", tiny.make("auto-round", "dense"))
    options = "--drafts", 2, "--by-layer"
    direct = without_names(run(reference, candidate, *options, "--context", 40))
    assert run(reference, "--save-reference", saved, "--drafts", 2, "--context", 40)["candidates"] == []
    shutil.rmtree(reference)
    for text in (TEXT, None):
        found = without_names(run(saved, candidate, *options, text=text))
        assert found | {"warnings": None} == direct | {"warnings": None}
    assert "was saved from fp8. The text is text.txt," in " ".join(
        run(saved, candidate, text=None, as_json=False).split()
    )
    assert str(tmp_path).encode() not in saved.read_bytes()
    assert run(saved, candidate, "--drafts", 1)["reference"]["mtp_acceptance"] is None
    assert "rounded activations" in run(saved, candidate, "--weights-only", status=2)


def test_a_reference_that_was_saved_unrounded_is_held_against_no_rounded_model(run, pair, tmp_path):
    fp8, saved = write_tiny(tmp_path / "fp8", tiny.make("fp8", "llama")), tmp_path / "saved"
    run(fp8, "--save-reference", saved, "--weights-only")
    assert "saved with --weights-only" in run(saved, fp8, status=2)
    assert run(saved, fp8, "--weights-only")["candidates"][0]["kl"] == 0
    saved.unlink()
    run(pair[0], "--save-reference", saved, "--weights-only")
    assert run(saved, pair[0])["candidates"][0]["kl"] == 0


def test_a_saved_reference_refuses_other_input(run, pair, tmp_path):
    saved, candidate = tmp_path / "saved", pair[1]
    run(*pair, "--save-reference", saved, "--context", 40)
    assert "another text" in run(saved, candidate, text=f"{TEXT} b", status=2)
    assert "with --context 40, not with --context 50" in run(saved, candidate, "--context", 50, status=2)
    write_tokenizer(candidate, start=False)
    assert "other tokens" in run(saved, candidate, status=2)
    write_tokenizer(candidate, WORDS[::-1])
    assert "another vocabulary" in run(saved, candidate, text=None, status=2)


def test_a_file_that_is_no_whole_reference_is_refused(run, pair, tmp_path):
    saved = tmp_path / "saved"
    run(*pair, "--save-reference", saved)
    whole = saved.read_bytes()
    for content, cause in [
        (whole[:-10], "nor a whole reference file"),
        (whole[:-10_000] + bytes(10_000), "has been damaged"),
        (whole.replace(b'logit_scale\\":1', b'logit_scale\\":2'), "has been damaged"),
        (b"", "nor a whole reference file"),
        (whole.replace(b'version\\":2', b'version\\":3'), "format version 3"),
        ((pair[0] / "model.safetensors").read_bytes(), "one file of a model"),
    ]:
        saved.write_bytes(content)
        assert cause in run(saved, pair[1], "--by-layer", status=2)


def test_saving_replaces_only_a_saved_reference(run, pair, tmp_path):
    for _ in range(2):
        run(*pair, "--save-reference", tmp_path / "saved")
    assert "another reference (reference on text.txt)" in run(
        *pair[::-1], "--save-reference", tmp_path / "saved", status=2
    )
    assert "another reference" in run(*pair, "--save-reference", tmp_path / "saved", text="b c", status=2)
    assert "is the input" in run(*pair, "--save-reference", tmp_path / "text.txt", status=2)
    (tmp_path / "notes").write_text("mine")
    assert "is not replaced" in run(*pair, "--save-reference", tmp_path / "notes", status=2)
    assert "input" in run(*pair, "--save-reference", pair[1] / "saved", status=2)
    assert "no such folder" in run(*pair, "--save-reference", tmp_path / "absent/saved", status=2)


def test_saving_loses_nothing_of_an_earlier_reference(run, pair, tmp_path):
    saved = tmp_path / "saved"
    run(pair[0], "--save-reference", saved, "--max-tokens", 20)
    run(pair[0], "--save-reference", saved)
    whole = saved.read_bytes()
    namesake = shutil.copytree(pair[1], tmp_path / "other/reference")
    assert "another reference" in run(namesake, "--save-reference", saved, status=2)
    for flags in (["--max-tokens", 20], ["--context", 9], ["--dtype", "float16"]):
        assert "another reference" in run(pair[0], "--save-reference", saved, *flags, status=2)
    assert saved.read_bytes() == whole


def test_several_texts_are_read_as_one(run, pair, tmp_path):
    first, second = lines(tmp_path, CHAT, name="a.jsonl"), lines(tmp_path, {"text": "d e f"}, name="b.jsonl")
    report = run(*pair, "--text", first, "--text", second, "--score", "all", text=None)
    assert_scores(report["candidates"][0], exact(*pair, [[1, 2, 7, 8, 3, 9], [1, 5, 6, 7]]))


def test_what_a_template_leaves_out_is_named(run, pair, tmp_path):
    turns = [("human", "f"), ("function_call", '{"name": "g", "arguments": {}}'), ("observation", "h"), ("gpt", "i")]
    record = {"system": "j", "tools": '[{"name": "g"}]', "conversations": [{"from": a, "value": b} for a, b in turns]}
    write_tokenizer(pair[0], template="{% for m in messages if m.role != 'tool' %} {{ m.content }}{% endfor %}")
    warnings = run(pair[0], pair[0], text=lines(tmp_path, record))["warnings"]
    parts = [warning.split("leaves out ")[1].split(", as in")[0] for warning in warnings if "leaves out" in warning]
    assert parts == ["the list of tools", "messages with the role 'tool'", "tool calls"]


def test_a_completion_needs_no_template(run, pair, tmp_path):
    (pair[0] / "chat_template.jinja").unlink()
    report = run(*pair, "--score", "all", text=lines(tmp_path, {"prompt": "d e", "completion": " f"}))
    assert_scores(report["candidates"][0], exact(*pair, [[1, 5, 6, 7]]))


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_a_text_in_pieces_gives_the_tokens_of_the_whole(kind, monkeypatch):
    text = Path(json.decoder.__file__).read_text() + "无空格的文字。\n" * 200 + "a<|end|>" * 200 + "1234567" * 300
    backend = ByteLevelBPETokenizer(add_prefix_space=True) if kind == "bytes" else SentencePieceBPETokenizer()
    backend.train_from_iterator([text], vocab_size=600, special_tokens=["<unk>", "<|end|>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer)
    monkeypatch.setattr(windows, "_PIECE_CHARACTERS", 300)
    assert list(windows.encoded([text], tokenizer)[0]) == backend.encode(text).ids


def test_a_released_reference_file_opens(run):
    """It was saved from the model beside it."""
    report = run(RELEASED / "reference.safetensors", RELEASED / "model", "--by-layer")
    (result,) = report["candidates"]
    assert report["tokens"] == 147 and result["kl"] < 1e-9 and len(result["by_layer"]) == 3
    assert result["perplexity"] == pytest.approx(report["reference"]["perplexity"], rel=1e-5)
    assert result["first_difference"] is None


def test_a_released_reference_of_replies_opens(run):
    report = run(RELEASED.with_name("reference-v2.safetensors"), RELEASED / "model", text=None)
    assert (report["score"], report["tokens"]) == ("replies", 5) and report["candidates"][0]["kl"] < 1e-9


def test_of_a_chat_only_the_replies_count_and_the_tokens_that_end_them(run, pair, tmp_path):
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.content }} z")
    pair = [write_tokenizer(folder, start=True, template=template) for folder in pair]
    later = [{"role": "user", "content": "h"}, {"role": "assistant", "content": "h f"}]
    text = lines(tmp_path, {"messages": CHAT["messages"] + later}, {"text": "d e"})
    chat, plain = exact(*pair, [[1, 2, 7, 8, 27, 3, 9, 27, 2, 9, 27, 3, 9, 7, 27], [1, 5, 6]])
    wanted = [chat[:, [5, 6, 11, 12, 13]], plain]
    report = run(*pair, "--save-reference", tmp_path / "saved", text=text)
    for each in (report, run(tmp_path / "saved", pair[1], text=None)):
        assert (each["score"], each["tokens"]) == ("replies", 7)
        assert_scores(each["candidates"][0], wanted)
        assert each["candidates"][0]["kl_p99"] == pytest.approx(np.percentile(np.hstack(wanted)[1], 99), rel=1e-3)
    assert "--score replies" in run(tmp_path / "saved", pair[1], "--score", "all", text=None, status=2)


def test_prompts_without_replies_are_scored_whole(run, pair, tmp_path):
    report = run(*pair, text=lines(tmp_path, {"messages": CHAT["messages"][:1]}))
    assert report["score"] == "all" and any("no replies" in warning for warning in report["warnings"])


def test_max_kl_is_a_gate(cli, run, pair, tmp_path):
    kl = run(*pair)["candidates"][0]["kl"]
    for limit, status in ((1.01 * kl, 0), (0.99 * kl, 1), ("nan", 2)):
        result = cli("eval", *pair, "--text", tmp_path / "text.txt", "--max-kl", limit, "--json", status=status)
        assert status == 2 or result.json["above_max_kl"] == [str(pair[1])] * status


def test_samples_are_each_models_greedy_answers(run, pair, tmp_path):
    text = lines(tmp_path, {"text": "d e f"}, CHAT)
    (sample,) = run(*pair, "--samples", 1, text=text)["samples"]
    assert sample["prompt"] == "a f g b"
    for folder, answer in zip(pair, sample["answers"], strict=True):
        wanted = load(folder).generate(torch.tensor([[1, 2, 7, 8, 3]]), max_new_tokens=96, do_sample=False)[0, 5:]
        wanted = wanted[:-1] if wanted[-1] == 2 else wanted
        assert answer == {"source": str(folder), "text": PreTrainedTokenizerFast.from_pretrained(folder).decode(wanted)}
    assert "Prompt 1: ...a f g b" in run(*pair, "--samples", 1, text=text, as_json=False)


def test_max_tokens_bounds_how_much_is_read(run, pair, tmp_path, monkeypatch):
    texts = []

    def recorded(*arguments):
        texts.append(read_text(*arguments))
        return texts[-1]

    monkeypatch.setattr(compare, "read_text", recorded)
    run(*pair, "--max-tokens", 5, text=lines(tmp_path, *[{"text": "b c " * 1000}] * 1000))
    assert texts and all(sum(map(len, text.documents)) < 1_100_000 for text in texts)
