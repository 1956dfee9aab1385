"""Whatever is written can be read, and behaves as it did."""

import errno
import os
import stat
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from toy_envs import assert_resumes_exactly, trainer

import trimtab as tt
from trimtab import storage

Point = namedtuple("Point", "x y")
LATIN = b"caf\xe9".decode(errors="surrogateescape")


@pytest.fixture
def stored(tmp_path):
    def round_trip(value):
        storage.check_storable(value, "state")
        storage.save_tree(tmp_path / "tree", {"state": value})
        return storage.load_tree(tmp_path / "tree")["state"]

    return round_trip


@pytest.mark.parametrize(
    "value",
    [
        Counter("abca"),
        Counter({(1, 2): 3}),
        OrderedDict(b=1, a=[2]),
        defaultdict(list, {"$array": [1], 3: []}),
        deque([1, (2, 3)], maxlen=2),
        {1, 2, (3, 4)},
        {frozenset([1]): None, None: float("inf")},
        {LATIN: LATIN, "nul": "\0"},
    ],
    ids=ascii,
)
def test_containers_come_back_as_they_were(value, stored):
    assert repr(stored(value)) == repr(value)


def test_named_tuples_keep_their_fields_and_huge_integers_their_digits(stored):
    (point,) = stored({Point(1, -(7**9000))})
    assert point.x == 1 and point.y == -(7**9000)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize(
    "dtype",
    ["?", "u2", "f2", ">f4", ">i8", "g", "c8", "c16", "U3", "S3", "M8[s]", "m8[ns]", "O", "i2,(2,)f4"],
)
def test_arrays_of_any_dtype_keep_it(dtype, shape, stored):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype).T
    again = stored(array)
    assert (again.dtype, again.shape) == (array.dtype, array.shape) and (again == array).all()
    assert again.flags.writeable and all(stored(item) == item for item in array.flat)


def test_a_masked_array_keeps_its_mask(stored):
    assert stored(np.ma.masked_array([1, 50, 3], [0, 1, 0])).mean() == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float16, torch.complex64])
def test_tensors_come_back_as_arrays_of_the_same_values(dtype, stored):
    assert stored(torch.tensor([0.5, -3.0], requires_grad=True).to(dtype)).tolist() == [0.5, -3.0]


def boxed(value):
    array = np.empty(1, object)
    array[0] = value
    return array


NESTINGS = [lambda v: [v], lambda v: {"a": v}, lambda v: Counter({1: v}), lambda v: Point(v, 0), boxed]


@pytest.mark.parametrize("wrap", NESTINGS)
def test_nesting_is_stored_up_to_the_limit_and_refused_past_it(wrap, stored, tmp_path):
    value = 7
    for _ in range(storage.MAX_DEPTH):
        value = wrap(value)
    assert type(stored(value)).__mro__[-2] is type(value).__mro__[-2]
    with pytest.raises(tt.TrimtabError, match="more than 100 levels"):
        stored(wrap(value))
    for _ in range(1000):
        value = wrap(value)
    with pytest.raises(tt.TrimtabError, match="more than 100 levels"):
        storage.save_tree(tmp_path / "deep", value)


def test_what_could_not_be_read_is_not_written(stored, tmp_path):
    loop = []
    loop += [loop, loop]
    with open(tmp_path / "log", "w") as log:
        for value, reason in [(loop, "contains itself"), ({torch.ones(1): 0}, "as a key"), (log, "TextIO")]:
            with pytest.raises(tt.TrimtabError, match=reason):
                stored(value)
        log.write("still open")


@pytest.mark.parametrize("name", [LATIN, "x" * 250])
def test_any_file_name_will_do(name, tmp_path):
    try:
        (tmp_path / name).touch()
    except (OSError, UnicodeError):
        pytest.skip("this file system refuses the name")
    storage.save_tree(tmp_path / name, [np.ones(2)])
    assert storage.load_tree(tmp_path / name)[0].tolist() == [1, 1]


def test_a_path_through_a_file_is_an_error_of_ours(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tt.TrimtabError, match="Could not write"):
        storage.save_tree(tmp_path / "file" / "tree", {})


class Census(tt.Callback):
    def __init__(self):
        self.state = {"counts": Counter(), "seen": defaultdict(set), "recent": deque(maxlen=3)}

    def on_train_end(self, run):
        self.state["counts"][run.iteration] += 1
        self.state["seen"][run.iteration].add(LATIN)
        self.state["recent"].append(Point(run.iteration, run.steps))
        run.metrics.log("census", sum(point.x for point in self.state["recent"]))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_callback_goes_on_with_its_containers(tmp_path):
    assert_resumes_exactly(tmp_path, lambda **settings: trainer(callbacks=[Census()], **settings))


def refuse_to_sync(monkeypatch, number, is_kind):
    def fsync(descriptor):
        if is_kind(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_file_system_that_cannot_sync_folders_still_holds_a_run(tmp_path, monkeypatch):
    refuse_to_sync(monkeypatch, errno.EINVAL, stat.S_ISDIR)
    assert_resumes_exactly(tmp_path, trainer)


def test_a_sync_that_fails_is_an_error(tmp_path, monkeypatch):
    refuse_to_sync(monkeypatch, errno.EIO, stat.S_ISREG)
    with pytest.raises(tt.TrimtabError, match="Could not write"):
        storage.save_tree(tmp_path / "tree", {})
    assert not list(tmp_path.iterdir())
