"""No gather reads out of bounds, and no training graph holds a zero-size array. MLX reports neither."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from graphs import enable_bounds_checks, find_zero_size_primitives
from rows import make_conversations, make_row, make_word, open_dialogue, open_flat, open_frames
from support import require_module

import mlx_cot as cot
from mlx_cot.nn.embeddings import ResizableEmbedding
from mlx_cot.training.model_setup import create_model
from mlx_cot.training.options import TrainOptions


@pytest.fixture(autouse=True)
def check_bounds(monkeypatch):
    enable_bounds_checks(monkeypatch)


def make_model(data):
    require_module("mlx_lm")
    return create_model(data, TrainOptions(model="tiny", backbone="mamba2"))


@pytest.mark.parametrize("index", [mx.array([3]), mx.array([-1]), mx.array([0], mx.uint32) - 1], ids=str)
def test_bounds_check_detects_an_invalid_index(index):
    with pytest.raises(IndexError):
        mx.zeros((9, 3))[..., index]
    with pytest.raises(IndexError):
        mx.take_along_axis(mx.zeros(3), index, axis=0)


def test_zero_size_check_detects_an_empty_array(monkeypatch):
    data = open_frames([make_row()])
    model = make_model(data)
    monkeypatch.setattr(type(model), "normalize_hidden", lambda _, hidden: hidden + hidden[:0].sum())
    assert "Slice" in find_zero_size_primitives(model, data.collate([0]))


@pytest.mark.parametrize("dtype", [mx.uint8, mx.uint32, mx.int32, mx.int64], ids=str)
def test_table_reads_original_and_added_rows_with_any_index_type(dtype):
    table = ResizableEmbedding(3, 4)
    table.add_rows(2)
    np.testing.assert_array_equal(table(mx.arange(5).astype(dtype)), mx.concatenate([table.weight, table.added]))


@pytest.mark.parametrize(
    "open_dataset",
    [
        pytest.param(lambda: open_frames([make_row(1, prompt="Hi", plan=[make_word()], speaker="ann")]), id="one word"),
        pytest.param(
            lambda: open_frames([make_row(), make_row(plan=[make_word(), make_word()])]), id="no plan in the batch"
        ),
        pytest.param(lambda: open_frames([make_row(levels=1)]), id="one aligned level"),
        pytest.param(lambda: open_frames([make_row(levels=1)], aligned=False), id="one delayed level"),
        pytest.param(lambda: open_flat([make_row(levels=1)]), id="one flat level"),
        pytest.param(lambda: open_dialogue(make_conversations(1), channels=1, tts_system_prompt=""), id="one channel"),
    ],
)
def test_minimal_batch_builds_no_zero_size_array(open_dataset):
    data = open_dataset()
    model, batch = make_model(data), data.collate([0])
    assert find_zero_size_primitives(model, batch) == []
    model.freeze()
    model.backbone.stack.unfreeze()
    assert find_zero_size_primitives(model, batch) == []


@pytest.mark.parametrize(
    ("fields", "overrides", "message"),
    [({"speech_tokens": [60_000] * 4}, {}, "codebooks"), ({}, {"pad_token_id": 10**6}, "pad_token_id")],
)
def test_model_rejects_a_dataset_that_exceeds_its_tables(fields, overrides, message):
    model = make_model(open_frames([make_row()]))
    with pytest.raises(ValueError, match=message):
        model.dataset([make_row() | fields], **overrides)


def test_release_rejects_a_tokenizer_that_exceeds_its_embedding(release, tmp_path):
    directory = shutil.copytree(release("moss-realtime")[1], tmp_path / "release")
    config = json.loads((directory / "config.json").read_text())
    config["language_config"]["vocab_size"] = 49_152
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"vocab_size=49152.*49154"):
        cot.load_model(directory)
