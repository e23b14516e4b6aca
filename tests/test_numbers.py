import numpy as np
import pytest
import torch

from ckpt_surgeon.core.dtypes import cast, from_float, to_float

TORCH = {"BF16": torch.bfloat16, "F16": torch.float16, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}


def every_pattern(dtype):
    codes = np.arange(1 << 8 * TORCH[dtype].itemsize).astype(f"u{TORCH[dtype].itemsize}")
    return codes, torch.from_numpy(codes).view(TORCH[dtype])


def bits(tensor):
    return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.uint16).numpy()


@pytest.mark.parametrize("dtype", TORCH)
def test_every_bit_pattern_decodes_as_in_torch(dtype):
    codes, tensor = every_pattern(dtype)
    np.testing.assert_array_equal(to_float(codes, dtype), tensor.float().numpy())


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F8_E4M3"])
def test_rounding_is_torchs_at_and_beside_every_tie(dtype):
    exact = np.unique(every_pattern(dtype)[1].double().nan_to_num(0, 0, 0).numpy())
    ties = ((exact[1:] + exact[:-1]) / 2).astype(np.float32)
    noise = np.random.default_rng(0).normal(size=100_000) * 10.0 ** np.random.default_rng(1).uniform(-4, 3, 100_000)
    values = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), noise]).astype(
        np.float32
    )
    limit = 448 if dtype == "F8_E4M3" else np.inf
    np.testing.assert_array_equal(
        from_float(values, dtype), bits(torch.from_numpy(values).clamp(-limit, limit).to(TORCH[dtype]))
    )


def test_f16_scales_become_torchs_bf16():
    codes, tensor = every_pattern("F16")
    numbers = ~tensor.isnan().numpy()
    np.testing.assert_array_equal(cast(codes, "F16", "BF16")[numbers], bits(tensor.bfloat16())[numbers])
    assert np.isnan(to_float(cast(codes, "F16", "BF16"), "BF16")[~numbers]).all()
