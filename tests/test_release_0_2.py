"""Everything that release 0.2.0 stored opens and gives the same results."""

import json
import shutil

import numpy as np
import pytest
from support import ROOT, require_module

import mlx_cot as cot
from mlx_cot.__main__ import main
from mlx_cot.runtime.hashing import compute_digest

STORED = ROOT / "tests/data/release_0_2"
EXPECTED = json.loads((STORED / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # max_frames truncates the speech


def generate_greedy_codes(model_directory):
    require_module("mlx_lm")
    generator = cot.Generator.load(model_directory, compile=False)
    plan = [{"pitch_bin": 3, "dur_bin": 4, "energy_bin": 1}] if generator.model.spec.plan else None
    return generator("ebb", plan=plan, temperature=0, repetition_penalty=1, max_frames=3).codes.tolist()


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_run_generates_resumes_and_exports(name, tmp_path):
    expected = EXPECTED["runs"][name]
    run = shutil.copytree(STORED / "runs" / name, tmp_path / name)
    assert generate_greedy_codes(run) == expected["greedy_codes"]
    assert main(["export", str(run), "--out", str(tmp_path / "export")]) == 0
    assert generate_greedy_codes(tmp_path / "export") == expected["greedy_codes"]

    files = [str(STORED / "rows" / file) for file in expected["files"]]
    assert main(["train", *files, "--out", str(run), "--resume", "--steps", "4"]) == 0
    losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert losses[2:] == pytest.approx(expected["next_losses"], rel=1e-4)


def test_export_generates_the_same_codes():
    assert generate_greedy_codes(STORED / "export") == EXPECTED["export"]["greedy_codes"]


@pytest.mark.parametrize("name", EXPECTED["states"])
def test_iterator_state_resumes_with_the_same_batches(name):
    expected = EXPECTED["states"][name]
    data, other = (
        cot.FrameDataset(STORED / "rows" / file, tokenizer="bytes") for file in ("plain.jsonl", "alice.jsonl")
    )
    if name == "mixture":
        data = cot.mix([data, other], weights=[1, 2], speakers="offset")
    batches = cot.iterate_batches(data, **expected["options"])
    batches.load_state_dict(expected["state"])
    assert [batch["row_ids"].tolist() for batch in batches] == expected["row_ids"]


def test_prepared_corpus_gives_the_same_batch():
    data = cot.FrameDataset(STORED / "prepared/rows.jsonl", tokenizer="bytes")
    batch = data.collate(range(3))
    assert {key: compute_digest(np.asarray(batch[key])) for key in batch.keys() - {"word_indices"}} == EXPECTED[
        "prepared"
    ]
    assert set(data.speaker_names.values()) == {"ann", "bo"}
