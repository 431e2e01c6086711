"""Extra columns, filter, map, and a layout written outside the package."""

import gzip
import inspect
import json
import pydoc
import re
import threading
from itertools import islice

import mlx.core as mx
import numpy as np
import pytest
from rows import (
    collate_all,
    make_conversations,
    make_corpus,
    make_row,
    open_dialogue,
    open_flat,
    open_frames,
    to_lists,
    write_jsonl,
)
from support import ROOT, require_module

import mlx_cot as cot
from mlx_cot.__main__ import main
from mlx_cot.codecs import SoundCodec
from mlx_cot.layouts import registry

EXTRA_COLUMNS = ["language_id", "embedding", "clean"]
ROWS = [
    source_row | {"language_id": 2**24 + 1 + index % 2, "embedding": [index, 0.5], "clean": index % 3 == 0}
    for index, source_row in enumerate(make_corpus(30, longest=12))
]


def add_noise(batch, key):
    return batch | {"noise": mx.random.uniform(shape=batch["row_ids"].shape, key=key)}


def assert_columns_follow_rows(data):
    by_id = {source_row["id"]: source_row for source_row in ROWS}
    for batch in cot.iterate_batches(data, 4, prefetch=2, rank=1, world_size=2):
        assert [batch[name].dtype for name in EXTRA_COLUMNS] == [mx.int32, mx.float32, mx.bool_]
        for batch_index, index in enumerate(batch["row_ids"].tolist()):
            expected = (
                by_id[data.source_of(index)["id"]]
                if index >= 0
                else dict(zip(EXTRA_COLUMNS, (0, [0, 0], 0), strict=True))
            )
            assert [batch[name][batch_index].tolist() for name in EXTRA_COLUMNS] == [
                expected[name] for name in EXTRA_COLUMNS
            ]


@pytest.mark.parametrize("layout", [open_frames, open_flat])
def test_columns_follow_their_rows_through_select_split_and_mix(layout):
    data, other = (layout(part, extra_columns=EXTRA_COLUMNS) for part in (ROWS[:21], ROWS[21:]))
    mixed = cot.mix([data.select([5, 3, 9]), other], speakers="shared")
    for dataset in (data, data.split(0.4)[1], mixed, mixed.split(0.4)[0]):
        assert_columns_follow_rows(dataset)
    assert data[3]["embedding"].tolist() == [3, 0.5]
    assert data.spec.keys["embedding"] == cot.Key(mx.float32, 0, (2,))
    with pytest.raises(ValueError, match="extra_columns"):
        cot.mix([data, layout(ROWS)], speakers="shared")


def test_columns_are_the_same_from_every_kind_of_source(tmp_path, capsys):
    arrow, parquet = require_module("pyarrow"), require_module("pyarrow.parquet")
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    parquet.write_table(arrow.Table.from_pylist(ROWS), tmp_path / "c.parquet")
    shards = [write_jsonl(tmp_path / "shards" / f"{start}.jsonl", ROWS[start : start + 15]) for start in (0, 15)]
    meta = [
        {k: v for k, v in r.items() if k not in EXTRA_COLUMNS} | {"meta": json.dumps({k: r[k] for k in EXTRA_COLUMNS})}
        for r in ROWS
    ]
    tables = [require_module("pandas").DataFrame(ROWS), arrow.Table.from_pylist(ROWS)]
    expected = collate_all(open_frames(ROWS, extra_columns=EXTRA_COLUMNS))
    assert "embedding" not in open_frames(path)[0]
    for source in (
        path,
        tmp_path / "b.jsonl.gz",
        tmp_path / "c.parquet",
        shards,
        write_jsonl(tmp_path / "m", meta),
        *tables,
    ):
        assert collate_all(open_frames(source, extra_columns=EXTRA_COLUMNS)) == expected
    assert main(["iterate", str(path), "--tokenizer", "bytes", "--extra-columns", "clean,nope"]) == 1
    assert "line 1, nope: is missing" in capsys.readouterr().err


def test_dialogue_rows_support_extra_columns():
    data = open_dialogue(
        [source_row | {"score": index / 2} for index, source_row in enumerate(make_conversations(3))],
        extra_columns=["score"],
    )
    assert data.collate([2, 1])["score"].tolist() == [1, 0.5]


