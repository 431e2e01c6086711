"""Documents and audio output, with `starter` and a fake decoder whose level depends on the codes."""

import html
import io
import json
import re
import sys
import wave
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from support import require_module

import mlx_cot as cot
from mlx_cot.audio.output import AUDIO_FORMATS
from mlx_cot.cli import generate as command
from mlx_cot.codecs import PRESETS, SoundCodec
from mlx_cot.generation.passages import split_passages
from mlx_cot.tokenization.documents import split_paragraphs

RATE, FRAME_SAMPLES = 24_000, 1920
DOCUMENT = """Part 2

Prof. Lee paid $5 at 9 a.m. on the
first day. Then he [pause 2s] left & <b>ran</b>.

* * *

It was a long way to the old house by the sea, and nobody in the town could tell him when the last boat would go.
"""


def decode_tone(codes):
    return np.sin(np.arange(FRAME_SAMPLES * len(codes), dtype=np.float32) / 20) * (0.02 + codes[0, 0] % 7 / 10)


@pytest.fixture(autouse=True)
def fake_decoder(monkeypatch, tmp_path):
    for module in ("phonemizer", "av", "mlx_audio"):
        require_module(module)
    monkeypatch.setattr(PRESETS["mimi"], "decode", decode_tone)
    monkeypatch.setattr(type(PRESETS["mimi"]), "create_stream_decoder", SoundCodec.create_stream_decoder)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chapter.txt").write_text(DOCUMENT)


@pytest.fixture(scope="module")
def generator():
    require_module("phonemizer")
    return cot.Generator.load("starter")


def read_wav(content):
    with wave.open(io.BytesIO(content)) as file:
        return np.frombuffer(file.readframes(10**8), np.int16) / 32767


def list_passages(content, is_markdown=False):
    return [tuple(passage) for passage in split_passages(split_paragraphs(content, is_markdown), "file", "en", 1)[0]]


def test_plain_text_is_split_into_sentences_with_lines_and_pauses():
    assert list_passages(DOCUMENT)[:4] == [
        ("Part 2", 1, 0),
        ("Prof. Lee paid $5 at 9 a.m. on the first day.", 3, 0.9),
        ("Then he", 4, 0.35),
        ("left & <b>ran</b>.", 4, 2),
    ]
    assert list_passages(DOCUMENT)[4][1:] == (8, 1.8)


def test_markdown_is_read_without_its_markup():
    content = "---\ntitle: x\n---\n# A *title*\n\nSee [the `map`](http://a.b) ![x](y.png)\nnow &amp; then.\n\n"
    content += "```\ncode\n```\n<!-- note -->\n\n- one\n- two\n\n---\n\n| a | b |\n| - | - |\n| c | d |\n"
    texts, lines, pauses = zip(*list_passages(content, is_markdown=True), strict=True)
    assert texts == ("A title", "See the map now & then.", "one", "two", "a, b", "c, d")
    assert (lines, pauses[4]) == ((4, 6, 14, 15, 19, 21), 1.8)


def test_document_has_pauses_steady_levels_and_matching_subtitles(generator, tmp_path):
    narration = cot.read_document(generator, "chapter.txt", "a.wav", subtitles="a.vtt", rows="a.jsonl")
    samples = read_wav((tmp_path / "a.wav").read_bytes())
    assert (narration.seconds, narration.sentence_count) == (len(samples) / RATE, 5)
    cues = re.findall(r"00:00:([\d.]+) --> 00:00:([\d.]+)\n(.*)", (tmp_path / "a.vtt").read_text())
    written_words = DOCUMENT.replace("[pause 2s]", "").replace("*", "").split()
    assert " ".join(text for *_, text in cues) == html.escape(" ".join(written_words))
    times = np.array([cue[:2] for cue in cues], float)
    np.testing.assert_allclose(times[1:, 0] - times[:-1, 1], [0.9, 0.35, 2, 1.8, 0], atol=0.002)
    for start, end in (times * RATE).astype(int):
        assert 20 * np.log10(samples[start:end].std()) == pytest.approx(-23, abs=0.2)
    assert not samples[round(times[2, 1] * RATE) + 24 : round(times[3, 0] * RATE) - 24].any()

    rows = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    assert rows[1]["prompt"] == "Professor Lee paid five dollars at nine A M on the first day."
    assert {(row["pace"], row["pitch"], row["speaker"]) for row in rows} == {("normal", "mid", "ljspeech")}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "a.vtt", "a.wav", "chapter.txt"]


