"""The model card of an output, as huggingface_hub reads it."""

import plain
import pytest
from huggingface_hub import ModelCard

import ckpt_surgeon as surgeon

FINE_TUNE = "---\nlicense: mit\nbase_model: acme/original\nbase_model_relation: finetune\n---\n# Café\n"


def cached(tmp_path, hub_id):
    return plain.write(tmp_path / f"models--{hub_id.replace('/', '--')}" / "snapshots" / ("ab" * 20))


def quantized(source):
    return surgeon.quantize(surgeon.open(source), select="mlp", scheme="fp8-channel")


def saved_card(checkpoint, out):
    surgeon.save(checkpoint, out)
    return ModelCard.load(out / "README.md")


def test_a_local_folder_is_no_base_model(tmp_path, out):
    card = saved_card(quantized(plain.write(tmp_path / "local")), out)
    assert card.data.to_dict() == {} and "---\n" not in card.text and "From `local`" in card.text


def test_a_local_folder_keeps_its_own_entry(tmp_path, out):
    (plain.write(tmp_path / "local") / "README.md").write_text(FINE_TUNE)
    assert saved_card(quantized(tmp_path / "local"), out).data.base_model == "acme/original"


def test_a_folder_name_from_the_first_release_is_removed(tmp_path, out):
    old = '---\nlicense: mit\nbase_model:\n- "int4"\n---\n\n<!-- ckpt-surgeon -->\n<!-- /ckpt-surgeon -->\n'
    (plain.write(tmp_path / "local") / "README.md").write_text(old)
    assert saved_card(quantized(tmp_path / "local"), out).data.to_dict() == {"license": "mit"}


@pytest.mark.parametrize(
    "entry",
    [
        "",
        "base_model: acme/original\nbase_model_relation: finetune\n",
        "base_model_relation: merge\r\n'base_model':\r\n- acme/a\r\n\r\n# why\r\n- acme/b\r\n",
        "base_model: [\n  acme/a,\n  acme/b\n]\n",
    ],
)
def test_a_quantized_hub_model_is_a_quantization_of_that_model(tmp_path, out, entry):
    source = cached(tmp_path, "acme/tuned")
    (source / "README.md").write_bytes(f"---\nlicense: mit\n{entry}tags:\n- chat\n---\n# Tuned\n".encode())
    assert saved_card(quantized(source), out).data.to_dict() == {
        "license": "mit",
        "tags": ["chat"],
        "base_model": ["acme/tuned"],
        "base_model_relation": "quantized",
    }


def test_a_16_bit_copy_stays_a_fine_tune(tmp_path, out):
    (cached(tmp_path, "acme/tuned") / "README.md").write_text(FINE_TUNE)
    (source,) = tmp_path.glob("models--*/snapshots/*")
    data = saved_card(surgeon.open(source), out).data
    assert (data.base_model, data.base_model_relation) == ("acme/original", "finetune")


def test_a_donor_alone_is_no_base_model(tmp_path, out):
    base, donor = surgeon.open(plain.write(tmp_path / "local")), surgeon.open(cached(tmp_path, "acme/donor"))
    card = saved_card(surgeon.take(base, donor, "layers.1.*"), out)
    assert card.data.base_model is None and "acme/donor" in card.text


def test_line_ends_of_only_cr_keep_the_licence(tmp_path, out):
    (plain.write(tmp_path / "local") / "README.md").write_bytes(FINE_TUNE.replace("\n", "\r").encode())
    assert saved_card(quantized(tmp_path / "local"), out).data.license == "mit"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_gives_the_same_card(tmp_path, out, encoding):
    source = plain.write(tmp_path / "local")
    (source / "README.md").write_text(FINE_TUNE, encoding="utf-8")
    surgeon.save(quantized(source), tmp_path / "clean")
    (source / "README.md").write_text(FINE_TUNE, encoding=encoding)
    assert saved_card(quantized(source), out).data.license == "mit"
    assert plain.contents(out) == plain.contents(tmp_path / "clean")
