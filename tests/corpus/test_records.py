"""`get_row`, `save` and `columns`, for each kind of source."""

import gzip
import json
import math
import os
import pickle
import resource
import threading
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_cot as cot
from mlx_cot.corpus.rows import dialogue_row

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

with open(cot.SAMPLE) as sample_file:
    SAMPLE_ROWS = [json.loads(line) for line in sample_file]
ROWS = [
    {key: value for key, value in row.items() if key != "speaker_id"}
    | {"id": f"r{index}", "speaker": "abc"[index % 3], "book": f"böok {index // 8}", "quality": index / 4}
    for index, row in enumerate(SAMPLE_ROWS)
]
SUFFIXES = [".jsonl", ".jsonl.gz", ".parquet"]


def write_file(path, rows):
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), path, row_group_size=5)
    else:
        content = "\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
        path.write_bytes(gzip.compress(content.encode()) if path.suffix == ".gz" else content.encode())
    return path


def open_dataset(source, **options):
    return cot.FrameDataset(source, tokenizer="bytes", **options)


def remove_nulls(value):
    if isinstance(value, dict):
        return {key: remove_nulls(item) for key, item in value.items() if item is not None}
    return list(map(remove_nulls, value)) if isinstance(value, list) else value


def list_batches(data):
    return [{key: array.tolist() for key, array in batch.items()} for batch in cot.iterate_batches(data, 4)]


@pytest.fixture(params=[*SUFFIXES, "shards", "generator", "table"])
def data(request, tmp_path):
    if request.param == "shards":
        parts = zip(SUFFIXES, (ROWS[:9], ROWS[9:20], ROWS[20:]), strict=True)
        return open_dataset([write_file(tmp_path / f"{len(rows)}{suffix}", rows) for suffix, rows in parts])
    if request.param == "generator":
        return open_dataset(iter(ROWS))
    if request.param == "table":
        return open_dataset(pyarrow.Table.from_struct_array(pyarrow.array(ROWS)))
    return open_dataset(write_file(tmp_path / f"rows{request.param}", ROWS))


def test_get_row_returns_the_row_as_read(data):
    subset = pickle.loads(pickle.dumps(data.select([31, 0, 12, 12])))
    assert [remove_nulls(subset.get_row(index)) for index in range(4)] == remove_nulls(
        [ROWS[i] for i in (31, 0, 12, 12)]
    )
    assert subset.get_row(-1)["id"] == "r12"
    with pytest.raises(IndexError):
        subset.get_row(4)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_saved_subset_reopens_with_the_same_batches(data, suffix, tmp_path):
    subset = data.select(range(31, 1, -1)).filter(lambda columns: columns["speaker"] != "a").split(0.3)[0]
    subset.save(path := tmp_path / f"saved{suffix}")
    reopened = subset.spec.open(path)
    assert list_batches(reopened) == list_batches(subset)
    assert reopened.speaker_names == subset.speaker_names == {1: "b", 2: "c"}
    assert reopened.columns["book"].tolist() == subset.columns["book"].tolist()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_saved_mixture_keeps_speakers_and_plans(suffix, tmp_path):
    unnamed = [{key: value for key, value in row.items() if key != "speaker"} | {"speaker_id": 0} for row in ROWS]
    renamed = [{"words" if key == "plan" else key: value for key, value in row.items()} for row in unnamed[16:]]
    mixture = cot.mix([open_dataset(unnamed[:16]), open_dataset(renamed, plan_field="words")], speakers="offset")
    mixture.save(path := tmp_path / f"mixed{suffix}")
    assert list_batches(mixture.spec.open(path)) == list_batches(mixture.disable_augmentation())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_dialogue_rows_and_arrays_are_saved(suffix, tmp_path):
    codes = np.arange(48).reshape(3, 16)
    turns = [
        [
            {"role": "user", "text": "a", "audio_codes": codes},
            {"role": "assistant", "text": "b", "audio_codes": codes + i},
        ]
        for i in range(3)
    ]
    rows = [{"conversations": pair, "ref_audio_codes": codes + 9} for pair in turns]
    data = cot.DialogueDataset([*rows, dialogue_row([("assistant", "c", codes)])], tokenizer="bytes")
    data.save(path := tmp_path / f"saved{suffix}")
    assert list_batches(data.spec.open(path)) == list_batches(data)
    assert data.columns["prompt"].tolist() == ["a\nb"] * 3 + ["c"]
    assert data.columns["frames"].tolist() == [6, 6, 6, 3]


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=4),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(st.sampled_from("ab"), children, max_size=2),
    max_leaves=4,
)