def test_interrupted_document_resumes_to_the_same_file(generator, tmp_path, monkeypatch):
    decoded_lengths = []

    def decode_until_interrupt(codes):
        decoded_lengths.append(len(codes))
        if len(decoded_lengths) == 5:  # the first call only loads the decoder
            raise KeyboardInterrupt
        return decode_tone(codes)

    cot.read_document(generator, "chapter.txt", "expected.flac")
    monkeypatch.setattr(PRESETS["mimi"], "decode", decode_until_interrupt)
    with pytest.raises(KeyboardInterrupt):
        cot.read_document(generator, "chapter.txt", "a.flac", subtitles="a.srt")
    assert sorted(path.name for path in tmp_path.glob("a.*")) == ["a.flac.work"]
    cot.read_document(generator, "chapter.txt", "a.flac", subtitles="a.srt", batch_size=2)
    assert len(decoded_lengths) == 5 + 1 + 2
    assert (tmp_path / "a.flac").read_bytes() == (tmp_path / "expected.flac").read_bytes()
    assert (tmp_path / "a.srt").read_text().startswith("1\n00:00:00,000 --> 00:00:0")


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("Fine.\n\nStill\nfine. Not ☃.", (), "bad.txt, line 4: the model was not trained on '☃'"),
        ("* * *", (), "has no word to speak"),
        ("Fine.", ("--change", "fine: higher"), "cannot be used with a document"),
        ("Fine.", ("--subtitles", "a.txt"), "suffix must be .srt or .vtt"),
        ("Fine.", ("--out", "bad.txt", "--overwrite"), "is an input file"),
    ],
)
def test_invalid_document_fails_before_any_output(tmp_path, capsys, content, flags, message):
    (tmp_path / "bad.txt").write_text(content)
    assert command.main(["starter", "--document", "bad.txt", "--wav", "a.mp3", *flags]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("a.*"))


@pytest.mark.parametrize("suffix", AUDIO_FORMATS)
def test_audio_is_encoded_by_suffix(generator, suffix):
    speech = generator("Good morning.")
    speech.save(f"a{suffix.upper()}")
    with require_module("av").open(f"a{suffix.upper()}") as container:
        frames = list(container.decode(audio=0))
        assert container.streams.audio[0].codec.canonical_name in AUDIO_FORMATS[suffix].encoder
    seconds = sum(frame.samples / frame.sample_rate for frame in frames)
    assert seconds == pytest.approx(len(speech.samples) / RATE, abs=0.1)


@pytest.mark.parametrize("flag", ["--texts", "--document"])
def test_standard_input_is_spoken_to_standard_output(tmp_path, monkeypatch, capsysbinary, flag):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"One.\r\n\r\nTwo.")))
    assert command.main(["starter", flag, "-", "--wav", "-", "--out", "rows"]) == 0
    frame_count = sum(len(json.loads(line)["speech_tokens"]) for line in (tmp_path / "rows").read_text().splitlines())
    pause_samples = 0.9 * RATE * (flag == "--document")
    assert len(read_wav(capsysbinary.readouterr().out)) == frame_count * FRAME_SAMPLES + pause_samples
    assert not (tmp_path / "-").exists()


def test_play_sends_all_samples_to_the_output_device(generator, monkeypatch):
    sounddevice = SimpleNamespace(OutputStream=MagicMock(), PortAudioError=LookupError)
    monkeypatch.setitem(sys.modules, "sounddevice", sounddevice)
    assert command.main(["starter", "--text", "Good morning to all of you.", "--play"]) == 0
    calls = sounddevice.OutputStream.return_value.__enter__.return_value.write.call_args_list
    played = np.concatenate([call.args[0] for call in calls])
    np.testing.assert_array_equal(played, generator("Good morning to all of you.").samples)


def test_pause_marks_insert_silence_in_a_stream_and_in_the_whole(generator):
    text = "[pause 250ms] One, [PAUSE] two. [pause 1]"
    speech = generator(text, change={"two": "higher"})
    assert (speech.prompt, speech.word_numbers) == ("One, two.", [1, 2])
    assert len(speech.samples) == FRAME_SAMPLES * len(speech.codes) + 1.75 * RATE
    chunks = list(generator.stream(text, change={"two": "higher"}))
    reversed_samples = [chunk.samples for chunk in reversed(chunks)]  # any order of reading gives the same audio
    np.testing.assert_array_equal(np.concatenate(reversed_samples[::-1]), speech.samples)


def test_speed_and_change_alter_only_what_they_name(generator):
    text = "We waited for 23 minutes by the old bridge."
    normal, fast = (generator(text, speed=speed) for speed in (1, 1.5))
    assert len(fast.codes) == pytest.approx(len(normal.codes) / 1.5, abs=2)
    assert [word[::2] for word in fast.plan] == [word[::2] for word in normal.plan]
    edited = generator(text, speed=1.5, change={"23": "much longer"})
    assert [index for index, pair in enumerate(zip(fast.plan, edited.plan, strict=True)) if len(set(pair)) > 1] == [
        3,
        4,
    ]


def test_plan_may_have_one_entry_per_written_or_per_spoken_word(generator):
    word = {"pitch_bin": 3, "dur_bin": 4, "energy_bin": 1, "dur_frames": 9}
    assert generator("Take 23", plan=[word] * 2).durations == [9, 5, 4]
    assert generator("Take 23", plan=[word] * 3).durations == [9, 9, 9]


def test_unknown_phoneme_is_an_error_that_a_lexicon_resolves(generator):
    with pytest.raises(ValueError, match="phonemes 'ɬ' of 'Llanelli'"):
        generator("To Llanelli.")
    assert generator("To Llanelli.", lexicon={"Llanelli": "lan eth lee"}).prompt == "To lan eth lee."
