"""The base class of pretrained families: strict reading, and writing, of their upstream formats."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import ClassVar, Self

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_cot.datasets.spec import Spec
from mlx_cot.errors import format_value
from mlx_cot.models.base import SpeechModel
from mlx_cot.models.metadata import read_metadata, write_metadata
from mlx_cot.models.weights import SMALL_FILES, cast_loaded_tensor, read_tensors
from mlx_cot.nn.precision import match_layer_precision
from mlx_cot.runtime.hub import find_files

type Tensors = Mapping[str, mx.array]


class PretrainedModel(SpeechModel):
    """A family that is read and exported in a third party's format, and never created from scratch.

    A subclass implements `matches_config` and `create_from_tensors`, and sets these attributes.

    Attributes:
        key_substitutions: (pattern, replacement) pairs, applied in order, that map upstream keys to parameter names.
            Tensors that map to one name are concatenated on axis 0, in the order of the numbers in their keys.
        unused_keys: Upstream keys that are not loaded, and are exported unchanged.
    """

    has_upstream_format = True
    key_substitutions: ClassVar[tuple[tuple[str, str], ...]]
    unused_keys: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def accepts(cls, spec: Spec) -> bool:
        return False

    @classmethod
    def create_from_tensors(cls, directory: Path, tensors: Tensors) -> Self:
        """Return a model with the shapes of `tensors` and the config in `directory`, without loading the weights."""
        raise NotImplementedError

    @classmethod
    def read_upstream(cls, directory: Path, tensors: Tensors | None = None) -> Self:
        """Read the model in `directory`. Its weights load lazily, from `tensors` if those are passed."""
        tensors = read_tensors(directory) if tensors is None else tensors
        try:
            model = cls.create_from_tensors(directory, tensors)
        except KeyError as error:
            raise ValueError(f"{directory} is an incomplete {cls.family} model: {error} is missing") from error
        parameters = dict(tree_flatten(model.parameters()))
        groups = cls._group_keys(tensors)
        if unexpected_keys := [key for name in groups.keys() - parameters.keys() for key in groups[name]]:
            raise ValueError(
                f"{directory} has unexpected tensors for a {cls.family} model: {format_value(sorted(unexpected_keys))}"
            )
        if missing_names := sorted(parameters.keys() - groups.keys()):
            raise ValueError(
                f"{directory} is an incomplete {cls.family} model: no tensor for {format_value(missing_names)}"
            )

        weights = {}
        for name, keys in groups.items():
            arrays = [cast_loaded_tensor(_swap_conv_axes(tensors[key])) for key in keys]
            shapes, shape = [array.shape for array in arrays], parameters[name].shape
            if any(actual[1:] != shape[1:] for actual in shapes) or sum(actual[0] for actual in shapes) != shape[0]:
                raise ValueError(
                    f"shape mismatch in {directory}: {format_value(keys)} must concatenate to {shape}, "
                    f"but have shapes {format_value(shapes)}"
                )
            weights[name] = mx.concatenate(arrays)
        model.load_weights(list(weights.items()))
        match_layer_precision(model)
        model.training_metadata = read_metadata(directory)
        return model

    def to_upstream_tensors(self, weights: Tensors, template: Tensors) -> dict[str, mx.array]:
        """Map `weights`, keyed by parameter name, to the keys and shapes of the upstream tensors `template`."""
        tensors = {}
        for name, keys in self._group_keys(template).items():
            start = 0
            for key in keys:
                # The last tensor takes all remaining rows, because the speaker embedding may have grown.
                stop = None if key == keys[-1] else start + len(template[key])
                tensors[key] = _swap_conv_axes(weights[name][start:stop])
                start += len(template[key])
        return tensors

    def cast_to_stored_dtypes(self) -> None:
        """Lazily cast each weight to its dtype in the base's files, so that an export retains no float32 copy."""
        assert self.base
        original = read_tensors(self.base.directory)
        weights = dict(tree_flatten(self.parameters()))
        for name, keys in self._group_keys(original).items():
            if len(dtypes := {original[key].dtype for key in keys}) == 1:
                weights[name] = weights[name].astype(dtypes.pop())
        self.load_weights(list(weights.items()))

    def write_upstream(self, directory: Path) -> None:
        """Write the base's files to `directory`, with this model's weights cast to the base's dtypes."""
        assert self.base
        original = read_tensors(self.base.directory)
        tensors = original | self.to_upstream_tensors(dict(tree_flatten(self.parameters())), original)
        # Largest first: their temporary copies then coexist with the least output.
        for key in sorted(tensors, key=lambda key: -tensors[key].size):
            tensors[key] = tensors[key].astype(original[key].dtype)
            mx.eval(tensors[key])
            mx.clear_cache()
        mx.save_safetensors(str(directory / "model.safetensors"), tensors, {"format": "pt"})
        for pattern in SMALL_FILES:
            for path in find_files(self.base.directory, pattern):
                if not path.name.endswith(".index.json"):  # the weights are now one file
                    shutil.copyfile(path, directory / path.name)
        write_metadata(directory, self.training_metadata)

    @classmethod
    def _group_keys(cls, keys: Iterable[str]) -> dict[str, list[str]]:
        """Group the upstream `keys` by the parameter that they map to."""
        groups = defaultdict(list)
        for key in sorted(keys, key=lambda key: [int(number) for number in re.findall(r"\d+", key)]):
            name = key
            for pattern, replacement in cls.key_substitutions:
                name = re.sub(pattern, replacement, name)
            if key not in cls.unused_keys:
                groups[name].append(key)
        return groups


def count_indexed_modules(tensors: Tensors, prefix: str) -> int:
    """Count the modules in the list `prefix`, from the highest index in the keys of `tensors`."""
    numbers = [int(match[1]) for key in tensors if (match := re.match(re.escape(prefix) + r"\.(\d+)\.", key))]
    if not numbers:
        raise KeyError(f"{prefix}.0")
    return 1 + max(numbers)


def _swap_conv_axes(tensor: mx.array) -> mx.array:
    """Convert a convolution weight between PyTorch's and MLX's axis order, in either direction."""
    return tensor.swapaxes(1, 2) if tensor.ndim == 3 else tensor
