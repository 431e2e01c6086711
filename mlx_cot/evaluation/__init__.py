"""Evaluation of generated speech: WER, CER, speaker similarity, EOS rate, duration ratio, loss and plan adherence."""

from typing import TYPE_CHECKING

from mlx_cot.runtime.lazy import create_lazy_exports

# Names load on first use, so that `evaluate --help` does not wait for MLX's layers.
_NAMES_BY_MODULE = {
    "evaluation.results": ("Evaluation",),
    "evaluation.wer": ("count_errors",),
    "evaluation.evaluator": ("evaluate",),
}
__all__ = ["Evaluation", "count_errors", "evaluate"]

if TYPE_CHECKING:
    from mlx_cot.evaluation.evaluator import evaluate
    from mlx_cot.evaluation.results import Evaluation
    from mlx_cot.evaluation.wer import count_errors
else:
    __getattr__, __dir__ = create_lazy_exports(globals(), _NAMES_BY_MODULE)
