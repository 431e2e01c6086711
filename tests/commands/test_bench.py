"""`bench` runs offline, and its GPU check detects wrong results."""

import json
import os

import mlx.core as mx
import numpy as np
import pytest
from support import require_module, run_module

from mlx_cot.cli import bench
from mlx_cot.nn import ops

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def agreement():
    require_module("mlx_lm")
    return require_module("mlx_cot.benchmark.agreement")


@pytest.fixture(scope="module")
def trained(agreement, tmp_path_factory):
    return agreement.TrainedCase(agreement.CASES["Mamba-2, frames"], tmp_path_factory.mktemp("case"))


def test_bench_runs_offline_and_leaves_no_files(tmp_path, agreement):
    directories = dict.fromkeys(("TMPDIR", "MLX_COT_CACHE", "HF_HOME"), str(tmp_path))
    process = run_module(
        "bench", "--quick", "--json", cwd=tmp_path, env=os.environ | directories | {"HF_HUB_OFFLINE": "1"}
    )
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert result["machine"]["chip"] in process.stderr
    assert min(result["loading"].values()) > 0
    assert len(result["checks"]) == (len(agreement.CASES) if result["machine"]["gpu"] else 0)
    assert [(model["backbone"], model["frames_per_second"] > 0) for model in result["models"]] == [
        ("transformer", True),
        ("mamba2", True),
    ]
    assert [path.name for path in tmp_path.iterdir() if path.name != "mlx"] == []  # MLX keeps its own kernels


def test_every_case_agrees_when_the_cpu_takes_the_gpus_code_paths(agreement, tmp_path, monkeypatch):
    for name, case in agreement.CASES.items():
        trained = agreement.TrainedCase(case, tmp_path / name)
        expected = trained.compute_outputs(mx.cpu)
        with monkeypatch.context() as patch:
            patch.setattr("mlx_cot.runtime.device.is_cpu_device", lambda: False)
            result = agreement.compare_outputs(trained.compute_outputs(mx.cpu), expected, case.tolerance)
        assert (result["agrees"], result["gradient_error"] > 0, result["frames"] > 20) == (True, True, True), name


def test_gradient_mismatch_is_detected(agreement, trained, monkeypatch):
    expected = trained.compute_outputs(mx.cpu)
    monkeypatch.setattr(ops, "_exp_by_power", lambda x: mx.stop_gradient(mx.exp(x)))
    result = agreement.compare_outputs(trained.compute_outputs(mx.cpu), expected, 0.02)
    assert (result["agrees"], result["equal_frames"], result["loss_error"] < 1e-5) == (False, result["frames"], True)


def test_frame_loss_and_nan_mismatches_are_detected(agreement, trained):
    baseline = trained.compute_outputs(mx.cpu)
    last = list(baseline.gradients)[-1]
    corrupted = [
        baseline._replace(loss=baseline.loss * 1.1),
        baseline._replace(loss=np.nan),
        baseline._replace(gradients=baseline.gradients | {last: baseline.gradients[last] * np.nan}),
        baseline._replace(frames=[codes[:-1] for codes in baseline.frames]),
        baseline._replace(frames=[codes + 1 for codes in baseline.frames]),
    ]
    assert [agreement.compare_outputs(result, baseline, 0.02)["agrees"] for result in [baseline, *corrupted]] == [
        True
    ] + [False] * 5


def test_mismatch_or_exception_fails_the_command(agreement, trained, monkeypatch, capsys):
    baseline = trained.compute_outputs(mx.cpu)

    def check_case(name, directory):
        if "flat" in name:
            raise RuntimeError("no such kernel")
        return agreement.compare_outputs(
            baseline._replace(loss=baseline.loss * (2 if "delay" in name else 1)), baseline, 0.02
        )

    machine = require_module("mlx_cot.benchmark.machine")
    with_gpu = machine.describe_machine() | {"gpu": "a mock"}
    monkeypatch.setattr(machine, "describe_machine", lambda: with_gpu)
    monkeypatch.setattr(agreement, "check_case", check_case)
    monkeypatch.setattr(bench, "_benchmark_models", lambda *_: [])
    assert bench.main(["--quick"]) == 1
    output = capsys.readouterr().out
    assert (output.count("agrees"), output.count("DIFFERS")) == (len(agreement.CASES) - 2, 1)
    assert "FAILED with RuntimeError: no such kernel" in output
