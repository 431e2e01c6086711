import json
from pathlib import Path

import pytest

from mlx_cot.audio.manifests import Recording, Segment, find_recordings
from mlx_cot.audio.writing import identify_speakers
from mlx_cot.errors import DataError


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)


def partition_results(source, speaker=None):
    results = find_recordings(source, speaker)
    return tuple([item for item in results if isinstance(item, result_type)] for result_type in (Recording, DataError))


def test_directory_with_hidden_files_symlinks_and_mixed_case(tmp_path):
    directory = tmp_path / "voice [1]"
    write_files(
        directory, {"A.v2.WAV": "", "A.v2.TXT": "\ufeffOne\r\ntwo.\r\n\r\n", "._A.v2.WAV": "", ".git/x.wav": ""}
    )
    write_files(directory, {"ann/day/e\u0301.flac": "", "ann/day/\xe9.txt": "Łódź", "cover.png": ""})
    (directory / "ann" / "loop").symlink_to(directory)
    recordings, errors = partition_results(directory)
    assert [(recording.id, recording.text, recording.speaker) for recording in recordings] == [
        ("A.v2", "One two.", "voice [1]"),
        ("ann/day/\xe9", "Łódź", "ann"),
    ]
    assert errors == []
    assert {recording.speaker for recording in partition_results(directory, "bo")[0]} == {"bo"}


@pytest.mark.parametrize(
    ("files", "kind", "file_names"),
    [
        ({"a.txt": "x", "a.png": ""}, "unmatched", ["a.txt"]),
        ({"a.wav": "", "a.lab": "0 2500 sil\n2500 4000 hh"}, "unmatched", ["a.lab"]),
        ({"a.wav": "", "a.mp3": "", "a.txt": "x"}, "unmatched", ["a.mp3", "a.wav"]),
        ({"a.wav": "", "a.txt": " \n"}, "unmatched", ["a.txt"]),
        *(({"a.wav": "", "a.txt": "hi".encode(name)}, "unreadable", ["a.txt"]) for name in ("utf-16", "utf-16-le")),
        ({"a.wav": "", "a.txt": "café".encode("cp1252")}, "unreadable", ["a.txt"]),
    ],
)
def test_unmatched_files_are_reported(tmp_path, files, kind, file_names):
    write_files(tmp_path, files | {"ok.ogg": "", "ok.txt": "Fine."})
    recordings, errors = partition_results(tmp_path)
    assert [recording.id for recording in recordings] == ["ok"]
    assert [(error.kind, error.file) for error in errors] == [(kind, str(tmp_path / name)) for name in file_names]


@pytest.mark.parametrize("source", ["metadata.csv", "."])
def test_ljspeech_quotes_are_text(tmp_path, source):
    lines = {
        'a|"It opens here, in 1455|"It opens here, in fourteen fifty-five': '"It opens here, in fourteen fifty-five',
        'b|and closes here."|': 'and closes here."',
        'c|"Yes," he said, "no"': '"Yes," he said, "no"',
        'd.wav|"Whole."': '"Whole."',
        'e|"A spreadsheet\'s ""word"""': 'A spreadsheet\'s "word"',
        '"f"|"All quoted"': "All quoted",
        "g|Not\u2028a new line": "Not a new line",
    }
    write_files(tmp_path, {f"wavs/{id}.wav": "" for id in "abcdefg"})
    write_files(tmp_path, {"metadata.csv": "\ufeff" + "\r\n".join(lines) + "\r\n||\r\n"})
    recordings, errors = partition_results(tmp_path / source)
    assert [(recording.id, recording.text) for recording in recordings] == list(
        zip("abcdefg", lines.values(), strict=True)
    )
    assert {recording.speaker for recording in recordings} == {tmp_path.name}
    assert errors == []


def test_invalid_ljspeech_lines_are_reported(tmp_path):
    write_files(tmp_path, dict.fromkeys(["a.wav", "b.wav", "b.flac", "c.wav", "c.mp3", "spare.wav"], ""))
    write_files(tmp_path, {"metadata.csv": "a|One\na|Two\ngone|Three\nb|Four\nc.mp3|Five\nno bar\n"})
    recordings, errors = partition_results(tmp_path / "metadata.csv")
    assert [recording.audio.name for recording in recordings] == ["a.wav", "c.mp3"]
    assert {error.kind for error in errors} == {"unmatched"}
    assert [(Path(error.file).name, error.line, error.field) for error in errors] == [
        ("metadata.csv", 2, None),
        ("metadata.csv", 3, "audio"),
        ("metadata.csv", 4, None),
        ("metadata.csv", 6, None),
        ("c.wav", None, None),
        ("spare.wav", None, None),
    ]


