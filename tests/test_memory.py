import gc
import weakref

import mlx.core as mx
import pytest

import mlx_cot as cot
from mlx_cot.cli.runner import create_parser, run_command
from mlx_cot.runtime import memory
from mlx_cot.training import memory_planner
from mlx_cot.training.memory_planner import estimate_graph_bytes


@pytest.fixture
def unbounded_mlx_cache(monkeypatch):
    """Remove MLX's CPU cache limit, as on Metal, and lower CACHE_BYTES."""
    monkeypatch.setattr(memory, "CACHE_BYTES", 8 << 20)
    previous_limit = mx.set_cache_limit(2**36)
    yield
    assert mx.set_cache_limit(previous_limit) == 2**36
    mx.clear_cache()


def fill_buffer_cache():
    for size in range(20):
        mx.eval(mx.zeros(2**20 + size * 2**16, mx.uint8) + 1)
    mx.synchronize()
    return mx.get_cache_memory()


@pytest.mark.usefixtures("unbounded_mlx_cache")
def test_every_command_bounds_the_cache_and_the_peak_counts_it():
    assert fill_buffer_cache() > 24 << 20
    assert memory.get_peak_bytes() > mx.get_peak_memory() + (24 << 20)
    cache_sizes = []
    run_command(create_parser("any", None), lambda _: cache_sizes.append(fill_buffer_cache()), [])
    assert cache_sizes[0] < 12 << 20


@pytest.fixture
def wired_limits(monkeypatch):
    """Fake a Mac with a working set of 10 GB. Return every wired limit that was set, after the initial 0."""
    limits = [0]

    def set_wired_limit(limit):
        limits.append(limit)
        return limits[-2]

    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda *_: {"max_recommended_working_set_size": 10**10})
    monkeypatch.setattr(mx, "set_wired_limit", set_wired_limit)
    memory.set_wired_limit.cache_clear()
    yield limits
    memory.set_wired_limit.cache_clear()


def test_lower_cache_limit_is_not_raised(dataset, tmp_path):
    previous_limit = mx.set_cache_limit(1000)
    limits = []
    try:
        with memory.bounded_cache():
            limits.append(mx.set_cache_limit(1000))
        trainer = cot.Trainer(dataset("aligned"), tmp_path, model="tiny", steps=1, compile=False)
        trainer.run(report=lambda _: limits.append(mx.set_cache_limit(1000)))
    finally:
        limits.append(mx.set_cache_limit(previous_limit))
    assert limits == [1000] * 3


@pytest.mark.parametrize(("initial_limit", "expected"), [(0, 10**10), (10**9, 10**9)])
def test_wired_limit_is_the_working_set_unless_the_user_set_one(wired_limits, initial_limit, expected):
    wired_limits[0] = initial_limit
    with memory.bounded_cache():
        assert wired_limits[-1] == expected


@pytest.mark.usefixtures("wired_limits")
def test_budget_on_a_mac_ignores_available_memory(monkeypatch):
    monkeypatch.setattr(memory_planner.psutil, "virtual_memory", lambda: pytest.fail("psutil was consulted"))
    assert memory_planner.get_memory_budget(None) == 9 * 10**9
    assert memory_planner.get_memory_budget(2) == 2 * 10**9


@pytest.fixture
def traced_shapes(monkeypatch):
    """Replace `mx.compile`. Return the distinct input shapes that the compiled gradient function received."""
    shapes = set()

    def fake_compile(function, **_):
        def call(*arguments):
            if function.__name__ == "_compute_batch_gradient":
                shapes.add(tuple(array.shape for array in arguments[0].values()))
            return function(*arguments)

        return call

    monkeypatch.setattr(mx, "compile", fake_compile)
    return shapes


def test_compiled_graphs_are_bounded_and_counted_in_the_budget(dataset, tmp_path, monkeypatch, traced_shapes):
    monkeypatch.setattr(memory_planner, "_MIN_GRAPHS", 2)

    def train(graph_bytes):
        monkeypatch.setattr(memory_planner, "estimate_graph_bytes", lambda *_: graph_bytes)
        traced_shapes.clear()
        options = {"model": "tiny", "epochs": 1, "compile": True, "memory": 100, "batches": {"batch_size": 1}}
        messages, records = [], []
        cot.Trainer(dataset("aligned"), tmp_path / str(graph_bytes), **options).run(records.append, messages.append)
        required_gigabytes = float(messages[-1].split()[-4])
        return len(traced_shapes), required_gigabytes, [record["loss"] for record in records]

    unbounded_count, base_gigabytes, expected_losses = train(graph_bytes=1)
    assert unbounded_count > 2
    for graph_bytes, expected_count in (2 * 10**9, 2), (3 * 10**9, 0):  # the graph budget is 5 GB
        graph_count, required_gigabytes, losses = train(graph_bytes)
        assert graph_count == expected_count
        assert required_gigabytes - base_gigabytes == pytest.approx(expected_count * graph_bytes / 1e9, abs=0.1)
        assert losses == pytest.approx(expected_losses, rel=1e-4)


def test_graph_estimate_grows_with_the_chunks_of_the_depth_module(dataset, tmp_path, monkeypatch):
    data = dataset("aligned")
    model, batch = cot.Trainer(data, tmp_path, model="tiny").model, data.collate(range(7))
    one_chunk_bytes = estimate_graph_bytes(model, batch, recompute=True)
    monkeypatch.setattr(type(model.heads), "get_chunk_frame_count", lambda _: 2)
    assert estimate_graph_bytes(model, batch, recompute=True) > 5 * one_chunk_bytes


@pytest.mark.parametrize("layout", ["aligned", "flat"])
def test_generator_frees_its_model_without_garbage_collection(dataset, tmp_path, layout):
    model = cot.Trainer(dataset(layout), tmp_path, model="tiny").model
    gc.collect()
    gc.disable()
    try:
        cot.Generator(model)
        model_reference = weakref.ref(model)
        del model
        assert model_reference() is None
    finally:
        gc.enable()
