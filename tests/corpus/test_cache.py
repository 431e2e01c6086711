"""The cache never serves a corrupt or stale batch."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys

import pytest
import tokenizers
from rows import collate_all, make_corpus, make_row, open_flat, open_frames, write_jsonl
from support import run_module

import mlx_cot as cot
from mlx_cot.corpus import reader
from mlx_cot.storage import cache, columns

ROWS = make_corpus(20)
ASCII_TOKENIZER = tokenizers.Tokenizer(
    tokenizers.models.BPE({letter: ord(letter) for letter in map(chr, range(128))}, [])
)


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_COT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "corpus" / "a.jsonl", ROWS)


@pytest.fixture
def parsed_files(monkeypatch):
    """The names of the files that have been parsed."""
    names, read_file = [], reader.read_file

    def record_read(file, schema):
        names.append(file.name)
        yield from read_file(file, schema)

    monkeypatch.setattr(reader, "read_file", record_read)
    return names


def list_entries():
    return sorted(entry for cached in cache.list_cached_sources() for entry in cached.entries)


def start_python(program, *arguments, shell=""):
    line = ["bash", "-c", f'{shell}\nexec "$@"', "-", sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_changing_options_or_tokenizer_does_not_reparse(path, parsed_files):
    first = collate_all(open_frames(path))
    open_flat(path, lambda_r=1)
    open_frames(path, cot_mode="tags", levels=2, max_seq_len=99, aligned=False)
    assert collate_all(open_frames(path, tokenizer=ASCII_TOKENIZER)) == collate_all(
        open_frames(ROWS, tokenizer=ASCII_TOKENIZER)
    )
    assert collate_all(open_frames(path)) == first
    assert parsed_files == ["a.jsonl"]
    assert list_entries() == ["plans", "plans", "rows", "tokens", "tokens", "words", "words"]


@pytest.mark.parametrize("in_directory", [False, True])
def test_edit_with_same_size_and_mtime_invalidates_cache(path, in_directory):
    write_jsonl(
        path, [make_row(prompt="a" * 999)] * 400 + [make_row(prompt="old")] + [make_row(prompt="a" * 999)] * 333
    )
    source = write_jsonl(path.with_name("b.jsonl"), [make_row()]).parent if in_directory else path
    old, status, before = open_frames(source), path.stat(), list_entries()
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(b"old"))
        file.write(b"new")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    new = open_frames(source)
    assert (old.decode(old[400]).prompt, new.decode(new[400]).prompt) == ("old", "new")
    assert list_entries() == before


def test_new_format_version_rebuilds_cache(path, parsed_files, monkeypatch):
    open_frames(path)
    before = list_entries()
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
    open_frames(path)
    assert (parsed_files, list_entries()) == (["a.jsonl"] * 2, before)


def test_file_modified_during_read_is_rejected(path, monkeypatch):
    read_file = reader.read_file

    def read_then_modify(file, schema):
        yield from read_file(file, schema)
        write_jsonl(path, ROWS[:3])

    with monkeypatch.context() as patch:
        patch.setattr(reader, "read_file", read_then_modify)
        with pytest.raises(cot.DataError, match="changed", check=lambda error: error.file == str(path)):
            open_frames(path)
    assert len(open_frames(path)) == 3


def flip_bit(file):
    status, content = file.stat(), bytearray(file.read_bytes())
    if content:
        content[len(content) // 9] ^= 1
        file.write_bytes(content)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "corrupt_file", [flip_bit, os.unlink, lambda file: os.truncate(file, file.stat().st_size // 2)]
)
def test_corrupt_cache_file_is_rebuilt(path, cache_root, corrupt_file):
    write_jsonl(path.with_name("b.jsonl"), ROWS[:3])
    expected = collate_all(open_frames(path.parent))
    for file in sorted(cache_root.glob("*/*")):
        if file.exists():
            corrupt_file(file)
        assert collate_all(open_frames(path.parent)) == expected


def test_cache_recovers_from_sigkill_during_build(path, cache_root):
    program = """
import os, sys, mlx_cot as cot
from mlx_cot.storage.columns import ColumnWriter
ColumnWriter.finish = lambda self: os.kill(os.getpid(), 9)
cot.FrameDataset(sys.argv[1], tokenizer="bytes")
"""
    killed = start_python(program, path)
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    assert list(cache_root.glob("*/.partial-*"))
    assert collate_all(open_frames(path)) == collate_all(open_frames(ROWS))
    assert not list(cache_root.glob("*/.partial-*"))


def test_full_disk_leaves_no_partial_entry(path, cache_root):
    program = "import sys, mlx_cot.iterate as command; sys.exit(command.main([sys.argv[1], '--tokenizer', 'bytes']))"
    full = start_python(program, path, shell="ulimit -f 2")  # writes past 2 kB fail
    message = full.communicate()[1]
    assert (full.returncode, "cannot write to the cache" in message, "Traceback" in message) == (1, True, False)
    assert not list(cache_root.glob("*/.partial-*"))
    assert collate_all(open_frames(path)) == collate_all(open_frames(ROWS))


def test_source_is_never_modified(path):
    path.chmod(0o444)
    path.parent.chmod(0o555)
    before = (path.stat().st_ctime_ns, path.parent.stat().st_ctime_ns)
    assert len(open_frames(path.parent)) == len(ROWS)
    assert (path.stat().st_ctime_ns, path.parent.stat().st_ctime_ns) == before


def test_concurrent_processes_build_once(path):
    program = """
