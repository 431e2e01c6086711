import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

import mlx_cot as cot
from mlx_cot.datasets.batch import CollateRequest
from mlx_cot.generation.decode import DecodeSession, DecodeStep
from mlx_cot.nn import precision
from mlx_cot.nn.conditioning import ENTRIES_BEGUN, WORD_VECTORS
from mlx_cot.training.model_setup import create_model
from mlx_cot.training.optimizer import AdamW
from mlx_cot.training.options import TrainOptions
from mlx_cot.training.step import TrainStep

MODELS = pytest.mark.parametrize(
    ("layout", "backbone"), [("aligned", "mamba2"), ("delay", "transformer"), ("flat", "mamba2")]
)
KEY = mx.array([1, 2], mx.uint32)


def create_noisy_model(data, backbone):
    """Return a model with noise on all weights, so that no zero-initialized layer hides a path."""
    mx.random.seed(0)
    model = create_model(data, TrainOptions(model="tiny", backbone=backbone, prosody=data.spec.layout.name != "flat"))
    model.update(tree_map(lambda weight: weight + 0.05 * mx.random.normal(weight.shape), model.parameters()))
    return model


def build_padded_batch(data, rows, positions=48, words=5):
    return data.to_mlx(next(data.build(CollateRequest(np.array(rows), np.array([[len(rows), positions, words]])))))


def flatten_tree(tree):
    return np.concatenate([np.ravel(array) for _, array in tree_flatten(tree)])


def compute_loss_and_gradients(model, batch):
    return flatten_tree(
        nn.value_and_grad(model, lambda: sum(term.mean() for term in model.losses(batch, KEY).values()))()
    )


@MODELS
def test_loss_ignores_padding_filler_and_row_order(dataset, layout, backbone):
    data = dataset(layout)
    model = create_noisy_model(data, backbone)
    plain = compute_loss_and_gradients(model, data.collate([0, 1, 2, 3]))
    np.testing.assert_allclose(
        compute_loss_and_gradients(model, build_padded_batch(data, [3, -1, 2, 1, 0, -1])), plain, atol=1e-4
    )
    assert not compute_loss_and_gradients(model, build_padded_batch(data, [-1, -1])).any()


@MODELS
def test_target_positions_preserve_loss_and_gradients(dataset, layout, backbone):
    data = dataset(layout)
    model = create_noisy_model(data, backbone)
    for batch in (build_padded_batch(data, [3, -1, 2, 1, 0]), build_padded_batch(data, [-1])):
        sparse = model.prepare_batch(batch)
        assert len(sparse["text_positions"]) < batch["labels"].size / 2
        np.testing.assert_allclose(
            compute_loss_and_gradients(model, sparse), compute_loss_and_gradients(model, batch), atol=1e-5
        )


@MODELS
def test_model_is_causal(dataset, layout, backbone):
    data = dataset(layout)
    model, batch = create_noisy_model(data, backbone).eval(), data.collate([3])
    before, length = np.array(model(batch))[0], len(data[3]["input_ids"])
    for key in batch.keys() & {"input_ids", "codes", "plan_schedule"}:
        for position in (3, length - 5):
            changed = np.array(batch[key])
            changed[0, position] = ord("a") if key == "input_ids" else changed[0, position] == 0
            after = np.array(model(batch | {key: mx.array(changed)}))[0]
            np.testing.assert_array_equal(after[:position], before[:position])
            assert not np.allclose(after[position], before[position])


@MODELS
def test_cached_decoding_matches_full_forward_pass(dataset, layout, backbone, monkeypatch):
    """Rows start at different lengths, pause at different times, and exceed the initial cache capacity."""
    monkeypatch.setattr("mlx_cot.generation.decode._CACHE_BLOCK_SIZE", 8)
    data = dataset(layout)
    model, batch = create_noisy_model(data, backbone).eval(), data.collate([3, 1])
    keys = batch.keys() & {"input_ids", "codes", "plan_schedule"}
    row_inputs = {key: batch[key] for key in batch.keys() & {"plan_bins", "speaker_ids", "prosody_vecs"}}
    position_inputs, ids = {key: batch[key] for key in keys}, batch["input_ids"]
    if model.words is not None:
        row_inputs[WORD_VECTORS] = model.words.embed_words(batch["word_indices"], model.backbone.embed(ids), 5)
        position_inputs[ENTRIES_BEGUN] = (ids == data.vocab.plan_word_sep_id).cumsum(axis=1)
    rows = [
        [{key: array[row, index].tolist() for key, array in position_inputs.items()} for index in range(24)]
        for row in range(2)
    ]
    fed_counts, whole = [6, 2], np.array(model(batch))
    session = DecodeSession(model, [row[:count] for row, count in zip(rows, fed_counts, strict=True)], row_inputs)
    readout = nn.Identity()
    step = DecodeStep(model, readout.__call__, compile=False)
    for step_index in range(18):
        is_active = [step_index % 4 != 1, step_index % 5 != 0]
        states = session.step(
            step, [row[count] for row, count in zip(rows, fed_counts, strict=True)], is_active, row_inputs
        )
        for row in np.flatnonzero(is_active).tolist():
            np.testing.assert_allclose(states[row], whole[row, fed_counts[row]], atol=1e-4)
            fed_counts[row] += 1


