"""Tiny random checkpoints in the released models' formats."""

import json
import runpy

from support import require_download, require_module, require_shared

MAMBA_CASES = ["mamba-cot-pure", "mamba-cot-hybrid", "mamba-cot-transformer"]
CASES = [*MAMBA_CASES, "moss-realtime"]


def load_checkpoint_tool():
    require_module("safetensors")
    return runpy.run_path(str(require_shared("make_checkpoint.py")))


def make_pretrained_checkpoint(name, directory):
    """The case, with all that its authors' code computes, once its checkpoint is in the directory."""
    require_module("mlx_lm")
    case = json.loads(require_shared(f"data/checkpoints/{name}.json").read_bytes())
    require_download(case.get("tokenizer", {}).get("base", "EleutherAI/pythia-70m"))
    load_checkpoint_tool()["make_checkpoint"](case, directory)
    return case
