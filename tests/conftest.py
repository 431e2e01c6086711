import json
import os
from functools import cache

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from releases import make_pretrained_checkpoint
from support import require_download, require_module

# The newest GPUs multiply float32 at a lower precision unless this is set, and the tests compare exact values.
os.environ.setdefault("MLX_ENABLE_TF32", "0")

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLX_COT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_default_speaker_model():
    """Only a test that names a speaker model loads one."""
    from mlx_cot.audio import options, speaker_model

    create_model = speaker_model.SpeakerModel
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            speaker_model,
            "SpeakerModel",
            lambda name: None if name == options.DEFAULT_SPEAKER_MODEL else create_model(name),
        )
        yield


@pytest.fixture(scope="session")
def pythia():
    """The default tokenizer's name, once it is known to download."""
    require_download("EleutherAI/pythia-70m")
    return "EleutherAI/pythia-70m"


@pytest.fixture(scope="session")
def tiny_rows():
    """Seven tiny rows: with and without a plan, reasoning and a speaker, and some shorter than the delay."""
    require_module("mlx_lm")
    rng, rows = np.random.default_rng(0), []
    for index, (prompt, frames) in enumerate(zip("abcdefg", (6, 9, 1, 12, 7, 5, 10), strict=True)):
        first, *residuals = rng.integers(16, size=(3, frames)).tolist()
        row = {
            "prompt": " ".join([prompt * (index % 3 + 1)] * max(1, frames // 4)),
            "speech_tokens": first,
            "residual_codes": residuals,
        }
        words = [
            {"pitch_bin": 16 - index, "dur_bin": 2, "energy_bin": word, "dur_frames": 3}
            for word in range(max(1, frames // 4) * (index != 2))
        ]
        row |= {"plan": words, "speaker_id": [2_000_000_000, 2_000_000_000, 5, None][index % 4]}
        rows.append(row | {"reasoning": "hm" * (index % 2), "prosody_vec": rng.normal(size=6).tolist()})
    return rows


@pytest.fixture(scope="session")
def tiny_corpus(tiny_rows, tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in tiny_rows))
    return path


@pytest.fixture(scope="session")
def dataset(tiny_rows):
    """A function that opens the rows in the layout "flat", "aligned" or "delay"."""
    import mlx_cot as cot

    def open_dataset(layout, source=tiny_rows, **options):
        options = {"tokenizer": cot.Vocab("bytes", 16)} | options
        if layout == "flat":
            return cot.FlatDataset(source, **options)
        return cot.FrameDataset(source, aligned=layout == "aligned", **options)

    return open_dataset


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A function from a pretrained model's name to its reference values and its checkpoint directory."""

    @cache
    def get_checkpoint(name):
        directory = tmp_path_factory.mktemp(name)
        return make_pretrained_checkpoint(name, directory), directory

    return get_checkpoint
