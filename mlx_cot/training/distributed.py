"""Collective operations and signal handling for data-parallel training. A single process is a group of size 1."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from mlx_cot.nn.ops import list_arrays

_BUCKET_BYTES = 32 << 20


def all_reduce_sum(tree: Any) -> Any:
    """Sum a tree of arrays over all ranks. Like every collective, all ranks must call it in the same order."""
    if mx.distributed.init().size() == 1:
        return tree
    sums = []
    for bucket in _group_into_buckets(list_arrays(tree)):
        flat_sum = mx.distributed.all_sum(mx.concatenate([array.flatten() for array in bucket]))
        mx.eval(flat_sum)  # after a peer is lost, the ring backend fails the first queued reduction and hangs the next
        slices = mx.split(flat_sum, list(accumulate(array.size for array in bucket[:-1])))
        sums += [flat.reshape(array.shape) for flat, array in zip(slices, bucket, strict=True)]
    sum_iterator = iter(sums)
    return tree_map(lambda _: next(sum_iterator), tree)


def all_reduce_any(flag: bool) -> bool:
    """Return whether `flag` is true on any rank."""
    return flag if mx.distributed.init().size() == 1 else bool(all_reduce_sum(mx.array(int(flag))))


def wait_for_all_ranks() -> None:
    """Block until every rank has called this function (a barrier)."""
    all_reduce_any(False)


def is_equal_on_all_ranks(fingerprint: str) -> bool:
    """Return whether every rank passed the same `fingerprint`, which must have a fixed length."""
    local = mx.array(list(fingerprint.encode()))
    return not all_reduce_any(not mx.array_equal(all_reduce_sum(local), local * mx.distributed.init().size()))


@contextmanager
def wrap_rank_errors() -> Iterator[None]:
    """Convert the ring backend's RuntimeError into a ConnectionError."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("[ring]"):
            raise
        raise ConnectionError(f"another rank has stopped or cannot be reached: {error}") from error


@contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Yield an event that SIGINT, SIGTERM and SIGHUP set, so that all ranks can stop after the same step.

    A second SIGINT terminates the process immediately. SIGHUP stays ignored under `nohup`.
    """
    stop_requested = threading.Event()

    def handle_signal(number: int, _: object) -> None:
        stop_requested.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers if is_main_thread}
    try:
        yield stop_requested
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _group_into_buckets(arrays: list[mx.array]) -> Iterator[list[mx.array]]:
    """Group consecutive arrays of one dtype up to about `_BUCKET_BYTES`, because each reduction costs a round trip."""
    bucket: list[mx.array] = []
    byte_count = 0
    for array in arrays:
        if bucket and (byte_count >= _BUCKET_BYTES or array.dtype != bucket[0].dtype):
            yield bucket
            bucket, byte_count = [], 0
        bucket.append(array)
        byte_count += array.nbytes
    yield bucket
