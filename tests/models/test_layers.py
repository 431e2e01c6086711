import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_map

from mlx_cot import training as tr

BINS = mx.array([[[3, 1, 2], [-1, 15, 7], [-1, -1, -1]]])
SCHEDULE = mx.array([[-1, 0, 0, 1, -1]])


def randomize_parameters(layer):
    mx.random.seed(0)
    layer.update(tree_map(lambda weight: mx.random.normal(weight.shape), layer.parameters()))
    return layer


def test_new_layers_output_zeros():
    speakers, ids, hidden = tr.SpeakerConditioning(4, [5]), mx.array([5]), mx.ones((1, 2, 4))
    assert not tr.CodeEmbedding(4, [3, 3])(mx.array([[1, -1]])).any()
    assert not tr.PlanInjection(4).eval()(BINS, SCHEDULE).any()
    assert not tr.ProsodyConditioning(4)(mx.ones((1, 6))).any()
    assert not speakers(ids).any()
    assert mx.array_equal(speakers.modulate(hidden, ids), hidden)


def test_each_level_and_code_has_a_distinct_embedding():
    layer = tr.CodeEmbedding(7, [2, 3])
    layer.weight = mx.eye(7)
    rows = layer(mx.array([[-1, -100], [0, 0], [1, 2]]))
    assert [np.flatnonzero(row).tolist() for row in rows] == [[0, 3], [1, 4], [2, 6]]


def test_plan_injection_follows_the_schedule():
    layer = randomize_parameters(tr.PlanInjection(4)).eval()
    first, second, _ = np.array(layer.projection(layer.bins(BINS))[0])
    np.testing.assert_array_equal(layer(BINS, SCHEDULE)[0], [0 * first, first, first, second, 0 * first])
    assert not layer(BINS[:, :0], mx.full((1, 5), -1)).any()


def test_plan_dropout_drops_whole_rows_by_key_and_row_id():
    layer, rows = randomize_parameters(tr.PlanInjection(4)), 2000
    eval_output = np.array(layer.eval()(BINS, SCHEDULE))[0]
    layer.train()

    def compute_keep_mask(seed, row_ids):
        arrays = (mx.repeat(array, len(row_ids), axis=0) for array in (BINS, SCHEDULE))
        output = np.array(layer(*arrays, mx.random.key(seed), mx.array(row_ids)))
        mask = output.any(axis=(1, 2))
        np.testing.assert_allclose(output, mask[:, None, None] * eval_output, rtol=1e-4)
        return mask

    first = compute_keep_mask(0, np.arange(rows))
    assert first.mean() == pytest.approx(0.7, abs=0.03)
    assert (compute_keep_mask(0, np.arange(rows)[::-7].copy()) == first[::-7]).all()
    assert (compute_keep_mask(1, np.arange(rows)) == first).mean() == pytest.approx(0.7**2 + 0.3**2, abs=0.04)


def test_speaker_ids_may_be_sparse_and_unknown_ids_have_no_effect():
    layer = randomize_parameters(tr.SpeakerConditioning(4, [2**31 - 1, 7, 2**31 - 2]))
    ids, hidden = mx.array([7, 2**31 - 2, 2**31 - 1, -1, 0, 8]), mx.ones((6, 1, 4))
    assert layer.embedding.weight.shape[0] == 3
    for output in (np.array(layer(ids)), np.array(layer.modulate(hidden, ids) - hidden)):
        assert len(np.unique(output[:4], axis=0)) == 4
        assert not output[3:].any()


def test_missing_prosody_vector_has_no_effect():
    output = randomize_parameters(tr.ProsodyConditioning(4))(mx.array([[0.0] * 6, [1.0] * 6]))
    assert output.any(axis=(1, 2)).tolist() == [False, True]


@pytest.mark.parametrize("levels", [1, 4])
def test_depth_module_is_causal_over_levels(levels):
    mx.random.seed(0)
    layer, hidden, codes = tr.DepthModule(6, [5] * levels, 8), mx.random.normal((2, 6)), np.ones((2, levels), int)
    before = layer(hidden, mx.array(codes))
    for level in range(levels):
        changed = codes.copy()
        changed[0, level] = 4
        after = layer(hidden, mx.array(changed))
        is_unchanged = [(left == right).all(axis=-1).tolist() for left, right in zip(before, after, strict=True)]
        assert is_unchanged == [[index <= level, True] for index in range(levels)]
