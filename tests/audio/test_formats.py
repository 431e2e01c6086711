"""Every manifest format, with the same three recordings, read by file path and by directory."""

import csv
import gzip
import json

import numpy as np
import pytest
from support import require_module

from mlx_cot.audio.listening import encode_wav
from mlx_cot.audio.manifests import Segment, find_recordings
from mlx_cot.audio.pipeline import prepare
from mlx_cot.errors import DataError

ROWS = [("a", "ann", 'Hello, "you".'), ("b", "ann", "It is 5; or 6."), ("c", "bo", "¿Qué tal hoy?")]


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        content = content.replace("ROOT", str(directory)).encode()
        (directory / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)


def format_lines(template, header=None):
    cells = [{"id": id, "speaker": name, "text": text, "quoted": text.replace('"', '""')} for id, name, text in ROWS]
    return "\n".join([*([header] if header else []), *(template.format(**row_fields) for row_fields in cells)]) + "\n"


def format_jsonl(make_record):
    return "".join(json.dumps(make_record(*row)) + "\n" for row in ROWS)


def list_audio_files(template):
    return {template.format(id=id, speaker=name): "" for id, name, _ in ROWS}


def list_transcripts(template):
    return {template.format(id=id, speaker=name): text for id, name, text in ROWS}


def make_lhotse_recording(id, *_):
    return {"id": id, "sources": [{"type": "file", "channels": [0], "source": f"ROOT/wavs/{id}.wav"}]}


def make_lhotse_supervision(id, name, text):
    return {"id": id, "recording_id": id, "start": 0.5, "duration": 1, "channel": 0, "text": text, "speaker": name}


def make_lhotse_cut(*row):
    return {
        "start": 2,
        "duration": 3,
        "recording": make_lhotse_recording(*row),
        "supervisions": [make_lhotse_supervision(*row)],
    }


WAVS = list_audio_files("wavs/{id}.wav")
COMMON_VOICE = format_lines("{speaker}\t{id}.mp3\t{text}\t2\t\tes", "Client ID\tpath\tsentence\tup_votes\tage\tlocale")
# The first file of each is its manifest.
MANIFESTS = {
    "audiofolder": {
        "train/metadata.csv": format_lines('{id}.wav,"{quoted}",{speaker}', "file_name,transcription,speaker_id")
    }
    | list_audio_files("train/{id}.wav"),
    "audiofolder in JSONL": {
        "metadata.jsonl": format_jsonl(lambda i, n, t: {"file_name": f"{i}.m4a", "text": t, "speaker": n})
    }
    | list_audio_files("{id}.m4a"),
    "spreadsheet": {
        "Takes.csv": format_lines('{speaker};"{quoted}";wavs\\{id}.wav;;', "\ufeffMy takes\n\nSpeaker;Text;File Name;;")
    }
    | WAVS,
    "Common Voice": {"validated.tsv": COMMON_VOICE, "invalidated.tsv": COMMON_VOICE + "x\td.mp3\tNo.\t0\t\tes"}
    | list_audio_files("clips/{id}.mp3")
    | {"clips/d.mp3": ""},
    "Piper with tabs": {"list.tsv": format_lines("{id}\t{speaker}\t{text}")} | WAVS,
    "LJSpeech with tabs": {"list.tsv": format_lines("{speaker}/{id}\t{text}")} | list_audio_files("{speaker}/{id}.wav"),
    "Piper": {"metadata.csv": format_lines("{id}|{speaker}|{text}")} | list_audio_files("wav/{id}.wav"),
    "Coqui": {"metadata_train.csv": format_lines("./wavs/{id}.wav|{text}|{speaker}", "audio_file|text|speaker_name")}
    | WAVS,
    "F5": {"metadata.csv": format_lines("ROOT/{speaker}/{id}.wav|{text}", "audio_file|text")}
    | list_audio_files("{speaker}/{id}.wav"),
    "several manifests": {
        "lists/all.txt": format_lines("wavs/{id}.wav|{speaker}|{text}"),
        "lists/val.txt": format_lines("wavs/{id}.wav|{speaker}|{text}"),
    }
    | WAVS,
    "NeMo": {
        "train.json": format_jsonl(
            lambda i, n, t: {
                "audio_filepath": f"ROOT/wavs/{i}.wav",
                "text": t,
                "speaker": n,
                "offset": 0.5,
                "duration": 1,
            }
        )
    }
    | WAVS,
    "JSON array": {
        "data.json": json.dumps([{"audio": f"wavs/{i}.wav", "text": t, "speaker": n} for i, n, t in ROWS], indent=1)
    }
    | WAVS,
    "Lhotse cuts": {"my_cuts_train.jsonl.gz": format_jsonl(make_lhotse_cut)} | WAVS,
    "Lhotse supervisions": {
        "supervisions.jsonl.gz": format_jsonl(make_lhotse_supervision),
        "recordings.jsonl.gz": format_jsonl(make_lhotse_recording),
    }
    | WAVS,
}
SEGMENTS = {"NeMo": Segment(0.5, 1.5), "Lhotse cuts": Segment(2.5, 3.5), "Lhotse supervisions": Segment(0.5, 1.5)}
SIDECAR_LAYOUTS = {
    "lab": list_audio_files("{speaker}/{id}.aiff") | list_transcripts("{speaker}/{id}.lab"),
    "VCTK": list_audio_files("wav48/{speaker}/{id}.wav") | list_transcripts("txt/{speaker}/{id}.txt"),
    "VCTK 0.92": list_audio_files("wav48_silence_trimmed/{speaker}/{id}_mic1.flac")
    | list_audio_files("wav48_silence_trimmed/{speaker}/{id}_mic2.flac")
    | list_transcripts("txt/{speaker}/{id}.txt"),
}


