"""Every source format gives the same batches as the canonical JSONL file."""

import gzip
import json
import os
import re

import mlx.core as mx
import numpy as np
import pytest
from rows import (
    collate_all,
    decode_tokens,
    make_conversations,
    make_corpus,
    make_row,
    open_dialogue,
    open_flat,
    open_frames,
    write_jsonl,
)
from support import require_module, run_module

import mlx_cot as cot

ROWS = make_corpus(9)
ROWS[3]["prompt"] = "Łódź \u2028 你好 \x85"
CANONICAL_JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
OPTIONAL = ("reasoning", "pace", "pitch", "emotion_label", "speaker_id", "prosody_vec", "plan", "codec")


def serialize_rows(transform):
    return "".join(json.dumps(transform(row)) + "\n" for row in ROWS)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return collate_all(open_frames(write_jsonl(tmp_path_factory.mktemp("clean") / "a.jsonl", ROWS)))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(CANONICAL_JSONL, id="unescaped text"),
        pytest.param("\ufeff" + CANONICAL_JSONL, id="BOM"),
        pytest.param("\ufeff" + CANONICAL_JSONL.replace("\n", "\n\ufeff"), id="files with BOMs joined"),
        pytest.param(CANONICAL_JSONL.replace("\n", "\r\n"), id="CRLF"),
        pytest.param("\n \n" + CANONICAL_JSONL.replace("\n", " \n\t\r\n"), id="blank lines"),
        pytest.param(CANONICAL_JSONL.rstrip("\n"), id="no final newline"),
        pytest.param(serialize_rows(lambda row: row | {"mos": {"a": [1]}, "meta": "free text"}), id="unknown keys"),
        pytest.param(serialize_rows(lambda row: row | {"f0": float("nan"), "snr": float("inf")}), id="bare NaN"),
        pytest.param(serialize_rows(lambda row: dict.fromkeys(OPTIONAL) | row), id="null for missing"),
        pytest.param(serialize_rows(lambda row: dict.fromkeys(OPTIONAL, float("nan")) | row), id="NaN for missing"),
        pytest.param(re.sub(r"(?<=[ \[])(\d+)(?=[,\]}])", r"\1.0", CANONICAL_JSONL), id="whole floats"),
    ],
)
def test_jsonl_variants_give_same_batches(tmp_path, expected, text):
    (tmp_path / "a.jsonl").write_bytes(text.encode())
    assert collate_all(open_frames(tmp_path / "a.jsonl")) == expected


@pytest.mark.parametrize("name", ["a.jsonl.gz", "A.JSONL.GZ", "A.JSONL", "a.txt", "we[i]rd *? é 你\n.jsonl"])
def test_unusual_file_names_are_read(tmp_path, expected, name):
    (tmp_path / name).write_bytes(
        gzip.compress(CANONICAL_JSONL.encode()) if name.lower().endswith("gz") else CANONICAL_JSONL.encode()
    )
    assert collate_all(open_frames(str(tmp_path / name))) == expected


def test_shard_order_is_stable(tmp_path, expected):
    directory = tmp_path / "set [1]"
    parts = {"part-2.JSONL": ROWS[:2], "part-9.jsonl": [], "part-10.jsonl": ROWS[2:7], "part-11.jsonl": ROWS[7:]}
    paths = [write_jsonl(directory / name, rows) for name, rows in parts.items()]
    (directory / "._part-2.jsonl").write_bytes(b"\0\5\26\7")
    (directory / "notes.json").write_text("{}")
    for source in (directory, f"{directory}/part-*", paths, iter(paths), (str(paths[0]), f"{directory}/part-1?.jsonl")):
        assert collate_all(open_frames(source)) == expected
    assert open_frames(directory).source_of(2) == {"file": str(paths[2]), "line": 1, "id": "0-2"}
    assert open_frames(paths[::-1]).source_of(0)["id"] == "0-7"


