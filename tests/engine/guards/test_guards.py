"""A compiled function gives what Python would, after any edit to what it read."""

import collections
import dataclasses
import functools
import multiprocessing
import sys
import threading
import types

import numpy as np
import pytest

import rabbet
from rabbet.guards import cache

X = np.ones(3, "float32")
GAIN = 2.0


@pytest.fixture(autouse=True)
def on_numpy(monkeypatch):
    monkeypatch.setenv("RABBET_EXECUTOR", "numpy")


@dataclasses.dataclass
class Plain:
    gain: object = 2.0


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 2.0


class WithProperty:
    _gain = 2.0
    gain = property(lambda self: self._gain)


class Multiplier(Plain):
    def __call__(self, x):
        return x * self.gain


def with_default():
    return type("WithDefault", (), {"gain": 2.0})()


def noted_function():
    def function():
        return function.gain

    function.gain = 2.0
    return function


def made_inside():
    source = Plain()

    class Copy:
        def __init__(self):
            self.gain = source.gain

    return Copy, source


def set_gain(owner):
    owner.gain = 5.0


def set_item(key):
    return lambda owner: owner.__setitem__(key, 5.0)


def read_gain(owner):
    return owner.gain


# How to make the object, read 2 from it, and change that to 5.
EDITS = {
    "attribute": (Plain, read_gain, set_gain),
    "slot": (Slotted, read_gain, set_gain),
    "namespace": (lambda: types.SimpleNamespace(gain=2.0), read_gain, set_gain),
    "default overridden": (with_default, read_gain, set_gain),
    "default changed": (with_default, read_gain, lambda o: set_gain(type(o))),
    "class": (lambda: type(with_default()), read_gain, set_gain),
    "through __class__": (with_default, lambda o: o.__class__.gain, lambda o: set_gain(type(o))),
    "property": (WithProperty, read_gain, lambda o: setattr(o, "_gain", 5.0)),
    "absent": (Plain, lambda o: getattr(o, "boost", 2.0), lambda o: setattr(o, "boost", 5.0)),
    "vars": (Plain, lambda o: vars(o)["gain"], lambda o: vars(o).update(gain=5.0)),
    "nested": (lambda: Plain(Plain()), lambda o: o.gain.gain, lambda o: set_gain(o.gain)),
    "item": (lambda: Plain({"a": 2.0}), lambda o: o.gain["a"], lambda o: set_item("a")(o.gain)),
    "get": (lambda: Plain({}), lambda o: o.gain.get("a", 2.0), lambda o: set_item("a")(o.gain)),
    "values": (
        lambda: Plain({"a": 2.0}),
        lambda o: sum(o.gain.values()),
        lambda o: o.gain.update(b=3.0),
    ),
    "list": (lambda: Plain([2.0]), lambda o: sum(o.gain), lambda o: o.gain.append(3.0)),
    "deque": (
        lambda: Plain(collections.deque([2.0])),
        lambda o: o.gain[-1],
        lambda o: o.gain.append(5.0),
    ),
    "set": (lambda: {2}, sum, lambda o: o.add(3)),
    "array": (lambda: Plain(np.full(3, 2.0)), read_gain, lambda o: o.gain.fill(5)),
    "large array": (
        lambda: Plain(np.full(300_000, 2.0)),
        lambda o: o.gain[-1],
        lambda o: set_item(-1)(o.gain),
    ),
    "read-only view": (
        lambda: Plain(np.broadcast_to(np.array([2.0]), 3)),
        read_gain,
        lambda o: o.gain.base.fill(5),
    ),
    "tensor": (
        lambda: Plain(rabbet.tensor(2.0)),
        read_gain,
        lambda o: setattr(o, "gain", rabbet.tensor(5.0)),
    ),
    "variable": (
        lambda: Plain(rabbet.Variable(2.0)),
        read_gain,
        lambda o: setattr(o, "gain", rabbet.Variable(5.0)),
    ),
    "function's attribute": (noted_function, lambda o: o(), set_gain),
    "read by a constructor": (made_inside, lambda o: o[0]().gain, lambda o: set_gain(o[1])),
    "callable": (Multiplier, lambda o: o(1), set_gain),
    "partial": (
        lambda: functools.partial(np.sum, a=[2.0]),
        lambda o: o(),
        lambda o: o.keywords["a"].append(3.0),
    ),
}


