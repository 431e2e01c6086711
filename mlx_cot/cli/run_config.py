"""The resolved configuration of a run, as a file for `train --config` that reproduces it."""

import dataclasses
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mlx_cot.batching.options import BatchOptions
from mlx_cot.cli.config import VERSION_KEY
from mlx_cot.cli.sampling_flags import SAMPLING_FLAGS
from mlx_cot.errors import import_extra
from mlx_cot.models.loading import STARTER_DIRECTORY, STARTER_NAME
from mlx_cot.runtime.files import write_atomic
from mlx_cot.runtime.version import __version__
from mlx_cot.training.checkpointing import CONFIG_FILE
from mlx_cot.training.options import TrainOptions

if TYPE_CHECKING:
    from mlx_cot.training.trainer import Trainer

# These are written only if the user set them: their defaults depend on the machine or on the rows' content.
_EXPLICIT_ONLY = ("memory", "compile", "gradient_checkpointing", "samples", "on_error", *SAMPLING_FLAGS)
_NOT_FLAGS = ("pad_token_id", "rank", "world_size")


def write_run_config(trainer: Trainer, flags: Mapping[str, Any], first_step: int) -> None:
    """Write RUN/config.toml. A run that resumes at `first_step` with other settings gets a further file."""
    content = import_extra("tomli_w", "train").dumps(_resolve_config(trainer, flags)).encode(errors="replace")
    path = trainer.out / CONFIG_FILE
    if first_step and path.exists():
        if path.read_bytes() == content:
            return
        path = path.with_stem(f"{path.stem}-after-{first_step:06d}")
    write_atomic(path, content, follow_symlinks=False)


def _resolve_config(trainer: Trainer, flags: Mapping[str, Any]) -> dict[str, Any]:
    spec, options = trainer.data.spec, trainer.options
    config: dict[str, Any] = {VERSION_KEY: __version__, "data": list(map(os.path.abspath, flags["data"]))}
    config |= {"validation": flags.get("validation"), "layout": spec.layout.name}
    tokenizer = spec.vocab.tokenizer.name
    if not trainer.model.base and (tokenizer == "bytes" or "/" in tokenizer):  # a base brings its own
        config["tokenizer"] = os.path.abspath(tokenizer) if os.path.isdir(tokenizer) else tokenizer
    config["codec"] = spec.codec and spec.codec.name

    groups = (
        (spec.layout.options, spec.options),
        (TrainOptions, dataclasses.asdict(options)),
        (BatchOptions, dataclasses.asdict(trainer.batch_options)),
    )
    for options_class, values in groups:
        for field in dataclasses.fields(options_class):
            if field.name in values and field.name not in (*_NOT_FLAGS, *config):
                is_disabled = values[field.name] is None and field.default is not None
                config[field.name] = "none" if is_disabled else values[field.name]
    config |= {name: flags.get(name) for name in _EXPLICIT_ONLY}
    if config.get("cot_mode") == "prose" and "cot_mode" not in flags:
        del config["cot_mode"]  # as an explicit value, it would require rows with reasoning
    if options.model == str(STARTER_DIRECTORY):
        config["model"] = STARTER_NAME
    return {name.replace("_", "-"): value for name, value in config.items() if value not in (None, (), [])}
