import json
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx.utils import tree_flatten
from rows import make_conversations, open_dialogue
from support import require_shared

from mlx_cot import training as tr

WIDTH, CLASSES, SIZES = 8, 23, (7, 5, 6)


def compute_nll(logits, label):
    logits = np.asarray(logits, np.float64)
    return np.log(np.exp(logits).sum()) - logits[label]


def compute_reference_level_weights(levels):
    weights = np.array([1.5] + [0.85 ** (level - 1) for level in range(1, levels)])
    return weights * levels / weights.sum()


def mask_randomly(rng, values, sentinel):
    return np.where(rng.random(values.shape) < 0.3, sentinel, values)


def make_random_batch(kind, seed, rows=3, length=9):
    """Return arrays with sentinels at arbitrary indices, a stricter input than a real batch."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(SIZES, size=(rows, length, 3))
    labels = mask_randomly(rng, rng.integers(CLASSES, size=(rows, length)), -100)
    batch = {"hidden": rng.normal(size=(rows, length, WIDTH)), "labels": labels, "codes": mask_randomly(rng, codes, -1)}
    batch["residual_codes"] = mask_randomly(rng, codes, -100).swapaxes(1, 2)
    batch["speech_mask"] = rng.random((rows, length)) < 0.7
    batch["loss_weights"] = rng.random((rows, length))
    if kind == "end":
        batch["codes"][:, -1] = -1  # a row with a stop label never ends with a frame
    if kind == "dialogue":
        batch["labels"] = np.concatenate([np.full((rows, length, 1), -100), mask_randomly(rng, codes, -100)], axis=-1)
        batch["loss_weights"] = (batch["labels"] >= 0) * 1.0
    return batch


def pad_batch(batch, rows, positions):
    pad_values = {"hidden": 3.0, "labels": -100, "codes": -1, "residual_codes": -100}
    result = {}
    for name, array in batch.items():
        widths = [(0, rows)] + [(0, 0)] * (array.ndim - 1)
        widths[2 if name == "residual_codes" else 1] = (0, positions)
        result[name] = np.pad(array, widths, constant_values=pad_values.get(name, 0))
    return result


def make_head_and_loss(kind):
    """Return a head and its loss as a function of a NumPy batch."""
    mx.random.seed(0)
    if kind in ("text", "end"):
        head = nn.Linear(WIDTH, CLASSES if kind == "text" else 2, bias=False)
    else:
        head = tr.DepthModule(WIDTH, SIZES, 8, 1) if kind in ("aligned", "dialogue") else tr.LevelHeads(WIDTH, SIZES)
    loss_functions = {
        "text": tr.text_loss,
        "end": tr.end_loss,
        "residual": tr.residual_loss,
        "dialogue": tr.dialogue_loss,
    }

    def compute_loss(batch):
        batch = {name: mx.array(array) for name, array in batch.items()}
        return loss_functions.get(kind, tr.code_loss)(batch["hidden"], head.get("weight", head), batch)

    return head, compute_loss


def compute_gradients(head, function):
    value, tree = nn.value_and_grad(head, function)()
    return np.concatenate([[value.item()], *(np.ravel(array) for _, array in tree_flatten(tree))])


KINDS = pytest.mark.parametrize("kind", ["text", "aligned", "delay", "residual", "dialogue", "end"])


def test_text_loss_matches_formula():
    (head, loss), batch = make_head_and_loss("text"), make_random_batch("text", 0)
    logits = batch["hidden"] @ np.array(head.weight).T
    indices = [(b, p) for b, p in np.argwhere(batch["labels"] >= 0) if p > 0]
    scores = [compute_nll(logits[b, p - 1], batch["labels"][b, p]) for b, p in indices]
    weights = [batch["loss_weights"][index] for index in indices]
    assert loss(batch).mean().item() == pytest.approx(np.average(scores, weights=weights), rel=1e-5)
    assert loss(batch).counts.item() == pytest.approx(sum(weights))


@pytest.mark.parametrize("kind", ["aligned", "delay", "residual", "dialogue"])
def test_code_losses_match_formulas(kind):
    (head, loss), batch = make_head_and_loss(kind), make_random_batch(kind, 1)
    codes, shift, weights = batch["codes"], 1, compute_reference_level_weights(3)
    if kind == "residual":
        codes = np.where(batch["speech_mask"][..., None], batch["residual_codes"].swapaxes(1, 2), -1)
        shift, weights = 0, compute_reference_level_weights(4)[1:]
    if kind == "dialogue":
        codes = batch["labels"][..., 1:]
    scores = [[], [], []]
    for b, p, level in np.argwhere(codes >= 0):
        if p >= shift:
            logits = head(mx.array(batch["hidden"][b, p - shift]), mx.array(codes[b, p]))[level]
            scores[level].append(compute_nll(logits, codes[b, p, level]))
    expected = np.concatenate(scores).mean() if kind == "dialogue" else weights @ list(map(np.mean, scores))
    assert loss(batch).mean().item() == pytest.approx(expected, rel=1e-5)


def test_end_loss_matches_formula_and_skips_truncated_rows():
    head, loss = make_head_and_loss("end")
    codes = np.array([[[-1, -1], [4, -1], [2, 3], [-1, 1], [-1, -1], [-1, -1]]] * 2)
    labels = np.array([[9, 9, 9, 9, 10, 11], [9, 9, 9, 9, -100, -100]])
    weights = np.array([[1, 0.1, 0.1, 0.1, 1, 1], [1, 0.1, 0.1, 0.1, 0, 0]])
    hidden = np.random.default_rng(0).normal(size=(2, 6, WIDTH))
    logits = hidden @ np.array(head.weight).T
    expected = 0.1 * sum(compute_nll(logits[b, p], 0) for b in (0, 1) for p in (0, 1)) + compute_nll(logits[0, 2], 1)
    batch = {"hidden": hidden, "codes": codes, "labels": labels, "loss_weights": weights}
    assert loss(batch).mean().item() == pytest.approx(expected / 1.4, rel=1e-5)


def test_dialogue_loss_counts_the_targets_of_real_conversations():
    def iterate_labels(node):
        if isinstance(node, dict) and "labels" in node:
            yield np.array(node["labels"])
        elif isinstance(node, dict | list):
            for child in node.values() if isinstance(node, dict) else node:
                yield from iterate_labels(child)

    labels = next(iterate_labels(json.loads(require_shared("data/dialogue.json").read_bytes())))[None]
    batch = {"labels": mx.array(labels), "loss_weights": mx.array(labels >= 0)}
    loss = tr.dialogue_loss(mx.zeros((*labels.shape[:2], 4)), tr.LevelHeads(4, [1027] * 16), batch)
    assert loss.counts.item() == (labels >= 0).sum()
    assert loss.mean().item() == pytest.approx(np.log(1027))


def test_level_weights_match_pretrained_model():
    expected = [2.265, 1.510, 1.284, 1.091, 0.927, 0.788, 0.670, 0.570, 0.484, 0.412]
    assert tr.level_weights(10).tolist() == pytest.approx(expected, abs=6e-4)
    assert tr.level_weights(1).tolist() == [1]


@KINDS
@settings(max_examples=8)
@given(seed=st.integers(0, 99), rows=st.integers(0, 2), positions=st.integers(0, 5))
def test_padding_and_filler_change_neither_loss_nor_gradients(kind, seed, rows, positions):
    (head, loss), batch = make_head_and_loss(kind), make_random_batch(kind, seed)
    expected = compute_gradients(head, lambda: loss(batch).mean())
    np.testing.assert_allclose(
        compute_gradients(head, lambda: loss(pad_batch(batch, rows, positions)).mean()), expected, atol=1e-5
    )


@KINDS
def test_filler_only_batch_has_zero_loss_and_gradients(kind):
    head, loss = make_head_and_loss(kind)
    assert not compute_gradients(head, lambda: loss(pad_batch(make_random_batch(kind, 0, rows=0), 2, 0)).mean()).any()


@KINDS
def test_combined_micro_batches_match_full_batch(kind):
    (head, loss), batch = make_head_and_loss(kind), make_random_batch(kind, 2, rows=4)
    micro_batches = [{name: array[rows] for name, array in batch.items()} for rows in (slice(1), slice(1, 4))]
    combined = compute_gradients(head, lambda: tr.combine(map(loss, micro_batches)).mean())
    np.testing.assert_allclose(combined, compute_gradients(head, lambda: loss(batch).mean()), atol=1e-5)


@settings(max_examples=20)
@given(seed=st.integers(0, 99), chunk=st.integers(1, 30), training=st.booleans(), scale=st.sampled_from([1, 50]))
def test_chunked_loss_matches_dense_value_and_gradients(seed, chunk, training, scale):
    batch = {name: mx.array(array) for name, array in make_random_batch("text", seed).items()}
    targets = batch["labels"], batch["loss_weights"]
    arguments = batch["hidden"], scale * mx.random.normal((CLASSES, WIDTH), key=mx.random.key(seed))

    def compute_chunked_loss(hidden, matrix):
        return 3 * tr.linear_cross_entropy(hidden, matrix, *targets, chunk=chunk, training=training).mean()

    def compute_dense_loss(hidden, matrix):
        return 3 * tr.cross_entropy(hidden @ matrix.T, *targets).mean()

    chunked_results, dense_results = (
        tree_flatten(mx.value_and_grad(f, argnums=(0, 1))(*arguments))
        for f in (compute_chunked_loss, compute_dense_loss)
    )
    for (_, actual), (_, expected) in zip(chunked_results, dense_results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4 * scale)


def test_text_loss_logit_memory_is_independent_of_length():
    matrix = mx.ones((8192, 4))

    def measure_peak_bytes(positions):
        hidden, labels = mx.ones((positions, 4)), mx.zeros(positions, mx.int32)
        step = mx.value_and_grad(lambda h, m: tr.linear_cross_entropy(h, m, labels, chunk=32).mean(), argnums=(0, 1))
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        mx.eval(mx.compile(step)(hidden, matrix))
        return mx.get_peak_memory() - before

    # A device evaluates several chunks concurrently (a GPU more than a CPU), but the count is independent of length.
    assert measure_peak_bytes(8192) < 8192 * 8192 * 4 / 3


def test_frozen_rows_change_neither_the_value_nor_the_other_gradients():
    batch = {name: mx.array(array) for name, array in make_random_batch("text", 0).items()}
    matrix, targets = mx.random.normal((CLASSES, WIDTH), key=mx.random.key(0)), (batch["labels"], batch["loss_weights"])
    compute_unfrozen = mx.value_and_grad(lambda h, m: tr.linear_cross_entropy(h, m, *targets).mean(), argnums=(0, 1))
    value, (hidden_gradient, matrix_gradient) = compute_unfrozen(batch["hidden"], matrix)
    for split in (20, CLASSES):

        def compute_partially_frozen_loss(hidden, trainable, frozen=matrix[:split]):
            return tr.linear_cross_entropy(hidden, trainable, *targets, frozen=frozen).mean()

        results = tree_flatten(
            mx.value_and_grad(compute_partially_frozen_loss, argnums=(0, 1))(batch["hidden"], matrix[split:])
        )
        for (_, actual), expected in zip(results, (value, hidden_gradient, matrix_gradient[split:]), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_documented_dialogue_heads_score_eos_and_smaller_heads_are_rejected():
    data = open_dialogue(make_conversations(2))
    batch = data.collate([0, 1])
    hidden = mx.zeros((*batch["labels"].shape[:2], 4))
    loss = tr.dialogue_loss(hidden, tr.LevelHeads(4, data.codebook_sizes), batch)
    assert loss.mean().item() == pytest.approx(np.log(1027))
    small_heads = tr.LevelHeads(4, [1024] * 16)
    with pytest.raises(ValueError, match=r"label 1026 .* 1024 classes"):
        tr.dialogue_loss(hidden, small_heads, batch)
    assert mx.isnan(mx.compile(lambda batch: tr.dialogue_loss(hidden, small_heads, batch).mean())(batch))
    with pytest.raises(ValueError, match="label 3 "):
        tr.cross_entropy(mx.zeros((1, 3)), mx.array([3]))


def test_level_count_mismatch_is_rejected():
    batch = {"codes": mx.zeros((1, 4, 2), mx.int32)}
    with pytest.raises(ValueError, match="codes has 2 levels, heads has 3"):
        tr.code_loss(mx.zeros((1, 4, WIDTH)), tr.LevelHeads(WIDTH, SIZES), batch)


def test_losses_and_layers_need_no_extra():
    subprocess.run(
        [sys.executable, "-c", "import sys; sys.modules['mlx_lm'] = None; from mlx_cot.training import *"], check=True
    )
