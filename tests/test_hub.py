"""Downloads into an empty cache, from a mock hub."""

import json
import os
import shutil
import subprocess
import sys
import threading

import huggingface_hub.constants
import pytest
from mock_hub import REPOSITORY, MockHub
from support import ROOT

import mlx_cot as cot
from mlx_cot.errors import DownloadError
from mlx_cot.models.weights import fetch_weights, list_weight_files
from mlx_cot.runtime.hub import download_files, fetch_weight_files
from mlx_cot.tokenization.tokenizer import load_tokenizer
from mlx_cot.utils import fetch_from_hub

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
# Each returns the weight files of a source.
LOADERS = {
    "model": lambda source: list_weight_files(fetch_weights(source)),
    "codec": lambda source: fetch_weight_files(source, [["codec.pth"], ["*.safetensors"]], "the codec"),
}
parametrize_loaders = pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as server:
        server.files = {"config.json": b"{}"} | {name: name.encode() for name in SHARDS}
        overrides = {
            "ENDPOINT": server.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in overrides.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's retry backoff
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def capture_error(function, *arguments):
    with pytest.raises(DownloadError) as caught:
        function(*arguments)
    assert str(caught.value).isprintable()
    return caught.value


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_first_download_accepts_a_very_large_timeout(hub, tmp_path, variable):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path / "home"), variable: "1500000000"}
    program = f"from mlx_cot.utils import fetch_from_hub; fetch_from_hub({REPOSITORY!r})"
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=ROOT, check=True)
    assert {path.name: path.read_bytes() for path in tmp_path.glob("home/hub/*/snapshots/*/*")} == hub.files


@parametrize_loaders
def test_only_weights_are_downloaded_and_the_cache_works_offline(hub, load, caplog):
    hub.files |= {"README.md": b"text", f"._{SHARDS[0]}": b"attributes", "sub/._model.safetensors": b"attributes"}
    paths = load(REPOSITORY)
    assert [path.name for path in paths] == sorted(hub.downloaded_files) == SHARDS
    assert not caplog.records
    hub.drops_connections = True
    assert load(REPOSITORY) == paths


@parametrize_loaders
@pytest.mark.parametrize(("attribute", "value"), [("drops_connections", True), ("api_status", 503)])
def test_connection_and_server_errors_have_kind_network(hub, load, attribute, value):
    setattr(hub, attribute, value)
    error = capture_error(load, REPOSITORY)
    assert (error.kind, error.source) == ("network", REPOSITORY)


@parametrize_loaders
def test_offline_mode_and_gated_repositories_are_distinguished(hub, load, monkeypatch):
    hub.file_errors = dict.fromkeys(SHARDS, (403, "GatedRepo"))
    assert capture_error(load, REPOSITORY).kind == "gated"
    shutil.rmtree(huggingface_hub.constants.HF_HUB_CACHE)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert capture_error(load, REPOSITORY).kind == "offline"


@pytest.mark.parametrize("source", ["owner/absent", "not a name", "./absent", ""])
def test_unknown_sources_are_not_found(hub, source):
    error = capture_error(download_files, source, ["*"])
    assert error.kind == "not_found"
    assert isinstance(error, FileNotFoundError)


@parametrize_loaders
def test_interrupted_download_is_incomplete_until_it_is_retried(hub, load):
    download_files(REPOSITORY, [SHARDS[0]])
    hub.truncated_files = {SHARDS[1]}
    assert capture_error(load, REPOSITORY).kind == "network"
    hub.drops_connections = True
    assert capture_error(load, REPOSITORY).kind == "incomplete"
    hub.drops_connections, hub.truncated_files = False, set()
    assert [path.read_text() for path in load(REPOSITORY)] == SHARDS


@parametrize_loaders
@pytest.mark.parametrize("cached_file", ["config.json", SHARDS[0]])
def test_partial_cache_without_a_file_listing_is_incomplete(hub, load, cached_file):
    huggingface_hub.hf_hub_download(REPOSITORY, cached_file)
    hub.drops_connections = True
    assert capture_error(load, REPOSITORY).kind == "incomplete"
    assert capture_error(fetch_from_hub, REPOSITORY, SHARDS[1]).kind == "incomplete"


def test_repository_without_weights_is_not_a_download_error(hub):
    hub.files = {"config.json": b"{}"}
    with pytest.raises(ValueError, match=REPOSITORY):
        LOADERS["model"](REPOSITORY)
    with pytest.raises(FileNotFoundError) as caught:
        LOADERS["codec"](REPOSITORY)
    assert not isinstance(caught.value, DownloadError)


@parametrize_loaders
def test_local_directory_is_checked_for_completeness(load, tmp_path):
    for name in (SHARDS[0], f"._{SHARDS[0]}", f"._{SHARDS[1]}"):
        (tmp_path / name).write_text("content")
    assert capture_error(load, str(tmp_path)).kind == "incomplete"
    (tmp_path / SHARDS[1]).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert capture_error(load, str(tmp_path)).kind == "incomplete"
    (tmp_path / SHARDS[1]).write_text("content")
    assert [path.name for path in load(str(tmp_path))] == SHARDS


@pytest.mark.parametrize("subdirectory", ["", "text/"])
@pytest.mark.parametrize("has_config", [False, True])
def test_tokenizer_downloads_only_tokenizer_files(hub, tmp_path, subdirectory, has_config):
    definition = load_tokenizer("bytes").definition.tobytes()
    tokenizer_files = {
        f"{subdirectory}tokenizer.json": definition,
        f"{subdirectory}tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}).encode(),
    }
    if has_config:
        tokenizer_files[f"{subdirectory}config.json"] = b"{}"
    hub.files = tokenizer_files | {"model.safetensors": b"weights", "tokenizer.safetensors": b"audio weights"}
    name = f"{REPOSITORY}/{subdirectory}".rstrip("/")
    hub.drops_connections = True
    with pytest.raises(cot.DataError) as caught:
        cot.Vocab(name, cache_dir=tmp_path)
    assert caught.value.__cause__.kind == "network"
    hub.drops_connections = False
    assert cot.Vocab(name, cache_dir=tmp_path).encode("hi") == list(b"hi")
    assert sorted(hub.downloaded_files) == sorted(tokenizer_files)


def test_no_other_module_calls_the_hub_client():
    paths = [*ROOT.glob("mlx_cot/**/*.py"), *ROOT.glob("scripts/**/*.py"), ROOT / "tests/support.py"]
    callers = [
        path.name for path in paths if any(f"{name}_download" in path.read_text() for name in ("snapshot", "hub"))
    ]
    assert callers == ["hub.py"]
