"""Length-bucketed batch sampling with a bounded number of batch shapes."""

import math
from typing import NamedTuple

import numpy as np

from mlx_cot.batching.options import BatchOptions
from mlx_cot.runtime.hashing import hash_splitmix64

PLANNER_VERSION = 2  # increment it whenever the same inputs would give different batches
SUPPORTED_PLANNER_VERSIONS = (1, PLANNER_VERSION)  # version 1 groups rows by length even with shuffle=False
_MAX_LEADING_SHAPES = 16

_MAX_CANDIDATES = 512  # with more distinct lengths the widths are subsampled, so the result is only near-optimal
_SHAPE_COST = 1 / 8  # the padding, in full batches, that one more shape must save; prevents tiny batches
_MAX_FILLER_FRACTION = 1 / 4  # filler positions, as a fraction of the real positions


class EpochPlan(NamedTuple):
    """An epoch's batches. Batch i holds `order[starts[i]:][:counts[i]]`, then filler rows up to `shapes[i]`."""

    order: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    shapes: np.ndarray  # (batches, 3): rows, positions, plan words

    def select_batches(self, batches: np.ndarray) -> EpochPlan:
        """Return the plan with only the batch indices `batches`, in that order."""
        return EpochPlan(self.order, self.starts[batches], self.counts[batches], self.shapes[batches])


