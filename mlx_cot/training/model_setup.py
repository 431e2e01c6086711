"""Creating or loading a run's model, and adapting it to the corpus and the fine-tuning options."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_cot.batching.iterator import BatchIterator
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.models.base import ModelSettings, SpeechModel
from mlx_cot.models.base_weights import synchronize_base
from mlx_cot.models.checkpoints import BASE_COPY, Checkpoint, has_checkpoint, needs_base
from mlx_cot.models.config import FineTuningConfig
from mlx_cot.models.fine_tuning import apply_fine_tuning
from mlx_cot.models.loading import is_speech_model, load_model
from mlx_cot.models.registry import get_family_for_spec, select_default_backbone
from mlx_cot.nn import precision
from mlx_cot.nn.backbone import SIZES
from mlx_cot.training.data import collect_token_ids, compute_statistics, resolve_text_language
from mlx_cot.training.option_resolution import apply_defaults, fill_missing_options, is_quantized
from mlx_cot.training.options import TrainOptions

DEFAULT_SIZE = "small"


def load_initial_model(
    source: nn.Module | str | None, options: TrainOptions, run_directory: Path
) -> tuple[nn.Module | str | None, TrainOptions]:
    """Return the TTS model that a new run starts from, and `options` with the checkpoint that a run's name resolved to.

    A size, a language model's name, a custom module or None is returned unchanged, for `prepare_model`.
    """
    if isinstance(source, str) and source not in SIZES and is_speech_model(source):
        if has_checkpoint(Path(source).expanduser()):
            source = os.path.abspath(Checkpoint(source).directory)
            options = dataclasses.replace(options, model=source)
        model = load_model(source, lazy=True)
        assert model.base
        _ = model.base.fingerprint  # cached now, so that a later change to the files is detected
        return model, options
    if isinstance(source, SpeechModel):
        # The caller may have modified the model, and its base must contain the weights that will be frozen.
        config = _make_fine_tuning_config(apply_defaults(options, source, total_steps=1))
        if config.has_frozen_weights:
            synchronize_base(source, snapshot_name=os.path.abspath(run_directory / BASE_COPY))
    return source, options


def resolve_corpus_options(
    source: nn.Module | str | None, options: TrainOptions, batches: BatchIterator
) -> TrainOptions:
    """Return `options` with the default backbone of a new model, and the default run length, for `batches.data`."""
    data = batches.data
    if isinstance(source, SpeechModel):
        family = type(source)
    elif isinstance(source, nn.Module) or (source or DEFAULT_SIZE) not in SIZES:
        return options
    else:
        if not options.backbone:
            backbone = (
                get_family_for_spec(data.spec).default_backbone if options.prosody else select_default_backbone(data)
            )
            options = fill_missing_options(options, backbone=backbone)
        family = get_family_for_spec(data.spec, options.backbone)
    if options.steps or options.epochs:
        return options
    steps_per_epoch = len(batches.schedule.plan(0).starts) / (options.accumulate * mx.distributed.init().size())
    is_fine_tuning = isinstance(source, SpeechModel) and source.base is not None
    return dataclasses.replace(options, steps=family.get_default_steps(steps_per_epoch, is_fine_tuning))


def prepare_model(
    source: nn.Module | str | None,
    data: Dataset,
    validation: Dataset | None,
    options: TrainOptions,
    *,
    total_steps: int,
    is_resumed: bool,
) -> tuple[nn.Module, TrainOptions]:
    """Return the model, ready to train on `data`, and `options` with all defaults applied.

    `source` is a module to adapt in place, or the size or language model from which to create one.
    """
    if isinstance(source, nn.Module):
        model = source
    else:
        options = dataclasses.replace(options, model=source or DEFAULT_SIZE)
        model = create_model(data, options, validation)
        options = dataclasses.replace(options, model=model.base.name if model.base else options.model)
    if options.backbone and options.model not in SIZES:
        raise ValueError(f"backbone={options.backbone!r} applies only to models trained from scratch: omit it")
    if options.phonemes and options.backbone != "duration":
        raise ValueError(f"phonemes={options.phonemes!r} applies only to a new model with backbone='duration': omit it")
    if isinstance(model, SpeechModel) and model.base and not is_resumed:
        options = dataclasses.replace(options, model=options.model or model.base.name)
    options = apply_defaults(options, model, total_steps)

    if isinstance(model, SpeechModel):
        _adapt_model(model, data, validation, options, is_new=model is not source)
    if options.dtype == "bfloat16":
        precision.multiply_in_bfloat16(model)
        model.head_dtype = mx.bfloat16
    elif isinstance(model, SpeechModel):
        model.head_dtype = mx.float32  # an earlier Trainer may have set bfloat16
    return model, options


def create_model(data: Dataset, options: TrainOptions, validation: Dataset | None = None) -> SpeechModel:
    """Return a new model for `data`, with a random backbone or that of the language model `options.model`.

    New weights are initialized from MLX's global random state. The embeddings and heads also cover `validation`.
    """
    spec, name = data.spec, options.model or DEFAULT_SIZE
    family = get_family_for_spec(spec, options.backbone)
    if spec.pad_id >= len(spec.vocab):
        raise ValueError(f"pad_token_id={spec.pad_id} is outside the vocabulary of {len(spec.vocab):,} tokens")
    if options.prosody and "prosody_vecs" not in spec.keys:
        raise ValueError("prosody=True requires a frame layout and rows that have a prosody_vec")
    if options.backbone and family.default_backbone is None:
        raise ValueError(f"backbone={options.backbone!r} does not apply to the {family.family} family: omit it")
    settings = ModelSettings(
        name=name,
        backbone=options.backbone or family.default_backbone,
        prosody=options.prosody,
        phonemes=options.phonemes,
        language=resolve_text_language(data),
        codebook_sizes=list(spec.merge(validation.spec).codebook_sizes if validation else spec.codebook_sizes),
        token_ids=collect_token_ids(data, validation) if name in SIZES else None,
    )
    return family.create(data, settings)


def _adapt_model(
    model: SpeechModel, data: Dataset, validation: Dataset | None, options: TrainOptions, is_new: bool
) -> None:
    """Apply LoRA, freezing and quantization, and add the tokens, speakers and plan injection that `data` needs."""
    fine_tuning = _make_fine_tuning_config(options)
    _validate_fine_tuning(model, fine_tuning)
    if options.prosody != model.config.prosody:
        raise ValueError(f"the model was created with prosody={model.config.prosody}, which cannot change")

    token_ids = [] if is_new or model.config.tokens is None else collect_token_ids(data, validation)
    config = model.extend_config(data.spec, token_ids)
    if not is_new:
        config = model.add_corpus_ids(config, data)
    if validation is not None:
        model.extend_config(validation.spec, [])  # raises if the rows are incompatible with the model
    apply_fine_tuning(model, fine_tuning, config)
    model.warn_about_rows(data)

    statistics = compute_statistics(data, None if is_new else model.statistics)
    model.statistics = dataclasses.replace(statistics, plan_dropout=options.plan_dropout or 0.0)
    model.set_plan_dropout(model.statistics.plan_dropout)
    speakers = model.spec.speakers | {
        speaker_id: name or model.spec.speakers.get(speaker_id) for speaker_id, name in data.spec.speakers.items()
    }
    model.spec = dataclasses.replace(data.spec, speakers=speakers, codebook_sizes=tuple(config.codebook_sizes))


def _make_fine_tuning_config(options: TrainOptions) -> FineTuningConfig:
    return FineTuningConfig(
        lora_rank=options.lora_rank or 0,
        freeze=tuple(options.freeze),
        quantize=options.quantize,
        dtype=options.dtype or "float32",
    )


def _validate_fine_tuning(model: SpeechModel, config: FineTuningConfig) -> None:
    if config.has_frozen_weights and model.base is None:
        raise ValueError("lora_rank, freeze and quantize need a model with stored weights: pass one as --model")
    if config.quantize and not config.has_frozen_weights:
        raise ValueError(f"quantize={config.quantize} applies only to frozen weights: set lora_rank above 0, or freeze")
    if is_quantized(model) and not config.has_frozen_weights:
        raise ValueError("the model's weights are quantized, so they cannot be trained: set lora_rank above 0")
    if model.tuning and needs_base(model) and _get_frozen_settings(model.tuning) != _get_frozen_settings(config):
        raise ValueError(
            f"the model is already fine-tuned with {model.tuning}: to use other settings, export it first, "
            "or reload the original with load_model"
        )


def _get_frozen_settings(config: FineTuningConfig) -> tuple[Any, ...]:
    return config.lora_rank, config.freeze, config.quantize, config.has_frozen_weights and config.dtype
