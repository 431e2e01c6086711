"""A dialogue model's default reference voice, and one voice across the chunks of a long text."""

import numpy as np
import pytest
from rows import create_cloning_rows, open_dialogue
from support import require_module

import mlx_cot as cot
from mlx_cot.evaluation.candidates import Candidate
from mlx_cot.generation.options import SamplingOptions
from mlx_cot.layouts.realtime import RealtimeProcessor
from mlx_cot.models.export import export_model
from mlx_cot.models.metadata import ModelMetadata
from mlx_cot.training.data import select_default_reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS = create_cloning_rows(5, 2, width=2)  # the recording of row 1 is the reference of three rows
DEFAULT_REFERENCE = ROWS[1]["conversations"][0]["audio_codes"]
LONG_TEXT = "Go on. " + "a" * 125 + ". " + "b" * 130 + "."
OPTIONS = {"steps": 1, "compile": False, "batches": {"batch_size": 1}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    require_module("mlx_lm")
    directory = tmp_path_factory.mktemp("dialogue") / "run"
    cot.Trainer(open_dialogue(ROWS, channels=2, tts_system_prompt=""), directory, model="tiny", **OPTIONS).run()
    return directory


@pytest.fixture
def prompt_references(monkeypatch):
    """The reference codes of each prompt that generation builds."""
    references, make_prompt = [], RealtimeProcessor.make_prompt

    def record_reference(self, conversations, ref_audio_codes=None, time_axis=None):
        references.append(None if ref_audio_codes is None else ref_audio_codes.tolist())
        return make_prompt(self, conversations, ref_audio_codes, time_axis)

    monkeypatch.setattr(RealtimeProcessor, "make_prompt", record_reference)
    return references


def test_default_is_most_frequent_reference_if_most_rows_have_one():
    for rows in (ROWS, ROWS[::-1]):
        assert select_default_reference(open_dialogue(rows, channels=2)).tolist() == DEFAULT_REFERENCE
    without_references = [{"conversations": row["conversations"]} for row in ROWS]
    assert select_default_reference(open_dialogue(ROWS[:1] + without_references, channels=2)) is None


def test_run_and_export_use_default_in_every_chunk(run, tmp_path, prompt_references):
    export_model(run, tmp_path / "export")
    for model in (run, tmp_path / "export"):
        generator = cot.Generator.load(model, compile=False)
        assert generator(LONG_TEXT, max_frames=2).row()["ref_audio_codes"] == DEFAULT_REFERENCE
        list(generator.stream(LONG_TEXT, max_frames=2))
    assert prompt_references == [DEFAULT_REFERENCE] * 8
    prompt_references.clear()
    generator([{"text": "Go", "voice": [[1, 2]]}, {"text": "Go", "voice": []}], max_frames=2)
    assert prompt_references == [[[1, 2]], None]


def test_evaluation_uses_default_and_keys_cache_by_it(run, tmp_path, prompt_references):
    model = cot.load_model(run)
    for _ in range(2):
        Candidate(model, "model", None, None).generate_speech([{"text": "Go"}], SamplingOptions(max_frames=1), tmp_path)
        model.training_metadata = ModelMetadata(default_reference=np.array([[1, 2]]))
    assert prompt_references == [DEFAULT_REFERENCE, [[1, 2]]]


def test_model_trained_without_references_gets_none(run, prompt_references):
    model = cot.load_model(run)
    model.training_metadata = ModelMetadata()
    cot.Generator(model, compile=False)(LONG_TEXT, max_frames=2)
    assert prompt_references == [None, None]


def test_first_chunk_is_reference_of_later_chunks(release, prompt_references):
    generator = cot.Generator.load(release("moss-realtime")[1], compile=False)
    _, speech, _ = generator(["Before.", LONG_TEXT, "After."], max_frames=2)
    first_chunk_codes = speech.codes[:2].tolist()
    assert prompt_references == [None, None, first_chunk_codes, None]
    prompt_references.clear()
    streamed_codes = np.concatenate([chunk.codes for chunk in generator.stream(LONG_TEXT, max_frames=2)])
    assert prompt_references == [None, streamed_codes[:2].tolist()]


def test_upstream_format_export_keeps_metadata(release, tmp_path):
    model, rows = cot.load_model(release("moss-realtime")[1]), create_cloning_rows(5, 2)
    cot.Trainer(model.dataset(rows), tmp_path / "run", model=model, lora_rank=2, **OPTIONS).run()
    export_model(tmp_path / "run", tmp_path / "export")
    exported = cot.load_model(tmp_path / "export")
    metadata = exported.training_metadata
    assert metadata.default_reference.tolist() == rows[0]["ref_audio_codes"]
    assert metadata.training_record.coverage == "partial"
    assert metadata.training_record.find_trained_rows(exported.dataset(create_cloning_rows(6, 2))).tolist() == [
        1
    ] * 5 + [0]
