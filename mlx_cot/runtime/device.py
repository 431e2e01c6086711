"""The test that selects CPU-specific code paths."""

import mlx.core as mx


def is_cpu_device() -> bool:
    """Return whether MLX's default device is the CPU."""
    return mx.default_device() == mx.cpu
