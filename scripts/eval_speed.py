"""Time `eval` of a hybrid against its INT4 base, beside the time that only reading their files takes.

    python scripts/eval_speed.py FOLDER [--size 35b] [--layers N] [--tokens N] [--device cpu] [--drafts K] [--profile]

The pair comes from synthetic.py and stays in FOLDER; at 35b, it and the hybrid need 47 GB. Its weights are random, so
the scores mean nothing.
"""

import argparse
import cProfile
import json
import pstats
import random
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import synthetic


def write_tokenizer(folder: Path, size: int) -> list[str]:
    """Gives the words that it reads as one token each, which are spread over the vocabulary."""
    vocabulary = {f"<{number}>": number for number in range(size)}
    words = list(vocabulary)[:: max(2, size // 8000)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added = [{"id": vocabulary[word], "content": word} | flags for word in words]
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": added, "model": model}))
    return words


def prepare(folder: Path, size: str, layers: int | None, tokens: int) -> None:
    """In other processes, so that their memory does not count."""
    if not (folder / "hybrid").exists():
        shape = synthetic.SIZES[size]
        with ProcessPoolExecutor(1) as writer:
            writer.submit(synthetic.write_pair, folder, replace(shape, layers=layers or shape.layers)).result()
        build = ["hybrid", "--int4", folder / "int4", "--fp8", folder / "fp8", "-o", folder / "hybrid"]
        subprocess.run([sys.executable, "-m", "ckpt_surgeon", *build], check=True, stdout=subprocess.DEVNULL)
    vocabulary = json.loads((folder / "int4/config.json").read_text())["text_config"]["vocab_size"]
    for name in ("int4", "hybrid"):
        words = write_tokenizer(folder / name, vocabulary)
    (folder / "text.txt").write_text("".join(random.Random(0).choices(words, k=tokens)))


def read_files(models: list[Path]) -> int:
    """As `eval` reads them: with several threads, past the page cache."""
    from ckpt_surgeon.core.tensor import CHUNK_BYTES, spans
    from ckpt_surgeon.storage.read.local import FolderListing
    from ckpt_surgeon.workers import in_parallel

    listed = [file for model in models for file in FolderListing(model).files.values()]
    files = [file for file in listed if file.name.endswith(".safetensors")]
    ranges = [(file, start, stop - start) for file in files for start, stop in spans(file.size, CHUNK_BYTES)]
    return sum(in_parallel(lambda item, _: len(item[0].read(*item[1:])), ranges))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=synthetic.SIZES, default="tiny")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--drafts", type=int, default=0)
    parser.add_argument("--profile", action="store_true", help="also show where the time goes, which costs some")
    arguments = parser.parse_args()
    folder = arguments.folder
    prepare(folder, arguments.size, arguments.layers, arguments.tokens)
    models = [folder / "int4", folder / "hybrid"]

    began = time.perf_counter()
    import torch

    from ckpt_surgeon.runtime.evaluation import Evaluation, Settings

    imported = time.perf_counter()
    with cProfile.Profile() if arguments.profile else nullcontext() as profile:
        settings = Settings(folder / "text.txt", device=arguments.device, drafts=arguments.drafts)
        evaluation = Evaluation(models[0], models[1:], settings)
        planned = time.perf_counter()
        report = evaluation.run()
    done = time.perf_counter()
    print(f"{report['tokens']:,} tokens predicted, KL {report['candidates'][0]['kl']:.4g}")
    parts = f"imports {imported - began:.1f}, planning {planned - imported:.1f}, run {done - planned:.1f}"
    print(f"eval: {done - began:.1f} s ({parts})")
    print(f"peak main memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
    if torch.cuda.is_initialized():
        print(f"peak memory on {torch.cuda.get_device_name()}: {torch.cuda.max_memory_reserved() / 1e9:.2f} GB")
    needs = max(predictor.needs() for predictor in evaluation.predictors)
    print(f"estimate without the reference's head: {needs.device / 1e9:.2f} + {needs.main_memory / 1e9:.2f} GB")
    if profile:
        pstats.Stats(profile).sort_stats("cumulative").print_stats("runtime|modeling_|moe", 45)

    began = time.perf_counter()
    nbytes = read_files(models)
    print(f"only reading the {nbytes / 1e9:.1f} GB: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
