"""HTML and terminal views of rows, batches, datasets and iterators."""

import base64
import io
import re
import sys
from html.parser import HTMLParser

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import (
    make_conversations,
    make_corpus,
    make_row,
    make_turn,
    make_word,
    open_dialogue,
    open_flat,
    open_frames,
    speech_row_strategy,
    write_jsonl,
)
from support import ROOT, require_module

import mlx_cot as cot
from mlx_cot.__main__ import main
from mlx_cot.datasets.inspection import summarize_word_timing

MARKUP_TEXT = '<script>alert(1)</script>"><img src=x>\x1b[2J\x07\u202e[bold red]x[/oops]'
ROW_WITH_PLAN = make_row(
    9, prompt="grey stones", reasoning="Softly.", plan=[make_word(3, 2, 1, 2), make_word(16, 4, 7, 4)]
)


@pytest.fixture(autouse=True)
def notebook_extra():
    require_module("jinja2")
    require_module("matplotlib")


class ParsedPage(HTMLParser):
    def __init__(self, view):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(view if isinstance(view, str) else view._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def assert_self_contained(page):
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert all(link.startswith(("data:", "#")) for link in page.links)


def test_text_view_shows_delay_pattern_and_plan():
    text = str(open_frames([ROW_WITH_PLAN], aligned=False, codec="mimi").show(0))
    assert "level 0   .000000000....\nlevel 1   ..000000000...\nlevel 2   ...000001111..\n" in text
    assert "word       |1-|2----\n" in text
    assert re.search(r"2 +stones +unvoiced +4 +7 +4 +6", text)
    assert re.search(r"think +0.3 +labels = input +<THINK>Softly\.", text)
    assert "FAILED" not in text


def test_code_image_matches_codes():
    image = require_module("PIL.Image")
    data = open_frames([ROW_WITH_PLAN], aligned=False)
    (link,) = ParsedPage(data.show(0)).links
    pixels = np.array(image.open(io.BytesIO(base64.b64decode(link.partition(",")[2]))).convert("RGBA"))
    assert ((np.asarray(data[0]["codes"])[-14:] >= 0) == (pixels[..., 3] == 255).T).all()


def test_dialogue_view_shows_text_delay():
    text = str(open_dialogue([{"conversations": [make_turn(text="abcdefghijklmn", frames=4)]}]).show(0))
    assert "text      TTTTTTTTTTTTTT...\nlevel 0   ...........B0000E\n" in text


def shift_left(array):
    return mx.roll(array, -1, axis=1)


@pytest.mark.parametrize(
    ("key", "change", "expected_message"),
    [
        ("labels", shift_left, "already shifted by 1"),
        ("labels", lambda labels: mx.where(labels == 257, -100, labels), "stop is masked out"),
        ("loss_weights", lambda weights: weights * (weights < 1), "stop is masked out"),
        ("loss_weights", mx.ones_like, "without a label have a weight"),
        ("plan_schedule", shift_left, "drifted"),
        ("plan_slots", lambda slots: slots + 1, "do not point"),
    ],
)
def test_corrupted_arrays_fail_checks(key, change, expected_message):
    data = open_frames([ROW_WITH_PLAN])
    batch = data.collate([0])
    batch[key] = change(batch[key])
    for view in (cot.show(batch, data), cot.show(batch, data, row=0)):
        assert expected_message in str(view)
        assert expected_message in ParsedPage(view).text


@settings(max_examples=40)
@given(
    speech_row_strategy(), st.booleans(), st.sampled_from(["stretch", "pack"]), st.sampled_from([0, 1]), st.booleans()
)
def test_valid_row_passes_all_checks(source, aligned, mode, lookahead, use_flat):
    options = {"aligned": aligned, "plan_schedule_mode": mode, "plan_lookahead": lookahead}
    view = (open_flat([source], stage=2) if use_flat else open_frames([source], codec="mimi", **options)).show(0)
    assert not re.search("FAILED: (?!plan: was rejected)", str(view))
    assert not re.search('class="check failed">. (?!plan: was rejected)', view.html())


def test_truncated_row_reports_missing_stop():
    assert "no stop" in str(open_frames([make_row(50)], max_seq_len=30, overlong="truncate").show(0))


def test_user_text_is_escaped(tmp_path):
    speech = make_row(
        40,
        prompt=MARKUP_TEXT,
        id=MARKUP_TEXT,
        reasoning=MARKUP_TEXT,
        pace=MARKUP_TEXT,
        plan=[make_word()] * len(MARKUP_TEXT.split()),
    )
    path = write_jsonl(tmp_path / "<img src=x>\x1b[2J.jsonl", [speech, make_row(speaker_id=MARKUP_TEXT)])
    data = open_frames(path, on_error="skip")
    dialogue = open_dialogue([{"conversations": [make_turn(text=MARKUP_TEXT, frames=99)]}])
    for view in (data.show(0), open_flat([speech]).show(0), dialogue.show(0), data):
        page = ParsedPage(view)
        assert_self_contained(page)
        assert "<script>" in page.text
        assert not set("\x1b\x07\u202e") & set(page.text + str(view) + str(data.report))
    assert "[bold red]x[/oops]" in " ".join(str(data.show(0)).split())


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda: open_frames(
            [make_row(1100, 32, "ab " * 60, plan=[make_word(i % 17, frames=1 + i % 7) for i in range(190)])]
        ),
        lambda: open_frames([make_row(40, prompt="<é>" * 500)]),
        lambda: open_flat([make_row(2030, 10)], level_cycle=2, semantic_weight=2),
        lambda: open_dialogue([{"conversations": [make_turn(text="<ab>" * 430, frames=1720)]}]),
    ],
)
def test_long_row_html_size_is_bounded(make_dataset):
    data = make_dataset()
    assert data.lengths[0] > 2000
    assert len(data.show(0).html().encode()) < 300_000