def test_extra_fields_are_preserved(tmp_path):
    first = {"audio": "x/a.wav", "text": "Hi.", "speaker": 7, "reasoning": "Why.", "own": [1], "plan": [], "pace": None}
    second = {"audio_filepath": str(tmp_path / "b.wav"), "transcript": "Ho.", "id": 5, "speaker_id": 3, "offset": 0}
    write_files(
        tmp_path, {"x/a.wav": "", "b.wav": "", "m.JSONL": f"\ufeff{json.dumps(first)}\r\n\r\n{json.dumps(second)}"}
    )
    assert partition_results(tmp_path / "m.JSONL", "other") == (
        [
            Recording("x/a.wav", tmp_path / "x/a.wav", "Hi.", "7", None, {"reasoning": "Why.", "own": [1]}),
            Recording(5, tmp_path / "b.wav", "Ho.", None, 3, {"offset": 0}, Segment(0, None)),
        ],
        [],
    )


@pytest.mark.parametrize(
    ("line", "kind", "field"),
    [
        ('{"audio": "a.wav"}', "missing field", "text"),
        ('{"audio": 7, "text": "x"}', "corpus", "audio"),
        ('{"audio": "a.wav", "text": "x", "speaker_id": -1}', "out of range", "speaker_id"),
        ('{"audio": "a.wav", "text": "x", "reasoning": 3}', "wrong type", "reasoning"),
        ('{"audio": "a.wav", "prompt": "A calm voice."}', "missing field", "text"),
        ('{"audio": "a.wav", "text": "x", "offset": -1}', "corpus", "offset"),
        ('{"audio": "a.wav", "text": "x", "start": null, "end": 2}', "corpus", "start"),
        ('{"audio": "a.wav", "text": "x", "start": true}', "corpus", "start"),
        ('{"audio": "a.wav", "text": "x", "end_time": "0:02"}', "corpus", "end_time"),
        ('{"audio": "a.wav", "text": "x", "start": 0, "end": 0}', "corpus", "end"),
        ('{"audio": "a.wav", "text": "x", "start": 1, "end": 2, "duration": 2}', "corpus", "end and duration"),
        ('{"audio": "a.wav", "text": "x", "start": 1, "offset": 2}', "corpus", "offset and start"),
        ('{"audio": "a.wav", "text": "x", "start_ms": 0, "end_ms": 900}', "corpus", "start_ms"),
        ('{"audio": "a.wav", "text": "x", "startTime": 1}', "corpus", "startTime"),
        ('{"audio": "a.wav", "text": "x", "offset": 0, "dur": 1}', "corpus", "dur"),
        ('{"audio": "a.wav", "text": "\\ud83d"}', "corpus", "text"),
        ('{"audio": "a.wav", "te', "not JSON", None),
        ('{"audio": "gone.wav", "text": "x"}', "unmatched", "audio"),
        ('{"audio": "a.wav", "text": "x", "channel": -1}', "corpus", "channel"),
        ("3", "corpus", None),
    ],
)
def test_invalid_jsonl_lines_are_reported(tmp_path, line, kind, field):
    write_files(tmp_path, {"a.wav": "", "m.jsonl": '{"audio": "a.wav", "text": "x"}\n' + line})
    recordings, [error] = partition_results(tmp_path / "m.jsonl")
    assert len(recordings) == 1
    assert (error.kind, error.file, error.line, error.field) == (kind, str(tmp_path / "m.jsonl"), 2, field)


@pytest.mark.parametrize("key", ["text", "transcript", "transcription", "sentence"])
def test_prompt_is_the_fallback_transcript_column(tmp_path, key):
    write_files(tmp_path, {"both.jsonl": json.dumps({"audio": "a.wav", "prompt": "A calm voice.", key: "Hi."})})
    write_files(tmp_path, {"a.wav": "", "alone.jsonl": json.dumps({"audio": "a.wav", "prompt": "Hi."})})
    assert [partition_results(tmp_path / name)[0][0].text for name in ("both.jsonl", "alone.jsonl")] == ["Hi.", "Hi."]


