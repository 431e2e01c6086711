from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import make_conversations, make_corpus, make_row, open_dialogue, open_flat, open_frames, to_lists

import mlx_cot as cot


@pytest.fixture(scope="module")
def big():
    return open_frames(make_corpus(60))


def list_sampled_rows(data, **options):
    batches = cot.iterate_batches(data, 8, **options)
    return [index for batch in batches for index in batch["row_ids"].tolist() if index >= 0]


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 9)), min_size=1, max_size=3), st.booleans())
def test_proportions_are_exact_and_sources_continue_across_epochs(big, sources, shuffle):
    sizes, weights = zip(*sources, strict=True)
    data = cot.mix([big.select(range(size)) for size in sizes], weights, speakers="shared")
    rows, starts = list_sampled_rows(data, epochs=5, shuffle=shuffle), np.cumsum([0, *sizes])
    assert len(rows) == 5 * sum(sizes)
    for epochs in range(1, 6):
        counts = Counter(rows[: epochs * len(data)])
        for start, size, weight in zip(starts, sizes, weights, strict=False):
            source_batch = [counts[index] for index in range(start, start + size)]
            assert abs(sum(source_batch) - epochs * len(data) * weight / sum(weights)) <= 1
            assert max(source_batch) - min(source_batch) <= 1


def test_mixed_batch_has_every_sources_keys():
    plain, rich = [make_row(levels=3)] * 2, make_corpus(3)
    data = cot.mix([open_frames(plain), open_frames(rich)])
    assert to_lists(data.collate([4, 0, 2])) == to_lists(open_frames(plain + rich).collate([4, 0, 2]))
    assert data[0].keys() == data[4].keys()
    assert data.source_of(3)["id"] == "0-1"
    assert data.report["rows_kept"] == 5
    minimal = [make_row(levels=1)]
    assert to_lists(cot.mix([open_flat(minimal), open_flat(rich)]).collate([0, 1])) == to_lists(
        open_flat(minimal + rich).collate([0, 1])
    )


@pytest.fixture(scope="module")
def heterogeneous_sources():
    """For each layout, sources that differ in all that they may."""
    rows, wide = (
        make_corpus(9),
        [
            source_row | {"speech_tokens": [40_000] * len(source_row["speech_tokens"])}
            for source_row in make_corpus(4, 1)
        ],
    )
    cut = {"max_seq_len": 60, "overlong": "truncate"}

    def frame_sources(**layout):
        weights = {"reasoning_weight": 2, "audio_continue_weight": 0}
        deeper = open_frames(make_corpus(5, 2, levels=5), levels=3, **cut, **layout)
        return [
            open_frames(wide, cot_mode="none", **layout),
            open_frames(rows, **weights, **layout).select([7, 1, 4]),
            deeper,
        ]

    flats = [
        open_flat([make_row(levels=1)] * 2),
        open_flat(rows, level_cycle=2, semantic_weight=3, lambda_r=2),
        open_flat(rows, **cut),
    ]
    conversations = [open_dialogue(make_conversations(3, seed), tts_system_prompt="") for seed in (0, 1)]
    return [frame_sources(), frame_sources(aligned=False), flats, conversations]


@given(st.integers(0, 3), st.integers(1, 12), st.integers(0, 9), st.booleans())
def test_mixed_row_is_its_sources_row_and_all_else_is_padding(heterogeneous_sources, layout, size, seed, reverse):
    sources = heterogeneous_sources[layout][:: -1 if reverse else 1]
    mixed = cot.mix(sources, speakers="shared")
    source_rows = [(data, index) for data in sources for index in range(len(data))]
    for batch in cot.iterate_batches(mixed, size, seed=seed):
        for batch_index, index in enumerate(batch.pop("row_ids").tolist()):
            source_batch = source_rows[index][0][source_rows[index][1]] if index >= 0 else {}
            for key, array in batch.items():
                expected = np.full(array.shape[1:], mixed.spec.keys[key].padding, np.asarray(array).dtype)
                if key == "input_ids" and expected.ndim == 2:
                    expected[:, 1:] = 1024
                if key in source_batch:
                    expected[tuple(map(slice, source_batch[key].shape))] = source_batch[key]
                assert np.array_equal(array[batch_index], expected), key


