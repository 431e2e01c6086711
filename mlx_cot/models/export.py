"""Exporting a run's model as standalone weights."""

import os
from pathlib import Path

from mlx_cot.models.checkpoints import Checkpoint, write_model
from mlx_cot.models.fine_tuning import merge_adapters
from mlx_cot.models.loading import Name, load_checkpoint_model
from mlx_cot.runtime.files import create_directory_atomic
from mlx_cot.runtime.memory import bounded_cache


@bounded_cache()
def export_model(run: Name, out: Name, *, checkpoint: str | int | None = None, base: Name | None = None) -> Path:
    """Export a checkpoint's weights, with adapters merged, and return the checkpoint's directory.

    A fine-tuned pretrained model is written in its upstream format. Adapters are merged into the base weights at their
    stored precision, even if training quantized them.

    Args:
        run: A run or checkpoint directory.
        out: The output directory, which must be new or empty.
        checkpoint: For a run, "latest" (the default), "best" or a step number.
        base: The current location of the base weights, if they have moved.
    """
    out = Path(out).expanduser()
    if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists: choose a new or empty directory")
    source = Checkpoint(run, checkpoint)
    model = load_checkpoint_model(source, base, exact_base=True)
    merge_adapters(model)

    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with create_directory_atomic(out) as temporary_directory:
        if model.has_upstream_format:
            model.cast_to_stored_dtypes()
            model.write_upstream(temporary_directory)
        else:
            write_model(temporary_directory, model, {"step": source.state.get("step")})
    return source.directory