import sys, time, mlx_cot as cot
from mlx_cot.corpus import reader
def read_slowly(file, schema, read_file=reader.read_file):
    print("parsed")
    time.sleep(1)
    yield from read_file(file, schema)
reader.read_file = read_slowly
print(cot.FrameDataset(sys.argv[1], tokenizer="bytes").collate(range(20))["codes"].sum().item())
"""
    lines = [
        line for process in [start_python(program, path) for _ in range(4)] for line in process.communicate()[0].split()
    ]
    assert sorted(lines) == [str(open_frames(ROWS).collate(range(20))["codes"].sum().item())] * 4 + ["parsed"]


def test_adding_a_shard_parses_only_that_shard(path, parsed_files):
    write_jsonl(path.with_name("c.jsonl"), ROWS[:2])
    open_frames(path.parent)
    write_jsonl(path.with_name("b.jsonl"), ROWS[5:9])
    assert collate_all(open_frames(path.parent)) == collate_all(open_frames(ROWS + ROWS[5:9] + ROWS[:2]))
    assert parsed_files == ["a.jsonl", "c.jsonl", "b.jsonl"]
    assert list_entries().count("rows") == 4  # each shard's, and their join


def test_many_shards_fit_file_descriptor_limit(tmp_path):
    for index in range(1000):
        write_jsonl(tmp_path / "shards" / f"{index}.jsonl", [make_row(speaker_id=index)])
    program = """
import sys, mlx_cot as cot
batches = cot.iterate_batches(cot.FrameDataset(sys.argv[1], tokenizer="bytes"), 50, shuffle=False)
print([speaker for batch in batches for speaker in batch["speaker_ids"].tolist()])
"""
    output, errors = start_python(program, tmp_path / "shards", shell="ulimit -n 256").communicate()
    assert output.strip() == str(list(range(1000))), errors


def test_listing_and_clearing(path, cache_root):
    data = open_frames(path)
    expected = collate_all(data)
    open_frames(write_jsonl(path.with_name("b.jsonl"), ROWS[:1]))
    user_file = write_jsonl(cache_root / "mine" / "keep.jsonl", [])
    listed = json.loads(run_module("cache", "list", "--json").stdout)
    assert [source["source"] for source in listed["sources"]] == [str(path), str(path.with_name("b.jsonl"))]
    assert run_module("cache", "clear", path).returncode == 0
    assert len(cache.list_cached_sources()) == 1
    assert "cleared" in run_module("cache", "clear").stdout
    assert list(cache_root.iterdir()) == [user_file.parent]
    assert collate_all(data) == collate_all(pickle.loads(pickle.dumps(data))) == expected


def count_files_per_source():
    return sorted(len(cached.source.split("\n")) for cached in cache.list_cached_sources())


def test_growing_shard_list_keeps_one_joined_entry(tmp_path):
    shards = []
    for number in range(6):
        shards.append(write_jsonl(tmp_path / "c" / f"{number}.jsonl", ROWS[:3]))
        open_frames(shards)
    assert count_files_per_source() == [1] * 6 + [6]
    for start in range(4):
        open_frames([shards[0], *shards[start + 1 : start + 3]])
    assert count_files_per_source() == [1] * 6 + [3] * 3


def test_entries_of_deleted_files_are_evicted(path, tmp_path):
    other = write_jsonl(tmp_path / "b.jsonl", ROWS)
    kept = open_frames([path, other])
    other.unlink()
    open_frames(write_jsonl(tmp_path / "c.jsonl", ROWS))
    assert count_files_per_source() == [1, 1]
    assert collate_all(kept) == collate_all(open_frames(ROWS + ROWS))


def test_build_survives_cache_deletion(tmp_path, cache_root, monkeypatch):
    rows = [row | {"speaker": "ada", "speaker_id": 0} for row in ROWS]
    shards = [write_jsonl(tmp_path / f"{number}.jsonl", rows) for number in range(2)]
    expected, write_column = collate_all(open_frames(rows + rows)), columns.ColumnWriter._write_values

    def delete_cache_then_write(*arguments):
        shutil.rmtree(cache_root, ignore_errors=True)
        write_column(*arguments)

    monkeypatch.setattr(columns, "_SPOOL_BYTES", 10)
    monkeypatch.setattr(columns.ColumnWriter, "_write_values", delete_cache_then_write)
    assert collate_all(open_frames(shards)) == expected