def read_valid_recordings(source, **options):
    results = find_recordings(source, **options)
    assert [str(item) for item in results if isinstance(item, DataError)] == []
    return results


def summarize_recordings(recordings):
    return [(recording.audio.name[0], recording.speaker, recording.text) for recording in recordings]


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifest_formats(tmp_path, name):
    write_files(tmp_path, MANIFESTS[name])
    for source in (tmp_path, tmp_path / next(iter(MANIFESTS[name]))):
        recordings = read_valid_recordings(source)
        assert summarize_recordings(recordings) == ROWS
        assert all(recording.audio.exists() for recording in recordings)
        assert {recording.segment for recording in recordings} == {SEGMENTS.get(name)}
        assert {recording.language for recording in recordings} == {"es" if name == "Common Voice" else None}


@pytest.mark.parametrize("name", SIDECAR_LAYOUTS)
def test_sidecar_layouts(tmp_path, name):
    write_files(tmp_path, SIDECAR_LAYOUTS[name])
    recordings = read_valid_recordings(tmp_path)
    assert summarize_recordings(recordings) == ROWS
    assert (
        summarize_recordings(read_valid_recordings(recordings[2].audio))
        == summarize_recordings(read_valid_recordings(recordings[2].audio.parent))
        == ROWS[2:]
    )


def test_libritts_and_librispeech(tmp_path):
    tts, speech = "tts/dev-clean/84/12/84_12_", "speech/dev-clean/84/12/84-12"
    write_files(tmp_path, {f"{tts}000007_000001.{end}": end for end in ("wav", "original.txt", "normalized.txt")})
    write_files(tmp_path, {"tts/dev-clean/84/12/84_12.trans.tsv": "84_12_000007_000001\ta\tb"})
    write_files(tmp_path, {f"{speech}-0000.flac": "", f"{speech}.trans.txt": "84-12-0000 GO DO YOU HEAR\n"})
    assert (
        summarize_recordings(read_valid_recordings(tmp_path / "tts"))
        == summarize_recordings(read_valid_recordings(tmp_path / "tts/dev-clean/84/12"))
        == [("8", "84", "normalized.txt")]
    )
    for source in ("speech", f"{speech}.trans.txt"):
        assert summarize_recordings(read_valid_recordings(tmp_path / source)) == [("8", "84", "GO DO YOU HEAR")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "talk.srt",
            "1\r\n00:00:01,000 --> 00:00:02,000\r\n<i>Tom & I\r\nleft.</i>\r\n\r\n"
            "2\r\n00:00:03,000 --> 00:00:04,000\r\nAt 9.\r\n",
        ),
        (
            "talk.en-GB.vtt",
            "WEBVTT\n\nNOTE by hand\n\nfirst\n00:01.000 --> 00:02.000 align:start\n<v Ann>Tom &amp; I left.\n\n"
            "NOTE more\n\nsecond\n00:03.000 --> 00:04.000\nAt<00:03.500><c> 9.</c>\n",
        ),
        (
            "talk.vtt",
            "WEBVTT\n\n00:01.000 --> 00:02.000\nTom & I\n\n00:02.000 --> 00:03.000\nTom & I\nleft.\n\n"
            "00:03.000 --> 00:04.000\nleft.\nAt 9.\n",
        ),
    ],
)
def test_subtitles(tmp_path, name, content):
    write_files(tmp_path, {"talk.mp4": "", name: content})
    assert [recording.text for recording in read_valid_recordings(tmp_path)] == ["Tom & I left. At 9."]


