"""Non-speech audio reaches neither the ASR model, nor language detection, nor the corpus."""

import json

import numpy as np
import pytest
from fake_speech import RATE, TEXTS, make_music, speech

from mlx_cot.audio.listening import encode_wav
from mlx_cot.audio.pipeline import prepare
from mlx_cot.audio.vad import VoiceActivity, detect_voice_activity, find_non_speech
from mlx_cot.audio.verification import AlignmentResults, verify_transcript

pytestmark = pytest.mark.usefixtures("fake_models")


def prepare_clips(directory, clips, **options):
    directory.mkdir(exist_ok=True)
    for name, samples in clips.items():
        (directory / f"{name}.wav").write_bytes(encode_wav(samples, RATE))
    summary = prepare(directory, directory / "rows.jsonl", speaker="ann", **options)
    return summary, [json.loads(line) for line in summary.rows_path.read_bytes().splitlines()]


@pytest.mark.parametrize("options", [{}, {"plan": False}, {"layout": "dialogue"}, {"keep_unconfirmed": True}])
def test_non_speech_files_change_neither_language_nor_rows_nor_bins(tmp_path, options):
    spoken = {f"speech{index}": speech(text) for index, text in enumerate(TEXTS)}
    music = {f"music{index}": make_music(5) for index in range(13)}
    expected_summary, expected_rows = prepare_clips(tmp_path / "clean", spoken, **options)
    summary, rows = prepare_clips(tmp_path / "mixed", music | spoken, **options)
    assert (rows, summary.languages) == (expected_rows, {"ru": 3})
    assert summary.bins_path.read_bytes() == expected_summary.bins_path.read_bytes()
    assert [error.kind for error in summary.left_out] == ["no speech"] * 13


def test_music_with_a_transcript_gets_no_row(tmp_path):
    (tmp_path / "music.txt").write_text("AB")
    summary, rows = prepare_clips(tmp_path, {"music": make_music(2), "talk": speech(" ".join(TEXTS))})
    assert ([row["id"] for row in rows], [error.kind for error in summary.left_out]) == (["talk"], ["no speech"])
    _, rows = prepare_clips(tmp_path, {}, vad=False, asr=None, keep_unconfirmed=True, overwrite=True)
    assert [row["id"] for row in rows] == ["music"]


@pytest.mark.parametrize("has_transcript", [False, True])
def test_music_in_a_long_file_is_skipped(tmp_path, has_transcript):
    if has_transcript:
        (tmp_path / "talk.txt").write_text(" ".join(TEXTS * 2))
    talk = np.pad(speech(" ".join(TEXTS)), RATE // 2)
    summary, rows = prepare_clips(tmp_path, {"talk": np.r_[make_music(12), talk, make_music(12), talk]})
    assert [row["prompt"] for row in rows] == TEXTS * 2
    assert [error.kind for error in summary.left_out] == ["no speech"] * 2
    assert [rows[0]["start"], rows[3]["start"]] == pytest.approx([12.35, 24.35 + len(talk) / RATE], abs=0.03)


def test_a_long_file_of_music_is_reported_once(tmp_path):
    summary, _ = prepare_clips(tmp_path, {"music": make_music(40), "talk": speech(" ".join(TEXTS))})
    assert [error.kind for error in summary.left_out] == ["no speech"]


def make_mask(frame_count, indices):
    return np.isin(np.arange(frame_count), indices)


@pytest.mark.parametrize(
    ("emission_frames", "audible_frames", "expected"),
    [
        pytest.param([], range(500), [(0, 500)], id="noise"),
        pytest.param(range(0, 500, 45), range(500), [(0, 500)], id="isolated emissions"),
        pytest.param(range(200, 300, 5), range(500), [(0, 180), (316, 500)], id="speech within music"),
        pytest.param(
            range(200, 300, 5), [*range(190), *range(200, 300), *range(305, 500)], [(0, 190), (305, 500)], id="pauses"
        ),
        pytest.param(range(200, 300, 5), range(200, 300), [], id="speech within silence"),
        pytest.param([110, 410], [*range(100, 120), *range(400, 420)], [], id="single letters"),
    ],
)
def test_non_speech_segments(emission_frames, audible_frames, expected):
    assert find_non_speech(make_mask(500, emission_frames), make_mask(500, audible_frames)) == expected


def test_voice_activity_of_a_clip():
    assert detect_voice_activity(make_mask(25, [10]), np.ones(25, bool)) == (True, 0)
    assert detect_voice_activity(make_mask(25, []), np.ones(25, bool)) == (False, 0.5)
    assert detect_voice_activity(make_mask(300, range(220, 300, 5)), np.ones(300, bool)) == (True, 4)


def test_a_clip_with_a_long_non_speech_segment_is_unconfirmed():
    assert verify_transcript(AlignmentResults("Hi.", activity=VoiceActivity(True, 2.0)), 12) == (None, False)
    result = verify_transcript(AlignmentResults("Hi.", activity=VoiceActivity(True, 12.0)), 12)
    assert (result.rejection_reason is not None, result.is_other_text) == (True, False)
