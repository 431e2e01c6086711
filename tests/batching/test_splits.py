"""No recording is in both the training and the validation split."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import create_cloning_rows, make_corpus, make_turn, open_dialogue, open_flat, open_frames

import mlx_cot as cot
from mlx_cot.datasets.split import find_component_roots

ROWS = make_corpus(60, longest=9)
DUPLICATE_RECORDINGS = [
    source_row | {"prompt": source_row["prompt"] + "!", "id": source_row["id"] + " again"} for source_row in ROWS
]


def collect_row_ids(data):
    return {data.source_of(index)["id"] for index in range(len(data))}


def add_duplicate_suffix(names):
    return names | {name + " again" for name in names}


def test_duplicate_recordings_share_a_split():
    held_out = collect_row_ids(open_frames(ROWS).split(0.3)[1])
    fewer = [source_row | {"residual_codes": source_row["residual_codes"][:1]} for source_row in DUPLICATE_RECORDINGS]
    bare = [source_row | {"residual_codes": None} for source_row in DUPLICATE_RECORDINGS]
    mixed = cot.mix([open_frames(ROWS), open_frames(DUPLICATE_RECORDINGS)], speakers="offset")
    for data in (
        open_frames(ROWS + DUPLICATE_RECORDINGS),
        open_frames(ROWS + fewer, levels=2),
        open_flat(ROWS + bare),
        mixed,
    ):
        assert collect_row_ids(data.split(0.3)[1]) == add_duplicate_suffix(held_out)
        assert collect_row_ids(data.select(np.arange(120)[::-1]).split(0.3)[1]) == add_duplicate_suffix(held_out)


def test_short_clips_that_share_only_level_0_stay_apart():
    rows = [{"prompt": "a", "speech_tokens": [1], "residual_codes": [[code]]} for code in range(40)]
    assert 10 < len(open_frames(rows).split(0.5)[1]) < 30


def test_shared_turn_joins_conversations_and_a_shared_voice_does_not():
    voices = [make_turn(frames=4, start=start)["audio_codes"] for start in (1, 2)]
    rows = [
        {"id": f"{start}", "conversations": [make_turn("user", start=start + extra), make_turn(start=start)]}
        | {"ref_audio_codes": voice}
        for voice, extra in zip(voices, (100, 200), strict=True)
        for start in range(40)
    ]
    train, held_out = open_dialogue(rows).split(0.4)
    assert not collect_row_ids(train) & collect_row_ids(held_out)
    assert 8 < len(collect_row_ids(held_out)) < 25
    assert len(open_dialogue(rows[40:]).without_recordings_of(open_dialogue(rows[:10], levels=1))) == 30


def collect_codes(data):
    """(the turns' codes, the reference voices' codes), read from the built rows."""
    decoded_rows = [data.decode(row) for row in data]
    references = {row.voice.tobytes() for row in decoded_rows if row.voice is not None}
    return {turn.codes.tobytes() for row in decoded_rows for turn in row.turns}, references


@pytest.mark.parametrize("reference_count", [1, 3, 30, 60])
@pytest.mark.parametrize("is_mixture", [False, True])
def test_no_validation_recording_is_a_training_reference(reference_count, is_mixture):
    rows = create_cloning_rows(60, reference_count)
    data = cot.mix([open_dialogue(rows[:25]), open_dialogue(rows[25:])]) if is_mixture else open_dialogue(rows)
    for seed in range(4):
        training, validation = data.split(0.2, seed=seed)
        assert not collect_codes(validation)[0] & set.union(*collect_codes(training))
        assert len(data) - len(training) - len(validation) <= 3 * len(validation)
        assert collect_row_ids(data.without_recordings_of(validation)) == collect_row_ids(training)


def test_release_0_2_state_of_a_split_with_references_restarts_its_epoch():
    data = open_dialogue(create_cloning_rows(60, 60))
    training, validation = data.split(0.2)
    old_training = data.select([index for index in range(60) if str(index) not in collect_row_ids(validation)])
    old_batches = cot.iterate_batches(old_training, 4)
    next(old_batches)
    state, batches = old_batches.state_dict(), cot.iterate_batches(training, 4)
    assert batches.differences(state)
    del state["split"]
    with pytest.warns(UserWarning, match="reference voice"):
        batches.load_state_dict(state)
    assert len(list(batches)) == len(batches)


def test_speakers_who_share_a_recording_stay_together():
    rows = [source_row | {"speaker_id": index % 20} for index, source_row in enumerate(ROWS)]
    copies = [source_row | {"speaker_id": 20 + index} for index, source_row in enumerate(DUPLICATE_RECORDINGS[:20])]
    alone = open_frames(rows).split(0.4, by="speaker_id")[1].speakers.tolist()
    assert open_frames(rows + copies).split(0.4, by="speaker_id")[1].speakers.tolist() == alone + [
        id + 20 for id in alone
    ]


def test_renumbered_speaker_is_split_by_name():
    rows = [source_row | {"speaker": f"voice {index % 20}", "speaker_id": 0} for index, source_row in enumerate(ROWS)]
    grown = [
        *rows,
        *(source_row | {"speaker_id": 1 + index} for index, source_row in enumerate(make_corpus(9, seed=1))),
    ]
    mixed = cot.mix([open_frames(rows[index::20]) for index in range(20)])
    variants = (open_frames(rows), open_frames(grown), open_frames(rows).with_speakers({0: "other", 1: None}), mixed)
    held_out = [set(data.split(0.4, by="speaker_id")[1].speaker_names.values()) for data in variants]
    assert 3 < len(held_out[0]) < 14
    assert held_out == [held_out[0]] * 4


def test_without_recordings_of():
    data, validation = open_frames(ROWS), open_flat(DUPLICATE_RECORDINGS[:10] + make_corpus(3, seed=1), levels=1)
    assert collect_row_ids(data.without_recordings_of(validation)) == {source_row["id"] for source_row in ROWS[10:]}
    assert (
        len(cot.mix([data, open_frames(DUPLICATE_RECORDINGS)], speakers="shared").without_recordings_of(validation))
        == 100
    )
    nothing = data.without_recordings_of(data)
    assert (len(nothing), nothing.spec.speakers, len(data.without_recordings_of(nothing))) == (0, {}, 60)
    with pytest.raises(ValueError, match=r"fraction=0\.5 of 1 recording"):
        open_frames([ROWS[0], DUPLICATE_RECORDINGS[0]]).split(0.5)


@given(st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=2), min_size=1, max_size=12))
def test_groups_are_connected_components(rows):
    first = list(range(len(rows)))
    for _ in rows:
        first = [min(first[other] for other, links in enumerate(rows) if {*links} & {*row}) for row in rows]
    row_indices = np.arange(len(rows)).repeat(list(map(len, rows)))
    assert find_component_roots(len(rows), row_indices, np.concatenate(rows)).tolist() == first