@pytest.mark.parametrize("value", [None, float("nan"), "7", [1, 2], [], [[1]], [1, [2]], 2**31, 2**70, {"a": 1}])
def test_invalid_column_value_reports_its_row(tmp_path, value):
    path = write_jsonl(tmp_path / "a.jsonl", [make_row(score=1), make_row(score=value), make_row(score=2)])
    with pytest.raises(cot.DataError) as caught:
        open_frames(path, extra_columns=["score"])
    assert (caught.value.line, caught.value.field) == (2, "score")
    assert open_frames(path, extra_columns=["score"], on_error="skip").columns["score"].tolist() == [1, 2]


def test_invalid_extra_columns_raise():
    with pytest.raises(ValueError, match=r"extra_columns.*'clean'"):
        open_frames(ROWS, extra_columns="clean")
    with pytest.raises(ValueError, match=r"extra_columns.*'labels'"):
        open_frames([make_row(labels=1)], extra_columns=["labels"])


def test_changed_column_invalidates_state():
    state = cot.iterate_batches(open_frames([make_row(score=1)], extra_columns=["score"])).state_dict()
    assert cot.iterate_batches(open_frames([make_row(score=2)], extra_columns=["score"])).differences(state)


def test_filter():
    data = open_frames(ROWS, extra_columns=EXTRA_COLUMNS)
    kept = data.filter(lambda columns: columns["clean"] & (columns["frames"] > 3))
    expected = [source_row["id"] for source_row in ROWS if source_row["clean"] and len(source_row["speech_tokens"]) > 3]
    assert [kept.source_of(index)["id"] for index in range(len(kept))] == expected
    with pytest.raises(ValueError, match=r"filter.*bool.*int"):
        data.filter(lambda columns: columns["language_id"])
    with pytest.raises(KeyError, match="no row has a field"):
        data.filter(lambda columns: columns["other"] == 0)


def test_map_key_depends_on_seed_epoch_and_rows():
    data = open_frames(ROWS).map(add_noise)

    def collect_noise(**options):
        batches = cot.iterate_batches(data, 10, shuffle=False, max_shapes=None, epochs=2, **options)
        return [tuple(batch["noise"].tolist()) for batch in batches]

    assert len({*collect_noise(), *collect_noise(seed=1)}) == 12
    assert collect_noise() == collect_noise(prefetch=3)
    assert collect_noise()[2] == tuple(data.collate(range(20, 30))["noise"].tolist())
    assert data[4]["noise"].tolist() == data.collate([4])["noise"].item()
    assert list(data.spec.keys) == list(data[0])
    twice = data.map(lambda batch, key: add_noise(batch, key) | {"before": batch["noise"]})[0]
    assert twice["noise"].item() != twice["before"].item()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_mapped_run_resumes_exactly_on_the_consumers_thread(prefetch):
    threads = set()

    def record_thread(batch, key):
        threads.add(threading.current_thread())
        return add_noise(batch, key)

    parts = open_frames(ROWS).map(record_thread).split(0.4)
    data = cot.mix(parts, [1, 2], speakers="shared").filter(lambda columns: columns["frames"] > 1)
    whole, first, second = (cot.iterate_batches(data, 4, epochs=2, max_shapes=2, prefetch=prefetch) for _ in range(3))
    received = list(islice(first, 9))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    received += second
    assert list(map(to_lists, received)) == list(map(to_lists, whole))
    assert len({tuple(array.shape for array in batch.values()) for batch in received}) <= 2
    assert threads == {threading.current_thread()}


def test_source_map_applies_only_to_its_rows():
    data = open_frames(ROWS)
    doubled = data.map(lambda batch, key: batch | {"loss_weights": 2 * batch["loss_weights"]})
    mixed = cot.mix([data, doubled], speakers="shared").collate([31, 1])["loss_weights"]
    assert mixed.tolist() == [(factor * data[1]["loss_weights"]).tolist() for factor in (2, 1)]
    with pytest.raises(ValueError, match="key 'noise'"):
        cot.mix([data, data.map(add_noise)], speakers="shared")[0]


