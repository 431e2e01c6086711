from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_cot.batching.options import BatchOptions
from mlx_cot.batching.sampler import BucketingSampler, _optimize_widths

sizes = st.fixed_dictionaries({"batch_size": st.integers(1, 9)}) | st.fixed_dictionaries(
    {"max_tokens": st.integers(60, 500)}
)
choices = st.fixed_dictionaries(
    {
        "max_shapes": st.sampled_from([None, 1, 3, 16]),
        "shuffle": st.booleans(),
        "seed": st.integers(0, 9),
        "heaviest_first": st.booleans(),
        "drop_last": st.booleans(),
    }
)


def make_sampler(lengths, **options):
    return BucketingSampler(np.asarray(lengths), np.asarray(lengths) % 7, BatchOptions(**options))


def list_batch_rows(plan):
    return [plan.order[start : start + count].tolist() for start, count in zip(plan.starts, plan.counts, strict=True)]


def compute_padding(lengths, **options):
    shapes = make_sampler(lengths, **options).plan(0).shapes
    return 1 - np.sum(lengths) / (shapes[:, 0] @ shapes[:, 1])


def make_speech_lengths(count):
    return np.random.default_rng(0).lognormal(5.8, 0.45, count).astype(int).clip(20, 2048)


@settings(max_examples=200)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=150), sizes, choices)
def test_epoch_holds_each_row_once_within_every_limit(lengths, size, options):
    plans = [make_sampler(lengths, **size, **options).plan(epoch) for epoch in range(3)]
    for plan in plans:
        rows = sorted(index for batch in list_batch_rows(plan) for index in batch)
        assert len(set(rows)) == len(rows)
        if not options["drop_last"]:
            assert rows == list(range(len(lengths)))
            assert (plan.counts < plan.shapes[:, 0]).sum() <= 1
        else:
            assert (plan.counts == plan.shapes[:, 0]).all()
            if "batch_size" in size:
                assert len(rows) == len(lengths) - len(lengths) % size["batch_size"]
        for batch, (height, width, words) in zip(list_batch_rows(plan), plan.shapes, strict=True):
            assert 0 < len(batch) <= height <= size.get("batch_size", height)
            assert height * width <= size.get("max_tokens", height * width)
            assert all(lengths[index] <= width and lengths[index] % 7 <= words for index in batch)
    if options["max_shapes"]:
        assert len({tuple(shape) for plan in plans for shape in plan.shapes}) <= options["max_shapes"]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(1, 4))
def test_bucket_widths_are_optimal(lengths, max_count):
    widths, counts = np.unique(lengths, return_counts=True)

    def compute_cost(chosen):
        return sum(min(width for width in chosen if width >= length) for length in lengths)

    best = min(
        compute_cost([*some, widths[-1]]) for count in range(max_count) for some in combinations(widths[:-1], count)
    )
    assert compute_cost(_optimize_widths(widths, counts.cumsum(), max_count, 0)) == best


def test_padding():
    lengths = make_speech_lengths(20_000)
    assert compute_padding(lengths, max_tokens=8192) < 0.08
    assert compute_padding(lengths, max_tokens=8192, max_shapes=32) < 0.045
    assert compute_padding(lengths, batch_size=32) < 0.085


@pytest.mark.parametrize("count", [1, 3, 9, 33, 100])
@pytest.mark.parametrize("size", [{"batch_size": 32}, {"max_tokens": 8192}])
def test_small_corpus_has_bounded_filler(count, size):
    plan = make_sampler(make_speech_lengths(count), **size).plan(0)
    assert plan.shapes[:, 0].sum() <= 1.25 * count
    assert len(plan.counts) <= max(2, count // 3)


@pytest.mark.parametrize("size", [{"batch_size": 8}, {"max_tokens": 8192}])
def test_batch_composition_varies_with_epoch_and_seed(size):
    lengths = make_speech_lengths(500)
    first, again, later, other = (
        set(map(frozenset, list_batch_rows(make_sampler(lengths, seed=seed, **size).plan(epoch))))
        for seed, epoch in ((0, 0), (0, 0), (0, 1), (1, 0))
    )
    assert first == again
    assert max(len(first & later), len(first & other)) < len(first) / 5


def test_drop_last_does_not_always_drop_the_longest_rows():
    plans = make_sampler(np.arange(1, 104), batch_size=10, drop_last=True)
    assert {index for epoch in range(5) for batch in list_batch_rows(plans.plan(epoch)) for index in batch} == set(
        range(103)
    )


def test_unbucketed_batches_keep_file_order():
    plain = {"max_shapes": None, "shuffle": False}
    assert list_batch_rows(make_sampler([5, 9, 2, 3, 4], batch_size=2, **plain).plan(0)) == [[0, 1], [2, 3], [4]]
    assert list_batch_rows(make_sampler([5, 9, 2, 3, 4, 1, 9], max_tokens=18, **plain).plan(0)) == [
        [0, 1],
        [2, 3, 4, 5],
        [6],
    ]


def test_heaviest_first_starts_with_every_shape():
    plan = make_sampler(make_speech_lengths(3000), batch_size=8, heaviest_first=True).plan(0)
    assert plan.shapes[:16, 1].tolist() == sorted(set(plan.shapes[:, 1]), reverse=True)


def test_row_above_max_tokens_raises_at_construction():
    with pytest.raises(ValueError, match=r"max_tokens=98.*row 1 .* 99"):
        make_sampler([5, 99], max_tokens=98)
