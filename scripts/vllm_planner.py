"""Put serve commands, as printed, through vLLM's own argument parser, cache planner and scheduler, on a CPU.

    python scripts/vllm_planner.py CASES.json

The file lists objects with a `command`, the `device` memory in bytes, and the bytes that are `taken` by the weights and
the engine. For each, one line of JSON gives the cache that vLLM plans, or its refusal. It needs the official vLLM
wheel. The model is built without weights, so only its config is read.
"""

import json
import os
import shlex
import sys
from collections import deque
from pathlib import Path
from typing import Any

import torch
import vllm_loader

_ANSWER_TOKENS, _MOST_STEPS = 16, 2000


def engine_config(command: str) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    words = shlex.split(command)
    start = words.index("vllm")
    os.environ.update(word.split("=", 1) for word in words[:start])
    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args(words[start + 1 :])
    serve.validate(arguments)
    arguments.model = arguments.model_tag
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)


def planned(command: str, device: int, taken: int) -> dict[str, Any]:
    """The steps of vLLM's EngineCore._initialize_kv_caches, with `taken` in place of its measurement."""
    from vllm.config import CUDAGraphMode
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_planning, kv_cache_utils
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    config = engine_config(command)
    with vllm_loader.building(config):
        with torch.device("meta"):
            initialize_model(config)
            if config.speculative_config:
                initialize_model(config, model_config=config.speculative_config.draft_model_config)
        current_platform.update_block_size_for_backend(config)
        layers = get_kv_cache_layer_configs(config)
        backends = {config.compilation_config.static_forward_context[name].get_attn_backend() for name in layers}
        layouts = [layout.name for layout in get_supported_kv_cache_layouts(list(backends))]
        resolve_kv_cache_layout(config, [layouts], list(layers.values()))
        cache = config.cache_config
        available = cache.kv_cache_memory_bytes or int(device * cache.resolved_gpu_memory_utilization) - taken
        groups = kv_cache_planning.get_global_kv_cache_groups(config, [layers])
        plan, _ = kv_cache_planning.plan_kv_cache(config, [layers], [available], groups)
        assert config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
        config.compilation_config.resolve_cudagraph_mode_and_sizes(
            AttentionCGSupport.ALWAYS, None, kv_cache_config=plan, max_num_reqs=config.scheduler_config.max_num_seqs
        )
        preemptions = preemptions_of_longest_request(config, plan)
    concurrency = kv_cache_utils.get_max_concurrency_for_kv_cache_config(config, plan)
    block = plan.pipeline_stages[0].bytes_per_block
    return {
        "context": config.model_config.max_model_len,
        "preemptions": preemptions,
        "cache": plan.num_blocks * block,
        "cache_for_one_stream": (round(plan.num_blocks / concurrency) + 1) * block,  # with the null block
    }


def preemptions_of_longest_request(config: Any, plan: Any) -> int:
    """How often vLLM's scheduler begins a request of the full context again. The model's outputs are made up."""
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

    if config.model_config.multimodal_config:  # `vllm_loader` has no processor for images.
        config.model_config.multimodal_config.language_model_only = True
    config.cache_config.num_gpu_blocks = plan.num_blocks
    block, hashed = kv_cache_utils.resolve_kv_cache_block_sizes(plan, config)
    plan.hash_block_size = hashed
    plan.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(plan, config, block, hashed)
    scheduler = config.scheduler_config.get_scheduler_cls()(
        config, plan, StructuredOutputManager(config), block, hashed
    )
    kv_cache_utils.init_none_hash(sha256)
    hasher = kv_cache_utils.get_request_block_hasher(hashed, sha256, config.num_hash_lookahead_tokens)
    prompt = [1] * (config.model_config.max_model_len - _ANSWER_TOKENS)
    request = Request(
        "0", prompt, SamplingParams(max_tokens=_ANSWER_TOKENS, ignore_eos=True), None, block_hasher=hasher
    )
    scheduler.add_request(request)
    under_way: deque[tuple[Any, Any]] = deque()
    for _ in range(_MOST_STEPS):
        step = scheduler.schedule()
        ids = list(step.num_scheduled_tokens)
        tokens = [[1] if request.num_computed_tokens >= len(prompt) else [] for _ in ids]
        under_way.append((step, ModelRunnerOutput(req_ids=ids, sampled_token_ids=tokens)))
        if len(under_way) == config.max_concurrent_batches:
            scheduler.update_from_output(*under_way.popleft())
        if request.is_finished():
            return int(request.num_preemptions)
    raise RuntimeError(f"The request has not ended after {_MOST_STEPS} steps.")


def _report(case: dict[str, Any]) -> None:
    try:
        result = planned(**case)
    except ValueError as error:
        result = {"refused": str(error)}
    print("RESULT", json.dumps(result), flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    vllm_loader.start()
    vllm_loader.in_own_process(_report, [(case,) for case in json.loads(Path(sys.argv[1]).read_text())])
