import re
from pathlib import Path

import numpy as np
import pytest

import rabbet
import rabbet_kernels
from fuzzing import harness
from rabbet import selfcheck
from rabbet.__main__ import main
from rabbet.compiler.pipeline import compile_graph
from rabbet.core.primitive import PRIMITIVES, Primitive
from rabbet.runtime import devices
from rabbet_kernels import reference
from rabbet_kernels.ir.plan import KernelStep, Repeat


@pytest.fixture(autouse=True)
def restore_settings(monkeypatch):
    monkeypatch.setenv("RABBET_TF32", "0")
    monkeypatch.setenv("RABBET_LOOPS", "interpreted")


def test_check_passes_and_says_what_it_ran_on(executor, capsys):
    assert main(["check"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[:4]] == [
        "executor:",
        "device:",
        "compiler:",
        "cache:",
    ]
    assert lines[0].split()[1] == executor


@pytest.mark.parametrize("wrong", [lambda x: np.sqrt(x) * 1.001, lambda x: x * np.nan])
def test_check_fails_on_a_mismatch(wrong, monkeypatch, capsys):
    monkeypatch.setattr(selfcheck, "PROBES", {"functions": selfcheck.PROBES["functions"]})
    monkeypatch.setitem(reference.KERNELS, "sqrt", wrong)
    assert main(["check"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_check_reaches_every_primitive(monkeypatch):
    applied, bind = set(), Primitive.bind
    monkeypatch.setattr(Primitive, "bind", lambda p, *args: applied.add(p.name) or bind(p, *args))
    for probe in selfcheck.PROBES.values():
        function, inputs = selfcheck.prepare(probe)
        rabbet.jit(function).graph(*inputs)
    assert applied == {*PRIMITIVES, "narrow_matmul"}  # Otherwise only the compiler applies that.


def launches_of_check(device):
    """The kernel steps that run whatever the data, and those of them that are in a loop."""
    steps = []
    for probe in selfcheck.PROBES.values():
        function, inputs = selfcheck.prepare(probe)
        steps += compile_graph(rabbet.jit(function).graph(*inputs), 0, 0, device).steps
    loops = [
        step for step in steps if isinstance(step, Repeat) and isinstance(step.iterations, int)
    ]
    repeated = [step for loop in loops for step in loop.body]
    return [[s for s in part if isinstance(s, KernelStep)] for part in (steps + repeated, repeated)]


def kernels_in(files, pattern):
    sources = Path(rabbet_kernels.__file__).parent.glob(files)
    return {name for path in sources for name in re.findall(pattern, path.read_text(), re.M)}


@pytest.mark.parametrize("in_pairs", [False, True])
def test_check_launches_every_c_kernel(in_pairs):
    with harness.multiplying_pairs(in_pairs):
        steps, repeated = launches_of_check(devices.cpu())
    launched = {"interpret_loop" if step.kernel.bytecode else step.kernel.name for step in steps}
    needless = set() if in_pairs else {"contract_pairs"}
    assert launched == kernels_in("cpu/c/*.c", r"^\w*KERNEL\((\w+)") - needless
    packed = [step.reads[1] for step in repeated if step.kernel.name == "contract"]
    assert any(len(panels.shape) == 3 for panels in packed)


@pytest.mark.cuda
def test_check_launches_every_cuda_kernel(gpu):
    with rabbet.device("cpu"):
        steps, _ = launches_of_check(devices.gpu(0))
    entry_points = "".join(step.kernel.text for step in steps)
    # A kernel is a function that only an entry point calls.
    defined = kernels_in("cuda/cu/*.cu", r"INLINE void (\w+)\(")
    kernels = defined - kernels_in("cuda/cu/*.cu", r"(?<!void )\b(\w+)(?:<[^();]*>)?\(")
    assert {"attention", "unfold", "gather"} < kernels
    assert {name for name in kernels if not re.search(rf"\b{name}[<(]", entry_points)} == set()
