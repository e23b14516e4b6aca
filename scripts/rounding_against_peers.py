"""Hold calibrated integers against llm-compressor's GPTQ and auto-round: KL, time and peak memory, in one run.

python scripts/rounding_against_peers.py WORK [--model MODEL --experts] [--bits 3] [--tune] [--peers-python PYTHON]

All get the same tokens, and round attention and MLP, or only the experts, to symmetric integers. PYTHON has
llmcompressor and auto-round. The texts come from Python's library, and stay in WORK with each finished result. Each
method runs in a process of its own, and OMP_NUM_THREADS sets the threads of all.

With --tune, the text is the model's own writing, and the amounts differ. Ours is rounded and tuned at its defaults, and
the peers read --tokens in windows of 2,048. With --tokens 262144, those are auto-round's default settings.
"""

import argparse
import inspect
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics


def write_texts(work: Path) -> None:
    """The help texts repeat paragraphs, which must not end up on both sides."""
    paragraphs = list(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n") if part.strip()))
    quarter = len(paragraphs) // 4
    (work / "calibration.txt").write_text("\n\n".join(paragraphs[quarter:]), encoding="utf-8")
    (work / "held-out.txt").write_text("\n\n".join(paragraphs[:quarter]), encoding="utf-8")
    (work / "code.txt").write_text(inspect.getsource(argparse), encoding="utf-8")


def write_windows(arguments: argparse.Namespace) -> None:
    """The windows that ckpt-surgeon takes from the text, for the peers."""
    import torch

    from ckpt_surgeon.calibration.own_text import Writer
    from ckpt_surgeon.calibration.sample import sample_of
    from ckpt_surgeon.core.text import Calibration
    from ckpt_surgeon.runtime.device import choose_device
    from ckpt_surgeon.runtime.source import open_runnable
    from ckpt_surgeon.workers import no_bar

    source, work = open_runnable(arguments.model), arguments.work
    sample = sample_of(source, Calibration(("self" if arguments.tune else work / "calibration.txt",)), arguments.tokens)
    windows = sample.windows
    if arguments.tune:
        (own,) = Writer(source, choose_device(arguments.device), len(sample.own)).write([sample.own], no_bar)
        windows = torch.cat(own).split(2048)
    (work / "windows.json").write_text(json.dumps([window.tolist() for window in windows]))


def loaded(arguments: argparse.Namespace):
    """In float32 where the CPU has no fast BF16, as ckpt-surgeon does."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = arguments.model
    dtype = torch.bfloat16 if arguments.device != "cpu" or torch.cpu._is_avx512_bf16_supported() else torch.float32
    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype), AutoTokenizer.from_pretrained(model)


def llm_compressor(arguments: argparse.Namespace, windows: list[list[int]], output: Path) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    model, tokenizer = loaded(arguments)
    weights = {
        "num_bits": arguments.bits,
        "type": "int",
        "symmetric": True,
        "strategy": "group",
        "group_size": arguments.group_size,
    }
    ignore = ["lm_head", "re:.*router.*", *(["re:.*self_attn.*"] if arguments.experts else [])]
    recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=ignore)
    rows = Dataset.from_list([{"input_ids": window, "attention_mask": [1] * len(window)} for window in windows])
    oneshot(model=model, processor=tokenizer, dataset=rows, recipe=recipe, num_calibration_samples=len(windows))
    model.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)


def auto_round(arguments: argparse.Namespace, windows: list[list[int]], output: Path) -> None:
    import torch
    from auto_round import AutoRound

    model, tokenizer = loaded(arguments)
    data = {"dataset": [torch.tensor([window]) for window in windows], "nsamples": len(windows)}
    data |= {"seqlen": len(windows[0]), "batch_size": arguments.auto_round_batch, "amp": model.dtype != torch.float32}
    data |= {"iters": arguments.auto_round_steps, "ignore_layers": "self_attn" if arguments.experts else ""}
    quantizer = AutoRound(
        model,
        tokenizer,
        bits=arguments.bits,
        sym=True,
        group_size=arguments.group_size,
        device_map=arguments.device,
        **data,
    )
    exported = arguments.work / "exported"
    quantizer.quantize_and_save(str(exported), format="auto_round")
    # It chooses the name of a subfolder itself.
    next(exported.rglob("config.json")).parent.rename(output)


PEERS = {"llm-compressor": llm_compressor, "auto-round": auto_round}


def measured(command: list[object], log: Path, device: str) -> dict[str, float]:
    began = time.perf_counter()
    with log.open("w") as stream:
        environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
        child = subprocess.Popen(list(map(str, command)), stdout=stream, stderr=stream, env=environment)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"It failed: see {log}.")
    return {"wall": time.perf_counter() - began, "cpu": usage.ru_utime + usage.ru_stime, "peak": usage.ru_maxrss * 1024}


def compare(arguments: argparse.Namespace) -> None:
    from huggingface_hub import snapshot_download

    model, work = arguments.model, arguments.work
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    work.mkdir(parents=True, exist_ok=True)
    write_texts(work)
    # In another process, since a child's peak memory starts at that of its parent.
    common = [__file__, work, "--model", model, "--tokens", str(arguments.tokens), "--device", arguments.device]
    common += ["--bits", str(arguments.bits), *(["--tune"] if arguments.tune else [])]
    subprocess.run([sys.executable, *common, "--only", "windows"], check=True)

    ours = [sys.executable, "-m", "ckpt_surgeon", "quantize", model, "--scheme", f"int{arguments.bits}", "--force"]
    ours += ["--select", "experts" if arguments.experts else "attention,mlp", "--group-size", arguments.group_size]
    if arguments.tune:
        options = {"tuned": ["--tune"], "calibrated": ["--calibration", "self", "--calibration-tokens", 32_768]}
    else:
        options = {"calibrated": ["--calibration", work / "calibration.txt", "--calibration-tokens", arguments.tokens]}
    options["no-data"] = ["--calibration", "none"]
    commands = {name: [*ours, *own, "-o", work / name] for name, own in options.items()}
    for peer in PEERS:
        commands[peer] = [arguments.peers_python, *common, "--only", peer]
        commands[peer] += ["--group-size", arguments.group_size, *(["--experts"] if arguments.experts else [])]
        commands[peer] += ["--auto-round-batch", arguments.auto_round_batch]
        commands[peer] += ["--auto-round-steps", arguments.auto_round_steps]
    for name, command in commands.items():
        if not (work / f"{name}.json").exists():
            (work / f"{name}.json").write_text(json.dumps(measured(command, work / f"{name}.log", arguments.device)))

    import ckpt_surgeon as cs

    outputs, options = [work / name for name in commands], {"max_tokens": 8192, "dtype": "float32"}
    reports = [cs.evaluate(model, *outputs, text=work / text, **options) for text in ("held-out.txt", "code.txt")]
    print(f"{'':15} {'KL held out':>12} {'KL on code':>11} {'wall s':>7} {'CPU s':>7} {'peak GB':>8}")
    for name, held, code in zip(commands, *(report["candidates"] for report in reports), strict=True):
        wall, cpu, peak = json.loads((work / f"{name}.json").read_text()).values()
        print(f"{name:15} {held['kl']:12.4f} {code['kl']:11.4f} {wall:7.0f} {cpu:7.0f} {peak / 1e9:8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--peers-python", default=sys.executable)
    parser.add_argument("--experts", action="store_true", help="round only the routed experts")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--auto-round-steps", type=int, default=200, help="for each layer")
    parser.add_argument("--auto-round-batch", type=int, default=8, help="windows in each step")
    parser.add_argument("--only", choices=["windows", *PEERS], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only == "windows":
        write_windows(arguments)
    elif arguments.only:
        windows = json.loads((arguments.work / "windows.json").read_text())
        PEERS[arguments.only](arguments, windows, arguments.work / arguments.only)
    else:
        compare(arguments)


if __name__ == "__main__":
    main()
