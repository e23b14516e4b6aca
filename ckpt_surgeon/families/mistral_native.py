"""Mistral's native layout: `params.json`, `consolidated*` files, and other names for DeepSeek's and Llama's layers."""

from ckpt_surgeon.families.deepseek import DeepSeek


class MistralNative(DeepSeek):
    name = "Mistral (native layout)"
    model_types = ()
    has_mtp = False
    mtp_key = None
    trailing_mtp = False
    usual_topk_method = None
