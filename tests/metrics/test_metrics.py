import gc
import json
import math
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
import torch

from trimtab.errors import TrimtabError
from trimtab.metrics import Metrics
from trimtab.metrics import metrics as module

RULES = [
    (name, window) for name in ("mean", "sum", "min", "max", "last", "percentiles") for window in (None, 7)
]
RULES += [("ema", None), ("lifetime_sum", None)]


def reloaded(metrics):
    twin = Metrics()
    twin.load_state_dict(json.loads(json.dumps(metrics.state_dict())))
    return twin


def naive(reduce, window, everything, this_iteration):
    if reduce == "ema":
        average = everything[0]
        for value in everything[1:]:
            average += 0.01 * (value - average)
        return {"x": average}
    values = everything[-window:] if window else everything if reduce == "lifetime_sum" else this_iteration
    if reduce == "percentiles":
        return {f"x/p{rank}": np.percentile(values, rank) for rank in (5, 50, 95)}
    functions = {"mean": np.mean, "min": min, "max": max, "last": lambda values: values[-1]}
    return {"x": functions.get(reduce, sum)(values)}


@pytest.mark.parametrize(("reduce", "window"), RULES)
def test_logging_and_merging_match_a_naive_reduction(reduce, window):
    random = np.random.default_rng(5)
    direct, merged, worker, everything = Metrics(), Metrics(), Metrics(), []
    for size in (3, 2500, 1, 40):
        values = random.normal(size=size).tolist()
        everything += values
        for value in values:
            direct.log("x", value, reduce, window)
        for part in np.array_split(values, 3):
            worker.log_many("x", part, reduce, window)
            merged.merge(json.loads(json.dumps(worker.drain())))
        expected = pytest.approx(naive(reduce, window, everything, values))
        assert direct.flush() == expected
        assert merged.flush() == expected


@pytest.mark.parametrize(("reduce", "window"), RULES)
def test_saving_and_peeking_change_no_bit(reduce, window):
    random = np.random.default_rng(6)
    plain, disturbed = Metrics(), Metrics()
    for _ in range(4):
        for value in random.normal(size=1500) * 10.0 ** random.integers(-8, 8, 1500):
            plain.log("x", value, reduce, window)
            disturbed.log("x", value, reduce, window)
            if random.random() < 0.01:
                disturbed.peek("x")
                disturbed = reloaded(disturbed)
        assert plain.flush() == disturbed.flush()
    assert plain.state_dict() == disturbed.state_dict()


def test_s5_a_window_of_tensors_is_plain_data_and_keeps_no_graph():
    metrics, graphs = Metrics(), []
    for value in (1.0, 2.0, 3.0, 4.0):
        leaf = torch.tensor(value, requires_grad=True)
        graphs.append(weakref.ref(leaf))
        metrics.log("loss", leaf * 1, window=3)
    del leaf
    gc.collect()
    assert not any(graph() is not None for graph in graphs)
    metrics = reloaded(metrics)
    assert metrics.peek("loss") == 3
    metrics.log("loss", 8, window=3)
    assert metrics.peek("loss") == 5


def test_s6_means_merge_by_count():
    main, busy, idle = Metrics(), Metrics(), Metrics()
    busy.log_many("x", [1, 1, 1])
    idle.log("x", 9)
    main.merge(busy.drain())
    main.merge(idle)
    assert main.peek("x") == 3


def test_s7_a_lifetime_sum_counts_each_value_once():
    main, worker = Metrics(), Metrics()
    worker.log("n", 40, "lifetime_sum")
    main.merge(worker.drain())
    main, worker = reloaded(main), reloaded(worker)
    worker.log("n", 5, "lifetime_sum")
    main.merge(worker.drain())
    main.merge(worker.drain())
    assert main.flush() == main.flush() == {"n": 45}


def test_s8_loading_replaces_everything_and_keeps_keys():
    held, other = Metrics(), Metrics()
    held.log("a", 1)
    held.log("b/c--d", 2)
    held.flush()
    other.log("b/c--d", 3)
    held.load_state_dict(other.state_dict())
    assert held.peek("a", None) is None
    assert held.flush() == {"b/c--d": 3}


def test_keys_nest_and_peek_outlives_the_row():
    metrics = Metrics()
    metrics.log(("loss", "policy"), np.float32(1))
    metrics.log("loss", {"policy": 3, "value": {"a": True}})
    metrics.log_many("delay", [1, 2, 3], "percentiles", percentiles=[50])
    assert metrics.flush() == {"delay/p50": 2, "loss/policy": 2, "loss/value/a": 1}
    assert metrics.flush() == {}
    assert reloaded(metrics).peek("loss") == {"policy": 2, "value/a": 1}
    assert metrics.peek("delay/p50") == 2
    with pytest.raises(TrimtabError, match="Did you mean 'loss/policy'"):
        metrics.peek("loss/polcy")


@pytest.mark.parametrize("reduce", ["mean", "min", "max", "percentiles"])
def test_a_nan_is_never_hidden(reduce):
    metrics = Metrics()
    metrics.log_many("x", [1, math.nan, 2], reduce)
    assert {math.isnan(value) for value in metrics.flush().values()} == {True}


def test_an_accelerator_tensor_is_copied_and_fetched_only_when_read():
    fetches = []

    class Remote(torch.Tensor):
        device = torch.device("cuda")

        def tolist(self):
            fetches.append(1)
            return super().tolist()

    metrics, value = Metrics(), torch.tensor(1.0).as_subclass(Remote)
    for _ in range(3):
        metrics.log("x", value)
        value += 1
    assert not fetches
    assert metrics.peek("x") == 2
    assert fetches


def test_timers_and_throughput_follow_the_clock(monkeypatch):
    clock = [10.0]
    monkeypatch.setattr(module.time, "perf_counter", lambda: clock[0])
    metrics = Metrics()
    for _ in range(2):
        with metrics.timer("time/work"):
            clock[0] += 1.5
        clock[0] += 0.5
        metrics.log("time/rate", 100, "throughput")
    assert metrics.flush() == {"time/rate": 50, "time/work": 3}


def test_debug_values_are_dropped_unread():
    quiet, verbose = Metrics(), Metrics("debug")
    quiet.log("x", object(), level="debug")
    verbose.log("x", 1, level="debug")
    assert (quiet.enabled("debug"), quiet.flush(), verbose.flush()) == (False, {}, {"x": 1})


def test_memory_is_bounded_without_a_flush():
    metrics = Metrics()
    tracemalloc.start()
    for index in range(30_000):
        metrics.log("mean", index / 2)
        metrics.log("window", index / 2, window=10)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 200_000
    with pytest.raises(TrimtabError, match="10,000 keys"):
        for index in range(10_000):
            metrics.log(f"step {index}", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("x", "3"), "expected numbers"),
        (("x", None), "expected numbers"),
        (("x", torch.ones(2)), "log_many"),
        (("x", 1, "meen"), "Did you mean 'mean'"),
        (("x", 1, "mean", 0), "window must be"),
        (("x", 1, "ema", 3), "takes no window"),
        ((3, 1), "must be a string"),
        (("held", 1, "sum"), "reduce='mean', and now with reduce='sum'"),
    ],
)
def test_a_mistake_is_named_and_loses_nothing(arguments, message):
    metrics = Metrics()
    metrics.log("held", 2)
    with pytest.raises(TrimtabError, match=message):
        metrics.log(*arguments)
    assert metrics.flush() == {"held": 2}


def test_the_package_imports_neither_torch_nor_rich():
    code = "import sys, trimtab.metrics; print(sorted({'torch', 'rich'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
