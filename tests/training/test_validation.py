"""Validation scores each row once, without training-time randomness."""

import mlx.core as mx
import pytest

import mlx_cot as cot
from mlx_cot.training import validate
from mlx_cot.training.model_setup import create_model
from mlx_cot.training.options import TrainOptions
from mlx_cot.training.samples import make_row_prompt


def create_tiny_model(data):
    mx.random.seed(0)
    return create_model(data, TrainOptions(model="tiny"))


def erase_tokens(batch, key):
    return batch | {"input_ids": batch["input_ids"] * mx.random.bernoulli(0.5, batch["input_ids"].shape, key=key)}


@pytest.mark.parametrize("layout", ["flat", "aligned", "delay"])
def test_loss_is_independent_of_cfg_dropout_and_training_mode(dataset, layout):
    data, with_dropout = dataset(layout), dataset(layout, cfg_dropout=0.9)
    model = create_tiny_model(data)
    expected = {name: loss.mean().item() for name, loss in model.eval().losses(data.collate(range(7))).items()}
    assert validate(model.train(), with_dropout)["loss"] == pytest.approx(sum(expected.values()), rel=1e-5)
    assert model.training
    assert (with_dropout.get_metadata("cfg_dropout") == 0.9).all()


def test_a_weighted_mixture_scores_each_row_once_without_augmentation(dataset):
    data = dataset("aligned")
    augmented = dataset("aligned", cfg_dropout=0.9).map(erase_tokens, training_only=True)
    mixture = cot.mix([augmented.select([0, 1]), augmented.select(range(2, 7))], [9, 1], speakers="shared")
    model = create_tiny_model(data)
    assert validate(model, mixture) == pytest.approx(validate(model, data), rel=1e-5)


def test_only_training_only_maps_are_skipped(dataset):
    data = dataset("aligned")
    model, augmented = create_tiny_model(data), data.map(erase_tokens, training_only=True)
    expected = validate(model, data)
    assert validate(model, augmented) == expected != validate(model, data.map(erase_tokens))
    assert make_row_prompt(model, augmented, 3).text == "d d d"
    assert next(cot.iterate_batches(augmented, 7))["input_ids"].tolist() != (
        next(cot.iterate_batches(data, 7))["input_ids"].tolist()
    )