def test_prepare_output_is_not_a_manifest(tmp_path):
    write_files(tmp_path, {"a.m4a": "", "a.info.json": '{"title": "a"}', "rows.jsonl": "{}", "rows.bins.json": "{}"})
    assert [recording.text for recording in read_valid_recordings(tmp_path)] == [None]


@pytest.mark.parametrize(
    ("content", "listed_columns", "columns"),
    [
        (format_lines("{id}|{text}|{speaker}"), "1: 'a', 2: 'Hello, \"you\".', 3: 'ann'", "audio,text,speaker"),
        (format_lines("{id}|{speaker}|EN|{text}"), "3: 'EN'", "audio,speaker,-,text"),
        (
            format_lines("{id}\t{text}\t{speaker}", "clip\twords\twho"),
            "'clip', 'words', 'who'",
            "audio=clip,text=words,speaker=who",
        ),
        (format_lines("{id}|{text}|{speaker}", "path|caption|speaker"), "'path', 'caption', 'speaker'", "text=caption"),
        (
            format_lines("{id}|Calm.|{text}|{speaker}", "path|text|sentence|speaker"),
            "in text and sentence",
            "text=sentence",
        ),
    ],
)
def test_ambiguous_columns_are_listed_and_resolved_by_option(tmp_path, content, listed_columns, columns):
    write_files(tmp_path, WAVS | {"metadata.csv": content})
    with pytest.raises(DataError) as caught:
        find_recordings(tmp_path)
    assert caught.value.file == str(tmp_path / "metadata.csv")
    assert listed_columns in caught.value.reason
    assert summarize_recordings(read_valid_recordings(tmp_path, columns=columns)) == ROWS


def test_columns_option_keeps_pipes_or_requests_transcription(tmp_path):
    write_files(tmp_path, {"a.wav": "", "bars.csv": "a|Press star | or pound.", "named.csv": "path,label\na.wav,dog"})
    assert read_valid_recordings(tmp_path / "bars.csv", columns="audio,text")[0].text == "Press star | or pound."
    assert read_valid_recordings(tmp_path / "named.csv", columns="text=none")[0].text is None
    with pytest.raises(DataError) as caught:
        find_recordings(tmp_path / "named.csv", columns="text=words")
    assert (caught.value.file, caught.value.line) == (str(tmp_path / "named.csv"), None)


def test_numeric_speakers_are_not_transcripts(tmp_path):
    write_files(
        tmp_path, WAVS | {"piper.csv": "a|0|One.\nb|0|Two.\nc|1|Three.", "style.csv": "a|One.|0\nb|Two.|0\nc|Three.|1"}
    )
    for name in ("piper.csv", "style.csv"):
        assert summarize_recordings(read_valid_recordings(tmp_path / name)) == [
            ("a", "0", "One."),
            ("b", "0", "Two."),
            ("c", "1", "Three."),
        ]


@pytest.mark.parametrize(
    ("line", "kind", "field"),
    [
        ("a.wav,One, two.", "unmatched", None),
        ("a.wav,", "missing field", "text"),
    ],
)
def test_invalid_row_is_reported_once(tmp_path, line, kind, field):
    write_files(tmp_path, {"a.wav": "", "b.wav": "", "metadata.csv": f"file_name,text\n{line}\nb.wav,Fine."})
    error, recording = find_recordings(tmp_path)
    assert (error.kind, error.line, error.field) == (kind, 2, field)
    assert recording.text == "Fine."


