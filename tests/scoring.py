"""Tiny models with tokenizers, and their scores from whole logits in plain transformers."""

import random
import string

import numpy as np
import pytest
import tiny
import tokenizers
import torch
import transformers
from flags import with_defaults

# Single characters, which give the same tokens where transformers insists on Qwen's own tokenizer class.
WORDS = list(string.ascii_letters + string.digits)[:60]
TOKENS = random.Random(0).choices(range(2, 62), k=150)
TEXT = " ".join(WORDS[token - 2] for token in TOKENS)


def write_tokenizer(folder, words=WORDS, start=False, lowercase=False, template=None):
    vocabulary = {word: index for index, word in enumerate(["<unk>", "<s>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if lowercase:
        tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    if start:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", chat_template=template)
    wrapped.save_pretrained(folder)
    return folder


def build(noise=0.0, kind="llama", dtype=torch.float32, **options):
    torch.manual_seed(0)
    shape = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    rest = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.3, **shape | rest | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    return model.to(dtype).eval()


def write_model(folder, noise=0.0, start=False, **options):
    build(noise, **options).save_pretrained(folder)
    return write_tokenizer(folder, start=start)


def write_model_with_small_projections(folder, **options):
    model = build(**options)
    for name, parameter in model.named_parameters():
        if "proj" in name:
            parameter.data *= 0.3
    model.save_pretrained(folder)
    return write_tokenizer(folder)


def write_tiny(folder, model):
    """A model from `tiny`, with a tokenizer."""
    return write_tokenizer(model.write(folder))


def twin(model):
    """The unquantized float32 model with the same values."""
    config = {key: value for key, value in model.config.items() if key != "quantization_config"}
    tensors = {name: values.float() if values.is_floating_point() else values for name, values in model.values.items()}
    stacked = config["model_type"] in ("qwen3_5_moe", "gemma4_text")
    return tiny.Model(tiny.stack_experts(tensors, "model.") if stacked else tensors, config | {"dtype": "float32"})


def load(folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    return tiny.model_class(config.to_dict()).from_pretrained(folder, **options)


def exact(reference, candidate, windows, **options):
    """For each window: the candidate's loss, KL and top-1 agreement. A model is a folder, or is loaded already."""
    models = [each if isinstance(each, torch.nn.Module) else load(each, **options) for each in (reference, candidate)]
    for window in map(torch.tensor, windows):
        with torch.no_grad():
            p, q = (model(window[None], use_cache=False).logits[0, :-1].double().softmax(-1) for model in models)
        loss = -q[range(len(q)), window[1:]].log()
        yield np.array([loss.numpy(), (p * (p / q).log()).sum(-1).numpy(), (p.argmax(-1) == q.argmax(-1)).numpy()])


def assert_scores(result, values, rel=1e-4):
    loss, kl, top1 = np.concatenate(list(values), axis=1).mean(1)
    assert (result["perplexity"], result["kl"], result["top1"]) == pytest.approx((np.exp(loss), kl, top1), rel=rel)


def split(tokens, length):
    return [tokens[at : at + length] for at in range(0, len(tokens), length)]


def evaluate(cli, folder, *args, text=TEXT, status=0, as_json=True):
    """Run `eval` on a text, or without one; give its report, its error or, with `as_json=False`, its output."""
    if isinstance(text, str):
        (folder / "text.txt").write_text(text)
        text = folder / "text.txt"
    options = [*(["--text", text] if text else []), *(["--json"] if as_json else [])]
    result = cli("eval", *options, *with_defaults(args, "--device", "cpu"), status=status)
    assert all(line.startswith(("warning: ", "error: ", "Saved ", "eval: ")) for line in result.err.splitlines())
    if status:
        return result.json["error"]
    return result.json if as_json else result.out


_MOE = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
FLASH_NEXT = _MOE | {"kind": "qwen4_exp_text", "num_hidden_layers": 4, "num_experts": 4, "eos_token_id": 1}
FLASH_NEXT |= {"shared_expert_intermediate_size": 16, "hc_count": 2, "hc_lowrank": 4, "head_dim": 16}
FLASH_NEXT |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
FLASH_NEXT |= {"linear_num_value_heads": 2, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
FLASH_NEXT |= {"indexer_budget": 256, "indexer_compress_ratio": 4, "ple_layer_ids": [2], "ple_embed_dim": 16}
FLASH_NEXT |= {"heads_per_ngram": 2, "ngram_vocab_size_base": 500, "split_ngram_parts": 16}
FLASH_NEXT["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
SPARSE_GLM = _MOE | {"kind": "glm_moe_dsa", "num_hidden_layers": 3, "n_routed_experts": 4, "n_group": 1}
SPARSE_GLM |= {"topk_group": 1, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
SPARSE_GLM |= {"v_head_dim": 8, "index_head_dim": 16, "index_n_heads": 2, "index_topk": 256}
SPARSE_GLM |= {"mlp_layer_types": ["dense", "sparse", "sparse"], "indexer_types": ["full", "full", "shared"]}
