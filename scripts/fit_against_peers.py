"""Hold `fit` against a fixed recipe and against the allocators of ModelOpt and llm-compressor, at one size.

python scripts/fit_against_peers.py WORK [--peers-python PYTHON]

The size is that of INT4 with FP8 attention. The peers only choose, and ckpt-surgeon rounds every result in the same
way, so that the scores differ by the choice alone. PYTHON has nvidia-modelopt and llmcompressor. The texts come
from Python's library, and stay in WORK with each finished step.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

GROUP, WINDOW, SCORED_WINDOWS = 64, 512, 16
# As `quantize` takes them, with their bits for each weight. A scale has 16 bits.
INT4, INT4_FINE, INT8, INT8_ROWS = ("int4", GROUP), ("int4", 32), ("int8", GROUP), ("int8", -1)
NVFP4 = ("nvfp4", 16)
BITS = {NVFP4: 4.5, INT4: 4.25, INT4_FINE: 4.5, INT8: 8.25, INT8_ROWS: 8.03}
Choices = dict[str, tuple[str, int]]  # by module; one that is absent stays in 16 bits


def nvfp4_on_a_cpu(weight, group: int, *_):
    """ModelOpt's trial rounding to NVFP4 needs CUDA. The rounding of its export does not."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scales, global_scale = NVFP4QTensor.quantize(weight.detach(), group)
    return codes.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: group})


def modelopt_choices(folder: str, text: Path, bits: float) -> Choices:
    """Its default method, which takes gradients of the loss."""
    import modelopt.torch.quantization as mtq
    import torch
    from modelopt.torch.quantization.nn.modules import tensor_quantizer
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tensor_quantizer.dynamic_block_quant = nvfp4_on_a_cpu
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(folder)(text.read_text(), return_tensors="pt").input_ids
    windows = ids.split(WINDOW, dim=1)[:-1]
    windows = windows[:: max(1, len(windows) // SCORED_WINDOWS)][:SCORED_WINDOWS]
    formats = []
    for scheme, group in (INT4, INT4_FINE, NVFP4, INT8_ROWS):
        if scheme == "nvfp4":
            weights = {"num_bits": (2, 1), "block_sizes": {-1: group, "type": "dynamic", "scale_bits": (4, 3)}}
        else:
            weights = {"num_bits": int(scheme[3:])} | ({"axis": 0} if group < 0 else {"block_sizes": {-1: group}})
        rules = [{"quantizer_name": "*", "enable": False}, {"quantizer_name": "*weight_quantizer", "cfg": weights}]
        formats.append({"quant_cfg": rules, "algorithm": "max", "effective_bits": BITS[scheme, group]})
    # Its average includes the LM head, which stays in 16 bits.
    head = model.lm_head.weight.numel()
    linear = sum(layer.weight.numel() for layer in model.model.modules() if isinstance(layer, torch.nn.Linear))
    model, _ = mtq.auto_quantize(
        model,
        constraints={"effective_bits": (bits * linear + 16 * head) / (linear + head)},
        quantization_formats=formats,
        data_loader=windows,
        forward_step=lambda model, window: model(window, labels=window),
        loss_func=lambda output, _: output.loss,
        disabled_layers="*lm_head*",
        num_calib_steps=1,  # Scales of weights need no data.
        num_score_steps=len(windows),
    )
    quantizers = {name: getattr(layer, "weight_quantizer", None) for name, layer in model.named_modules()}
    return {
        name: NVFP4
        if quantizer.num_bits == (2, 1)
        else (f"int{quantizer.num_bits}", (quantizer.block_sizes or {}).get(-1, -1))
        for name, quantizer in quantizers.items()
        if quantizer is not None and quantizer.is_enabled
    }


def llm_compressor_choices(folder: str, text: Path, bits: float) -> Choices:
    """HIGGS, which reads no text. It takes one scheme for each number of bits, and counts no scales."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from llmcompressor.entrypoints.higgs import get_higgs_config

    schemes = [
        QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=n, strategy="group", group_size=GROUP))
        for n in (4, 8)
    ]
    _, collector = get_higgs_config(
        folder,
        schemes,
        ignore=["lm_head", "re:.*embed_tokens", "re:.*norm"],
        target_avg_bitwidth=bits - 16 / GROUP,
        device="cpu",
        return_collector=True,
    )
    return {name: {"W4A16": INT4, "W8A16": INT8}[scheme] for name, scheme in collector.ilp_solution.items()}


PEERS = {"modelopt": modelopt_choices, "llm-compressor": llm_compressor_choices}


def compare(arguments: argparse.Namespace) -> None:
    from huggingface_hub import snapshot_download
    from rounding_against_peers import write_texts

    import ckpt_surgeon as cs

    folder, work, text = arguments.model, arguments.work, arguments.work / "calibration.txt"
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    work.mkdir(parents=True, exist_ok=True)
    write_texts(work)
    source = cs.open(folder)
    fixed = cs.quantize(source, "attention", "fp8-channel")
    fixed = cs.quantize(fixed, "mlp", "int4", group_size=GROUP, calibration=text)
    linear = fixed.select("attention,mlp")
    bits = 8 * sum(module.nbytes for module in linear) / sum(module.parameters for module in linear)

    def chosen_by(peer: str) -> cs.Checkpoint:
        file = work / f"{peer}.json"
        if not file.exists():
            options = ["--model", folder, "--choose", peer, "--bits", str(bits)]
            subprocess.run([arguments.peers_python, __file__, work, *options], check=True)
        choices, result = json.loads(file.read_text()), source
        for scheme, group in sorted(set(map(tuple, choices.values()))):
            names = [name for name, choice in choices.items() if choice == [scheme, group]]
            options = {"weights_only": True} if scheme == "nvfp4" else {"group_size": group}
            result = cs.quantize(result, names, scheme, calibration=text, **options)
        return result

    builds = {"fit": lambda: cs.fit(source, size=fixed.nbytes, calibration=text), "fixed": lambda: fixed}
    builds |= {peer: lambda peer=peer: chosen_by(peer) for peer in PEERS}
    for name, build in builds.items():
        if not (work / name).exists():
            cs.save(build(), work / name)
    for scored in (work / "held-out.txt", work / "code.txt"):
        report = cs.evaluate(folder, *(work / name for name in builds), text=scored, max_tokens=arguments.max_tokens)
        print(f"{scored.name}: {report['tokens']:,} tokens")
        for name, result in zip(builds, report["candidates"], strict=True):
            line = f"  {name:15} {result['bytes']:,} bytes  KL {result['kl']:.4f}"
            if against := result["kl_against_first"]:
                line += "  above fit by {:.4f} to {:.4f}".format(*against["interval"])
            print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=8192, help="of each text")
    parser.add_argument("--peers-python", default=sys.executable)
    parser.add_argument("--choose", choices=PEERS, help=argparse.SUPPRESS)
    parser.add_argument("--bits", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.choose:
        choices = PEERS[arguments.choose](arguments.model, arguments.work / "calibration.txt", arguments.bits)
        (arguments.work / f"{arguments.choose}.json").write_text(json.dumps(choices, indent=1))
    else:
        compare(arguments)


if __name__ == "__main__":
    main()