def test_speaker_id_collision_requires_speakers_option():
    sources = [
        open_frames([make_row(speaker_id=2), make_row()]),
        open_frames([make_row(speaker_id=2), make_row(), make_row(speaker_id=0)]),
    ]
    with pytest.raises(ValueError, match=r"speakers='shared'.*speakers='offset'"):
        cot.mix(sources)
    actual = [
        cot.mix(sources, speakers=mix_options).collate(range(5))["speaker_ids"].tolist()
        for mix_options in ("shared", "offset")
    ]
    assert actual == [[2, -1, 2, -1, 0], [2, -1, 5, -1, 3]]


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (lambda: open_flat([make_row()]), "layout"),
        (lambda: open_frames([make_row()], aligned=False), "aligned"),
        (lambda: open_frames([make_row()], codec="mimi"), "codec"),
        (lambda: open_frames([make_row(levels=2)]), "levels"),
        (lambda: open_frames([make_row()], tokenizer=cot.Vocab("bytes", plan_tokens=False)), "vocabulary"),
    ],
)
def test_incompatible_sources_raise(other, difference):
    with pytest.raises(ValueError, match=difference):
        cot.mix([open_frames([make_row()]), other()])


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], [1, float("nan")]])
def test_invalid_weights_raise(big, weights):
    with pytest.raises(ValueError, match="weights"):
        cot.mix([big, big], weights, speakers="shared")


def collect_row_names(data):
    return {data.source_of(index)["id"] for index in range(len(data))}


@pytest.mark.parametrize("by", ["row", "speaker_id"])
def test_split_keeps_each_row_on_its_side_as_the_corpus_grows(by):
    rows = make_corpus(400)
    small, grown = (open_frames(source, default_speaker_id=50) for source in (rows[:200], rows[::-1]))
    (train, validation), (grown_train, grown_validation) = small.split(0.3, by=by), grown.split(0.3, by=by)
    assert collect_row_names(train) < collect_row_names(grown_train)
    assert collect_row_names(validation) < collect_row_names(grown_validation)
    assert collect_row_names(grown_train) | collect_row_names(grown_validation) == collect_row_names(grown)
    assert len(grown_train) + len(grown_validation) == 400
    assert collect_row_names(small.split(0.3, by=by, seed=1)[1]) != collect_row_names(validation)
    if by == "row":
        assert 90 < len(grown_validation) < 150
    else:
        assert not set(grown_train.speakers) & set(grown_validation.speakers)


def test_split_of_a_mixture_keeps_its_weights(big):
    other = open_frames(make_corpus(60, seed=1))
    train, validation = cot.mix([big, other], [3, 1], speakers="shared").split(0.2)
    assert collect_row_names(validation) == collect_row_names(big.split(0.2)[1]) | collect_row_names(
        other.split(0.2)[1]
    )
    firsts = sum(train.source_of(index)["id"].startswith("0-") for index in list_sampled_rows(train))
    assert abs(firsts - 0.75 * len(train)) <= 0.5


def test_invalid_splits_raise(big):
    for fraction, by, message in (
        (0, "row", "fraction.*got 0"),
        (1e-9, "row", "fraction=1e-09.*validation"),
        (0.5, "speaker_id", "default_speaker_id"),
    ):
        with pytest.raises(ValueError, match=message):
            big.split(fraction, by=by)


def test_splits_are_the_same_in_every_release():
    held_out = open_frames(make_corpus(41, longest=20)).split(0.25)[1]
    assert collect_row_names(held_out) == {f"0-{index}" for index in (5, 6, 9, 10, 11, 14, 16, 18, 19, 31)}
