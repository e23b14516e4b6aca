"""A tokenizer, a chat template and a processor for the tiny checkpoints, written by transformers and tokenizers."""

import json

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END, START, END_OF_TURN = "<|end|>", "<|turn|>", "<|/turn|>"
END_ID, END_OF_TURN_ID = 240, 242
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|/turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
PROCESSOR = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}


def tokenizer():
    """243 tokens, for an embedding of 256 rows."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())[:END_ID]
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([END, START, END_OF_TURN])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END_OF_TURN, pad_token=END, chat_template=TEMPLATE, model_max_length=512
    )


def equipped(folder):
    """The folder with all that a release has beside its weights."""
    tokenizer().save_pretrained(folder)
    generation = {"eos_token_id": [END_OF_TURN_ID, END_ID], "do_sample": True, "top_k": 20}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    if "vision_config" in read(folder, "config.json"):
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def read(folder, name):
    return json.loads((folder / name).read_text())


def rendered(folder):
    """What transformers makes of a short chat."""
    messages = [{"role": "user", "content": "Hi"}]
    return transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, tokenize=False)