@settings(max_examples=60)
@given(values=st.lists(JSON_VALUES, min_size=1, max_size=3))
def test_any_user_field_is_saved(values, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fields")
    rows = [{"prompt": "a", "speech_tokens": [index], "note": value} for index, value in enumerate(values)]
    data = open_dataset(write_file(directory / "rows.jsonl", rows))
    data.save(directory / "saved.jsonl")
    assert [json.loads(line) for line in (directory / "saved.jsonl").read_bytes().splitlines()] == rows
    data.save(directory / "saved.parquet")
    for value, saved in zip(values, parquet.read_table(directory / "saved.parquet")["note"].to_pylist(), strict=True):
        is_text = isinstance(saved, str) and not isinstance(value, str)
        assert remove_nulls(json.loads(saved) if is_text else saved) == remove_nulls(value)


def test_save_loses_no_file(tmp_path):
    source = write_file(tmp_path / "rows.jsonl", ROWS)
    data = open_dataset(source)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        data.select([0]).save(source)
    with pytest.raises(ValueError, match=r"must end in \.jsonl"):
        data.save(tmp_path / "rows.csv")
    with pytest.raises(ValueError, match="no rows"):
        data.select([]).save(tmp_path / "empty.jsonl")
    data.select([3, 4]).save(source, overwrite=True)
    assert open_dataset(source).columns["id"].tolist() == ["r3", "r4"]
    with pytest.raises(cot.DataError, match="changed after the dataset was opened"):
        data.save(tmp_path / "stale.jsonl")
    assert os.listdir(tmp_path) == ["rows.jsonl"]


def test_save_names_what_it_cannot_store(tmp_path):
    mixture = cot.mix([open_dataset(ROWS[:9], cot_mode="none"), open_dataset(ROWS[9:])], [1, 2])
    with pytest.warns(cot.DataWarning, match="the sampling weights or the mixture's weights or .* cot_mode"):
        mixture.balance_speakers().save(tmp_path / "mixed.jsonl")


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_save_memory_is_bounded(suffix, tmp_path):
    peaks = []
    for count in (600, 2400):
        rows = [{"prompt": "a", "speech_tokens": [1000 + index % 500] * 200} for index in range(count)]
        data = open_dataset(write_file(tmp_path / f"{count}.jsonl", rows))
        data.get_row(0)
        tracemalloc.start()
        data.save(tmp_path / f"saved{count}{suffix}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_rows_from_an_iterable_are_snapshots():
    def iterate_rows():
        row = {"prompt": "a", "lock": threading.Lock()}
        for index in range(3):
            row["speech_tokens"] = np.array([index])
            yield row

    data = open_dataset(iterate_rows())
    assert [data.get_row(index)["speech_tokens"].tolist() for index in range(3)] == [[0], [1], [2]]
    assert "lock" in data.get_row(0)["lock"]


def test_columns_of_every_source(data):
    columns = data.select([9, 2]).columns
    assert columns["id"].tolist() == ["r9", "r2"]
    assert columns["book"].tolist() == ["böok 1", "böok 0"]
    assert columns["quality"].tolist() == [2.25, 0.5]
    for name in ("prompt", "pace", "emotion_label"):
        assert columns[name].tolist() == [ROWS[9].get(name, ""), ROWS[2].get(name, "")]
    with pytest.raises(KeyError, match=r"no row has a field 'boook': choose from .* book"):
        columns["boook"]


@pytest.mark.filterwarnings("ignore::mlx_cot.DataWarning")
def test_columns_describe_the_row_in_every_mode():
    expected = open_dataset(ROWS, codec="mimi").columns
    assert expected["plan_words"].all()
    assert expected["duration"].tolist() == [len(row["speech_tokens"]) / 12.5 for row in ROWS]
    for data in (
        open_dataset(ROWS, codec="mimi", cot_mode="none", max_seq_len=110, overlong="truncate"),
        cot.FlatDataset(ROWS, codec="mimi", tokenizer="bytes"),
    ):
        kept = [int(id[1:]) for id in data.columns["id"]]
        for name in expected.keys() - {"length"}:
            np.testing.assert_array_equal(data.columns[name], expected[name][kept], name)


def test_missing_values_and_other_representations():
    plan = {"confidence": 0.5, "words": [{"pitch_bin": 1, "dur_bin": 1, "energy_bin": 1, "dur_frames": 1}]}
    base = {"prompt": "a", "speech_tokens": [1]}
    rows = [
        base | {"plan": plan, "id": 7, "note": "x", "count": 2, "good": True, "mixed": 1},
        base | {"plan": json.dumps(plan), "meta": '{"note": "y", "pace": "slow"}', "mixed": "1"},
        base | {"prompt": "2"},
    ]
    columns = open_dataset(rows, cot_mode="none", text_language="und").columns
    np.testing.assert_array_equal(columns["plan_confidence"], [0.5, 0.5, math.nan])
    np.testing.assert_array_equal(columns["count"], [2, math.nan, math.nan])
    assert [columns[name].tolist() for name in ("id", "note", "pace", "good", "mixed", "prompt")] == [
        ["7", "", ""],
        ["x", "y", ""],
        ["", "slow", ""],
        [True, False, False],
        [1, "1", None],
        ["a", "a", "2"],
    ]
    with pytest.raises(KeyError, match="needs a frame rate"):
        columns["duration"]


def test_open_datasets_hold_no_file_descriptors(tmp_path):
    path = write_file(tmp_path / "rows.jsonl", ROWS)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, limits[1]))
    try:
        datasets = [open_dataset(path if index % 2 else ROWS[:1]) for index in range(60)]
        assert {data.get_row(0)["id"] for data in datasets} == {"r0"}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_warning_under_exec_without_a_module_name():
    code = "import mlx_cot as cot; cot.FrameDataset(cot.SAMPLE, tokenizer='bytes', max_seq_len=300)"
    with warnings.catch_warnings(record=True, action="always") as caught:
        exec(code, {})
    assert [(warning.category, warning.filename) for warning in caught] == [(cot.DataWarning, "<string>")]
