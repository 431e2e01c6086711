"""Speaker turns, markup and non-speech tags in transcripts."""

import pytest
from support import require_module

from mlx_cot.audio.manifests import find_recordings
from mlx_cot.audio.manifests.transcripts import read_speaker_turns
from mlx_cot.tokenization.words import ANY_BRACKETED_TEXT, find_words


@pytest.fixture(autouse=True)
def require_av():
    require_module("av")


def write_cues(path, cues):
    separator, header = (".", "WEBVTT\n\n") if path.suffix == ".vtt" else (",", "")
    blocks = [
        f"{index + 1}\n00:00:{index:02}{separator}000 --> 00:00:{index:02}{separator}900\n{cue}\n\n"
        for index, cue in enumerate(cues)
    ]
    path.write_text("\n".join(cues) if path.suffix == ".txt" else header + "".join(blocks), encoding="utf-8")
    path.with_suffix(".wav").touch()
    return path


@pytest.mark.parametrize("suffix", [".srt", ".vtt"])
@pytest.mark.parametrize(
    ("cues", "expected"),
    [
        (["<v Host>Hi.", "<v.loud Host>Well?</v> <v A &amp; B>Yes."], [("Host", "Hi. Well?"), ("A & B", "Yes.")]),
        (["<v Ann>It is", "late.", "Is it?", "<v Bo>No."], [("Ann", "It is late."), (None, "Is it?"), ("Bo", "No.")]),
        (["<v Ann>Hi.", "<v Bo>Hi.", "<v Ann>Hi."], [("Ann", "Hi."), ("Bo", "Hi."), ("Ann", "Hi.")]),
        (["<i>Host:</i> Hi.", "Sit.\nGuest 2: No."], [("Host", "Hi. Sit."), ("Guest 2", "No.")]),
        (["HOST:\nHi.", "[sighs] Host: Sit."], [("HOST", "Hi. [sighs] Sit.")]),
        (["[SPEAKER_00]: Hi.", "[SPEAKER_01]: No."], [("SPEAKER_00", "Hi."), ("SPEAKER_01", "No.")]),
        (["&gt;&gt; ANN (V.O.): Hi.", ">> No."], [("ANN", "Hi."), (None, "No.")]),
        (["- Ready?\n- Yes."], [(None, "Ready?"), (None, "Yes.")]),
        (["田中：はい。", "佐藤：いいえ。"], [("田中", "はい。"), ("佐藤", "いいえ。")]),
        (
            ["<ruby>漢<rt>かん</rt>字<rt>じ</ruby>と<ruby>本<rp>(</rp><rt>ほん</rt><rp>)</rp></ruby>"],
            [(None, "漢字と本")],
        ),
        (["{\\an8}<font color='red'>One<br>two</font> <sigh> 1 < 2", "", "42"], [(None, "One two <sigh> 1 < 2 42")]),
    ],
)
def test_subtitle_turns(tmp_path, suffix, cues, expected):
    assert read_speaker_turns(write_cues(tmp_path / f"talk{suffix}", cues)) == expected


@pytest.mark.parametrize("suffix", [".srt", ".txt"])
def test_labels_are_distinguished_from_prose(tmp_path, suffix):
    path = tmp_path / f"talk{suffix}"
    cues = ["Ann Lee: Hi.", "Note: I told", "Bo: go.", "Dr. Wu: He said: no."]
    assert read_speaker_turns(write_cues(path, cues)) == [
        ("Ann Lee", "Hi. Note: I told Bo: go."),
        ("Dr. Wu", "He said: no."),
    ]
    for cues in (["He said: go.", "At 9:30."], ["WARNING: Hot.", "Step 1: Wait."], ["Paris: a city.", "- And more."]):
        assert read_speaker_turns(write_cues(path, cues)) == [(None, " ".join(cues))]


@pytest.mark.parametrize("separator", ["\n", "\n \n", "\n\n\n", "\n\nNOTE a\n\nintro\n", "\n2\n"])
def test_irregular_cue_separators_lose_no_text(tmp_path, separator):
    cues = ["WEBVTT", "00:01.000 --> 00:02.000\n \nOne.", "00:03.000 --> 00:04.000\nTwo."]
    (tmp_path / "talk.vtt").write_text(separator.join(cues))
    assert read_speaker_turns(tmp_path / "talk.vtt") == [(None, "One. Two.")]


@pytest.mark.parametrize(("name", "line_number"), [("talk.srt", 6), ("talk.vtt", 8)])
def test_malformed_cue_is_reported(tmp_path, name, line_number):
    path = write_cues(tmp_path / name, ["One.", "Two.", "Three."])
    path.write_text(path.read_text().replace("--> 00:00:01", "--> x"))
    [error] = find_recordings(tmp_path)
    assert (error.kind, error.file, error.line) == ("unreadable", str(path), line_number)


def test_each_speaker_gets_a_recording_and_roles_are_per_file(tmp_path):
    (tmp_path / "show").mkdir()
    for name in ("1.vtt", "2.vtt"):
        write_cues(tmp_path / "show" / name, ["[music]", "<v Ann>Hi.", "<v Guest>Cafe\u0301?", "<v Ann>No."])
    assert [
        (recording.id, recording.speaker, [recording.text[start:stop] for start, stop in recording.turns])
        for recording in find_recordings(tmp_path / "show", speaker="other")
    ] == [
        ("1/Ann", "Ann", ["Hi.", "No."]),
        ("1/Guest", "show/1/Guest", ["Caf\xe9?"]),
        ("2/Ann", "Ann", ["Hi.", "No."]),
        ("2/Guest", "show/2/Guest", ["Caf\xe9?"]),
    ]


@pytest.mark.parametrize(("label", "expected"), [("<v Ann>", "Ann"), ("Speaker 1: ", "me"), ("", "me")])
def test_single_speaker_file_is_not_split(tmp_path, label, expected):
    write_cues(tmp_path / "talk.vtt", [f"{label}Hi.", f"{label}Sit."])
    [recording] = find_recordings(tmp_path, speaker="me")
    assert (recording.id, recording.speaker, recording.text, recording.turns) == ("talk", expected, "Hi. Sit.", ())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{laugh} So {{NOISE}} yes {door slams}", ["So", "yes"]),
        ("*laughs* So **clears throat** yes * sighs * 【笑】（coughs）", ["So", "yes"]),
        ("It is *very* **good**.", ["It", "is", "very", "good"]),
        ("Press * or *67, 2*3*4", ["Press", "*", "or", "*67", "2*3*4"]),
    ],
)
def test_non_speech_tags_are_not_words(text, expected):
    assert [word.text for word in find_words(text)] == expected


def test_other_text_in_asterisks_may_be_a_tag():
    assert [word.text for word in find_words("So *door slams* yes", ANY_BRACKETED_TEXT)] == ["So", "yes"]