class BucketingSampler:
    """Assigns rows to batches as a pure function of lengths, options, seed and epoch.

    `mx.compile` traces once per input shape, so a run uses at most `options.max_shapes` shapes:

    1. Once per run, dynamic programming over the length histogram selects the bucket widths that minimize padding.
       Each bucket has `batch_size` rows per batch, or up to `max_tokens // width`.
    2. Each epoch puts every row in the narrowest bucket that fits it, and shuffles within buckets.
    3. The sorted rows are cut into batches. A bucket's remainder starts the next bucket's first batch, so only the
       last batch needs filler rows.
    4. The order of the batches is shuffled.

    With `batch_size=2` and the widths 4 and 9::

        lengths   3 4 4 | 7 9 8 9
        batches   [3 4]   [4 7] [9 8] [9 filler]
        shapes    2 x 4   2 x 9 2 x 9 2 x 9

    With `shuffle=False`, each batch takes the next rows in the narrowest shape that they fill. With
    `max_shapes=None`, rows are not bucketed and each batch is padded to its longest row. The result does not depend
    on the world size.

    Args:
        lengths: Each row's length, in positions.
        word_counts: Each row's number of plan words, which is a padded axis too.
        options: The batch size or token budget, the shape limit and the seed.
        typical_rows: The indices of a typical epoch, if that is not each row once. The shapes serve every epoch.
        version: One of `SUPPORTED_PLANNER_VERSIONS`.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        word_counts: np.ndarray,
        options: BatchOptions,
        typical_rows: np.ndarray | None = None,
        version: int = PLANNER_VERSION,
    ) -> None:
        self._is_sequential = not options.shuffle and version > 1
        self._lengths, self._word_counts, self._options = lengths, word_counts, options
        max_length = int(lengths.max())
        if options.max_tokens and max_length > options.max_tokens:
            problem = f"{np.count_nonzero(lengths > options.max_tokens):,} rows are longer than max_tokens"
            longest = f"row {lengths.argmax()} has {max_length:,} positions"
            raise ValueError(
                f"{problem}={options.max_tokens} ({longest}): increase it, or reduce the dataset's max_seq_len"
            )
        self.buckets: np.ndarray | None = None
        if options.max_shapes:
            if self._is_sequential:
                unbounded = self._plan_unbucketed(
                    np.arange(len(lengths)) if typical_rows is None else typical_rows, drop_last=False
                )
                shapes = choose_sequential_shapes(unbounded.shapes[:, 1].repeat(unbounded.counts), max_length, options)
            else:
                shapes = select_bucket_shapes(
                    lengths if typical_rows is None else lengths[typical_rows], max_length, options
                )
            max_words: np.ndarray = np.ones(max_length + 1, word_counts.dtype)
            if word_counts.any():
                np.maximum.at(max_words, lengths, word_counts)
            # Remainders move to wider buckets, so a bucket must hold the longest plan of any row that is narrow enough.
            word_capacity: np.ndarray = np.maximum.accumulate(max_words)
            widths = shapes[:, 1]
            word_counts = word_capacity[widths]
            self.buckets = np.column_stack([shapes, word_counts])
            self._bucket_by_length = np.searchsorted(shapes[:, 1], np.arange(max_length + 1)).astype(np.uint16)

    def plan(self, epoch: int, rows: np.ndarray | None = None) -> EpochPlan:
        """Return the batches of `epoch` over the indices `rows` (default: each row once)."""
        options = self._options
        salt = (options.seed, epoch) if options.shuffle else None
        if options.drop_last and options.batch_size and self.buckets is not None:
            # Drop rows of any length, not the last bucket's, or the longest would never be seen.
            rows = np.arange(len(self._lengths)) if rows is None else rows
            remainder = len(rows) % options.batch_size
            remainder_salt = None if salt is None else ("spare", *salt)
            rows = np.delete(rows, argsort_by_group(len(rows), None, remainder_salt)[len(rows) - remainder :])
        lengths = self._lengths if rows is None else self._lengths[rows]
        if self.buckets is None:
            order = argsort_by_group(len(lengths), None, salt)
            plan = self._plan_unbucketed(order if rows is None else rows[order], options.drop_last)
        elif self._is_sequential:
            starts, shape_indices = assign_sequential_batches(lengths, self.buckets, options.drop_last)
            order, shapes = np.arange(len(lengths), dtype=np.int32), self.buckets[shape_indices]
            counts = np.minimum(shapes[:, 0], len(lengths) - starts)
            plan = EpochPlan(order if rows is None else rows, starts, counts, shapes)
        else:
            plan = self._plan_bucketed(self.buckets, lengths, salt)
            if salt:
                plan = plan.select_batches(argsort_by_group(len(plan.starts), None, ("batches", *salt)))
            else:
                plan = plan.select_batches(np.argsort(plan.order[plan.starts]))  # by their first rows
            plan = plan if rows is None else plan._replace(order=rows[plan.order])
        return _move_largest_first(plan) if options.heaviest_first and epoch == 0 else plan

    def _plan_bucketed(self, buckets: np.ndarray, lengths: np.ndarray, salt: tuple | None) -> EpochPlan:
        bucket_indices = self._bucket_by_length[lengths]
        # Sorted by bucket, the remainder of one bucket starts the next one's first batch.
        assigned_count, batch_counts = 0, []
        for row_count, end in zip(
            buckets[:, 0], np.bincount(bucket_indices, minlength=len(buckets)).cumsum(), strict=True
        ):
            batch_counts.append((end - assigned_count) // row_count)
            assigned_count += batch_counts[-1] * row_count
        if assigned_count < len(lengths) and not self._options.drop_last:
            batch_counts[-1] += 1
        shapes = buckets.repeat(batch_counts, axis=0)
        starts = shapes[:, 0].cumsum() - shapes[:, 0]
        counts = np.minimum(shapes[:, 0], len(lengths) - starts)
        return EpochPlan(argsort_by_group(len(lengths), bucket_indices, salt), starts, counts, shapes)

    def _plan_unbucketed(self, order: np.ndarray, drop_last: bool) -> EpochPlan:
        """Batch the rows in `order` without buckets, each batch padded to its longest row."""
        batch_size, max_tokens = self._options.batch_size, self._options.max_tokens or 0
        lengths: np.ndarray = self._lengths[order]
        starts = np.arange(0, len(order), batch_size) if batch_size else _find_greedy_starts(lengths, max_tokens)
        counts = np.diff(starts, append=len(order))
        word_counts: np.ndarray = self._word_counts[order]
        max_words: np.ndarray = np.maximum.reduceat(word_counts, starts)
        widths: np.ndarray = np.maximum.reduceat(lengths, starts)
        plan = EpochPlan(order, starts, counts, np.column_stack([counts, widths, np.maximum(1, max_words)]))
        last_is_short = counts[-1] < (batch_size or max_tokens // plan.shapes[-1, 1])
        return plan.select_batches(np.arange(len(starts) - 1)) if drop_last and last_is_short else plan


def select_bucket_shapes(lengths: np.ndarray, max_length: int, options: BatchOptions) -> np.ndarray:
    """Return (row count, width) of each bucket, narrowest first. `max_length` bounds every epoch's rows."""
    counts = np.bincount(lengths, minlength=max_length + 1)
    cumulative_counts, total = counts.cumsum(), int(counts @ np.arange(len(counts)))
    return _assign_row_counts(choose_widths(cumulative_counts, options), cumulative_counts, total, options)


