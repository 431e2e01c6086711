"""Sharding of the sampler's batches across data-parallel ranks, and their construction from any position."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import count

import mlx.core as mx
import numpy as np

from mlx_cot.batching.options import BatchOptions
from mlx_cot.batching.sampler import PLANNER_VERSION, BucketingSampler, EpochPlan
from mlx_cot.batching.state import IteratorPosition
from mlx_cot.datasets.batch import FILLER_ROW, Batch, CollateRequest
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.runtime.hashing import hash_to_uniform
from mlx_cot.storage.ragged import concatenate_ranges

_GROUP_POSITIONS = 1 << 18  # batches are built together up to about this many positions


class BatchSchedule:
    """One rank's batches, as a stateless function of an `IteratorPosition`.

    All ranks compute the same `EpochPlan`. At each step, rank r takes the r-th of the next `world_size` batches.
    """

    def __init__(self, data: Dataset, options: BatchOptions, planner_version: int = PLANNER_VERSION) -> None:
        self.data, self.options, self.planner_version = data, options, planner_version
        self.rank, self.world_size = _resolve_rank(options)
        first_epoch_rows = data.sample_epoch_rows(options.seed, 0, options.shuffle)
        self._planner = BucketingSampler(
            data.lengths, data.get_metadata("words"), options, first_epoch_rows, planner_version
        )
        # True if the batch count can differ between epochs.
        self._epochs_vary = bool(options.max_tokens) and (first_epoch_rows is not None or not options.max_shapes)
        self._drops_prompts = bool(data.get_metadata("cfg_dropout").any())
        self._cached_plan: tuple[int, EpochPlan] | None = None
        if options.drop_last and not self._count_steps(0):
            raise ValueError(f"drop_last=True drops all {len(data):,} rows: disable it, or reduce the batch size")

    def plan(self, epoch: int) -> EpochPlan:
        """Return the batches of `epoch` for all ranks, without building them."""
        cached = self._cached_plan
        if cached is None or cached[0] != epoch:
            rows = self.data.sample_epoch_rows(self.options.seed, epoch, self.options.shuffle)
            cached = self._cached_plan = epoch, self._planner.plan(epoch, rows)
        return cached[1]

    @cached_property
    def total_steps(self) -> int:
        """This rank's step count over all epochs; 0 if `epochs` is None."""
        epochs = self.options.epochs or 0
        return sum(map(self._count_steps, range(epochs))) if self._epochs_vary else epochs * self._count_steps(0)

    def _count_steps(self, epoch: int, consumed_count: int = 0) -> int:
        remaining_count = len(self.plan(epoch).starts) - consumed_count
        return (
            remaining_count // self.world_size
            if self.options.drop_last
            else math.ceil(remaining_count / self.world_size)
        )

    def iterate_groups(self, position: IteratorPosition) -> Iterator[Iterable[tuple[Batch, IteratorPosition]]]:
        """Yield groups of batches that are built together, from `position` on, each with the position after it."""
        epochs = count(position.epoch) if self.options.epochs is None else range(position.epoch, self.options.epochs)
        for epoch in epochs:
            plan = self.plan(epoch)
            consumed_count = position.batch if epoch == position.epoch else 0
            steps = self._count_steps(epoch, consumed_count)
            if not steps:
                continue
            positions_per_batch = int((plan.shapes[:, 0] * plan.shapes[:, 1]).mean())
            group_size = max(1, _GROUP_POSITIONS // positions_per_batch)
            for first in range(0, steps, group_size):
                step = np.arange(first, min(first + group_size, steps))
                next_positions = [
                    IteratorPosition(epoch, batch) for batch in (consumed_count + (step + 1) * self.world_size).tolist()
                ]
                if step[-1] == steps - 1:
                    next_positions[-1] = IteratorPosition(epoch + 1, 0)
                request = self._make_request(plan, consumed_count + step * self.world_size + self.rank, epoch)
                yield zip(map(self.data.to_mlx, self.data.build(request)), next_positions, strict=True)

    def _make_request(self, plan: EpochPlan, batches: np.ndarray, epoch: int) -> CollateRequest:
        """Return the request for the batch indices `batches`.

        An index past the plan's end gives a batch of filler rows in the narrowest shape, so that all ranks take the
        same number of steps.
        """
        is_real = batches < len(plan.starts)
        if not is_real.all():
            batches = np.where(is_real, batches, plan.shapes[:, 1].argmin())
        shapes = plan.shapes[batches]
        sizes = shapes[:, 0]
        slot = concatenate_ranges(0, sizes)
        rows = plan.order.take(plan.starts[batches].repeat(sizes) + slot, mode="clip")
        counts = np.where(is_real, plan.counts[batches], 0)
        rows[slot >= counts.repeat(sizes)] = FILLER_ROW
        if not self._drops_prompts:
            return CollateRequest(rows, shapes)
        drop_prompt = hash_to_uniform(rows, "prompt", self.options.seed, epoch) < self.data.get_metadata(
            "cfg_dropout", rows
        )
        if not self.options.max_shapes:
            dropped = np.where(drop_prompt, self.data.get_metadata("prompt", rows), 0)
            lengths = np.where(rows == FILLER_ROW, 0, self.data.lengths[rows] - dropped)
            shapes[:, 1] = np.where(is_real, np.maximum.reduceat(lengths, sizes.cumsum() - sizes), shapes[:, 1])
        return CollateRequest(rows, shapes, drop_prompt)


def _resolve_rank(options: BatchOptions) -> tuple[int, int]:
    rank, world_size = options.rank, options.world_size
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        group = mx.distributed.init()
        if world_size is not None and world_size != group.size():
            raise ValueError(
                f"world_size={world_size} requires rank, since mx.distributed has {group.size()} process(es)"
            )
        world_size = group.size()
        if rank is None:
            rank = group.rank()
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, got rank {rank} of {world_size}")
    return rank, world_size
