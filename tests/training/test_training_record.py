"""Rows that a model or its base was trained on are never validation rows."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import create_cloning_rows, make_corpus, open_dialogue, open_flat, open_frames
from support import require_module

import mlx_cot as cot
from mlx_cot.models.export import export_model
from mlx_cot.models.metadata import METADATA_FILE, ModelMetadata, TrainingRecord, read_metadata, write_metadata
from mlx_cot.training.data import partition_rows, resolve_validation_fraction

ROWS = [row | {"plan": None} for row in make_corpus(24, levels=2, longest=4)]
OPTIONS = {"batches": {"batch_size": 2}, "compile": False}


def open_rows(rows):
    return open_frames(rows, codec=cot.Codec("test", (1024, 1024), 10), cot_mode="none")


def get_ids(data):
    return {data.source_of(index)["id"] for index in range(len(data))}


def find_trained_indices(model):
    record = cot.load_model(model).training_metadata.training_record
    return np.flatnonzero(record.find_trained_rows(open_rows(ROWS))).tolist()


@pytest.fixture(scope="module")
def base_run(tmp_path_factory):
    """Trained on the first 8 rows."""
    require_module("mlx_lm")
    run = tmp_path_factory.mktemp("base") / "run"
    cot.Trainer(open_rows(ROWS[:8]), run, model="tiny", steps=1, **OPTIONS).run()
    return run


def test_a_recording_matches_whatever_its_text_or_level_count():
    rows = [{"prompt": "a", "speech_tokens": [code // 2], "residual_codes": [[code]]} for code in range(4)]
    one_level = [{"prompt": "b", "speech_tokens": row["speech_tokens"]} for row in rows]
    record = TrainingRecord().add_dataset(open_frames(rows[:1]))
    assert record.find_trained_rows(open_frames([row | {"prompt": "b"} for row in rows])).tolist() == [1, 0, 0, 0]
    assert record.find_trained_rows(open_flat(one_level)).tolist() == [1, 1, 0, 0]
    assert TrainingRecord().add_dataset(open_flat(one_level[:1])).find_trained_rows(open_frames(rows)).tolist() == [
        1,
        1,
        0,
        0,
    ]


def test_a_reference_voice_counts_as_trained_on():
    data = open_dialogue(create_cloning_rows(4, 4))
    assert TrainingRecord().add_dataset(data.select([1])).find_trained_rows(data).tolist() == [0, 1, 1, 0]


@settings(max_examples=30)
@given(st.sets(st.integers(0, 39), max_size=3), st.sampled_from([1, 20, 40]), st.booleans())
@pytest.mark.filterwarnings("ignore::mlx_cot.DataWarning")
def test_a_partition_is_unseen_and_stable_across_resumes(trained_indices, reference_count, is_explicit):
    data = open_dialogue(create_cloning_rows(40, reference_count))
    record = TrainingRecord().add_dataset(data.select(sorted(trained_indices)))
    arguments = (data.select(range(12)), 0.0) if is_explicit else (None, 0.4)
    training, validation = partition_rows(data, *arguments, record)
    record = record.add_dataset(training)
    assert not record.find_trained_rows(validation).any()
    assert list(map(get_ids, partition_rows(data, *arguments, record))) == [get_ids(training), get_ids(validation)]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_record_includes_the_base_and_survives_resume_and_export(base_run, tmp_path, lora_rank):
    run = tmp_path / "run"
    cot.Trainer(open_rows(ROWS[8:12]), run, model=base_run, lora_rank=lora_rank, steps=1, **OPTIONS).run()
    with pytest.warns(UserWarning, match="restarts"):
        cot.Trainer(open_rows(ROWS[12:16]), run, resume=True, allow_changes=True, steps=2, **OPTIONS).run()
    export_model(run, tmp_path / "export")
    assert find_trained_indices(run / "checkpoint-000001") == list(range(12))
    assert find_trained_indices(run) == find_trained_indices(tmp_path / "export") == list(range(16))
    assert read_metadata(tmp_path / "export").training_record.coverage == "complete"


def test_fine_tuning_does_not_validate_on_the_rows_of_the_base(base_run, tmp_path):
    data, model = open_rows(ROWS), cot.load_model(base_run)
    with pytest.warns(cot.DataWarning, match="skipping"):
        trainer = cot.Trainer(data, tmp_path, model=model, validation_fraction=0.5, **OPTIONS)
    assert get_ids(trainer.validation) == get_ids(data.split(0.5)[1]) - {row["id"] for row in ROWS[:8]}
    assert len(trainer.data) + len(trainer.validation) == len(data)
    assert len(model.training_metadata.training_record.fingerprints) == 8  # no step was taken
    with pytest.raises(cot.DataError) as error:
        cot.Trainer(data, tmp_path, model=base_run, validation=open_rows(ROWS[:3]), **OPTIONS)
    assert error.value.kind == "trained on"


def test_a_larger_fraction_on_resume_adds_no_trained_row(tmp_path):
    data = open_rows(ROWS)
    first = cot.Trainer(data, tmp_path, model="tiny", validation_fraction=0.2, steps=1, **OPTIONS)
    first.run()
    with pytest.warns(cot.DataWarning, match="skipping"):
        resumed = cot.Trainer(data, tmp_path, validation_fraction=0.6, resume=True, allow_changes=True, **OPTIONS)
    assert get_ids(resumed.validation) == get_ids(first.validation)


def test_the_default_fraction_is_zero_for_a_corpus_that_was_trained_on():
    data = open_frames(make_corpus(300, longest=4))
    assert resolve_validation_fraction(data, TrainingRecord()) == 0.02
    with pytest.warns(cot.DataWarning, match="no validation"):
        assert resolve_validation_fraction(data, TrainingRecord().add_dataset(data)) == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"format": 2},
        {"trained_recordings": "AAAA"},
        {"default_reference": [[1], [1, 2]]},
        {"default_reference": [[-1]]},
    ],
)
def test_invalid_metadata_is_an_error_that_names_the_file(tmp_path, fields):
    write_metadata(tmp_path, ModelMetadata())
    path = tmp_path / METADATA_FILE
    path.write_text(json.dumps(json.loads(path.read_bytes()) | fields))
    with pytest.raises(ValueError, match=METADATA_FILE):
        read_metadata(tmp_path)
