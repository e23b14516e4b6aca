"""Put serve commands, as printed, through vLLM's own argument parser and cache planner, on a CPU.

    python scripts/vllm_planner.py CASES.json

The file lists objects with a `command`, the `device` memory in bytes, and the bytes that are `taken` by the weights and
the engine. For each, one line of JSON gives the cache that vLLM plans, or its refusal. It needs the official vLLM
wheel. The model is built without weights, so only its config is read.
"""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import torch
import vllm_loader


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
    concurrency = kv_cache_utils.get_max_concurrency_for_kv_cache_config(config, plan)
    block = plan.pipeline_stages[0].bytes_per_block
    return {
        "context": config.model_config.max_model_len,
        "cache": plan.num_blocks * block,
        "cache_for_one_stream": (round(plan.num_blocks / concurrency) + 1) * block,  # with the null block
    }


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
