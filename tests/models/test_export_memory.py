"""An export holds its output once, and no float32 copy of it."""

import gc
import json
import shutil

import mlx.core as mx
import numpy as np

import mlx_cot as cot
from mlx_cot.corpus.rows import dialogue_row
from mlx_cot.models.export import export_model
from mlx_cot.models.weights import read_tensors
from mlx_cot.training.checkpointing import save_checkpoint


def test_export_retains_no_float32_copies(release, tmp_path):
    base = shutil.copytree(release("moss-realtime")[1], tmp_path / "base")
    # Enlarge the feed-forward layers, so that no single tensor dominates the peak.
    config, tensors = json.loads((base / "config.json").read_bytes()), read_tensors(base)
    for name in ("language_config", "local_config"):
        config[name]["intermediate_size"] = 2**13
    for key, tensor in tensors.items():
        if ".mlp." in key:
            tensor = mx.zeros((len(tensor), 2**13) if "down_proj" in key else (2**13, tensor.shape[1]))
        tensors[key] = tensor.astype(mx.bfloat16)
    mx.eval(tensors)
    mx.save_safetensors(str(base / "model.safetensors"), tensors)
    (base / "config.json").write_text(json.dumps(config))

    model = cot.load_model(base)
    data = model.dataset([dialogue_row([("assistant", "Hi.", np.ones((1, 16), int))])])
    cot.Trainer(data, tmp_path / "run", model=model, lora_rank=1)  # adds the adapters
    (tmp_path / "run").mkdir()
    save_checkpoint(tmp_path / "run", model, {}, {"step": 1})
    gc.collect()
    baseline_bytes = mx.get_active_memory()
    mx.reset_peak_memory()
    export_model(tmp_path / "run", tmp_path / "export")
    assert mx.get_peak_memory() - baseline_bytes < 1.5 * (base / "model.safetensors").stat().st_size
