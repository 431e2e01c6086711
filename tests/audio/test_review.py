"""The review file: exclusion from the corpus, and persistence of decisions."""

import csv
import json

import pytest
from fake_speech import RATE, TEXTS, make_music, speech
from hypothesis import given
from hypothesis import strategies as st

from mlx_cot import DataError
from mlx_cot.audio.listening import encode_wav
from mlx_cot.audio.pipeline import prepare
from mlx_cot.audio.review import Action, ReviewEntry, ReviewKey, format_entries, hash_text, read_entries
from mlx_cot.prepare import main

pytestmark = pytest.mark.usefixtures("fake_models")
WRONG_TEXT = "Где мой автомобильчик?"
CORRECTED_TEXT = 'Он, "там"!'


class Project:
    """Three short recordings: `asr` has no transcript, `right` a confirmed one and `wrong` an unconfirmed one."""

    def __init__(self, directory):
        self.directory = directory
        self.review_path = directory / "rows.review.csv"
        for name, text in {"asr": TEXTS[1], "right": TEXTS[2], "wrong": TEXTS[0]}.items():
            self.write_audio(name, text)
        (directory / "right.txt").write_text(TEXTS[2])
        (directory / "wrong.txt").write_text(WRONG_TEXT)

    def write_audio(self, name, text):
        (self.directory / f"{name}.wav").write_bytes(encode_wav(speech(text), RATE))

    def prepare_texts(self, **options):
        self.summary = prepare(self.directory, self.directory / "rows.jsonl", overwrite=True, language="ru", **options)
        self.rows = [json.loads(line) for line in self.summary.rows_path.read_bytes().splitlines()]
        return {row["id"]: row.get("prompt") or row["conversations"][0]["text"] for row in self.rows}

    def read_lines(self):
        with self.review_path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def read_decisions(self):
        return [(line["action"], line["text"]) for line in self.read_lines()]

    def write_lines(self, lines, **dialect):
        with self.review_path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, dict.fromkeys(name for line in lines for name in line), **dialect)
            writer.writeheader()
            writer.writerows(lines)

    def edit_line(self, index, **cells):
        lines = self.read_lines()
        lines[index] |= cells
        self.write_lines(lines)


@pytest.fixture
def project(tmp_path, fake_models):
    project = Project(tmp_path)
    project.prepare_texts()
    return project


@pytest.mark.parametrize("layout", ["frames", "flat", "dialogue"])
def test_unconfirmed_rows_are_excluded_until_kept(project, layout):
    assert project.prepare_texts(layout=layout) == {"asr": TEXTS[1], "right": TEXTS[2]}
    assert ([error.kind for error in project.summary.left_out], project.summary.pending_review) == (
        ["unconfirmed"],
        1,
    )
    assert project.read_decisions() == [("review", WRONG_TEXT), ("auto", TEXTS[1])]
    assert project.prepare_texts(layout=layout, keep_unconfirmed=True)["wrong"] == WRONG_TEXT
    assert ["unconfirmed" in row for row in project.rows] == [False, False, True]
    project.edit_line(1, action="Keep")
    assert project.prepare_texts(layout=layout)["wrong"] == WRONG_TEXT
    assert not any("unconfirmed" in row for row in project.rows)


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_corrections_persist_across_runs(project, delimiter):
    wrong, asr = project.read_lines()
    project.write_lines([asr | {"text": CORRECTED_TEXT, "note": "x"}, wrong | {"text": TEXTS[0]}], delimiter=delimiter)
    expected = {"asr": CORRECTED_TEXT, "right": TEXTS[2], "wrong": TEXTS[0]}
    assert project.prepare_texts() == expected
    assert [(row["plan"]["ok"], "model_labelled" in row) for row in project.rows] == [(True, False)] * 3
    project.summary.work_path.unlink()
    assert project.prepare_texts(layout="dialogue", trim=False) == expected
    assert project.read_decisions() == [("edited", CORRECTED_TEXT), ("edited", TEXTS[0])]
    assert project.read_lines()[0]["note"] == "x"


def test_correction_persists_for_missing_then_renamed_file(project):
    project.edit_line(1, text=CORRECTED_TEXT)
    (project.directory / "asr.wav").unlink()
    assert project.prepare_texts() == {"right": TEXTS[2]}
    project.write_audio("renamed", TEXTS[1])
    assert project.prepare_texts()["renamed"] == CORRECTED_TEXT