@pytest.mark.parametrize("next_row", ["|Fine.", "|Fine.|Fine."])
@pytest.mark.parametrize(
    "text",
    [
        "Press star | or pound.",
        "Press star|or pound.",
        "Press star|press pound",
        "Press 1|press 2",
        "Press 1 | or press pound",
        "Stop.|Go on.",
        "Yes|yes, I do",
        '"Either | or"',
        "One|two|three",
    ],
)
def test_pipe_in_transcript_is_an_error(tmp_path, text, next_row):
    write_files(tmp_path, {"a.wav": "", "b.wav": "", "metadata.csv": f"a|{text}\nb{next_row}"})
    recordings, [error] = partition_results(tmp_path)
    assert [recording.id for recording in recordings] == ["b"]
    assert (error.kind, error.line, error.value[0]) == ("unmatched", 1, "a")


@pytest.mark.parametrize(
    "line",
    [
        "a|1455|fourteen fifty-five",
        "a|Mr. Hale paid £800, i.e. 5%.|Mister Hale paid eight hundred pounds, i.e. five percent.",
        "a|George III saw the FBI.|George the Third saw the F B I.",
        "a | Well-known, No. 7 | well known number seven",
    ],
)
def test_normalized_text_is_used(tmp_path, line):
    write_files(tmp_path, {"a.wav": "", "metadata.csv": line})
    assert [recording.text for recording in partition_results(tmp_path)[0]] == [line.rpartition("|")[2].strip()]


@pytest.mark.parametrize("has_manifest", [False, True])
@pytest.mark.parametrize(
    ("source", "stems", "names"),
    [
        ("rec", ["wavs/alice/1", "wavs/bob/1"], ["alice", "bob"]),
        ("rec", ["data/train/Audio/alice/x/1", "wav48/bob/1"], ["alice", "bob"]),
        ("rec", ["alice/wavs/1", "bob/wavs/1"], ["alice", "bob"]),
        ("alice/wavs", ["1"], ["alice"]),
        ("alice", ["test/1", "train/wavs/1"], ["alice", "alice"]),
        ("alice/recordings/wavs", ["1"], ["alice/recordings"]),
        ("rec", ["audio1/1", "audio2/1"], ["rec/audio1", "rec/audio2"]),
        ("rec", ["audio_al/1", "speaker2/1"], ["audio_al", "speaker2"]),
    ],
)
def test_generic_directories_are_not_speakers(tmp_path, source, stems, names, has_manifest):
    texts = {f"{stem}.txt": "Hi." for stem in stems}
    table = {"metadata.csv": "\n".join(f"{stem.removeprefix('wavs/')}|Hi." for stem in stems)}
    write_files(tmp_path / source, {f"{stem}.wav": "" for stem in stems} | (table if has_manifest else texts))
    assert [recording.speaker for recording in partition_results(tmp_path / source)[0]] == names


def test_speaker_names_are_nfc_normalized():
    assert resolve_speakers([("Jose\u0301", None), ("Jos\xe9", None)], {"Jos\xe9": 3}) == [("Jos\xe9", 3)] * 2


def resolve_speakers(pairs, known):
    recordings = [Recording("id", "a.wav", "x", name, id, {}) for name, id in pairs]
    return [(recording.speaker, recording.speaker_id) for recording in identify_speakers(recordings, known)]


def test_speakers_keep_known_and_explicit_ids():
    declared = [("zoe", None), (None, 2), ("bo", 2), ("al", None), (None, None), ("old", None), (None, 9), (None, 0)]
    expected = [("zoe", 3), ("bo", 2), ("bo", 2), ("al", 1), (None, None), ("old", 0), ("9", 9), ("old", 0)]
    assert resolve_speakers(declared, {"old": 0}) == expected


@pytest.mark.parametrize("pair", [("old", 1), ("new", 0)])
def test_speaker_conflicts_are_rejected(pair):
    with pytest.raises(DataError) as caught:
        resolve_speakers([pair], {"old": 0})
    assert (caught.value.kind, caught.value.file) == ("corpus", "a.wav")
