"""Hold the MTP acceptance of `eval` against vLLM's own counters, on the tokens that vLLM generated.

python scripts/draft_agreement.py generate CHECKPOINT RUN.json [--drafts 2]    # where vLLM is installed
python scripts/draft_agreement.py score CHECKPOINT RUN.json                    # with the eval extra
"""

import argparse
import json
from pathlib import Path

PROMPTS = [
    "A function definition",
    "If the class defines this method,",
    "The sequence types",
    "When an exception is raised,",
    "Assignment statements are used to",
    "The import statement",
    "A dictionary maps",
    "Names refer to objects.",
]
NEW_TOKENS = 96


def generate(checkpoint: str, drafts: int) -> dict[str, object]:
    from vllm import LLM, SamplingParams

    engine = LLM(
        checkpoint,
        speculative_config={"method": "mtp", "num_speculative_tokens": drafts},
        max_model_len=256,
        max_num_seqs=len(PROMPTS),
        kv_cache_memory_bytes=1 << 29,
        gpu_memory_utilization=0.1,
        enforce_eager=True,
        enable_prefix_caching=False,
        language_model_only=True,
        distributed_executor_backend="uni",
        disable_log_stats=False,
    )
    results = engine.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True))
    metrics = {metric.name.removeprefix("vllm:spec_decode_num_"): metric for metric in engine.get_metrics()}
    return {
        "sequences": [(list(each.prompt_token_ids), list(each.outputs[0].token_ids)) for each in results],
        "by_position": [count / metrics["drafts"].value for count in metrics["accepted_tokens_per_pos"].values],
    }


def score(checkpoint: str, run: dict) -> None:
    import torch

    from ckpt_surgeon.evaluation.prediction import model_for, predict_and_score
    from ckpt_surgeon.evaluation.scores import acceptance
    from ckpt_surgeon.runtime.device import Arithmetic, choose_device
    from ckpt_surgeon.runtime.source import dtype_of, open_runnable

    source, count = open_runnable(checkpoint), len(run["by_position"])
    windows = [torch.tensor(prompt + answer) for prompt, answer in run["sequences"]]
    model = model_for(source, Arithmetic(choose_device("auto"), dtype_of(source)), count)
    prediction, (_, choices, _, _) = predict_and_score(model, windows, None, count)
    # An engine makes its first draft at the end of the prompt.
    starts = [len(prompt) - 1 for prompt, _ in run["sequences"]]
    ours = acceptance(
        [drafts[:, start:] for drafts, start in zip(prediction.drafts, starts, strict=True)],
        [tokens[start:] for tokens, start in zip(choices, starts, strict=True)],
    )
    for name, shares in (("vLLM", run["by_position"]), ("eval", ours["mtp_acceptance_by_position"])):
        print(f"{name}: {sum(shares) / len(shares):.3f}, by position", *(f"{share:.3f}" for share in shares))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["generate", "score"])
    parser.add_argument("checkpoint")
    parser.add_argument("run", type=Path)
    parser.add_argument("--drafts", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.step == "generate":
        arguments.run.write_text(json.dumps(generate(arguments.checkpoint, arguments.drafts)))
    else:
        score(arguments.checkpoint, json.loads(arguments.run.read_text()))
