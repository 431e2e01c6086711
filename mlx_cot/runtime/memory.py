"""Limits on MLX's buffer cache and wired memory, and memory figures that count the cache.

MLX keeps freed buffers for reuse. On Metal it lets them grow to nearly all of the machine's memory, and
`mx.get_peak_memory` excludes them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import mlx.core as mx

CACHE_BYTES = 512 << 20


@contextmanager
def bounded_cache() -> Iterator[None]:
    """Limit the cache to at most `CACHE_BYTES` in a `with` block or a decorated function, then restore the old limit.

    The first use in a process also sets the wired limit.
    """
    set_wired_limit()
    previous_limit = lower_cache_limit(CACHE_BYTES)
    try:
        yield
    finally:
        mx.set_cache_limit(previous_limit)


def lower_cache_limit(max_bytes: int) -> int:
    """Set the cache limit to `max_bytes` unless it is already lower. Return the previous limit."""
    previous_limit = mx.set_cache_limit(max_bytes)  # MLX has no getter
    mx.set_cache_limit(min(previous_limit, max_bytes))
    if mx.get_cache_memory() > max_bytes:
        mx.clear_cache()
    return previous_limit


@cache
def set_wired_limit() -> None:
    """Let Metal wire its recommended working set, so that macOS does not page weights out. A nonzero limit is kept.

    As in mlx-lm's trainer, the limit is not restored: it must not change during an asynchronous evaluation.
    """
    if working_set_bytes := get_working_set_bytes():
        mx.synchronize()
        if previous_limit := mx.set_wired_limit(working_set_bytes):
            mx.set_wired_limit(previous_limit)


def get_working_set_bytes() -> int | None:
    """Return Metal's recommended working set size, or None on a machine without Metal."""
    device = mx.device_info(mx.gpu) if mx.metal.is_available() else {}
    return int(device.get("max_recommended_working_set_size", 0)) or None


def get_peak_bytes() -> int:
    """Return MLX's peak array memory plus the current size of its buffer cache, in bytes."""
    return mx.get_peak_memory() + mx.get_cache_memory()
