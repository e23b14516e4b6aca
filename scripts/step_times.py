"""Time decoding steps and single kernels in CUDA vLLM, on its dummy weights. `step_constants.py` reads the results.

    python scripts/step_times.py WORK/jobs RESULTS [--memory BYTES] [--seconds N] [--only NAME ...]

The jobs, from `step_cases.py`, start side by side as far as the GPU's memory allows, since starting takes minutes of
compiling. While one is timed, the others are stopped. Each result is appended to RESULTS/times.jsonl at once, and a
second run skips the jobs that are done. A line holds the milliseconds of a step, or the microseconds of a layer.
"""

import argparse
import gc
import json
import os
import signal
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from pathlib import Path

# Calls a function while all other jobs are stopped, and records what it returns.
Alone = Callable[[Callable[[], dict]], None]

DENSE_SHAPES = ((2048, 4096), (24_576, 4096), (1024, 2048), (4096, 12_288), (12_288, 2048))  # outputs, inputs
HEAD_SHAPE = (151_936, 2560)
EXPERT_SHAPES = ((2048, 512, 8), (4096, 1024, 6))  # hidden size, width, active experts
EXPERTS = 32
ROWS = (1, 3)
_LONGEST_TURN = 30
_BATCH_TOKENS = 256
_OPTIONS = {
    "dtype": "bfloat16", "load_format": "dummy", "skip_tokenizer_init": True, "language_model_only": True,
    "max_model_len": 256, "max_num_seqs": 1, "max_num_batched_tokens": _BATCH_TOKENS, "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.01, "distributed_executor_backend": "uni",
    "attention_backend": "TRITON_ATTN", "gdn_prefill_backend": "triton", "disable_log_stats": False,
}  # fmt: skip


def compile_only_small_batches(most_tokens: int) -> None:
    """Humming compiles a kernel for each range of batch sizes at its first call. Those in use stay the same."""
    from humming.kernel.humming import HummingKernel

    resolve = HummingKernel._resolve_configs

    def fewer(*arguments, **keywords):
        layer, compute, tuning = resolve(*arguments, **keywords)
        most_rows = most_tokens * (10 if layer.get("num_experts") else 1)
        return layer, compute, tuning if isinstance(tuning, dict) else [t for t in tuning if t[0] <= most_rows]

    HummingKernel._resolve_configs = staticmethod(fewer)


def engine_options(drafts: int) -> dict:
    drafting = {"method": "mtp", "num_speculative_tokens": drafts, "attention_backend": "TRITON_ATTN"}
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": sorted({1, drafts + 1})}
    graphs["mode"] = 0  # no torch.compile, which vLLM does not use for Qwen3.5 either
    return _OPTIONS | {"speculative_config": drafting if drafts else None, "compilation_config": graphs}


def time_engine(folder: Path, job: dict, alone: Alone) -> None:
    """A step's time is that of a long answer less that of a short one, over the further steps."""
    from vllm import LLM, SamplingParams

    compile_only_small_batches(_BATCH_TOKENS)
    llm = LLM(str(folder), **engine_options(job["drafts"]))

    def drafted() -> int:
        return next((m.value for m in llm.get_metrics() if m.name == "vllm:spec_decode_num_drafts"), 0)

    def answer(tokens: int) -> tuple[float, int]:
        settings = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        before, start = drafted(), time.perf_counter()
        llm.generate([{"prompt_token_ids": list(range(10, 42))}], settings, use_tqdm=False)
        return time.perf_counter() - start, drafted() - before if job["drafts"] else tokens

    def measure() -> dict:
        answer(8)
        pairs, start = [], time.perf_counter()
        while len(pairs) < 3 or (len(pairs) < 7 and time.perf_counter() - start < 3):
            pairs.append((answer(8), answer(104)))
        steps = [1000 * (long[0] - short[0]) / (long[1] - short[1]) for short, long in pairs]
        return {"ms": round(statistics.median(steps), 3), "all_ms": [round(step, 3) for step in steps]}

    answer(104)
    alone(measure)


