"""The `check` command's errors, warnings and statistics."""

import json

import pytest
from rows import make_conversations, make_row, make_word, write_jsonl

from mlx_cot.__main__ import main


@pytest.fixture
def check(capsys):
    def run_check(source, *flags):
        arguments = ["check", str(source), "--tokenizer", "bytes", *flags]
        status, result = main([*arguments, "--json"]), json.loads(capsys.readouterr().out)
        assert main(arguments) == status
        return status, result, capsys.readouterr().out

    return run_check


def get_lines_by_kind(groups):
    return {kind: [problem["line"] for problem in problems] for kind, problems in groups.items()}


def test_every_problem_is_listed_by_kind(tmp_path, check):
    rows = [
        make_row(),
        make_row(0),
        make_row(speaker_id=-1),
        make_row(plan=[make_word(pitch=99)]),
        make_row(levels=2),
        make_row(0),
        make_row(9),
    ]
    status, result, text = check(write_jsonl(tmp_path / "a.jsonl", rows))
    assert (status, get_lines_by_kind(result["errors"])) == (
        1,
        {"no frames": [2, 6], "out of range": [3, 4], "level count": [5]},
    )
    assert "a.jsonl, line 4, plan[0].pitch_bin: must be" in text
    assert (result["corpus"]["rows_read"], result["corpus"]["rows_kept"]) == (7, 2)


def test_problems_are_listed_even_if_the_corpus_cannot_open(tmp_path, check):
    write_jsonl(tmp_path / "a.jsonl", [make_row(), make_row(0)])
    (tmp_path / "b.jsonl").write_text("[]")
    status, result, _ = check(tmp_path)
    assert (status, get_lines_by_kind(result["errors"])) == (1, {"unreadable file": [1], "no frames": [2]})


def test_corpus_statistics(tmp_path, check):
    rows = [make_row(25, speaker_id=1, plan=[make_word()]), make_row(50, speaker_id=4), make_row(15, prompt="你好世界")]
    status, result, text = check(write_jsonl(tmp_path / "a.jsonl", rows), "--codec", "mimi", "--max-seq-len", "50")
    corpus = result["corpus"]
    assert (status, result["suspicious"], corpus["speakers"], corpus["plans"]["usable"]) == (0, {}, 2, 1)
    assert corpus["hours"] == pytest.approx(90 / 12.5 / 3600)
    assert corpus["codebooks"] == [{"size": 2048, "used": 50, "commonest": 3 / 90}] * 3
    assert result["fit"] == {"max_seq_len": 50, "kept": 2, "dropped": {"overlong": 1}, "shortened": {}}
    assert "keeps 2 rows" in text


def test_suspicious_rows_are_warnings(tmp_path, check):
    rows = [
        make_row(12, id=1),
        make_row(13, id=1.0),
        make_row(12),
        make_row(14, plan=[make_word(frames=40)]),
        make_row(1),
        make_row(200),
        make_row(9, prompt=""),
    ]
    status, result, _ = check(write_jsonl(tmp_path / "a.jsonl", rows), "--codec", "mimi")
    assert status == 0
    assert get_lines_by_kind(result["suspicious"]) == {
        "duplicate id": [2],
        "duplicate row": [3],
        "plan longer than audio": [4],
        "implausible words per second": [5, 6],
        "empty prompt": [7],
    }


def test_dialogue_corpus_is_checked(tmp_path, check):
    status, result, _ = check(write_jsonl(tmp_path / "a.jsonl", make_conversations(5)), "--layout", "dialogue")
    assert (status, result["corpus"]["rows_kept"], len(result["corpus"]["codebooks"])) == (0, 5, 16)


def test_rows_with_rejected_plans_are_named_with_the_reason(tmp_path, check):
    rejected = make_row(5, id="busy", plan={"ok": False, "reason": "the words are uncertain", "words": []})
    status, result, text = check(
        write_jsonl(tmp_path / "a.jsonl", [make_row(), rejected, make_row(6, plan={"ok": False})])
    )
    assert (status, get_lines_by_kind(result["suspicious"])) == (0, {"rejected plan": [2, 3]})
    assert "a.jsonl, line 2, plan: was rejected: the words are uncertain (id 'busy')" in text


def test_word_timing_and_other_codec_weights_are_reported(tmp_path, capsys):
    plan = [make_word(frames=4) | {"start_frame": 1}, make_word(frames=4) | {"start_frame": 8}]
    rows = [
        make_row(20, prompt=f"say {n}", plan=plan, codec_weights=name) for n, name in enumerate(["b", "a", "a", None])
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert main(["check", str(tmp_path / "rows.jsonl"), "--tokenizer", "bytes"]) == 0
    output = capsys.readouterr().out
    assert "75% of spoken frames get their own word's plan, in the 4 rows" in output
    assert "other codec weights (1)" in output
    assert "line 1, codec_weights: differs from that of" in output
