"""Sampling weights, speaker balancing, mixture schedules and row weights."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_cot as cot


def open_rows(count, first=0, get_speaker=lambda index: "a"):
    rows = [
        {"prompt": "x" * (1 + index % 5), "speech_tokens": [index], "speaker": get_speaker(index), "quality": index % 4}
        for index in range(first, first + count)
    ]
    return cot.FlatDataset(rows, tokenizer="bytes")


DATA = open_rows(40, get_speaker=lambda index: "a" if index < 36 else "b")
OTHER = open_rows(10, 100, lambda index: "c")


def list_row_ids(batches):
    return [[row_id for row_id in batch["row_ids"].tolist() if row_id >= 0] for batch in batches]


def count_rows(data, epochs=1, **options):
    row_ids = list_row_ids(cot.iterate_batches(data, 4, epochs=epochs, **options))
    return np.bincount([row_id for batch in row_ids for row_id in batch], minlength=len(data))


@given(st.lists(st.integers(0, 50), min_size=40, max_size=40).filter(any), st.integers(0, 9), st.booleans())
def test_each_row_is_drawn_its_expected_count_rounded(weights, seed, shuffle):
    counts = count_rows(DATA.with_sampling_weights(weights), seed=seed, shuffle=shuffle)
    assert counts.sum() == 40
    assert (abs(counts - 40 * np.array(weights) / sum(weights)) < 1 + 1e-6).all()
    assert not counts[np.array(weights) == 0].any()


@pytest.mark.parametrize("shuffle", [True, False])
def test_rare_rows_are_drawn_in_proportion_over_epochs(shuffle):
    counts = count_rows(DATA.with_sampling_weights([1] * 20 + [19] * 20), epochs=100, shuffle=shuffle)
    assert counts[:20].min() > 0
    assert counts[:20].sum() == pytest.approx(200, abs=40)


@pytest.mark.parametrize(("temperature", "share"), [(1, 0.1), (2, 0.25), (math.inf, 0.5)])
def test_speaker_shares(temperature, share):
    assert count_rows(DATA.balance_speakers(temperature), epochs=20)[36:].sum() / 800 == pytest.approx(share, abs=0.01)


def test_balancing_keeps_the_weights_within_a_speaker():
    counts = count_rows(DATA.with_sampling_weights("quality").balance_speakers(math.inf), epochs=30)
    assert counts[36:].tolist() == pytest.approx([0, 100, 200, 300], abs=12)


def test_weights_follow_their_rows_and_validation_has_each_row_once():
    training, validation = DATA.with_sampling_weights("quality").with_row_weights("quality").split(0.3)
    np.testing.assert_array_equal(count_rows(training, epochs=20) > 0, training.columns["quality"] > 0)
    assert count_rows(validation.disable_augmentation()).tolist() == [1] * len(validation)
    for batch in cot.iterate_batches(validation.disable_augmentation(), 7):
        expected = [validation.get_row(index)["quality"] if index >= 0 else 0 for index in batch["row_ids"].tolist()]
        assert batch["row_weights"].tolist() == expected


def test_a_source_without_row_weights_has_weight_1():
    mixture = cot.mix([OTHER, DATA.with_row_weights("quality")])
    assert mixture.collate([0, 10, 13])["row_weights"].tolist() == [1, 0, 3]
    assert "row_weights" in mixture.spec.keys
    assert "row_weights" not in DATA[0]


def test_mixture_weights_fix_the_shares_and_sampling_weights_act_within():
    counts = count_rows(cot.mix([DATA.balance_speakers(math.inf), OTHER], [4, 1]), epochs=10)
    assert counts[40:].tolist() == [10] * 10
    assert counts[36:40].sum() == 200
    counts = count_rows(cot.mix([DATA, OTHER]).balance_speakers(math.inf), epochs=30)
    assert [part.sum() for part in np.split(counts, [36, 40])] == pytest.approx([500] * 3, abs=25)


def test_a_schedule_changes_the_shares_and_each_source_continues():
    mixture = cot.mix([DATA, OTHER], {0: [1, 0], 2: [1, 1], 3: [0, 1]}, epoch_size=16)
    epochs = [mixture.sample_epoch_rows(0, epoch, True) for epoch in range(5)]
    assert [int((rows < 40).sum()) for rows in epochs] == [16, 16, 8, 0, 0]
    assert count_rows(mixture, epochs=5).tolist() == [1] * 40 + [4] * 10


WEIGHTED = {
    "weights": lambda: DATA.with_sampling_weights("quality"),
    "speakers": lambda: DATA.balance_speakers(3),
    "row weights": lambda: DATA.with_row_weights("quality"),
    "schedule": lambda: cot.mix([DATA, OTHER], {0: [3, 1], 1: [1, 3]}),
    "epoch size": lambda: cot.mix([DATA.balance_speakers(), OTHER], [3, 1], epoch_size=23),
    "mixture": lambda: cot.mix([DATA, OTHER], [3, 1]),
    "plain": lambda: DATA,
}


@settings(max_examples=40)
@given(
    name=st.sampled_from(list(WEIGHTED)),
    size=st.sampled_from([{"batch_size": 3}, {"max_tokens": 40}]),
    step_count=st.integers(0, 7),
    world_sizes=st.tuples(st.integers(1, 3), st.integers(1, 4)),
)
def test_resuming_on_another_world_size_gives_the_same_batches(name, size, step_count, world_sizes):
    def create_iterators(world_size):
        return [
            cot.iterate_batches(WEIGHTED[name](), **size, epochs=3, rank=rank, world_size=world_size)
            for rank in range(world_size)
        ]

    before, after = map(create_iterators, world_sizes)
    actual = list_row_ids(next(iterator) for _ in range(step_count) for iterator in before)
    for iterator in after:
        iterator.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
    actual += list_row_ids(batch for step in zip(*after, strict=True) for batch in step)
    assert list(filter(None, actual)) == list_row_ids(create_iterators(1)[0])


def test_a_state_loads_only_with_the_same_weights():
    iterators = {name: cot.iterate_batches(create(), 4) for name, create in WEIGHTED.items()}
    accepted = Counter(
        saved == current
        for saved in iterators
        for current, iterator in iterators.items()
        if not iterator.differences(iterators[saved].state_dict())
    )
    assert accepted == {True: len(WEIGHTED)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DATA.with_sampling_weights([1, 2]), "one number for each of 40 rows"),
        (lambda: DATA.with_sampling_weights([1] * 39 + [-1]), "row 39 has -1"),
        (lambda: DATA.with_row_weights([math.nan] * 40), "row 0 has none"),
        (lambda: DATA.with_row_weights([0] * 40), "all 0"),
        (lambda: DATA.with_row_weights("prompt"), "row weights in 'prompt' must be one number"),
        (lambda: DATA.balance_speakers(0.5), "temperature must be from 1"),
        (lambda: open_rows(3, get_speaker=lambda index: None).balance_speakers(), "3 rows have no speaker"),
        (lambda: count_rows(DATA.with_sampling_weights("quality").select([0, 4])), "sampling weight of 0"),
        (lambda: cot.mix([DATA, OTHER], {1: [1, 1]}), "starting at 0"),
        (lambda: cot.mix([DATA, OTHER], {0: [1, 1], 2: [1]}), "must be 2 numbers"),
        (lambda: cot.mix([DATA, OTHER], epoch_size=0), "epoch_size"),
    ],
)
def test_invalid_weights(call, message):
    with pytest.raises(ValueError, match=message):
        call()