@MODELS
def test_checkpointing_preserves_gradients_and_bfloat16_approximates_them(dataset, layout, backbone, monkeypatch):
    data = dataset(layout)
    batch, (plain, checkpointed, half) = data.collate([0, 1]), (create_noisy_model(data, backbone) for _ in range(3))
    checkpointed.set_gradient_checkpointing(True)
    checkpointed.heads.chunk_frame_count = 7
    precision.multiply_in_bfloat16(half)
    half.head_dtype = mx.bfloat16
    expected = compute_loss_and_gradients(plain, batch)
    np.testing.assert_allclose(compute_loss_and_gradients(checkpointed, batch), expected, atol=1e-5)
    monkeypatch.setattr("mlx_cot.runtime.device.is_cpu_device", lambda: False)  # use the GPU's code path
    rounded = compute_loss_and_gradients(half, batch)
    assert rounded[0] == pytest.approx(expected[0], rel=0.005)
    assert 0 < np.linalg.norm(rounded[1:] - expected[1:]) < 0.1 * np.linalg.norm(expected[1:])


@MODELS
def test_gradient_accumulation_matches_one_batch(dataset, layout, backbone):
    data, results = dataset(layout), []
    for batches in (
        [data.collate(range(7))],
        [data.collate([2]), build_padded_batch(data, [-1]), data.collate([0, 1, 3, 4, 5, 6])],
    ):
        model, optimizer = create_noisy_model(data, backbone), AdamW()
        optimizer.learning_rate = 1e-3
        train_step = TrainStep(model, optimizer, compile=False)
        results.append([train_step(batches, KEY) for _ in range(2)])
    for whole, split in zip(*results, strict=True):
        assert split == pytest.approx(whole, rel=1e-4)


def test_truncated_row_has_no_stop_label(dataset):
    with pytest.warns(cot.DataWarning):
        data = dataset("delay", max_seq_len=24, overlong="truncate", cot_mode="plan")
    model = create_noisy_model(data, "transformer")
    decoded = [data.decode(data[index]) for index in range(len(data))]
    assert {row.stops for row in decoded} == {True, False}
    for index, row in enumerate(decoded):
        counts = model.losses(data.collate([index]))["end"].counts
        assert counts.item() == pytest.approx(0.1 * len(row.codes) + row.stops)


@pytest.mark.parametrize("plans_first", [True, False])
def test_mixture_with_plans_gets_plan_injection(dataset, plans_first):
    sources = [dataset("aligned"), dataset("aligned", cot_mode="prose")]
    mixed = cot.mix(sources if plans_first else sources[::-1], speakers="shared")
    model = create_model(mixed, TrainOptions(model="tiny"))
    assert model.plan is not None
    assert model.spec.options["cot_mode"] == "full"


def test_new_model_embeds_only_required_tokens(dataset):
    model = create_model(dataset("aligned"), TrainOptions(model="tiny"))
    rows = model.backbone.map_token_ids(mx.array([*b"abxy", -100])).tolist()
    assert 0 < rows[0] < rows[1]
    assert rows[2:] == [0, 0, -100]
    assert model.backbone.embedding.rows == 1 + len("abcdefghm ") + 9 + 16 + 43


@pytest.mark.parametrize("layout", ["aligned", "delay"])
def test_each_label_is_scored_by_one_head(dataset, layout):
    data = dataset(layout)
    batch = data.collate(range(len(data)))
    counts = {name: loss.counts.sum().item() for name, loss in create_noisy_model(data, "mamba2").losses(batch).items()}
    tails = 0.1 * 2 * len(data) if layout == "delay" else 0  # once level 0 has ended, the rest follows
    assert counts["text"] + counts["end"] + tails == pytest.approx(batch["loss_weights"].sum().item())


@pytest.mark.parametrize("layout", ["aligned", "delay"])
def test_plan_schedule_does_not_leak_last_frame(dataset, tmp_path, layout):
    data = dataset(layout)
    model = cot.Trainer(data, tmp_path, model="tiny").model.eval()
    model.plan.projection.weight = mx.random.normal(model.plan.projection.weight.shape)
    batch = data.collate([3])
    last = np.flatnonzero(np.array(batch["codes"][0, :, 0]) >= 0)[-1].item()
    unpatched_state = model(batch)[0, last]
    assert batch["plan_schedule"][0, last].item() == -1
    batch["plan_schedule"][0, last] = batch["plan_schedule"][0, last - 1]
    np.testing.assert_array_equal(model(batch)[0, last], unpatched_state)
