"""Long-form segmentation, ASR and language identification, with a fake ASR model that maps tones to words."""

import json
import tracemalloc

import numpy as np
import pytest
from fake_speech import RATE, TEXTS, speech
from hypothesis import given
from hypothesis import strategies as st

import mlx_cot as cot
from mlx_cot.audio import audio_file
from mlx_cot.audio.listening import encode_wav
from mlx_cot.audio.pipeline import prepare
from mlx_cot.audio.reasoning import describe_delivery
from mlx_cot.audio.segmentation import MAX_WINDOW_SECONDS, EnergyVAD, segment_sentences
from mlx_cot.tokenization.words import find_words


def run_prepare(directory, spoken, transcript=None, **options):
    (directory / "talk.wav").write_bytes(encode_wav(speech(spoken), RATE))
    if transcript:
        (directory / "talk.txt").write_text(transcript)
    summary = prepare(directory, directory / "rows.jsonl", overwrite=True, **options)
    return summary, [json.loads(line) for line in (directory / "rows.jsonl").read_bytes().splitlines()]


def test_untranscribed_long_recording_is_segmented(tmp_path, fake_models):
    summary, rows = run_prepare(tmp_path, " ".join(TEXTS * 10))
    assert [row["prompt"] for row in rows] == TEXTS * 10
    assert (summary.transcribed, summary.sentences, summary.languages) == (30, 30, {"ru": 30})
    assert max(fake_models.seconds) < MAX_WINDOW_SECONDS[1] + 1
    second = rows[1]
    assert (second["id"], second["model_labelled"]) == ("talk#2", ["prompt"])
    assert (second["start"], second["end"]) == pytest.approx((1.48 - 0.15, 2.14 + 0.15), abs=0.021)
    assert [(word["word"], word["start_frame"], word["dur_frames"]) for word in second["plan"]["words"]] == [
        ("Он", 1, 4),
        ("там", 5, 4),
    ]
    assert len(cot.FrameDataset(tmp_path / "rows.jsonl", tokenizer="bytes")) == 30

    fake_models.seconds.clear()
    assert run_prepare(tmp_path, " ".join(TEXTS * 10))[1] == rows
    assert fake_models.seconds == []


def test_segmentation_preserves_transcript_and_skips_unspoken_text(tmp_path, fake_models):
    transcript = "«Он  там».\nЭту строку никто не читал. [смех] Вот твой сат!"
    summary, rows = run_prepare(tmp_path, " ".join(TEXTS), transcript, max_seconds=3)
    assert [(row["prompt"], row["plan"]["ok"]) for row in rows] == [("«Он там».", True), ("[смех] Вот твой сат!", True)]
    assert [row["start"] for row in rows] == pytest.approx([1.33, 2.45], abs=0.021)
    assert "model_labelled" not in rows[0]
    assert "no audio matches 'Эту строку никто не читал.'" in str(*summary.left_out)
    log_lines = []
    with pytest.raises(cot.DataError, match="no usable recording"):
        run_prepare(
            tmp_path, " ".join(TEXTS), "Quite another story was read here.", max_seconds=3, tell=log_lines.append
        )
    assert "too few transcript words match" in "".join(log_lines)


