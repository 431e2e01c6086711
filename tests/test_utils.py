import runpy
import subprocess
import sys
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import require_download, require_module, require_shared

from mlx_cot import text, utils
from mlx_cot.errors import SourceNotFoundError

LENGTHS = st.lists(st.integers(0, 12), min_size=1, max_size=5)
KINDS = pytest.mark.parametrize("array_type", [list, np.array, mx.array])


@pytest.fixture(scope="module")
def reference():
    require_module("jieba")
    require_module("pypinyin")
    return SimpleNamespace(**runpy.run_path(str(require_shared("reference/utils.py"))))


def assert_arrays_equal(actual, expected):
    assert (actual.dtype, actual.shape, actual.tolist()) == (expected.dtype, expected.shape, expected.tolist())


def render_mask(mask):
    assert mask.dtype == mx.bool_
    return ["".join("#" if cell else "." for cell in row) for row in mask.tolist()]


def test_importing_and_masking_import_no_heavy_dependency():
    code = (
        "import sys, mlx_cot.text, mlx_cot.utils as u; u.lens_to_mask([1]); u.convert_char_to_pinyin(['a']);"
        "print({'einx', 'einops', 'transformers', 'huggingface_hub', 'jieba', 'pypinyin'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_small_helpers():
    assert [utils.exists(v) for v in (None, 0, "")] == [False, True, True]
    assert [utils.default(v, 7) for v in (None, 0)] == [7, 0]
    assert [utils.divisible_by(n, 4) for n in (0, 8, 9)] == [True, True, False]
    for name in ("list_str_to_tensor", "list_str_to_idx", "convert_char_to_pinyin"):
        assert getattr(utils, name) is getattr(text, name)


@KINDS
@given(st.lists(st.integers(-3, 12) | st.integers(-(2**31), 2**31 - 1), max_size=5), st.integers(0, 14))
def test_lens_to_mask_is_a_comparison(array_type, lens, width):
    mask = utils.lens_to_mask(array_type(lens), width)
    assert (mask.dtype, mask.shape) == (mx.bool_, (len(lens), width))
    assert mask.tolist() == [[position < n for position in range(width)] for n in lens]


@KINDS
def test_lens_to_mask_takes_its_width_from_the_longest_row(array_type):
    assert render_mask(utils.lens_to_mask(array_type([1, 3, 0]))) == ["#..", "###", "..."]
    assert render_mask(utils.lens_to_mask(array_type([1.5, 2.5]))) == ["##.", "###"]
    assert utils.lens_to_mask(array_type([0, 0])).shape == (2, 0)
    assert utils.lens_to_mask(array_type([])).shape == (0, 0)
    with pytest.raises(ValueError, match="-1"):
        utils.lens_to_mask(array_type([1]), -1)


@pytest.mark.parametrize("array_type", [np.array, mx.array])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_lengths_of_any_dtype(array_type, dtype):
    lens = np.array([0, 5, 127] * 20, dtype)
    assert utils.lens_to_mask(array_type(lens), np.int64(40_000)).sum(axis=1).tolist() == lens.tolist()


@pytest.mark.parametrize("width", [2**15 - 1, 2**15, 2**16 - 1, 2**16, 70_000])
@settings(max_examples=10)
@given(seed=st.integers(0, 2**32 - 1))
def test_wide_masks_do_not_wrap(width, seed):
    edges = [-70_000, -1, 0, 1, 2**15, 2**16 - 1, 2**16, 2**16 + 5, width - 1, width, 10**6]
    lens, start, end = np.random.default_rng(seed).choice(edges, (3, 8))
    positions = np.arange(width)
    inside = positions < lens[:, None]
    assert np.array_equal(utils.lens_to_mask(lens, width), inside)
    assert np.array_equal(utils.lens_to_mask(mx.array(lens), width), inside)
    span = utils.mask_from_start_end_indices(lens, start, end, width)
    assert np.array_equal(span, inside & (positions >= start[:, None]) & (positions < end[:, None]))


def test_host_lengths_give_an_evaluated_mask_and_mx_lengths_a_lazy_one(tmp_path):
    def has_pending_work(array):
        mx.export_to_dot(str(tmp_path / "graph.dot"), array)
        return "->" in (tmp_path / "graph.dot").read_text()

    assert not has_pending_work(utils.lens_to_mask(np.array([1, 2]), 4))
    assert not has_pending_work(utils.lens_to_mask([1, 2]))
    assert has_pending_work(utils.lens_to_mask(mx.array([1, 2]), 4))


@KINDS
def test_spans_need_no_width_and_never_cover_padding(array_type):
    lens, start, end = array_type([2, 5, 4]), array_type([1, 2, 3]), array_type([4, 4, 1])
    assert render_mask(utils.mask_from_start_end_indices(lens, start, end)) == [".#...", "..##.", "....."]
    assert render_mask(utils.mask_from_start_end_indices(lens, start, end, 6)) == [".#....", "..##..", "......"]
    assert render_mask(utils.mask_from_frac_lengths(lens, array_type([2.0, 1.0, -1.0]))) == ["##...", "#####", "....."]


@given(LENGTHS, st.integers(0, 8), st.integers(0, 1000))
def test_random_span_is_one_run_of_the_right_length_inside_its_row(lens, eighths, seed):
    fractions = [eighths / 8] * len(lens)
    rows = render_mask(utils.mask_from_frac_lengths(lens, fractions, 13, key=mx.random.key(seed)))
    assert rows == render_mask(utils.mask_from_frac_lengths(lens, fractions, 13, key=mx.random.key(seed)))
    for row, n in zip(rows, lens, strict=True):
        assert row.strip(".") == "#" * (n * eighths // 8)
        assert "#" not in row[n:]


def test_random_span_start_is_uniform():
    rows = render_mask(utils.mask_from_frac_lengths([4] * 3000, [0.5] * 3000, key=mx.random.key(0)))
    assert [rows.count(pattern) for pattern in ("##..", ".##.", "..##")] == pytest.approx([1000] * 3, abs=100)


def test_masked_mean_ignores_padding_in_value_and_gradient():
    t = mx.array([[[1.0], [3.0], [float("nan")]], [[float("inf")], [5.0], [6.0]]])
    mask = utils.lens_to_mask([2, 0], 3)
    assert utils.maybe_masked_mean(t, mask).tolist() == [[2.0], [0.0]]
    gradient = mx.grad(lambda t: utils.maybe_masked_mean(t, mask).sum())(t)
    assert gradient[..., 0].tolist() == [[0.5, 0.5, 0], [0, 0, 0]]


def test_mean_without_a_mask_or_without_positions():
    assert utils.maybe_masked_mean(mx.array([[[1, 2], [2, 6]]])).tolist() == [[1.5, 4]]
    assert utils.maybe_masked_mean(mx.array([[[1, 2], [2, 6]]]), [[1, 1]]).tolist() == [[1.5, 4]]
    assert utils.maybe_masked_mean(mx.zeros((2, 0, 1)), utils.lens_to_mask([0, 0])).tolist() == [[0], [0]]
    with pytest.raises(ValueError, match=r"\(2, 3, 4\) and \(2, 1\)"):
        utils.maybe_masked_mean(mx.zeros((2, 3, 4)), mx.ones((2, 1)))


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
@pytest.mark.parametrize("mask", [None, np.ones((1, 2000), bool)])
def test_half_precision_means_do_not_overflow(dtype, mask):
    assert_arrays_equal(utils.maybe_masked_mean(mx.full((1, 2000, 2), 100, dtype), mask), mx.full((1, 2), 100, dtype))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=4), st.integers(0, 6), st.data())
