"""`eval` on a GPU, against the same run on the CPU."""

import pytest
import tiny
import torch
from scoring import evaluate, write_tiny

from ckpt_surgeon.runtime import stream

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(
    ("dialect", "family", "options"),
    [("gptq", "moe", {"symmetric": False}), ("fp8", "deepseek", {}), ("modelopt", "glm", {}), ("awq", "dense", {})],
)
def test_the_gpu_gives_the_cpus_scores(cli, tmp_path, monkeypatch, dialect, family, options):
    monkeypatch.setattr(stream, "MEMORY_BYTES", 30_000)
    reference = write_tiny(tmp_path / "reference", tiny.make("bf16", family))
    candidate = write_tiny(tmp_path / "candidate", tiny.make(dialect, family, **options))
    saved = tmp_path / "saved"

    def result(reference, *arguments):
        return evaluate(cli, tmp_path, reference, candidate, "--context", 40, "--drafts", 2, "--by-layer", *arguments)

    exactly = "--dtype", "float32", "--weights-only"
    (wanted,) = result(reference, *exactly)["candidates"]
    for source, more in ((reference, ["--save-reference", saved]), (saved, [])):
        (found,) = result(source, *exactly, "--device", "cuda", *more)["candidates"]
        for key in ("kl", "perplexity", "mtp_acceptance"):
            assert found[key] == pytest.approx(wanted[key], rel=1e-3)
        assert found["by_layer"][-1]["error"] == pytest.approx(wanted["by_layer"][-1]["error"], rel=1e-3)

    on_cpu, on_gpu = (result(reference, "--device", device)["candidates"][0] for device in ("cpu", "cuda"))
    assert on_gpu["kl"] == pytest.approx(on_cpu["kl"], rel=0.3)