def layer_builders(config) -> Iterator[tuple[dict, int, int, Callable]]:
    """For each layer to time: what it is, how many copies a graph runs, its inputs, and a function that builds one."""
    from vllm.model_executor.layers.linear import ColumnParallelLinear
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock

    numbers, quantization = count(), config.quant_config

    def dense(outputs: int, inputs: int):
        prefix = f"own.dense.{next(numbers)}.o_proj"
        return ColumnParallelLinear(inputs, outputs, bias=False, quant_config=quantization, prefix=prefix)

    def head():
        layer = ParallelLMHead(*HEAD_SHAPE, quant_config=quantization, prefix="own.lm_head")
        layer.forward = partial(layer.quant_method.apply, layer)
        return layer

    def block(place: str, hidden: int, width: int, active: int, shared: int):
        sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "shared_expert_intermediate_size": shared}
        config.model_config.hf_text_config.update(sizes | {"num_experts": EXPERTS, "num_experts_per_tok": active})
        return Qwen3MoeSparseMoeBlock(config, f"own.{place}.{next(numbers)}")

    for shape in DENSE_SHAPES:
        copies = max(3, min(16, 200_000_000 // (shape[0] * shape[1])))
        yield {"kind": "dense", "shape": shape}, copies, shape[1], partial(dense, *shape)
    yield {"kind": "head", "shape": HEAD_SHAPE}, 1, HEAD_SHAPE[1], head
    for shape, copies in zip(EXPERT_SHAPES, (6, 2), strict=True):
        yield {"kind": "experts", "shape": shape}, copies, shape[0], partial(block, "routed", *shape, 0)
    # Shared experts run beside the routed ones, so they are timed beside those, which are INT4 here.
    shape = EXPERT_SHAPES[0]
    yield {"kind": "shared", "shape": shape}, 6, shape[0], partial(block, "beside_int4", *shape, shape[1])


def built_layers(config, copies: int, build: Callable, device):
    import torch
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
    from vllm.model_executor.model_loader.utils import process_weights_after_loading
    from vllm.utils.torch_utils import set_default_torch_dtype

    config.compilation_config.static_forward_context.clear()
    config.compilation_config.static_all_moe_layers.clear()
    gc.collect()
    torch.cuda.empty_cache()
    with set_default_torch_dtype(torch.bfloat16):
        with device:
            layers = torch.nn.ModuleList(build() for _ in range(copies))
        DummyModelLoader(config.load_config).load_weights(layers, config.model_config)
        for name, parameter in layers.named_parameters():
            if "scale" in name and parameter.is_floating_point():
                parameter.data.copy_(torch.ones((), device=device))  # Some kernels refuse negative scales.
        process_weights_after_loading(layers, config.model_config, device)
    return layers


def captured(run: Callable[[], None]):
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()
        run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return graph


def replay_microseconds(graph) -> float:
    """Before each replay, a large read empties the GPU's cache, and a pause lets the processor get ahead."""
    import torch

    other, times = torch.ones(1 << 25, device="cuda"), []
    for _ in range(25):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        other.sum()
        torch.cuda._sleep(1_000_000)
        start.record()
        graph.replay()
        end.record()
        torch.cuda.synchronize()
        times.append(1000 * start.elapsed_time(end))
    return statistics.median(times[5:])


def time_layers(config, facts: dict, copies: int, inputs: int, build: Callable, device, alone: Alone) -> None:
    import torch
    from vllm.forward_context import set_forward_context

    layers = built_layers(config, copies, build, device)

    def run(rows) -> None:
        with torch.inference_mode(), set_forward_context(None, config, num_tokens=rows.shape[1]):
            for layer, own_rows in zip(layers, rows, strict=True):
                layer(own_rows)

    batches = {rows: torch.randn(copies, rows, inputs, dtype=torch.bfloat16, device=device) for rows in ROWS}
    for rows in reversed(ROWS):  # The workspaces grow to their full size before a graph refers to them.
        run(batches[rows])
    graphs = {rows: captured(partial(run, batch)) for rows, batch in batches.items()}
    number = torch.zeros(1, device=device)
    nearly_empty = captured(number.zero_)

    def measure() -> dict:
        launch = replay_microseconds(nearly_empty)
        times = {rows: round((replay_microseconds(graph) - launch) / copies, 2) for rows, graph in graphs.items()}
        return facts | {"us": times, "launch_us": round(launch, 2), "copies": copies}

    alone(measure)


def time_kernels(folder: Path, job: dict, alone: Alone) -> None:
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
    from vllm.v1.worker.worker_base import WorkerBase
    from vllm.v1.worker.workspace import init_workspace_manager

    compile_only_small_batches(max(ROWS))
    config = EngineArgs(model=str(folder), **engine_options(0)).create_engine_config()
    device, store = torch.device(current_platform.device_type, 0), f"file://{tempfile.mkdtemp()}/store"
    with set_current_vllm_config(config):
        WorkerBase(config, 0, 0, store)
        init_worker_distributed_environment(config, 0, store, 0, current_platform.dist_backend)
        init_workspace_manager(device)
        for facts, copies, inputs, build in layer_builders(config):
            facts = {"scheme": job["scheme"], **facts}
            try:
                time_layers(config, facts, copies, inputs, build, device, alone)
            except Exception as error:
                traceback.print_exc()
                alone(partial(dict, facts, error=repr(error)[:300]))


def _work(folder: Path, job: dict, log: Path, parent: Connection) -> None:
    os.setsid()  # so that its compilers stop with it
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)

    def alone(measure: Callable[[], dict]) -> None:
        parent.send("ready")
        parent.recv()
        parent.send(measure())

    try:
        (time_kernels if "scheme" in job else time_engine)(folder, job, alone)
        parent.send({"done": True})
    except Exception as error:
        traceback.print_exc()
        parent.send({"failed": repr(error)[:300]})
    time.sleep(_LONGEST_TURN)  # The parent ends it, since vLLM's own exit can hang.


def _signal(processes, number: int) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def _next_result(connection: Connection, others: list) -> dict:
    try:
        if (message := connection.recv()) != "ready":
            return message
        _signal(others, signal.SIGSTOP)
        time.sleep(0.1)  # Their queued kernels finish.
        connection.send("go")
        while connection.poll(_LONGEST_TURN):
            if (message := connection.recv()) != "ready":
                return message
            connection.send("go")  # It failed, and reports that.
        return {"failed": "its turn took too long"}
    except (EOFError, OSError):
        return {"failed": "the process died"}
    finally:
        _signal(others, signal.SIGCONT)


def run(folder: Path, results: Path, memory: float = 72e9, seconds: float = 3600, only: tuple[str, ...] = ()) -> None:
    import vllm.v1.worker.gpu_worker  # noqa: F401  (once, for all jobs)

    results.mkdir(parents=True, exist_ok=True)
    path, began, context = results / "times.jsonl", time.monotonic(), get_context("fork")
    path.touch()
    done = {line["name"] for line in map(json.loads, path.read_text().splitlines()) if "done" in line}
    jobs = json.loads((folder / "jobs.json").read_text())
    waiting = [job for job in jobs if job["name"] not in done and (not only or job["name"] in only)]
    running = {}
    try:
        while (waiting or running) and time.monotonic() - began < seconds:
            taken = sum(job["memory"] for job, _ in running.values())
            if waiting and (not running or taken + waiting[0]["memory"] <= memory):
                job, (ours, theirs) = waiting.pop(0), context.Pipe()
                arguments = (folder / job["name"], job, results / f"{job['name']}.log", theirs)
                running[ours] = job, context.Process(target=_work, args=arguments)
                running[ours][1].start()
                theirs.close()
                continue
            for connection in wait(list(running), timeout=1):
                job, process = running[connection]
                result = _next_result(connection, [other for _, other in running.values() if other is not process])
                line = json.dumps({"name": job["name"], **result, "at": round(time.monotonic() - began)})
                with path.open("a") as file:
                    print(line, file=file)
                if "us" not in result:
                    print(line, flush=True)
                if result.keys() & {"done", "failed"}:
                    _signal([process], signal.SIGKILL)
                    process.join()
                    del running[connection]
                    if "out of memory" in result.get("failed", "") and job in jobs:
                        waiting.append(job | {"memory": 1.5 * job["memory"]})
    finally:
        _signal([process for _, process in running.values()], signal.SIGKILL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--memory", type=float, default=72e9, help="of the GPU, for all jobs together")
    parser.add_argument("--seconds", type=float, default=3600, help="after which the remaining jobs are ended")
    parser.add_argument("--only", nargs="+", default=())
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # so that importing starts no CUDA before the forks
    run(**vars(parser.parse_args()))