@pytest.mark.parametrize("as_argument", [False, True])
@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_shows_in_the_next_call(kind, as_argument):
    make, read, edit = EDITS[kind]
    owner = make()
    if as_argument:
        function = functools.partial(rabbet.jit(lambda o, x: x * read(o)), owner)
    else:
        function = rabbet.jit(lambda x: x * read(owner))
    assert function(X).tolist() == [2] * 3
    edit(owner)
    assert function(X).tolist() == [5] * 3


def test_globals_closures_and_wrapped_functions_are_followed(monkeypatch):
    offset, module = 0.0, sys.modules[__name__]

    def loss(x):
        return sum((x * GAIN + x * offset + x * module.X[0]).sum() for _ in range(1))

    slope = rabbet.jit(rabbet.grad(rabbet.jit(loss)))
    found = [slope(X)[0].item()]
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    found.append(slope(X)[0].item())
    offset = 10.0
    found.append(slope(X)[0].item())
    monkeypatch.setattr(module, "X", X * 3)
    assert [*found, slope(X)[0].item()] == [3, 6, 16, 18]


def test_what_was_not_read_or_was_seen_before_costs_no_trace():
    traces, owner, settings, data = [], Plain(), {"a": 1.0, "b": 0}, np.zeros((4, 2))

    @rabbet.jit
    def function(x):
        traces.append(1)
        return x * owner.gain * settings["a"] * len(data) * data.shape[1]

    for i in range(6):
        owner.other = settings["b"] = data[0] = i
        owner.gain = float(i % 2)
        assert function(X).tolist() == [i % 2 * 8] * 3
    assert len(traces) == 2


def test_what_the_function_changes_itself_is_no_condition():
    owner, count, tally = Plain(0), 0, {"calls": 0}

    @rabbet.jit
    def function(x):
        nonlocal count
        count, owner.gain, tally["calls"] = count + 1, owner.gain + 1, tally["calls"] + 1
        owner.last = x + 1
        return owner.last

    for _ in range(3):
        function(X), function(X[:2])
        owner.gain = tally["calls"] = 0
    assert count == 2


def test_work_behind_a_flag_that_the_function_clears_happens_once():
    total, owner = rabbet.Variable(0), Plain(True)

    @rabbet.jit
    def function():
        if owner.gain:
            owner.gain = False
            total.assign_add(100)
        total.assign_add(1)

    function(), function(), function()
    assert int(total) == 103


def test_a_value_that_keeps_changing_is_named_once():
    owner = Plain()
    function = rabbet.jit(lambda x: x * owner.gain)
    with pytest.warns(UserWarning, match="traced again.*`gain` of Plain.*variable") as caught:
        for owner.gain in range(40):
            assert function(X)[0] == owner.gain
    assert len(caught) == 1
    assert len(function._entries) == cache.MAX_VARIANTS


def test_the_cache_grows_to_hold_shapes_that_come_in_turn(monkeypatch):
    monkeypatch.setattr(cache, "MAX_TRACES", 8)
    traces, counts = [], []
    function = rabbet.jit(lambda x: traces.append(1) or x)
    for _ in range(3):
        traces.clear()
        for length in range(20):
            function(np.ones(length))
        counts.append(len(traces))
    assert counts == [20, 12, 0]


def test_classes_are_left_as_they_were_even_after_an_error():
    owner, before = Plain(), dict(vars(Plain))
    with pytest.raises(ZeroDivisionError):
        rabbet.jit(lambda: owner.gain / 0)()
    assert vars(Plain) == before


def test_a_child_forked_during_another_threads_trace_can_trace():
    inside, done, owner = threading.Event(), threading.Event(), Plain()

    @rabbet.jit
    def function(x):
        if len(x) == 1:
            inside.set()
            done.wait(30)
        return x * owner.gain

    def child():
        assert function(X).tolist() == [2] * 3
        assert "__getattribute__" not in vars(Plain)

    thread = threading.Thread(target=function, args=(X[:1],))
    thread.start()
    inside.wait()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    done.set()
    thread.join()
    assert process.exitcode == 0
