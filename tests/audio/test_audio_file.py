"""Audio decoding: complete files, sample-accurate segments, and truncation detection."""

import io
import json
import struct

import numpy as np
import pytest
from support import require_module

from mlx_cot.audio import audio_file
from mlx_cot.audio.audio_file import read_waveforms
from mlx_cot.audio.manifests import Recording, find_recordings

RATE = 48_000
# Silence first, so that a variable bit rate starts low and a length estimated from it is far off.
NOISE = np.r_[np.zeros(RATE // 2), np.random.default_rng(0).integers(-9000, 9000, RATE * 3 // 2)].astype(np.int16)
FORMATS = {
    "wav": ("wav", "pcm_s16le", {}),
    "rf64": ("wav", "pcm_s16le", {"rf64": "always"}),
    "w64": ("w64", "pcm_s16le", {}),
    "aiff": ("aiff", "pcm_s16be", {}),
    "caf": ("caf", "pcm_s16le", {}),
    "au": ("au", "pcm_s16be", {}),
    "flac": ("flac", "flac", {}),
    "mp3": ("mp3", "mp3", {}),
    "opus": ("ogg", "libopus", {}),
    "m4a": ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"}),
    "mkv": ("matroska", "pcm_s16le", {}),
    "webm": ("webm", "libopus", {}),
    "avi": ("avi", "pcm_s16le", {}),
}


class Pipe:
    def __init__(self, file):
        self.write = file.write


def encode_audio(name, *, piped=False):
    av = require_module("av")
    container, codec, options = FORMATS[name]
    file = io.BytesIO()
    with av.open(Pipe(file) if piped else file, "w", format=container, options=options) as output:
        variable_rate = {"flags": "+qscale", "global_quality": "236"} if name == "mp3" else {}
        stream = output.add_stream(codec, RATE, variable_rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(NOISE[None], layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def read_audio(directory, content):
    (directory / "take: 1").write_bytes(content)
    [waveform] = read_waveforms([Recording("id", directory / "take: 1", "x", None, None, {})], 300)
    return waveform


@pytest.mark.parametrize(
    ("name", "piped"), [*((name, False) for name in FORMATS), ("flac", True), ("mp3", True), ("opus", True)]
)
def test_complete_files_decode_and_truncated_files_are_rejected(tmp_path, name, piped):
    content = encode_audio(name, piped=piped)
    assert len(read_audio(tmp_path, content).samples) / RATE == pytest.approx(2, abs=0.05)
    for length in (len(content) * 7 // 10 + 1, len(content) - 99, 30, 0):
        error = read_audio(tmp_path, content[:length])
        assert "take: 1: " in str(error)
        assert "truncated" in error.reason


def test_aiff_with_a_placeholder_length_is_read(tmp_path):
    content = bytearray(encode_audio("aiff"))
    struct.pack_into(">I", content, content.index(b"COMM") + 10, 0x7F00_0000 // 2)
    struct.pack_into(">I", content, content.index(b"SSND") + 4, 0x7F00_0008)
    np.testing.assert_array_equal(read_audio(tmp_path, content).samples, NOISE / 32768)


def test_ogg_without_end_of_stream_flag_is_read(tmp_path):
    content = encode_audio("opus")
    last_page = content.rindex(b"OggS")
    assert len(read_audio(tmp_path, content[:last_page]).samples) / RATE == pytest.approx(2, abs=0.05)
    for length in (last_page - 1, last_page + 2, last_page + 27):
        assert read_audio(tmp_path, content[:length]).kind == "cut off"


@pytest.mark.parametrize("declared", [0, 8000, 0x7FFF_F000, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFFF])
def test_wav_with_incorrect_declared_length_decodes_fully(tmp_path, declared):
    content = bytearray(encode_audio("wav", piped=True))
    struct.pack_into("<I", content, content.index(b"data") + 4, declared)
    np.testing.assert_array_equal(read_audio(tmp_path, content).samples, NOISE / 32768)


@pytest.mark.parametrize(
    ("name", "tail"), [("wav", b"cue \x04\0\0\0\0\0\0\0"), ("mp3", bytes(700)), ("mp3", b"TAG".ljust(128))]
)
def test_trailing_metadata_is_not_decoded_as_audio(tmp_path, name, tail):
    assert len(read_audio(tmp_path, encode_audio(name) + tail).samples) == len(NOISE)


def test_video_audio_stream_is_decoded(tmp_path):
    av = require_module("av")
    with av.open(tmp_path / "talk.mov", "w") as output:
        video = output.add_stream("mpeg4", 1, width=16, height=16)
        waveform = output.add_stream("pcm_s16le", RATE, layout="mono")
        output.mux(video.encode(av.VideoFrame(16, 16, "yuv420p")) + video.encode())
        frame = av.AudioFrame.from_ndarray(NOISE[None], layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        output.mux(waveform.encode(frame) + waveform.encode())
    [waveform] = read_waveforms(find_recordings(tmp_path), 300)
    np.testing.assert_array_equal(waveform.samples, NOISE / 32768)


@pytest.mark.parametrize(("channel", "gain"), [(0, 1), ("right", 0.5), ([0, 1], 0.75), ("BBC Radio", 0.75), (2, None)])
def test_manifest_channel_is_selected(tmp_path, channel, gain):
    require_module("soundfile").write(tmp_path / "a.wav", np.outer(NOISE / 32768, [1, 0.5]), RATE, "FLOAT")
    (tmp_path / "m.jsonl").write_text(json.dumps({"audio": "a.wav", "text": "x", "channel": channel}))
    [waveform] = read_waveforms(find_recordings(tmp_path / "m.jsonl"), 300)
    if gain is None:
        assert "has no channel 2: expected an index below 2" in waveform.reason
    else:
        np.testing.assert_allclose(waveform.samples, gain * NOISE / 32768, atol=1e-6)


def test_playlist_is_rejected(tmp_path):
    (tmp_path / "other.wav").write_bytes(encode_audio("wav"))
    assert "cannot be decoded" in read_audio(tmp_path, b"ffconcat version 1.0\nfile other.wav\n").reason


def read_segments(directory, *lines, max_seconds=300):
    (directory / "a.flac").write_bytes(encode_audio("flac"))
    (directory / "m.jsonl").write_text("\n".join(json.dumps({"audio": "a.flac", "text": "x"} | line) for line in lines))
    return list(read_waveforms(find_recordings(directory / "m.jsonl"), max_seconds))


@pytest.mark.parametrize(
    ("line", "start", "end"),
    [
        ({"offset": 0, "duration": 1.4}, 0, 1.4),
        ({"offset": 0.7}, 0.7, 2),
        ({"start": "0,6", "end": 1.25, "duration": 0.65}, 0.6, 1.25),
        ({"start_time": 1, "end_time": 2.02}, 1, 2),
        ({"begin_time": 1, "end_time": 1.5}, 1, 1.5),
        ({"end": 1}, 0, 1),
        ({"end": 1.5, "duration": 0.5}, 1, 1.5),
        *(({"duration": whole}, 0, 2) for whole in (2.04, 2000, "short")),
    ],
)
def test_segment_is_sample_accurate(tmp_path, line, start, end):
    [waveform] = read_segments(tmp_path, line)
    np.testing.assert_array_equal(waveform.samples, NOISE[round(start * RATE) : round(end * RATE)] / 32768)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"start": 1, "end": 2.2}, "from 1 s: extends beyond the end"),
        ({"offset": 600}, "extends beyond the end"),
        ({"duration": 1.4}, "duration=1.4 differs from the decoded 2.00 s"),
        ({"duration": 3.5}, "decoded 2.00 s"),
    ],
)
def test_out_of_range_segment_is_rejected(tmp_path, line, message):
    assert message in str(read_segments(tmp_path, line)[0])


def test_max_seconds_applies_to_segment_not_file(tmp_path, monkeypatch):
    monkeypatch.setattr(audio_file, "MAX_IN_MEMORY_BYTES", 1000)
    late, whole, early = read_segments(tmp_path, {"start": 1.5}, {}, {"start": 0.5, "end": 1}, max_seconds=1)
    np.testing.assert_array_equal([late.samples, early.samples], NOISE.reshape(4, -1)[[3, 1]] / 32768)
    assert whole.kind == "too long"
    assert "2.0 s" in whole.reason


def test_non_utf8_metadata_is_ignored(tmp_path):
    tone = (8000 * np.sin(np.arange(8000) / 5)).astype("<i2").tobytes()
    tags = b"LIST" + struct.pack("<I", 16) + b"INFOINAM" + struct.pack("<I", 4) + b"\xe9t\xe9\0"
    body = b"WAVEfmt " + struct.pack("<IHHIIHH", 16, 1, 1, 8000, 16000, 2, 16) + tags
    body += b"data" + struct.pack("<I", len(tone)) + tone
    (tmp_path / "a.wav").write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    assert sum(len(block) for block, _ in audio_file._decode_blocks(tmp_path / "a.wav")) == 8000