def test_failing_map_loses_no_batch():
    results = [None]
    batches = cot.iterate_batches(open_frames(ROWS).map(lambda batch, key: results.pop() if results else batch), 10)
    with pytest.raises(TypeError, match=r"map.*\bdict\b"):
        next(batches)
    assert len(list(batches)) == 3


@pytest.mark.parametrize("method", ["collate", "__getitem__"])
def test_overriding_collate_or_getitem_raises(method):
    data = type("Mine", (cot.FrameDataset,), {method: lambda self, rows: {}})(ROWS, tokenizer="bytes")
    for use in (cot.iterate_batches, lambda data: cot.mix([data.select([0])])):
        with pytest.raises(TypeError, match=rf"overrides {method}.*data\.map"):
            use(data)


@pytest.fixture
def transcription(monkeypatch):
    """The manual's example."""
    page = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    code = next(code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "RowLayout" in code)
    assert len(code.splitlines()) < 60
    assert not re.search(r"\b_\w|mlx_cot\.", code)
    monkeypatch.setattr(registry, "_LAYOUTS", dict(registry._LAYOUTS))
    names = {"cot": cot, "mx": mx}
    exec(code, names)
    return names["layout"]


def test_custom_layout_iterates_resumes_and_displays(transcription, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    data = transcription.open(path, tokenizer="bytes", extra_columns=EXTRA_COLUMNS)
    decoded = data.decode(data[3])
    assert decoded.prompt == ROWS[3]["prompt"]
    assert decoded.codes.T.tolist() == [ROWS[3]["speech_tokens"], *ROWS[3]["residual_codes"]]
    assert_columns_follow_rows(cot.mix(data.split(0.5), speakers="shared"))

    whole, first, second = (cot.iterate_batches(data, max_tokens=200, epochs=2) for _ in range(3))
    received = list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert list(map(to_lists, [*received, *second])) == list(map(to_lists, whole))

    for view in (data.show(0), cot.show(received[0], data)):
        assert "transcription layout" in str(view)
        assert "the stop is trained" in view.html()
    assert "transcription layout" in data._repr_html_()
    assert cot.Spec.from_json(data.spec.to_json(), data.vocab).open(path).spec == data.spec
    for command in ("iterate", "check"):
        assert main([command, str(path), "--layout", "transcription", "--tokenizer", "bytes"]) == 0


def test_custom_layout_with_wrong_lengths_raises(transcription, monkeypatch):
    monkeypatch.setattr(transcription, "lengths", lambda sizes, options: sizes.frames + sizes.prompt + 4)
    with pytest.raises(ValueError, match="keys and lengths"):
        transcription.open(ROWS, tokenizer="bytes")[0]
    monkeypatch.setattr(transcription, "name", "flat")
    with pytest.raises(ValueError, match=r"layout '(frames|flat|dialogue)'"):
        cot.register_layout(transcription)


def test_player_uses_the_codec_object_in_every_layout():
    decoded_codes = []

    class Beeps(SoundCodec):
        sample_rate = 8000

        def decode(self, codes):
            decoded_codes.append(codes.tolist())
            return np.zeros(80 * len(codes), np.float32)

    codec, conversation = Beeps("beeps", (1024,) * 16, 12.5), make_conversations(1, seed=5)
    for data in (open_frames([make_row(2, 2)], codec=codec, aligned=False), open_dialogue(conversation, codec=codec)):
        assert "<audio" in data.show(0, audio=True).html()
    expected_codes = [frame[:16] for turn in conversation[0]["conversations"] for frame in turn["audio_codes"]]
    assert decoded_codes == [[[0, 100], [1, 101]], expected_codes]


@pytest.mark.parametrize(
    ("owner", "option", "default"),
    [
        (cot.FrameDataset, "plan_weight", 1.0),
        (cot.FlatDataset, "lambda_r", 0.3),
        (cot.DialogueDataset, "channels", 16),
        (cot.iterate_batches, "max_shapes", 16),
    ],
)
def test_signatures_and_help_show_the_options(owner, option, default):
    parameters = inspect.signature(owner).parameters
    assert parameters[option].default == default
    assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values())
    assert re.search(rf"  {option}: \w+:? \w+", pydoc.plain(pydoc.render_doc(owner)))
