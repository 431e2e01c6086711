"""Getting weights, and the published Fish and MOSS ones wherever they download."""

import json
from fractions import Fraction
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import GatedRepoError
from support import require_download, require_module

import mlx_cot as cot
from mlx_cot.audio.listening import decode_codes
from mlx_cot.audio.waveform import Waveform
from mlx_cot.codecs import PRESETS
from mlx_cot.errors import SourceNotFoundError
from mlx_cot.runtime.torch_file import read_torch_file


def test_gated_repository_error_names_license_and_url(monkeypatch):
    def raise_gated_error(*arguments, **keywords):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_gated_error)
    monkeypatch.setenv("MLX_COT_FISH_WEIGHTS", "owner/gated")
    with pytest.raises(OSError, match=r"non-commercial.*accept its license at \S+/owner/gated, log in"):
        decode_codes([[0]], "fish")


@pytest.mark.parametrize("name", PRESETS)
def test_missing_and_corrupt_weights_raise(name, tmp_path):
    require_module("mlx_audio")
    with pytest.raises(SourceNotFoundError):
        decode_codes([[0]], PRESETS[name].with_weights(tmp_path / "absent"))
    codec = PRESETS[name].with_weights(tmp_path)
    with pytest.raises(OSError, match=r"it needs .*safetensors"):
        decode_codes([[0]], codec)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_text("corrupt")
    with pytest.raises(ValueError, match=f"weights.*codec '{name}'"):
        decode_codes([[0]], codec)
    before = codec.fingerprint
    (tmp_path / "model.safetensors").write_text("Damaged")
    assert codec.fingerprint != before


def test_torch_files_are_read_as_torch_reads_them(tmp_path):
    torch = require_module("torch")
    grid = torch.arange(12.0).reshape(3, 4)
    tensors = {"view": grid.T[1:], "half": grid.bfloat16(), "mask": grid > 4, "step": torch.tensor(7)}
    tensors |= torch.nn.Linear(2, 3).state_dict()
    torch.save(tensors, tmp_path / "a.pth")
    actual = read_torch_file(tmp_path / "a.pth")
    assert {name: value.tolist() for name, value in actual.items()} == {k: v.tolist() for k, v in tensors.items()}
    torch.save(torch.nn.Linear(2, 3).state_dict(), tmp_path / "a.pth")
    assert list(read_torch_file(tmp_path / "a.pth")) == ["weight", "bias"]

    torch.save({"other": Fraction(1, 2)}, tmp_path / "a.pth")
    with pytest.raises(ValueError, match=r"fractions\.Fraction"):
        read_torch_file(tmp_path / "a.pth")


@pytest.mark.parametrize("name", ["fish", "moss"])
def test_published_weights_reconstruct_speech(name):
    """Gated or gigabytes large, so this skips even where every other test must run."""
    require_module("mlx_audio")
    require_download(PRESETS["mimi"].repository, "model.safetensors")
    codec = PRESETS[name]
    try:
        assert codec.fingerprint
    except OSError as error:
        pytest.skip(str(error))
    row = json.loads(Path(cot.SAMPLE).read_bytes().splitlines()[0])
    spoken = decode_codes(np.array([row["speech_tokens"], *row["residual_codes"]]).T, "mimi")
    before = Waveform(Waveform(spoken, 24_000).resample(codec.sample_rate), codec.sample_rate)
    after = Waveform(decode_codes(codec.encode(before.samples, codec.default_levels), codec), codec.sample_rate)
    loudness = [audio.compute_block_levels()[: len(spoken) // 480 - 4].clip(min=-60) for audio in (before, after)]
    assert np.corrcoef(loudness)[0, 1] > 0.9
