"""Text that a model writes, against transformers without a cache."""

import shutil

import pytest
import scoring
import tiny
import torch
import transformers

import ckpt_surgeon as cs
from ckpt_surgeon.calibration import own_text
from ckpt_surgeon.calibration.sample import Sample, sample_of
from ckpt_surgeon.core.text import Calibration
from ckpt_surgeon.runtime import resident
from ckpt_surgeon.runtime.device import Arithmetic
from ckpt_surgeon.runtime.generation import Generator
from ckpt_surgeon.runtime.model import Model
from ckpt_surgeon.workers import no_bar

CPU = torch.device("cpu")
TEMPLATE = "{% for m in messages %}u {{ m.content }} {% endfor %}{% if add_generation_prompt %}a b{% endif %}"


def written(folder, prompts, ends=(), draws=None, length=10):
    generator = Generator(Model(cs.open(folder), Arithmetic(CPU, torch.float32)), "It", len(prompts), length)
    with generator.loaded(lambda share: None):
        return generator.write([iter(each) for each in prompts], ends, draws, lambda share: None)


@pytest.mark.parametrize("small_run_bytes", [0, 1 << 30], ids=["packed", "decoded"])
@pytest.mark.parametrize("family", ["moe", "nemotron"])
def test_greedy_text_is_that_of_transformers(tmp_path, monkeypatch, family, small_run_bytes):
    monkeypatch.setitem(resident._SMALL_RUN_BYTES, "cpu", small_run_bytes)
    quantized = tiny.make("auto-round", family)
    twin = scoring.load(scoring.twin(quantized).write(tmp_path / "twin"))
    prompts = [[5, 9, 3], [7]]
    windows = written(scoring.write_tiny(tmp_path / "in", quantized), [[each] for each in prompts])
    for prompt, window in zip(prompts, windows, strict=True):
        likeliest = twin(input_ids=window[None], use_cache=False).logits[0].argmax(-1)
        assert window.tolist() == prompt + likeliest[len(prompt) - 1 : -1].tolist()


def test_tokens_are_drawn_from_the_models_distribution_and_a_new_prompt_follows_an_end(tmp_path):
    folder = scoring.write_model(tmp_path / "in")
    wanted = scoring.load(folder)(torch.tensor([[5]])).logits[0, 0].softmax(-1)
    end, draws = int(wanted.argmax()), torch.linspace(0, 1, 500)[:, None].repeat(1, 4)
    windows = torch.stack(written(folder, [[[5], [8, 9]]] * 500, {end}, draws, length=4))
    assert (torch.bincount(windows[:, 1], minlength=64) / 500 - wanted).abs().max() < 0.005
    assert windows[windows[:, 1] == end, 2:].unique(dim=0).tolist() == [[8, 9]]


def test_windows_are_seeded_varied_and_half_of_them_chats(tmp_path):
    folder = scoring.write_tokenizer(
        scoring.write_model(tmp_path / "in", max_position_embeddings=48), template=TEMPLATE
    )
    first, again, others = own_text.Writer(cs.open(folder), CPU, 8).write([range(8), range(8), range(8, 16)], no_bar)
    assert all(map(torch.equal, first, again))
    assert len({tuple(window.tolist()) for window in first + others}) == 16
    texts = transformers.AutoTokenizer.from_pretrained(folder).batch_decode(first)
    assert [text.startswith("u ") and " a b " in text for text in texts] == [False, True] * 4


def test_a_large_model_writes_in_fewer_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(own_text, "_UNPACKED_BYTES", 0)
    monkeypatch.setattr(own_text, "_CONTEXT", 4)
    writer = own_text.Writer(cs.open(scoring.write_tiny(tmp_path / "in", tiny.make("bf16", "moe"))), CPU, 2)
    assert {module.label for module in writer._generator.model.checkpoint.select("routed-experts")} == {"INT4 g64"}
    assert [len(window) for window in writer.write([range(2)], no_bar)[0]] == [4, 4]


def test_little_memory_gives_smaller_batches(tmp_path, monkeypatch):
    model = Model(cs.open(scoring.write_model(tmp_path / "in")), Arithmetic(CPU, torch.float32))
    monkeypatch.setattr(resident, "free_memory", lambda device: {device: (1 << 30) + 10**6})
    assert 1 < Generator(model, "It", 1000, 256)._batch < 16


def test_a_repaired_model_writes_and_not_the_damaged_one(tmp_path, out):
    whole = scoring.write_model(tmp_path / "whole", hidden_size=32, max_position_embeddings=8)
    damaged = shutil.copytree(whole, tmp_path / "damaged", ignore=shutil.ignore_patterns("tokenizer*"))
    repaired = cs.repair(damaged, original=whole)
    notes = cs.save(cs.quantize(repaired, "mlp", "int3", group_size=32, calibration_tokens=64), out)
    assert any("Calibrated: mlp" in note for note in notes)


def test_own_text_fills_up_what_the_users_lacks(tmp_path):
    source = cs.open(scoring.write_model(tmp_path / "in"))
    (tmp_path / "text.txt").write_text(scoring.TEXT)
    sample = sample_of(source, Calibration((tmp_path / "text.txt", "self")), 1024)
    assert (sum(map(len, sample.windows)), len(sample.own)) == (len(scoring.TOKENS), 4)


def test_some_windows_of_a_plain_text_are_read_as_replies(tmp_path):
    folder = scoring.write_model(tmp_path / "in", max_position_embeddings=16)
    (tmp_path / "text.txt").write_text(scoring.TEXT)
    sample = sample_of(
        cs.open(scoring.write_tokenizer(folder, template=TEMPLATE)), Calibration((tmp_path / "text.txt",)), 150
    )
    texts = transformers.AutoTokenizer.from_pretrained(folder).batch_decode(sample.with_chats)
    assert [number for number, text in enumerate(texts) if text.startswith("u <unk> <unk> <unk> a b")] == [1]
    assert list(map(len, sample.with_chats)) == list(map(len, sample.windows))


def test_short_windows_keep_the_start_token():
    sample = Sample([], [], None, range(0), 0, start=[999])
    windows = sample.with_more_beginnings([torch.arange(64)] * 8)
    assert [window.tolist() for window in windows] == [list(range(64))] * 7 + [list(range(32)), [999, *range(32, 63)]]


def test_a_template_outside_the_vocabulary_is_not_used_for_plain_text(tmp_path):
    folder = scoring.write_tokenizer(scoring.write_model(tmp_path / "in"), template=TEMPLATE)
    (tmp_path / "text.txt").write_text(scoring.TEXT)
    source, calibration = cs.open(folder), Calibration((tmp_path / "text.txt",))
    opening = sample_of(source, calibration, 150).chat_opening
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"<extra{number}>" for number in range(source.config["vocab_size"])])
    tokenizer.chat_template = f"<extra{source.config['vocab_size'] - 1}>" + TEMPLATE
    tokenizer.save_pretrained(folder)
    assert opening and not sample_of(cs.open(folder), calibration, 150).chat_opening


def test_self_is_no_text_to_score_on(cli, tmp_path):
    folder = scoring.write_model(tmp_path / "in")
    assert "only with" in cli("eval", folder, folder, "--text", "self").error