def test_pad_to_length_pads_or_cuts_any_axis(shape, length, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    t = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    widths = [(0, 0)] * t.ndim
    widths[axis] = (0, 6)
    expected = np.pad(t, widths, constant_values=-7).take(np.arange(length), axis)
    assert_arrays_equal(utils.pad_to_length(mx.array(t), length, -7, axis=axis), mx.array(expected))


@given(LENGTHS, st.lists(st.integers(1, 3), max_size=2), st.data())
def test_pad_sequence_stacks_padded_rows(lens, others, data):
    axis = data.draw(st.integers(0, len(others)))
    shapes = [(*others[:axis], n, *others[axis:]) for n in lens]
    rows = [np.arange(np.prod(shape), dtype=np.int16).reshape(shape) + index for index, shape in enumerate(shapes)]
    expected = mx.stack([utils.pad_to_length(row, max(lens), -1, axis=axis) for row in rows])
    assert_arrays_equal(utils.pad_sequence(rows, -1, axis=axis), expected)
    assert_arrays_equal(utils.pad_sequence(map(mx.array, rows), -1, axis=axis - len(others) - 1), expected)


def test_pad_sequence_dtypes():
    assert_arrays_equal(utils.pad_sequence([[], [2**24 + 1]]), mx.array([[0], [2**24 + 1]]))
    assert_arrays_equal(utils.pad_sequence([[1], [0.5, 2]], 0.25), mx.array([[1, 0.25], [0.5, 2]]))
    assert_arrays_equal(utils.pad_sequence([[True], [True, True]]), mx.array([[True, False], [True, True]]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: utils.pad_to_length([1, 2], -1), "got -1"),
        (lambda: utils.pad_to_length([1, 2], 3, axis=1), "no axis 1"),
        (lambda: utils.pad_to_length(mx.zeros(1, mx.uint8), 3, -1), "uint8"),
        (lambda: utils.pad_sequence([mx.zeros(1, mx.uint8), mx.zeros(2, mx.uint8)], -1), "uint8"),
        (lambda: utils.pad_to_length([1], 2, -float("inf")), "int32 with -inf"),
        (lambda: utils.pad_sequence([[1], []], 0.5), "int32 with 0.5"),
        (lambda: utils.pad_sequence([]), "at least one"),
        (lambda: utils.pad_sequence([mx.zeros((2, 8)), mx.zeros((5, 8))]), "only along axis 1"),
    ],
)
def test_bad_padding_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("width", [6, 50_000])
def test_helpers_compile_given_a_width(width):
    def step(lens, key):
        mask = utils.lens_to_mask(lens, width)
        return (
            mask,
            utils.mask_from_start_end_indices(lens, lens // 2, lens + 1, width),
            utils.mask_from_frac_lengths(lens, mx.full(3, 0.5), width, key=key),
            utils.maybe_masked_mean(mx.ones((3, width, 1)) * lens[:, None, None], mask),
            utils.pad_to_length(lens, width, -1),
            utils.pad_sequence([lens, lens[:1]], -1),
        )

    compiled = mx.compile(step)
    for seed, lens in enumerate(([1, 4, 6], [5, 0, 2])):
        arguments = mx.array(lens), mx.random.key(seed)
        for actual, eager in zip(compiled(*arguments), step(*arguments), strict=True):
            assert_arrays_equal(actual, eager)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 9), min_size=3, max_size=3), st.integers(1, 10))
