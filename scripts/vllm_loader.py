"""Load checkpoints with vLLM's own CUDA model classes and loader, on a CPU, and compare their weights.

    python scripts/vllm_loader.py ORIGINAL QUANTIZED [ORIGINAL QUANTIZED ...]

It needs the official wheel of vLLM 0.36 and no GPU. Nothing is computed, so it shows nothing about kernels.
"""

import gc
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch

Weights = dict[str, torch.Tensor]
# Rounding to 4 bits changes a row by about a ninth of its length, and a misplaced row or scale by far more.
MOST_ERROR = 0.35
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "CRITICAL",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}
_NEED_A_GPU = (
    "_C_stable_libtorch",
    "_flashkda_C",
    "_moe_C_stable_libtorch",
    "model_executor.kernels.linear.cute_dsl.gemm_rs_ar",
    "model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90",
    "models.minimax_m3.nvidia.ops.index_decode_score",
    "models.qwen4_exp.nvidia.ops.cute_dsl.hc_up_gate_mix_small_m",
    "vllm_flash_attn",
    "vllm_flash_attn.flash_attn_interface",
    "vllm_flash_attn.layers.rotary",
)


def start() -> None:
    """Import vLLM as if on one H100 whose memory is the CPU's."""
    os.environ.update(_ENVIRONMENT)
    sys.modules.update({f"vllm.{name}": MagicMock() for name in _NEED_A_GPU})
    torch.ops._C = torch.ops._moe_C = torch.ops._flashkda_C = MagicMock()
    torch.library.register_fake = lambda *_, **__: lambda function: function
    from vllm import platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class Hopper(CudaPlatformBase):
        device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
        current_device = _returning("cpu")
        device_count = _returning(1)
        get_attn_backend_cls = staticmethod(_attention_backend)
        get_device_capability = _returning(DeviceCapability(9, 0))
        get_device_name = _returning("NVIDIA H100")
        get_device_total_memory = _returning(80 << 30)
        is_pin_memory_available = _returning(False)
        num_compute_units = _returning(132)

    platforms._current_platform = Hopper()
    torch.cuda.Stream = torch.cuda.Event = MagicMock
    torch.accelerator.current_device_index = torch.accelerator.empty_cache = _returning(0)
    # Most models need these, and a forked process then has them already.
    for name in ("transformers", "deepseek_v2", "qwen3_vl", "qwen3_next", "llava"):
        import_module(f"vllm.model_executor.models.{name}")
    import_module("vllm.engine.arg_utils")
    import_module("vllm.model_executor.layers.quantization").get_quantization_config("compressed-tensors")
    import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda function: function()
    import_module("vllm.model_executor.layers.sparse_attn_indexer").has_deep_gemm = _returning(True)
    import_module("vllm.v1.worker.workspace").init_workspace_manager(torch.device("cpu"))
    import_module("vllm.multimodal.processing.context").cached_processor_from_config = MagicMock()
    gc.freeze()


def _returning(value: object) -> Any:
    return staticmethod(lambda *_, **__: value)


def _attention_backend(selected_backend: object, attn_selector_config: Any, **_: object) -> str:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend

    if attn_selector_config.use_sparse:
        return Backend.FLASHMLA_SPARSE.get_path()
    return (Backend.TRITON_MLA if attn_selector_config.use_mla else Backend.TRITON_ATTN).get_path()


def in_own_process(function: Callable[..., None], cases: Iterable[tuple[Any, ...]]) -> None:
    """Call the function for one case after another, and exit. vLLM keeps state that suits only one architecture."""
    failures = 0
    for case in cases:
        process = multiprocessing.get_context("fork").Process(target=function, args=case)
        process.start()
        process.join()
        failures += bool(process.exitcode)
    sys.exit(f"{failures} failed." if failures else None)


@contextmanager
def building(config: Any) -> Iterator[None]:
    """The state in which vLLM builds a model."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not distributed.model_parallel_is_initialized():
            with tempfile.TemporaryDirectory() as scratch:
                distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
                distributed.initialize_model_parallel(1, 1)
        yield


def load(folder: Path, strict: bool = False) -> torch.nn.Module:
    """The model, with NaN in every float that the checkpoint does not set. With `strict`, vLLM refuses those."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.model_executor.model_loader.utils import initialize_model

    config = EngineArgs(
        model=str(folder),
        dtype="bfloat16",
        enforce_eager=True,
        enable_prefix_caching=False,
        language_model_only=True,
        skip_tokenizer_init=True,
        max_model_len=256,
        max_num_batched_tokens=256,
        max_num_seqs=4,
        model_loader_extra_config={"enable_weights_track": strict},
        use_tqdm_on_load=False,
    ).create_engine_config()
    with building(config):
        model = initialize_model(config)
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan if parameter.is_floating_point() else 0)
        DefaultModelLoader(config.load_config).load_weights(model, config.model_config)
    return model


def decoded_weights(model: torch.nn.Module) -> Weights:
    """The parameters in float32, under their 16-bit names. Symmetric INT4 and FP8 are decoded."""
    stored = {name: value.data for name, value in model.named_parameters(remove_duplicate=False) if not value.is_meta}
    weights = {}
    for name, value in stored.items():
        plain_name = name.removesuffix("_packed")
        if name != plain_name:
            value = ((value[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(-2) - 8
        if (name != plain_name or value.dtype == torch.float8_e4m3fn) and f"{plain_name}_scale" in stored:
            scales = stored[f"{plain_name}_scale"].float()
            for axis in (-2, -1):
                span = -(-value.shape[axis] // scales.shape[axis])
                scales = scales.repeat_interleave(span, axis).narrow(axis, 0, value.shape[axis])
            value = value.float() * scales
        weights[plain_name] = value.float()
    return weights


def differences(original: Weights, quantized: Weights) -> list[str]:
    """The weights of the original that the quantized model lacks, or of which it has some row wrong."""
    wrong = []
    for name, wanted in original.items():
        found, is_set = quantized.get(name), ~wanted.isnan()
        if not is_set.any():
            continue
        if found is not None and found.ndim == 2:  # vLLM leaves a last part out of some fused layers if it is 16-bit.
            wanted, is_set = wanted[: len(found)], is_set[: len(found)]
        if found is None or found.shape != wanted.shape:
            wrong.append(name)
            continue
        errors, lengths = (torch.atleast_1d(rows.where(is_set, 0)).norm(dim=-1) for rows in (found - wanted, wanted))
        if not (errors <= MOST_ERROR * lengths).all():
            wrong.append(name)
    return wrong


def _compare(original: Path, quantized: Path) -> None:
    wrong = differences(decoded_weights(load(original)), decoded_weights(load(quantized)))
    print(f"{quantized}: " + (f"wrong in {', '.join(wrong)}" if wrong else "right"), flush=True)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    folders = [Path(name) for name in sys.argv[1:]]
    if not folders or len(folders) % 2:
        sys.exit(__doc__)
    start()
    in_own_process(_compare, zip(folders[::2], folders[1::2], strict=True))
