"""`shuffle=False` keeps the dataset's order, and a state of planner 1 resumes in its original order."""

import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import make_row, open_frames
from support import ROOT

import mlx_cot as cot
from mlx_cot.batching.options import BatchOptions
from mlx_cot.batching.sampler import BucketingSampler

ROWS = [make_row(frames=1 + index * 7 % 30, prompt=f"row {index}") for index in range(40)]
STORED_STATES = json.loads((ROOT / "tests/data/states_unshuffled.json").read_text())


def list_row_ids(batches):
    return [batch["row_ids"].tolist() for batch in batches]


@settings(max_examples=120)
@given(
    lengths=st.lists(st.integers(1, 60), min_size=1, max_size=150),
    size=st.tuples(st.just("batch_size"), st.integers(1, 9)) | st.tuples(st.just("max_tokens"), st.integers(60, 500)),
    max_shapes=st.sampled_from([None, 1, 3, 16]),
    drop_last=st.booleans(),
)
def test_batches_are_consecutive_rows(lengths, size, max_shapes, drop_last):
    options = BatchOptions(**dict([size]), max_shapes=max_shapes, shuffle=False, drop_last=drop_last)
    plan = BucketingSampler(np.array(lengths), np.array(lengths) % 7, options).plan(0)
    order = [
        index for start, count in zip(plan.starts, plan.counts, strict=True) for index in plan.order[start:][:count]
    ]
    assert order == list(range(len(order) if drop_last else len(lengths)))
    dropped_lengths = lengths[len(order) :]
    if options.batch_size:
        assert len(dropped_lengths) < options.batch_size
        assert (plan.counts[:-1] == options.batch_size).all()
    else:
        assert len(dropped_lengths) * max(dropped_lengths, default=0) < options.max_tokens
    assert len({tuple(shape) for shape in plan.shapes}) <= (max_shapes or len(lengths))


@pytest.mark.parametrize("size", [{"batch_size": 32}, {"max_tokens": 8192}])
def test_rows_sorted_by_length_need_little_padding(size):
    lengths = np.sort(np.random.default_rng(0).lognormal(5.8, 0.45, 20_000).astype(int).clip(20, 2048))
    shapes = BucketingSampler(lengths, lengths * 0, BatchOptions(shuffle=False, **size)).plan(0).shapes
    assert lengths.sum() / (shapes[:, 0] @ shapes[:, 1]) > 0.9


@pytest.mark.parametrize("size", [{"batch_size": 3}, {"max_tokens": 150}])
def test_mixture_keeps_its_order_and_shape_bound_in_every_epoch(size):
    data = cot.mix([open_frames(ROWS[:30]), open_frames(ROWS[30:])], weights=[1, 1])
    iterator = cot.iterate_batches(data, shuffle=False, max_shapes=3, epochs=3, **size)
    batches = list(iterator)
    expected = np.concatenate([data.sample_epoch_rows(0, epoch, shuffle=False) for epoch in range(3)]).tolist()
    assert [index for row_ids in list_row_ids(batches) for index in row_ids if index >= 0] == expected
    assert len({batch["input_ids"].shape for batch in batches}) <= 3
    assert len(iterator) == len(batches)


@pytest.mark.parametrize("name", STORED_STATES)
def test_planner_1_state_resumes_exactly_and_can_be_saved_again(name):
    """Releases 0.1 and 0.2 wrote these states and the batches that followed. Never regenerate them."""
    state, expected = STORED_STATES[name]["state"], STORED_STATES[name]["remaining_row_ids"]
    first, second = (cot.iterate_batches(open_frames(ROWS), epochs=2, **state["options"]) for _ in range(2))
    first.load_state_dict(state)
    actual = list_row_ids(islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert actual + list_row_ids(second) == expected