def test_parity(reference, lengths, width):
    lens = mx.array(lengths)
    rows = [mx.arange(n) for n in lengths]
    features = mx.random.normal((3, 9, 2), key=mx.random.key(width))
    for name, arguments in [
        ("lens_to_mask", (lens,)),
        ("lens_to_mask", (lens, width)),
        ("mask_from_start_end_indices", (lens, lens // 3, lens - 1, width)),
        ("mask_from_frac_lengths", (lens, mx.ones(3), width)),
        ("maybe_masked_mean", (features, utils.lens_to_mask(lens - 1, 9))),
        ("pad_to_length", (lens, width, -1)),
        ("pad_to_length", (features[0], width)),
        ("pad_sequence", (rows, -1)),
        ("pad_sequence", ([mx.stack([row, -row]) for row in rows],)),
    ]:
        assert_arrays_equal(getattr(utils, name)(*arguments), getattr(reference, name)(*arguments))
    spans = [side.mask_from_frac_lengths(lens, mx.array([0.3, 0.7, 0.9]), 9).sum(axis=1) for side in (utils, reference)]
    assert_arrays_equal(*spans)


def test_fetch_from_directory(tmp_path):
    directory = tmp_path / "my [model] é"
    (directory / "voices").mkdir(parents=True)
    (directory / "voices" / "a.txt").write_text("a")
    for patterns in (None, "*.txt", ["*.bin", "voices/"]):
        assert utils.fetch_from_hub(directory, patterns) == utils.fetch_from_hub(str(directory), patterns) == directory
    with pytest.raises(FileNotFoundError, match="matches"):
        utils.fetch_from_hub(directory, "*.bin")
    for missing in (directory / "none", str(directory / "none"), ""):
        with pytest.raises(SourceNotFoundError):
            utils.fetch_from_hub(missing)
    with pytest.raises(TypeError, match="got 4"):
        utils.fetch_from_hub(directory, 4)


def test_fetch_from_the_hub():
    expected = require_download("EleutherAI/pythia-70m", "config.json")
    assert utils.fetch_from_hub("EleutherAI/pythia-70m", "config.json") == expected


def test_fetch_asks_only_for_the_patterns(tmp_path, monkeypatch):
    requests = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *a, **k: requests.append((a, k)) or tmp_path)
    monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", lambda *a, **k: [])
    with pytest.raises(FileNotFoundError, match="'owner/model' matches"):
        utils.fetch_from_hub("owner/model", "*.txt", revision="v2")
    assert [(names, how["allow_patterns"], how["revision"]) for names, how in requests] == [
        (("owner/model",), ["*.txt"], "v2")
    ]
