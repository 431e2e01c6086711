"""A Hugging Face Dataset or an Arrow table is parsed once, and cached by its contents."""

import os
import time

import pytest
from rows import collate_all, make_conversations, make_corpus, open_dialogue, open_frames
from support import require_module

import mlx_cot as cot
from mlx_cot.corpus import parser
from mlx_cot.storage import cache

ROWS = make_corpus(12)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_COT_CACHE", str(tmp_path / "cache"))
    return require_module("datasets")


@pytest.mark.parametrize("format_type", [None, "numpy", "arrow"])
def test_second_open_uses_cache(datasets, tmp_path, monkeypatch, format_type):
    expected = collate_all(open_frames(ROWS))
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert collate_all(open_frames(datasets.load_from_disk(tmp_path / "saved").with_format(format_type))) == expected
    monkeypatch.setattr(parser, "RowParser", None)
    assert collate_all(open_frames(datasets.load_from_disk(tmp_path / "saved").with_format(format_type))) == expected


def test_every_dataset_change_invalidates_cache(datasets):
    dataset = datasets.Dataset.from_list(ROWS)
    variants = [
        dataset,
        dataset.shuffle(seed=1),
        dataset.shuffle(seed=2),
        datasets.Dataset.from_list(ROWS[::-1]).shuffle(seed=2),
        dataset.shuffle(seed=1).select([0]),
        dataset.select(range(2, 9)),
        dataset.select(range(3, 10)),
        dataset.filter(lambda row: len(row["speech_tokens"]) > 20),
        dataset.remove_columns("reasoning"),
        dataset.with_format(None, columns=["prompt", "speech_tokens"]),
        dataset.with_transform(lambda rows: rows | {"prompt": [text.upper() for text in rows["prompt"]]}),
        datasets.concatenate_datasets([dataset, dataset.select([1])]),
        *(dataset.map(lambda _, text=text: {"prompt": text}, new_fingerprint="same") for text in ("one", "two")),
    ]
    for data in variants * 2:
        assert collate_all(open_frames(data)) == collate_all(open_frames(list(data)))


def test_shuffled_dataset_hits_cache_without_gathering_rows(datasets, monkeypatch):
    expected = collate_all(open_frames(datasets.Dataset.from_list(ROWS).shuffle(seed=1)))
    monkeypatch.setattr(datasets.Dataset, "iter", None)
    assert collate_all(open_frames(datasets.Dataset.from_list(ROWS).shuffle(seed=1))) == expected


def test_errors_name_the_row_and_the_other_columns(datasets):
    with pytest.raises(
        cot.DataError,
        match="rename 'text'",
        check=lambda error: (error.kind, error.line, error.field) == ("missing field", 1, "prompt"),
    ):
        open_frames(datasets.Dataset.from_list([{"text": "a"}]))
    with pytest.raises(cot.DataError, check=lambda error: error.kind == "empty corpus"):
        open_frames(datasets.Dataset.from_list(ROWS).select([]))


def test_json_features_are_converted_and_audio_is_not_decoded(datasets):
    rows = [{"conversations": row["conversations"]} for row in make_conversations(4)]
    features = datasets.Features({"conversations": datasets.List(datasets.Json())})
    data = datasets.Dataset.from_list(rows, features).add_column("audio", ["absent.wav"] * 4)
    assert collate_all(open_dialogue(data.cast_column("audio", datasets.Image()))) == collate_all(open_dialogue(rows))


def test_least_recently_used_tables_are_evicted(datasets, monkeypatch):
    def get_cached_row_counts():
        return sorted(int(cached.source.split()[2]) for cached in cache.list_cached_sources())

    def age_entries(seconds):
        for cached in cache.list_cached_sources():
            os.utime(cached.directory, (time.time(), cached.directory.stat().st_mtime - seconds))

    monkeypatch.setattr(cache, "_MAX_CACHED_TABLES", 2)
    for size in (1, 2, 3, 1, 4):
        open_frames(datasets.Dataset.from_list(ROWS[:size]))
        age_entries(10)
    assert get_cached_row_counts() == [1, 3, 4]
    age_entries(cache._TABLE_SECONDS)
    open_frames(datasets.Dataset.from_list(ROWS[:5]))
    assert get_cached_row_counts() == [5]
