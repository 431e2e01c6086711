"""What a loop of one's own relies on: the example script, loss arithmetic and checks against silent errors."""

import runpy

import mlx.core as mx
import pytest
from support import ROOT

from mlx_cot import training, utils
from mlx_cot.nn.embeddings import ChannelEmbedding


def test_the_example_learns_and_resumes_exactly(tmp_path, capsys):
    train = runpy.run_path(str(ROOT / "examples" / "train_loop.py"))["train"]
    train(tmp_path / "whole.safetensors", 10)  # an epoch has 8 steps
    expected_lines = capsys.readouterr().out.splitlines()
    for step_count in (3, 10):
        train(tmp_path / "resumed.safetensors", step_count)
    assert capsys.readouterr().out.splitlines() == expected_lines
    assert float(expected_lines[-1].split()[-1]) < float(expected_lines[0].split()[-1]) - 0.5
    whole, resumed = (mx.load(str(tmp_path / f"{name}.safetensors")) for name in ("whole", "resumed"))
    assert all(mx.array_equal(array, resumed[name]) for name, array in whole.items())


TEXT = training.Loss(mx.array(6.0), mx.array(3.0))
END = training.Loss(mx.array(1.0), mx.array(4.0))
CODES = training.Loss(mx.array([8.0, 3.0, 0.0]), mx.array([2.0, 1.0, 0.0]))


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda: TEXT + CODES, 9),
        (lambda: TEXT + END, 2.25),
        (lambda: sum([TEXT, END, CODES]), 9.25),
        (lambda: 2 * TEXT + CODES * 0.5, 7.5),
        (lambda: TEXT + mx.array(0.5), 2.5),
        (lambda: training.combine([TEXT, CODES]), 9),
        (lambda: training.combine([TEXT + CODES, END + CODES]), 8),
    ],
)
def test_loss_arithmetic_acts_on_the_means(compute, expected):
    assert compute().mean().item() == expected


def test_combine_rejects_a_list_of_both_terms_and_batches():
    with pytest.raises(ValueError, match=r"add other terms with \+"):
        training.combine([TEXT, END, CODES])


@pytest.mark.parametrize("batch_first", [True, False])
def test_pad_sequence_rejects_batch_first(batch_first):
    with pytest.raises(TypeError, match="batch_first"):
        utils.pad_sequence([[1], [2, 3]], batch_first)


@pytest.mark.parametrize("create", [lambda: training.CodeEmbedding(2, [4, 4]), lambda: ChannelEmbedding(2, 2, 4, 3)])
def test_a_code_past_its_codebook_reads_no_other_vector(create):
    embedding, codes = create(), mx.array([[3, -1], [4, 0]])
    with pytest.raises(ValueError, match="code 4 is outside"):
        embedding(codes)
    for vectors in (mx.compile(embedding)(codes), embedding.eval()(codes)):
        assert mx.isnan(vectors).reshape(2, -1).any(axis=1).tolist() == [False, True]
