import numpy as np
import pytest

import rabbet
from helpers import run_python
from rabbet import selfcheck
from rabbet.__main__ import main
from rabbet.primitive import PRIMITIVES, Primitive
from rabbet_kernels import reference


@pytest.fixture(autouse=True)
def restore_tf32(monkeypatch):
    monkeypatch.setenv("RABBET_TF32", "0")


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
    assert applied == set(PRIMITIVES)


def test_info_reports_a_missing_compiler_in_one_line():
    script = "import sys, rabbet.__main__ as cli; sys.exit(cli.main(['info']))"
    done = run_python(script, check=False, RABBET_EXECUTOR="c", CC="no-such-compiler")
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1
