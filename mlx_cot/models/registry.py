"""The registry of model families, by their name in checkpoints."""

from collections.abc import Mapping
from typing import Any

from mlx_cot.datasets.dataset import Dataset
from mlx_cot.datasets.spec import Spec
from mlx_cot.models.base import SpeechModel
from mlx_cot.models.dialogue import DialogueModel
from mlx_cot.models.duration import DurationModel
from mlx_cot.models.mamba_cot import MambaCot
from mlx_cot.models.moss import MossRealtime
from mlx_cot.models.utterance import UtteranceModel

_BUILT_IN_FAMILIES: tuple[type[SpeechModel], ...] = (
    DurationModel,
    UtteranceModel,
    DialogueModel,
    MambaCot,
    MossRealtime,
)
_FAMILIES = {family.family: family for family in _BUILT_IN_FAMILIES}


def register_family(family: type[SpeechModel]) -> None:
    """Register `family` for training and loading. It replaces an earlier custom family of the same name."""
    if _FAMILIES.get(family.family) in _BUILT_IN_FAMILIES:
        raise ValueError(f"family={family.family!r} is built in: choose another name")
    _FAMILIES[family.family] = family


def get_family(name: str) -> type[SpeechModel]:
    """Return the family registered as `name`. Raises ValueError if there is none."""
    if name not in _FAMILIES:
        raise ValueError(f"unknown model family {name!r}: call register_family first, or upgrade mlx-cot")
    return _FAMILIES[name]


def select_default_backbone(data: Dataset) -> str | None:
    """Return the `backbone` of a model that is trained from scratch on `data`."""
    family = get_family_for_spec(data.spec)
    if family in _BUILT_IN_FAMILIES:
        family = next((other for other in _BUILT_IN_FAMILIES if other.is_preferred_for(data)), family)
    return family.default_backbone


def get_family_for_spec(spec: Spec, backbone: str | None = None) -> type[SpeechModel]:
    """Return the family named `backbone`, or else the last registered one that creates new models for `spec`."""
    if named_family := _FAMILIES.get(backbone or ""):
        if not named_family.accepts(spec):
            raise ValueError(f"backbone={backbone!r} does not read the {spec.layout.name} layout: omit it")
        return named_family
    for family in reversed(_FAMILIES.values()):
        if family.accepts(spec):
            return family
    raise ValueError(f"no built-in model reads the {spec.layout.name} layout: pass a module to Trainer as model=")


def find_pretrained_family(config: Mapping[str, Any]) -> type[SpeechModel] | None:
    """Return the family whose upstream format `config`, the content of a config.json, is in."""
    return next((family for family in _FAMILIES.values() if family.matches_config(config)), None)
