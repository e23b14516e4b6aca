"""Run a quantized checkpoint in vLLM beside its twin, the same weights decoded to BF16, and beside a control.

    python scripts/vllm_twin.py CHECKPOINT WORK [--text FILE] [--options JSON]

The gap is the mean difference from the twin's log-probabilities. In the control, the top bit of every packed word is
flipped, which makes about one code in ten wrong. Its gap shows whether the comparison would notice a wrong packing.
Without a text, the tokens are made up. JSON holds more arguments for vllm.LLM.
"""

import argparse
import json
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import ckpt_surgeon as surgeon

_WINDOWS, _LENGTH = 4, 128


def log_probabilities(folder: Path, windows: list[list[int]], options: dict) -> list[float]:
    from vllm import LLM, SamplingParams

    usual = {"enforce_eager": True, "max_model_len": _LENGTH + 2, "max_num_seqs": 1, "enable_prefix_caching": False}
    usual |= {"kv_cache_memory_bytes": 1 << 28, "gpu_memory_utilization": 0.02, "language_model_only": True}
    llm = LLM(str(folder), dtype="bfloat16", skip_tokenizer_init=True, **usual | options)
    settings = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    results = llm.generate([{"prompt_token_ids": window} for window in windows], settings, use_tqdm=False)
    return [
        found[token].logprob
        for result in results
        for token, found in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    ]


def compare(checkpoint: Path, work: Path, text: Path | None, options: dict) -> dict[str, float]:
    tokens = [3 + 7 * number * number % 200 for number in range(_WINDOWS * _LENGTH)]
    if text:
        from tokenizers import Tokenizer

        tokens = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(text.read_text()[:20_000]).ids
    windows = [tokens[start : start + _LENGTH] for start in range(0, _WINDOWS * _LENGTH, _LENGTH)]
    opened = surgeon.open(checkpoint)
    packed = {name: tensor for name, tensor in opened.tensors.items() if name.endswith("weight_packed")}
    wrong = {name: tensor.numpy() ^ -(1 << 31) for name, tensor in packed.items() if tensor.dtype == "I32"}
    surgeon.save(surgeon.quantize(opened, "*", "bf16"), work / "twin", jobs=2)
    surgeon.save(surgeon.put_tensors(opened, wrong), work / "control", jobs=2)
    # One process for each model, since vLLM does not give its memory back.
    scores = []
    for folder in (checkpoint, work / "twin", work / "control"):
        with ProcessPoolExecutor(1, get_context("fork")) as process:
            scores.append(process.submit(log_probabilities, folder, windows, options).result())
    shutil.rmtree(work)
    own, twin, control = scores
    gaps = [fmean(abs(a - b) for a, b in zip(each, twin, strict=True)) for each in (own, control)]
    return {"loss": -fmean(own), "twin_loss": -fmean(twin), "gap": gaps[0], "control_gap": gaps[1]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("work", type=Path, help="a new folder, which is deleted at the end")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--options", type=json.loads, default={})
    arguments = parser.parse_args()
    arguments.work.mkdir()
    print(json.dumps(compare(arguments.checkpoint, arguments.work, arguments.text, arguments.options)))