def test_a_correction_is_retained_but_not_applied_to_new_audio(project):
    project.edit_line(1, text=CORRECTED_TEXT)
    project.write_audio("asr", "Он там. там.")
    for _ in range(2):
        assert "asr" not in project.prepare_texts()
        assert project.read_decisions()[0] == ("recheck", CORRECTED_TEXT)
    project.edit_line(0, action="keep")
    assert project.prepare_texts()["asr"] == CORRECTED_TEXT


@pytest.mark.parametrize(
    ("cells", "expected"),
    [({}, TEXTS[0]), ({"action": "keep"}, TEXTS[0]), ({"text": TEXTS[0]}, TEXTS[0]), ({"text": "Где"}, None)],
)
def test_a_corrected_source_transcript_is_never_overridden(project, cells, expected):
    project.edit_line(0, **cells)
    (project.directory / "wrong.txt").write_text(TEXTS[0])
    assert project.prepare_texts().get("wrong") == expected


def test_dropped_and_deleted_lines_get_no_row(project):
    project.write_lines([project.read_lines()[0] | {"action": "drop"}])
    for _ in range(2):
        assert project.prepare_texts(keep_unconfirmed=True) == {"right": TEXTS[2]}
        assert project.read_decisions() == [("drop", TEXTS[1]), ("drop", WRONG_TEXT)]


def test_only_keep_overrides_the_vad(project):
    (project.directory / "song.wav").write_bytes(encode_wav(make_music(1), RATE))
    project.prepare_texts()
    project.edit_line(0, text="La la.")
    assert "song" not in project.prepare_texts()
    project.edit_line(0, action="keep")
    assert project.prepare_texts()["song"] == "La la."


def test_sentence_decisions_persist_after_resegmentation(tmp_path):
    project = Project(tmp_path)
    for path in tmp_path.iterdir():
        path.unlink()
    project.write_audio("talk", " ".join(TEXTS))
    assert list(project.prepare_texts(max_seconds=3).values()) == TEXTS
    project.edit_line(0, action="drop")
    project.edit_line(1, text=CORRECTED_TEXT)
    for max_seconds in (3, 30, 1):
        texts = list(project.prepare_texts(max_seconds=max_seconds).values())
        assert (texts[0], " ".join(texts[1:])) == (CORRECTED_TEXT, TEXTS[2])
        assert "model_labelled" not in project.rows[0]


def test_the_review_file_is_written_when_no_row_is_confirmed(tmp_path, capsys):
    project = Project(tmp_path)
    arguments = [str(tmp_path / "wrong.wav"), "--out", str(tmp_path / "rows.jsonl"), "--language", "ru"]
    assert main(arguments) == 1
    assert str(project.review_path) in capsys.readouterr().err
    project.edit_line(0, text=TEXTS[0])
    assert main(arguments) == 0


def test_an_edit_during_a_run_is_not_overwritten(project):
    with pytest.raises(OSError, match="modified during the run"):
        project.prepare_texts(tell=lambda line: "done" in line and project.edit_line(1, text=CORRECTED_TEXT))
    assert project.prepare_texts()["asr"] == CORRECTED_TEXT


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ('"auto"', '"yes"', "action"),
        (TEXTS[1], "", "text"),
        (TEXTS[1], 'Он "там"', None),
        (f'"{TEXTS[1]}"', "a, b", None),
    ],
)
def test_an_invalid_line_stops_the_run_and_changes_nothing(project, old, new, field):
    content = project.review_path.read_bytes().replace(old.encode(), new.encode())
    project.review_path.write_bytes(content)
    with pytest.raises(DataError) as caught:
        project.prepare_texts()
    assert (caught.value.file, caught.value.line, caught.value.field) == (str(project.review_path), 3, field)
    assert project.review_path.read_bytes() == content


@given(st.text("=+-@'\",;\\1/ aé\t\n") | st.sampled_from(["007", "May 1", "TRUE"]))
def test_texts_round_trip_and_are_never_formulas_or_numbers(tmp_path_factory, text):
    text = " ".join(text.split())
    entry = ReviewEntry(ReviewKey("0" * 12, "1" * 12, "2" * 8, hash_text(text), (0, 1500)), Action.AUTO, text, {})
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    path.write_bytes(format_entries([entry]))
    assert read_entries(path) == [entry]
    with path.open(encoding="utf-8-sig", newline="") as file:
        [line] = csv.DictReader(file)
    assert not line["text"].startswith((*"=+-@", "007", "May 1", "TRUE"))


def test_the_stored_key_format_is_stable(project):
    assert project.read_lines()[1]["key"] == "k08938e3f7e6e-d94cb666fa6c-c4848981-f091119f-1796"