@pytest.mark.parametrize(
    "change",
    [
        {"transforms": [{"name": "Speed"}]},
        {"sources": [{"type": "command", "channels": [0], "source": "sox a.wav -t wav -"}]},
    ],
)
def test_unsupported_lhotse_source_is_rejected(tmp_path, change):
    cut = make_lhotse_cut(*ROWS[0])
    write_files(tmp_path, {"cuts.jsonl": json.dumps(cut | {"recording": cut["recording"] | change})})
    [error] = find_recordings(tmp_path)
    assert (error.kind, error.line, error.field) == ("corpus", 1, "recording")


def test_parquet_with_embedded_audio(tmp_path, fake_codec):
    arrow, parquet = require_module("pyarrow"), require_module("pyarrow.parquet")
    tones = [encode_wav(0.2 * np.sin(np.arange(frames * 1920) / 20), 24_000) for frames in (3, 4, 5)]
    audio_cells = [{"bytes": content, "path": None} for content in (tones[0], b"broken", *tones[1:])]
    table = {
        "audio": audio_cells,
        "text": ["One.", "x", "Two.", "Three."],
        "speaker_id": [7, 7, 7, 9],
        "snr": [1.5] * 4,
    }
    (tmp_path / "set/data").mkdir(parents=True)
    parquet.write_table(arrow.table(table), tmp_path / "set/data/train.parquet", row_group_size=3)
    summary = prepare(tmp_path / "set", tmp_path / "rows.jsonl", plan=False)
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_bytes().splitlines()]
    results = [(row["id"], row["prompt"], row["speaker_id"], len(row["speech_tokens"]), row["snr"]) for row in rows]
    assert results == [
        ("data/train-1", "One.", 7, 3, 1.5),
        ("data/train-3", "Two.", 7, 4, 1.5),
        ("data/train-4", "Three.", 9, 5, 1.5),
    ]
    [error] = summary.left_out
    assert (error.kind, error.file, error.line) == ("unreadable", str(tmp_path / "set/data/train.parquet"), 2)


SPREADSHEET_TEXTS = ["Plain.", "One, two, three.", 'He said "go", then "stop".', "This; that", '"Yes," I said.']


@pytest.mark.parametrize("header", [[], ["audio_file|text"]])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("is_split", [True, False])
@pytest.mark.parametrize("separator", ",;\t")
def test_manifest_saved_by_a_spreadsheet(tmp_path, separator, is_split, quoting, header):
    manifest_lines = [*header, *(f"{index}|{text}" for index, text in enumerate(SPREADSHEET_TEXTS)), ""]
    rows = [line.split(separator) if is_split else [line] for line in manifest_lines]
    width = max(map(len, rows))
    write_files(tmp_path, {f"wavs/{index}.wav": "" for index in range(len(SPREADSHEET_TEXTS))})
    with open(tmp_path / "metadata.csv", "w", newline="") as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting)
        writer.writerows(row + [""] * (width - len(row)) for row in rows)
    assert [recording.text for recording in read_valid_recordings(tmp_path)] == SPREADSHEET_TEXTS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a|Hello,\nb|Well,\nc|So,", ["Hello,", "Well,", "So,"]),
        ("a|In print, at least,\nb|It ends.\nc|And then,", ["In print, at least,", "It ends.", "And then,"]),
        ('a|He said "go",\nb|It ends.\nc|Yes, sir.', ['He said "go",', "It ends.", "Yes, sir."]),
        ("a|Hi.,,\nb|One, two, three.\nc|Added, later.", ["Hi.", "One, two, three.", "Added, later."]),
        ('a\t"Hi, you."\nb\t"One\ntwo."\nc\tPlain.', ["Hi, you.", "One two.", "Plain."]),
        ('a|Hi, you.\nb|"One\ntwo."\nc|Plain.', ["Hi, you.", "One two.", "Plain."]),
        ('a\t"Hi, you."\nb\tYes, sir.\nc\tPlain.', ['"Hi, you."', "Yes, sir.", "Plain."]),
    ],
)
def test_padding_and_quoting_are_distinguished_from_text(tmp_path, content, expected):
    write_files(tmp_path, WAVS | {"metadata.csv": content})
    assert [recording.text for recording in read_valid_recordings(tmp_path)] == expected
