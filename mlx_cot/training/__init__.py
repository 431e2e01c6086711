"""The trainer, and the losses and layers for custom models. The losses and layers depend only on MLX."""

from typing import TYPE_CHECKING

from mlx_cot.runtime.lazy import create_lazy_exports

# Imported lazily, so that `train --help` does not import `mlx.nn`.
_NAMES_BY_MODULE = {
    "nn.cross_entropy": ("Loss", "combine", "cross_entropy", "linear_cross_entropy"),
    "nn.heads": ("CodeHeads", "DepthModule", "LevelHeads"),
    "nn.embeddings": ("CodeEmbedding",),
    "nn.conditioning": ("PlanInjection", "ProsodyConditioning", "SpeakerConditioning"),
    "nn.losses": ("code_loss", "dialogue_loss", "end_loss", "level_weights", "residual_loss", "text_loss"),
    "training.step": ("validate",),
}
__all__ = [name for names in _NAMES_BY_MODULE.values() for name in names]

if TYPE_CHECKING:
    from mlx_cot.nn.conditioning import PlanInjection, ProsodyConditioning, SpeakerConditioning  # noqa: F401
    from mlx_cot.nn.cross_entropy import Loss, combine, cross_entropy, linear_cross_entropy  # noqa: F401
    from mlx_cot.nn.embeddings import CodeEmbedding  # noqa: F401
    from mlx_cot.nn.heads import CodeHeads, DepthModule, LevelHeads  # noqa: F401
    from mlx_cot.nn.losses import code_loss, dialogue_loss, end_loss, level_weights, residual_loss, text_loss  # noqa: F401
    from mlx_cot.training.step import validate  # noqa: F401
else:
    __getattr__, __dir__ = create_lazy_exports(globals(), _NAMES_BY_MODULE)
