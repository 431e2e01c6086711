"""Speaker names and ids map one to one."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import make_row, open_frames, write_jsonl

import mlx_cot as cot


def make_speaker_rows(*claims, **options):
    return open_frames([make_row(speaker=name, speaker_id=id) for name, id in claims], **options)


def list_speaker_ids(data):
    return data.collate(range(len(data)))["speaker_ids"].tolist()


def test_two_prepared_corpora_work_together(tmp_path):
    files = [
        write_jsonl(tmp_path / f"{name}.jsonl", [make_row(speaker=name, speaker_id=0)] * 2) for name in ("alice", "bob")
    ]
    parts = [open_frames(file) for file in files]
    for data in (
        open_frames(files),
        open_frames(files),
        *(cot.mix(parts, speakers=options) for options in (None, "shared", "offset")),
    ):
        assert list_speaker_ids(data) == [0, 0, 1, 1]
        assert data.speaker_names == data.spec.speakers == {0: "alice", 1: "bob"}
        assert data.columns["speaker"].tolist() == ["alice", "alice", "bob", "bob"]


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ([("a", 7), ("b", 3), (None, 9), (None, None)], [7, 3, 9, -1]),
        ([("a", 7), ("a", 2), (None, 2)], [7, 7, 7]),
        ([("a", None), (None, 0), ("b", 1)], [2, 0, 1]),
        ([("José", 0), (unicodedata.normalize("NFD", "José "), 1)], [0, 0]),
        ([(19, None), ("19", None), (19.0, None), ("", None)], [0, 0, 0, -1]),
    ],
)
def test_numbering(claims, expected):
    assert list_speaker_ids(make_speaker_rows(*claims)) == expected


def test_default_speaker_id_is_reserved():
    assert list_speaker_ids(make_speaker_rows(("a", None), (None, None), default_speaker_id=0)) == [1, 0]


def test_ambiguous_speaker_raises():
    with pytest.raises(
        cot.DataError,
        match="'a' and 'b'",
        check=lambda error: (error.line, error.field, error.value) == (3, "speaker_id", 0),
    ):
        make_speaker_rows(("a", 0), ("b", 0), (None, 0), on_error="skip")
    parts = [make_speaker_rows(("a", 0)), make_speaker_rows(("b", 0)), make_speaker_rows((None, 0))]
    with pytest.raises(ValueError, match="speakers='offset'"):
        cot.mix(parts)
    with pytest.raises(cot.DataError, match="'a' and 'b'", check=lambda error: error.kind == "ambiguous speaker"):
        cot.mix(parts, speakers="shared")
    assert list_speaker_ids(cot.mix(parts, speakers="offset")) == [0, 1, 2]
    with pytest.raises(cot.DataError, check=lambda error: (error.line, error.field) == (1, "speaker")):
        make_speaker_rows((["a"], 0))


named = st.lists(st.tuples(st.sampled_from("abcd"), st.none() | st.integers(0, 4)), min_size=1, max_size=5)


@given(named, named, st.sampled_from([None, "shared", "offset"]))
def test_ids_and_names_agree_one_to_one(first, second, options):
    names = [name for name, _ in first + second]
    for data in (
        make_speaker_rows(*first, *second),
        cot.mix([make_speaker_rows(*first), make_speaker_rows(*second)], speakers=options),
    ):
        assert [data.speaker_names[id] for id in list_speaker_ids(data)] == names
        assert len(data.speakers) == len(set(names))


@given(named, st.dictionaries(st.integers(0, 5), st.none() | st.sampled_from("abx")), st.booleans())
def test_with_speakers(claims, known, mixed):
    data = make_speaker_rows(*claims, (None, 5))
    data = cot.mix([data]) if mixed else data
    before, known_id = list_speaker_ids(data), {name: id for id, name in known.items() if name}
    moved = data.with_speakers(known)
    after = list_speaker_ids(moved)
    assert after[-1] == 5
    for (name, _), old, new in zip(claims, before, after, strict=False):
        assert moved.speaker_names[new] == name
        if name in known_id:
            assert new == known_id[name]
        else:
            assert new not in {*known, 5}
            assert new == old or old in known
    assert (list_speaker_ids(moved.with_speakers(known)), list_speaker_ids(data)) == (after, before)


def test_with_speakers_avoids_pretrained_unnamed_ids():
    data = make_speaker_rows(("a", 0), (None, 3)).with_speakers(dict.fromkeys(range(32768)))
    assert data.spec.speakers == {3: None, 32768: "a"}
    assert list_speaker_ids(cot.mix([data])) == [32768, 3]


def test_splits_of_one_corpus_share_speaker_ids():
    data, other = make_speaker_rows(("a", 0), ("b", 1)), make_speaker_rows(("c", 0), ("d", 1))
    assert [list_speaker_ids(cot.mix([data.select([index]), other.select([1])]))[1] for index in (0, 1)] == [3, 3]
    assert [list_speaker_ids(data.select([index]).with_speakers({0: "x", 1: "y"})) for index in (0, 1)] == [[2], [3]]
