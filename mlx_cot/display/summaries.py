"""The view models of a batch and of an iterator, shared by the HTML and terminal renderers."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mlx_cot.batching.iterator import BatchIterator
from mlx_cot.datasets.batch import to_numpy
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.display.row import RowCheck, check_row, get_row_regions
from mlx_cot.layouts.base import Region
from mlx_cot.storage.ragged import concatenate_ranges

_MAX_SHAPES_SHOWN = 32


class BatchDetails:
    """The regions, array shapes and aggregated row checks of `batch`, which came from `data`."""

    def __init__(self, batch: Mapping[str, Any], data: Dataset) -> None:
        arrays = to_numpy(batch)
        by_row = {key: array for key, array in arrays.items() if array.shape[:1] == arrays["row_ids"].shape}
        rows = [{key: array[index] for key, array in by_row.items()} for index in range(len(arrays["input_ids"]))]
        self.regions = np.stack([get_row_regions(row, data.spec) for row in rows])
        self.row_ids = arrays["row_ids"].tolist()
        self.keys = [(key, " x ".join(map(str, array.shape)), str(array.dtype)) for key, array in arrays.items()]
        counts = np.bincount(self.regions.ravel())
        self.region_fractions = [
            (Region(index), counts[index] / self.regions.size) for index in np.flatnonzero(counts).tolist()
        ]
        unpadded = [
            (row, regions) for row, regions in zip(rows, self.regions, strict=True) if regions[0] != Region.FILLER
        ]
        check_counts = Counter(check for row, regions in unpadded for check in check_row(row, regions, data.spec))
        self.checks = [
            check
            if count == len(unpadded)
            else RowCheck(check.passed, f"{check.text} ({count} of {len(unpadded)} rows)")
            for check, count in check_counts.items()
        ]
        self.title = "Batch of {} rows of {:,} positions".format(*self.regions.shape)
        self.summary_items = [
            data.spec.layout.title,
            f"{np.mean(self.regions >= Region.PADDING):.1%} padding and filler",
        ]


class Bucket(NamedTuple):
    shape: str
    batches: int
    rows: int
    filler: int
    padding: float


class IteratorDetails:
    """The current epoch's batch shapes, across all ranks. It builds no batch and does not advance the iterator."""

    def __init__(self, batches: BatchIterator) -> None:
        options, plan = batches.options, batches.schedule.plan(batches.epoch)
        self.lengths = batches.data.lengths[plan.order[concatenate_ranges(plan.starts, plan.counts)]]
        shapes, bucket = np.unique(plan.shapes[:, [1, 0, 2]], axis=0, return_inverse=True)
        counts, rows = np.bincount(bucket), np.bincount(bucket, plan.counts).astype(int)
        unpadded = np.bincount(bucket.repeat(plan.counts), self.lengths)
        positions = counts * shapes[:, 0] * shapes[:, 1]
        self.widths = shapes[:, 0].tolist() if options.max_shapes else []
        axes = [1, 0, 2] if batches.data.get_metadata("words").any() else [1, 0]
        self.shape_heading = " x ".join(["rows", "width", "plan words"][: len(axes)])
        self.buckets = [
            Bucket(
                " x ".join(map(str, shape[axes])),
                count,
                row_count,
                count * shape[1] - row_count,
                1 - token_count / size,
            )
            for shape, count, row_count, token_count, size in zip(
                shapes[:_MAX_SHAPES_SHOWN], counts.tolist(), rows, unpadded, positions, strict=False
            )
        ]
        self.omitted_shape_count = len(shapes) - len(self.buckets)
        self.title = f"Epoch {batches.epoch}: {len(plan.starts):,} batches in {len(shapes):,} shapes"
        size = f"max_tokens {options.max_tokens:,}" if options.max_tokens else f"batch_size {options.batch_size}"
        self.summary_items = [size, f"{1 - unpadded.sum() / max(1, positions.sum()):.1%} padding and filler"]
        if batches.world_size > 1:
            self.summary_items.append(f"shared by {batches.world_size} ranks")