def choose_widths(cumulative_counts: np.ndarray, options: BatchOptions) -> np.ndarray:
    """Return up to `max_shapes` widths. `cumulative_counts[n]` rows have length <= n; the last n is always a width."""
    assert options.max_shapes
    row_count, max_length = int(cumulative_counts[-1]), len(cumulative_counts) - 1
    if batch_size := options.batch_size:
        # Whole batches of the sorted rows are the units, since a bucket's remainder moves to the next one.
        batch_count = math.ceil(row_count / batch_size)
        widths = np.union1d(
            np.searchsorted(cumulative_counts, np.arange(batch_size, row_count, batch_size)), [max_length]
        )
        units = np.append(cumulative_counts[widths[:-1]] // batch_size, [batch_count])
        return _optimize_widths(widths, units, min(options.max_shapes, max(1, batch_count // 2)), shape_cost=0)
    widths = np.union1d(np.flatnonzero(np.diff(cumulative_counts, prepend=0)), [max_length])
    return _optimize_widths(
        widths, cumulative_counts[widths], options.max_shapes, (options.max_tokens or 0) * _SHAPE_COST
    )


def _optimize_widths(
    widths: np.ndarray, cumulative_counts: np.ndarray, max_count: int, shape_cost: float
) -> np.ndarray:
    """Return up to `max_count` of `widths`, including the last, that minimize the padded positions.

    `cumulative_counts[i]` rows fit `widths[i]`, and each additional width costs `shape_cost` positions. After t
    iterations, `cost[j]` is the minimum for the rows up to `widths[j]` with t + 1 widths.
    """
    if len(widths) > _MAX_CANDIDATES:
        by_rows = np.searchsorted(cumulative_counts, np.linspace(0, cumulative_counts[-1], _MAX_CANDIDATES // 2))
        by_size = np.searchsorted(widths, np.geomspace(widths[0], widths[-1], _MAX_CANDIDATES // 2).round())
        keep = np.unique(np.concatenate([by_rows, by_size, [len(widths) - 1]]))
        widths, cumulative_counts = widths[keep], cumulative_counts[keep]
    # span[j, i]: the positions that the rows above widths[i] take when padded to widths[j]
    span = (cumulative_counts[:, None] - cumulative_counts).astype(float) * widths[:, None] + shape_cost
    span[np.arange(len(widths))[:, None] <= np.arange(len(widths))] = np.inf
    cost, backpointers = cumulative_counts * widths.astype(float), []
    for _ in range(min(max_count, len(widths)) - 1):
        totals = span + cost
        predecessors = totals.argmin(axis=1)
        new_cost = totals[np.arange(len(widths)), predecessors]
        if new_cost[-1] >= cost[-1]:
            break
        backpointers.append(predecessors)
        cost = new_cost
    selected = [len(widths) - 1]
    for predecessors in reversed(backpointers):
        selected.append(predecessors[selected[-1]])
    return widths[selected[::-1]]


def _assign_row_counts(
    widths: np.ndarray, cumulative_counts: np.ndarray, total_positions: int, options: BatchOptions
) -> np.ndarray:
    """Return (row count, width) per bucket. Small buckets get smaller batches, to limit remainders and filler."""
    shapes, assigned_count = [], 0
    fits_one_batch = cumulative_counts[-1] * widths[-1] <= (options.max_tokens or 0)
    for width in widths.tolist():
        pending_count = int(cumulative_counts[width]) - assigned_count
        row_count = options.batch_size or (options.max_tokens or 0) // width
        batch_count = max(1, math.ceil(pending_count / row_count))
        if options.max_tokens and options.shuffle and pending_count >= 4 and not fits_one_batch:
            batch_count = max(2, batch_count)  # the members of a bucket's only batch would never change
        if width == widths[-1] and not options.drop_last:
            filler_positions = (batch_count * row_count - pending_count) * width
            if pending_count and (options.max_tokens or filler_positions > _MAX_FILLER_FRACTION * total_positions):
                row_count = math.ceil(pending_count / batch_count)
        elif options.max_tokens and batch_count < row_count and pending_count % batch_count < pending_count % row_count:
            row_count = pending_count // batch_count
        shapes.append((row_count, width))
        assigned_count += pending_count - pending_count % row_count
    return np.array(shapes)


def choose_sequential_shapes(padded_lengths: np.ndarray, max_length: int, options: BatchOptions) -> np.ndarray:
    """Return (row count, width) of each shape, narrowest first.

    `padded_lengths` is each row's width when every batch is padded only to its own longest row.
    """
    widths = choose_widths(np.bincount(padded_lengths, minlength=max_length + 1).cumsum(), options)
    row_counts = np.full_like(widths, options.batch_size) if options.batch_size else (options.max_tokens or 0) // widths
    if not options.drop_last:
        row_counts = np.minimum(row_counts, len(padded_lengths))
    return np.column_stack([row_counts, widths])


def assign_sequential_batches(
    lengths: np.ndarray, shapes: np.ndarray, drop_last: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each batch's first row and its index into `shapes`.

    A batch takes the narrowest shape that the next rows fill, so only the last batch can need filler rows.
    """
    total_rows = len(lengths)
    shape_at_start = np.full(total_rows, -1, np.int32)
    for shape_index, (row_count, width) in reversed(list(enumerate(shapes[:, :2].tolist()))):
        # The rows past the end count as too long if the last batch must be full.
        window = min(row_count, total_rows + 1)
        cumulative_counts = np.concatenate([[False], lengths > width, np.full(window, drop_last)]).cumsum()
        shape_at_start[cumulative_counts[window : window + total_rows] == cumulative_counts[:total_rows]] = shape_index
    row_counts, starts, start = shapes[:, 0].tolist(), [], 0
    while start < total_rows and (shape_index := shape_at_start.item(start)) >= 0:
        starts.append(start)
        start += row_counts[shape_index]
    return np.array(starts, np.int64), shape_at_start[starts]


def argsort_by_group(count: int, groups: np.ndarray | None, salt: tuple | None) -> np.ndarray:
    """Return `range(count)` sorted by `groups`; within a group, shuffled by `salt`, or ascending if it is None."""
    # Each key is, from its top bit down: the group, random bits, the index.
    index = np.arange(count, dtype=np.uint64)
    index_mask = np.uint64((1 << count.bit_length()) - 1)
    group_bits = 0 if groups is None else int(groups.max(initial=0)).bit_length()
    keys = index
    if salt is not None:
        keys = hash_splitmix64(index, "order", *salt)
        keys >>= np.uint64(group_bits)
        keys &= ~index_mask
        keys |= index
    if groups is not None and group_bits:
        keys |= groups.astype(np.uint64) << np.uint64(64 - group_bits)
    keys.sort()
    keys &= index_mask
    return keys.astype(np.int32 if count < 2**31 else np.int64)


def _find_greedy_starts(lengths: np.ndarray, max_tokens: int) -> np.ndarray:
    """Return each batch's first row, starting a new batch when rows x width would exceed `max_tokens`."""
    starts, end = [0], max_tokens
    start = 0
    for index, max_rows in enumerate((max_tokens // lengths).data):
        if start + max_rows < end:
            end = start + max_rows
        if index >= end:
            starts.append(index)
            start, end = index, index + max_rows
    return np.array(starts)


def _move_largest_first(plan: EpochPlan) -> EpochPlan:
    """Move one batch of each of the largest shapes to the front, so that out-of-memory errors occur early."""
    rows, width, _ = plan.shapes.T
    shape_keys = rows * 2**32 + width
    _, first = np.unique(shape_keys, return_index=True)
    largest = first[np.lexsort((-width[first], -(rows * width)[first]))][:_MAX_LEADING_SHAPES]
    if len(width) and width.max() > width[largest].max():  # attention memory grows with the width
        largest = np.append(largest, width.argmax())
    return plan.select_batches(np.concatenate([largest, np.delete(np.arange(len(rows)), largest)]))