def test_duplicate_files_are_rejected(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    with pytest.raises(cot.DataError, match=r"mix\(\)", check=lambda error: error.file == str(path)):
        open_frames([path, tmp_path])
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(cot.DataError, match=r": .*a\.jsonl", check=lambda error: error.file == f"{path}.gz"):
        open_frames(tmp_path)


@pytest.mark.parametrize(
    "array",
    [list, np.array, mx.array, lambda x: np.array(x, np.float32), lambda x: [np.int16(v) for v in np.array(x)]],
)
def test_iterables_of_dicts(expected, array):
    def convert_row(row):
        arrays = {key: array(row[key]) for key in ("speech_tokens", "residual_codes")}
        numbers = {"speaker_id": np.int64(row["speaker_id"])} if "speaker_id" in row else {}
        return row | arrays | numbers

    assert collate_all(open_frames(map(convert_row, ROWS))) == expected


@pytest.mark.parametrize("format_type", [None, "numpy"])
def test_hugging_face_dataset(expected, format_type):
    datasets = require_module("datasets")
    assert collate_all(open_frames(datasets.Dataset.from_list(ROWS).with_format(format_type))) == expected


def write_parquet(path, rows, schema=None):
    arrow = require_module("pyarrow")
    table = arrow.Table.from_pylist(rows, schema)
    require_module("pyarrow.parquet").write_table(table, path, row_group_size=4, compression="zstd")
    return path


def test_nested_parquet(tmp_path, expected):
    assert collate_all(open_frames(write_parquet(tmp_path / "a.PARQUET", ROWS))) == expected
    rows = [make_row(), make_row(levels=1)]
    assert collate_all(open_flat(write_parquet(tmp_path / "b.parquet", rows))) == collate_all(open_flat(rows))


def test_published_parquet(tmp_path, expected):
    arrow = require_module("pyarrow")
    codes = arrow.list_(arrow.int16())
    columns = {"speech_tokens": codes, "residual_codes": arrow.list_(codes), "speaker_id": arrow.int32()}
    columns |= dict.fromkeys(("prompt", "reasoning", "pace", "plan", "meta"), arrow.string())

    def to_published_row(row):
        meta = {key: row[key] for key in row.keys() - columns.keys() | row.keys() & {"pace"}}
        plan = json.dumps(row["plan"] | {"f0": float("nan")}) if "plan" in row else None
        return row | {"plan": plan, "pace": None, "prosody_vec": None, "meta": json.dumps(meta | {"prompt": "lost"})}

    rows = list(map(to_published_row, ROWS))
    assert collate_all(open_frames(write_parquet(tmp_path / "a.parquet", rows, arrow.schema(columns)))) == expected
    assert (
        collate_all(open_frames(rows)) == collate_all(open_frames(write_jsonl(tmp_path / "a.jsonl", rows))) == expected
    )


@pytest.mark.parametrize(
    ("transform", "field"),
    [
        ({"speech_tokens": [1, None, 3, 4]}, "speech_tokens[1]"),
        ({"residual_codes": [[1, 2, 3, 4], [1, 2, -3, 4]]}, "residual_codes[1][2]"),
        ({"residual_codes": [[1, 2, 3, 4], [1]]}, "residual_codes[1]"),
        ({"speech_tokens": [1, 2, 3, 70000]}, "speech_tokens[3]"),
        ({"prompt": None}, "prompt"),
    ],
)
def test_parquet_errors_report_row_and_field(tmp_path, transform, field):
    with pytest.raises(cot.DataError) as exc_info:
        open_frames(write_parquet(tmp_path / "a.parquet", [make_row()] * 5 + [make_row() | transform]))
    assert (exc_info.value.line, exc_info.value.field) == (6, field)


def test_dialogue_from_every_source(tmp_path):
    rows = [{"ref_audio_codes": None} | row for row in make_conversations(9)]
    arrays = [
        row | {"conversations": [t | {"audio_codes": np.array(t["audio_codes"])} for t in row["conversations"]]}
        for row in rows
    ]
    shards = [write_jsonl(tmp_path / "a.jsonl", rows[:4]), write_parquet(tmp_path / "b.parquet", rows[4:])]
    assert collate_all(open_dialogue(arrays)) == collate_all(open_dialogue(rows)) == collate_all(open_dialogue(shards))


def test_optional_field_may_first_appear_in_later_chunk(tmp_path):
    late = make_row(speaker_id=7, prosody_vec=[1] * 6)
    batch = open_frames(write_jsonl(tmp_path / "a.jsonl", [make_row()] * 1500 + [late])).collate([0, 1500])
    assert (batch["speaker_ids"].tolist(), batch["prosody_vecs"][:, 0].tolist()) == ([-1, 7], [0, 1])


def test_tags_are_kept_as_written():
    text = decode_tokens(open_flat([make_row(emotion_label="Quietly  Amused", pace="<EOS>")], cot_mode="tags"))
    assert "EMO=Quietly  Amused PACE=<EOS> PITCH=normal" in text


def test_reading_is_locale_independent(tmp_path):
    path = tmp_path / "é.jsonl"
    path.write_bytes(CANONICAL_JSONL.encode())
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = run_module("iterate", path, "--tokenizer", "bytes", "--show", 4, env=ascii_only)
    assert (result.returncode, "9 kept of 9" in result.stdout) == (0, True), result.stderr


def test_empty_parquet_columns(tmp_path):
    arrow = require_module("pyarrow")
    codes = arrow.list_(arrow.int16())
    words = arrow.list_(arrow.struct({"dur_bin": arrow.int8()}))
    schema = {"prompt": arrow.large_string(), "speech_tokens": arrow.list_(arrow.int16(), 4), "plan": words}
    rows = [make_row(levels=1, residual_codes=[], plan=[]), make_row(levels=1)]
    path = write_parquet(
        tmp_path / "a.parquet", rows, arrow.schema(schema | {"residual_codes": arrow.large_list(codes)})
    )
    assert collate_all(open_frames(path)) == collate_all(open_frames(rows))
    with pytest.raises(
        cot.DataError,
        match="rename 'text'",
        check=lambda error: (error.kind, error.line, error.field) == ("missing field", 1, "prompt"),
    ):
        open_frames(write_parquet(tmp_path / "b.parquet", [{"text": "a"}]))