@pytest.mark.parametrize("max_shapes", [None, 16])
def test_iterator_view_matches_batches(max_shapes):
    batches = cot.iterate_batches(open_frames(make_corpus(150)), 4, max_shapes=max_shapes)
    page = ParsedPage(batches)
    masks = [batch["attention_mask"] for batch in batches]
    padding = 1 - sum(mask.sum().item() for mask in masks) / sum(mask.size for mask in masks)
    assert f"{len(masks)} batches" in page.text
    assert f"{padding:.1%} padding" in page.text


def test_batch_map_shows_filler_shapes_and_dtypes():
    data = open_frames([make_row()] * 7)
    batch = next(batch for batch in cot.iterate_batches(data, 4) if batch["row_ids"].min() < 0)
    text = str(cot.show(batch, data))
    assert "filler " + "x" * 17 in text
    assert re.search(r"codes +4 x 17 x 3 +int32", text)
    assert "filler 25.0%" in ParsedPage(cot.show(batch, data)).text
    with pytest.raises(ValueError, match=r"row_ids.*-1"):
        cot.show(batch, data, row=3)


def test_dataset_view_lists_dropped_rows():
    data = open_frames([ROW_WITH_PLAN, make_row(99), make_row(0)], max_seq_len=60, on_error="skip")
    for text in (ParsedPage(data).text, ParsedPage(cot.mix([data, data])).text):
        assert all(part in text for part in ("longer than max_seq_len", "line 3, speech_tokens", "Plan coverage"))
    assert "rows kept" in ParsedPage(data.select([])).text


