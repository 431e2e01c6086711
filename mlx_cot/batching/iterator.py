"""`iterate_batches`: a resumable batch iterator with optional prefetching."""

import math
import threading
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from mlx_cot.batching.options import BatchOptions
from mlx_cot.batching.sampler import PLANNER_VERSION, SUPPORTED_PLANNER_VERSIONS
from mlx_cot.batching.schedule import BatchSchedule
from mlx_cot.batching.state import IteratorPosition, StateCompatibility, check_state, save_state
from mlx_cot.datasets.batch import Batch
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.options import document_function_options
from mlx_cot.runtime.views import get_display_module

_STATE_OPTIONS = ("batch_size", "max_tokens", "max_shapes", "shuffle", "seed", "drop_last", "heaviest_first")


@document_function_options(BatchOptions)
def iterate_batches(data: Dataset, batch_size: int | None = None, **options: Any) -> BatchIterator:
    """Return a resumable iterator over the batches of `data`, as dicts of `mx.array`.

    Batches have `batch_size` rows, or at most `max_tokens` padded positions. See `BucketingSampler` for the algorithm.

    >>> from mlx_cot import FlatDataset
    >>> data = FlatDataset([{"prompt": "Hi", "speech_tokens": [7, 8]}] * 4, tokenizer="bytes")
    >>> [batch["input_ids"].shape for batch in iterate_batches(data, batch_size=2)]
    [(2, 9), (2, 9)]
    """
    return BatchIterator(data, BatchOptions.from_keywords({"batch_size": batch_size, **options}))


class BatchIterator:
    """One run over a dataset. Leaving a loop keeps the position, and the next loop continues from it.

    It is thread-safe: each batch goes to exactly one consumer.
    """

    def __init__(self, data: Dataset, options: BatchOptions) -> None:
        self._stream: Generator[tuple[Batch, IteratorPosition]] | None = None
        self._lock = threading.RLock()
        if not isinstance(data, Dataset):
            raise TypeError(f"expected a dataset, such as FrameDataset(path), not a {type(data).__name__}")
        if not len(data):
            raise ValueError("the dataset has no rows")
        data.validate_no_overrides()
        self.data, self.options = data, options
        self._has_maps = data.has_maps
        self.schedule = BatchSchedule(data, options)
        self.rank, self.world_size = self.schedule.rank, self.schedule.world_size
        self._position, self._finished = IteratorPosition(0, 0), False

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._position.epoch

    def __len__(self) -> int:
        """Return this rank's step count for the whole run, regardless of the current position."""
        if self.options.epochs is None:
            raise TypeError("an iterator with epochs=None has no length")
        return self.schedule.total_steps

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<BatchIterator over {self.data!r}, at batch {self._position.batch:,} of epoch {self.epoch}>"

    def _repr_html_(self) -> str:
        return get_display_module().create_iterator_view(self)._repr_html_()

    def __iter__(self) -> Iterator[Batch]:
        if self._finished:
            warnings.warn("this iterator is exhausted and yields no more batches: increase epochs", stacklevel=2)
        with closing(self):  # leaving the loop, in any way, stops the thread
            while (batch := next(self, None)) is not None:
                yield batch

    def __next__(self) -> Batch:
        with self._lock:
            if self._stream is None:
                self._stream = prefetch_items(self.schedule.iterate_groups(self._position), self.options.prefetch)
            try:
                batch, next_position = next(self._stream)
                if self._has_maps:
                    batch = self.data.apply_maps(batch, self.options.seed, self._get_previous_epoch(next_position))
            except BaseException as error:
                self._finished = isinstance(error, StopIteration)
                self.close()
                raise
            self._position = next_position
            return batch

    @staticmethod
    def _get_previous_epoch(position: IteratorPosition) -> int:
        """Return the epoch of the batch that precedes `position`."""
        return position.epoch if position.batch else position.epoch - 1

    def close(self) -> None:
        """Stop the prefetch thread. The position is kept, so iteration can continue."""
        with self._lock:
            stream, self._stream = self._stream, None
            if stream:
                stream.close()

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last consumed batch, as JSON. It is the same on every rank."""
        return save_state(self._position, self.data, self._get_state_options(), self.schedule.planner_version)

    def differences(self, state: Mapping[str, Any], allow_new_rows: bool = False) -> list[str]:
        """List the reasons why `load_state_dict` would reject `state`; empty if it would load."""
        return self._check_compatibility(state, allow_new_rows).rejection_reasons

    def load_state_dict(self, state: Mapping[str, Any], allow_new_rows: bool = False) -> None:
        """Resume from a saved position. `epochs`, `prefetch`, `rank` and `world_size` may have changed.

        Args:
            state: The result of `state_dict`, from this or any earlier release.
            allow_new_rows: Accept changed rows and speakers. The state's epoch then restart_reasons, with a warning.

        Raises:
            ValueError: The state is malformed, or belongs to other data or options.
        """
        position, rejection_reasons, restart_reasons = self._check_compatibility(state, allow_new_rows)
        if rejection_reasons:
            raise ValueError(f"state is from another run: {'; '.join(rejection_reasons)}")
        if restart_reasons:
            warnings.warn(f"epoch {position.epoch} restarts: {'; '.join(restart_reasons)}", stacklevel=2)
            position = IteratorPosition(position.epoch, 0)
        with self._lock:
            self.close()
            schedule = self.schedule
            planner_version = state["planner"] if state["planner"] in SUPPORTED_PLANNER_VERSIONS else PLANNER_VERSION
            if planner_version != schedule.planner_version:  # a run keeps the planner that it started with
                schedule = BatchSchedule(self.data, self.options, planner_version)
            if position.batch and position.batch >= len(schedule.plan(position.epoch).starts):
                raise ValueError(f"state is corrupt: epoch {position.epoch} has no batch {position.batch}")
            self.schedule, self._position, self._finished = schedule, position, False

    def _check_compatibility(self, state: Mapping[str, Any], allow_new_rows: bool) -> StateCompatibility:
        return check_state(state, self.data, self._get_state_options(), allow_new_rows)

    def _get_state_options(self) -> dict[str, Any]:
        return {name: getattr(self.options, name) for name in _STATE_OPTIONS}


def prefetch_items[Item](groups: Iterator[Iterable[Item]], ahead: int) -> Generator[Item]:
    """Yield the items of the non-empty `groups`, with at least `ahead` computed in advance on a thread.

    Closing the generator stops the thread. `groups` must run no MLX operation, because an unevaluated array fails on
    any other thread. `mx.array(ndarray)` is safe: it copies at once, uses no stream, and MLX's allocators take a lock.
    """
    if not ahead:
        for group in groups:
            yield from group
        return
    pool = ThreadPoolExecutor(1, "mlx_cot prefetch")
    pending: deque[Future[list[Item]]] = deque()
    group_size = ahead
    try:
        while True:
            while len(pending) <= math.ceil(ahead / group_size):
                pending.append(pool.submit(lambda: list(next(groups, ()))))
            if not (items := pending.popleft().result()):  # the thread's errors are raised here, in order
                return
            group_size = len(items)
            yield from items
    finally:
        pool.shutdown(cancel_futures=True)