def test_memory_is_independent_of_file_duration(tmp_path, fake_models, fake_codec, monkeypatch):
    monkeypatch.setattr(audio_file, "MAX_IN_MEMORY_BYTES", 1 << 16)
    monkeypatch.setattr("mlx_cot.audio.segmentation.ASR_BATCH_SIZE", 1)
    run_prepare(tmp_path, " ".join(TEXTS), max_seconds=3)  # imports
    peaks = []
    for repeats in (12, 48):
        (tmp_path / "talk.wav").write_bytes(encode_wav(speech(" ".join(TEXTS * repeats)), RATE))
        tracemalloc.start()
        prepare(tmp_path, tmp_path / "rows.jsonl", overwrite=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2e6  # the additional samples alone are 9 MB


def test_short_recording_defaults_to_speaker_language(tmp_path, fake_models):
    (tmp_path / "more.wav").write_bytes(encode_wav(speech(" ".join(TEXTS)), RATE))
    summary, rows = run_prepare(tmp_path, "Он там.", "Он там.")
    assert [(row["prompt"], row["plan"]["ok"]) for row in rows] == [(" ".join(TEXTS), True), ("Он там.", True)]
    assert summary.languages == {"ru": 2}
    assert run_prepare(tmp_path, "Он там.", "Он там.", language="Finnish", keep_unconfirmed=True)[0].languages == {
        "fi": 2
    }


@given(st.lists(st.tuples(st.integers(1, 1500), st.integers(0, 150)), min_size=1, max_size=8))
def test_asr_windows_cover_speech_without_overlap(runs):
    loud = np.concatenate([np.repeat([True, False], counts) for counts in runs])
    loud[:20] = True
    recognized = np.zeros(len(loud), int)
    for start, end in EnergyVAD(np.where(loud, -20.0, -80.0)).iterate_windows():
        assert 0 < end - start < 30
        recognized[round(start * 50) : round(end * 50)] += 1
    assert (recognized[loud] == 1).all()
    assert recognized.max() == 1


def segment_text(text, gaps, max_seconds=30):
    """Each word lasts 0.3 s, and is followed by a pause whose length in blocks is in `gaps`."""
    levels = np.concatenate([np.repeat([-20.0, -80.0], [15, gap]) for gap in gaps])
    starts = np.cumsum([0, *(15 + gap for gap in gaps[:-1])]) / 50
    return list(segment_sentences(text, [(start, start + 0.3) for start in starts], EnergyVAD(levels), max_seconds))


@pytest.mark.parametrize(
    ("text", "gaps", "expected"),
    [
        ('Dr. Lee left. "Why?" — (sighs) No.', [8, 0, 8, 8, 0], ["Dr. Lee left.", '"Why?"', "— (sighs) No."]),
        ("One. Two. Three.", [0, 8, 0], ["One. Two.", "Three."]),
        ("no marks here at all", [0, 60, 0, 30, 0], ["no marks", "here at all"]),
        ("Bonjour ! ¿Qué? 你好。「再见」", [8, 8, 0, 8, 0, 0], ["Bonjour !", "¿Qué?", "你好。", "「再见」"]),
    ],
)
def test_sentence_boundary_requires_punctuation_and_pause(text, gaps, expected):
    assert [sentence.text for sentence in segment_text(text, gaps)] == expected


@given(st.lists(st.tuples(st.sampled_from(["so", "Yes.", "but,", '"No!"', "[hm] a"]), st.integers(0, 70)), min_size=1))
def test_segments_partition_words_and_cover_their_audio(words):
    text = " ".join(word for word, _ in words)
    segments = segment_text(text, [gap for _, gap in words], max_seconds=2)
    assert " ".join(segment.text for segment in segments) == text
    starts = iter(np.cumsum([0, *(15 + gap for _, gap in words)]) / 50)
    for segment in segments:
        word_spans = [next(starts) for _ in find_words(segment.text)]
        assert word_spans[0] - 0.16 <= segment.start <= word_spans[0] + 1e-6
        assert word_spans[-1] + 0.3 - 1e-6 <= segment.end <= min(word_spans[-1] + 0.46, segment.start + 2)


def test_reasoning_describes_plan():
    keys = ("word", "pitch_bin", "energy_bin", "start_frame", "dur_frames")
    words = [("No", 7, 3, 0, 3), ("not", 14, 7, 9, 3), ("that", 16, 3, 12, 3), ("one", 2, 2, 15, 3)]
    plan = [dict(zip(keys, word, strict=True)) for word in words]
    expected = 'Say it quickly, low in the voice. Lean on "not". Pause after "No". End on a lower pitch.'
    assert describe_delivery({"pace": "fast", "pitch": "low"}, plan, 12.5) == expected
    assert describe_delivery({}, plan[2:3], 12.5) == ""


def test_subtitles_are_segmented_at_speaker_changes(tmp_path, fake_models):
    def prepare_cues(*cues, **options):
        blocks = [f"00:0{index}.000 --> 00:0{index}.100\n{cue}" for index, cue in enumerate(cues)]
        (tmp_path / "talk.vtt").write_text("\n\n".join(["WEBVTT", *blocks]), encoding="utf-8")
        return run_prepare(tmp_path, " ".join(TEXTS), **options)[1]

    rows = prepare_cues("<v Ann>Где мой дом? [sigh]", "<v Bo>Он там. Вот", "<v Ann>твой сад!", language="ru")
    assert [(row["id"], row["speaker"], row["speaker_id"], row["prompt"]) for row in rows] == [
        ("talk/Ann#1", "Ann", 0, "Где мой дом? [sigh]"),
        ("talk/Ann#2", "Ann", 0, "твой сад!"),
        ("talk/Bo#1", "Bo", 1, "Он там."),
        ("talk/Bo#2", "Bo", 1, "Вот"),
    ]
    assert 2.9 <= rows[3]["end"] <= rows[1]["start"] <= 2.96  # the pause between the two words

    rows = prepare_cues("Ann: Где мой дом? [sigh] Он там.", "Bo: Вот твой сад!", language="ru")
    assert [row["speaker"] for row in rows] == ["Ann", "Ann", "Bo"]
    with pytest.raises(cot.DataError):
        prepare_cues("Ann: Где мой дом? Он там.", "Bo: Вот твой сад!", asr=None)