@pytest.mark.parametrize("missing_module", ["jinja2", "matplotlib"])
def test_views_fall_back_to_text_without_the_notebook_extra(monkeypatch, missing_module):
    monkeypatch.setitem(sys.modules, missing_module, None)
    for name in [name for name in sys.modules if name.startswith("mlx_cot.display")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(cot, "display", raising=False)
    assert re.search(r"<pre>.*&lt;BOS&gt;.*notebook", open_frames([make_row()]).show(0)._repr_html_(), re.DOTALL)


def test_codes_without_a_decoder_get_no_player():
    for codec in (cot.Codec("other", [2048] * 8, 50), None):
        with pytest.raises(ValueError, match="codec"):
            open_frames([make_row()], codec=codec).show(0, audio=True)


@pytest.mark.parametrize("layout", ["frames", "delay", "flat", "dialogue"])
def test_command_shows_rows_and_writes_report(tmp_path, capsys, layout):
    path = write_jsonl(tmp_path / "a.jsonl", make_conversations(5) if layout == "dialogue" else make_corpus(5))
    arguments = ["iterate", str(path), "--tokenizer", "bytes", "--layout", layout, "--show", "2", "--html"]
    for _ in range(2):
        assert main([*arguments, str(tmp_path / "report.html")]) == 0
        assert capsys.readouterr().out.count("ok: labels are unshifted") == 2
    assert_self_contained(ParsedPage((tmp_path / "report.html").read_text(encoding="utf-8")))
    before = path.read_bytes()
    assert (main([*arguments, str(path)]), path.read_bytes()) == (1, before)


def test_example_notebook_runs(tmp_path):
    require_module("mlx_lm")
    notebook = require_module("nbformat").read(ROOT / "examples" / "tour.ipynb", as_version=4)
    require_module("nbclient").NotebookClient(notebook, timeout=300).execute(cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum('class="mlx-cot"' in output.get("data", {}).get("text/html", "") for output in outputs) >= 9
    assert sum(output.get("text", "").count("never") for output in outputs if output.get("name") == "stdout") >= 4


def test_untimed_row_reports_unchecked_word_timing():
    text = str(open_frames([make_row(40, plan=[make_word(frames=7), make_word(frames=8)])]).show(0))
    assert "lines up" not in text
    assert "word timing is not checked" in text
    assert "40 frames of 3 levels, 15 frames planned" in text


@pytest.mark.parametrize("options", [{}, {"aligned": False}, {"plan_lookahead": 0}])
def test_view_and_check_agree_on_word_alignment_accuracy(options):
    # The schedule gives frames 0-9 to the first word and 10-19 to the second. Two of the second's four are earlier.
    timed = make_row(20, plan=[make_word(frames=4) | {"start_frame": 1}, make_word(frames=4) | {"start_frame": 8}])
    untimed = make_row(20, plan=[make_word(frames=4) | {"start_frame": "soon"}, make_word(frames=4)])
    data = open_frames([untimed, timed], **options)
    view = data.select([1]).show(0)
    assert "75% of spoken frames get their own word's plan" in " ".join(str(view).split())
    assert "spoken      |1--   |2--\nword       |1--------|2--------" in str(view)
    assert "not checked" not in str(view)
    assert ">spoken</text>" in view.html()
    assert "not checked" in str(data.show(0))
    assert summarize_word_timing(data) == {"rows": 1, "spoken_frames": 8, "own_frames": 6, "share": 0.75}
    assert all(mx.array_equal(value, data[1][key]) for key, value in data[0].items() if key != "row_ids")


@pytest.mark.parametrize("cot_mode", ["none", "plan"])
def test_a_rejected_or_mismatched_plan_fails_a_check(cot_mode):
    rejected = make_row(plan={"ok": False, "reason": "the audio says <other> words"})
    mismatched = make_row(prompt="one", plan=[make_word() | {"word": "two"}])
    valid = make_row(prompt="one", plan=[make_word()])
    data = cot.FrameDataset([rejected, mismatched, valid], tokenizer="bytes", cot_mode=cot_mode, min_plan_coverage=0)
    assert "FAILED: plan: was rejected: the audio says <other> words" in str(data.show(0))
    assert "&lt;other&gt;" in data.show(0)._repr_html_()
    assert ["FAILED" in str(data.show(index)) for index in (1, 2)] == [True, False]


def test_words_are_numbered_from_1():
    data = cot.FrameDataset([make_row(prompt="one two", plan=[make_word(), make_word()])], tokenizer="bytes")
    assert re.findall(r"(\d+) +(one|two) ", str(data.show(0))) == [("1", "one"), ("2", "two")]
