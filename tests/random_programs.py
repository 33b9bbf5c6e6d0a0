"""Runs random programs, each checked against an independent form of itself.

    python tests/random_programs.py FIRST LAST [--sanitize] [--only KIND]

A seed decides a program's kind and all else about it. The modules of tests/fuzzing/ describe the
kinds. A run goes on past failures, crashes and hangs, lists their seeds, and then exits with 1.
Each program runs with its loops interpreted, and again with them compiled, for the same bits.
Chains of ops and single kernels run in four ways, which must all agree: on the NumPy reference, op
by op on the C kernels, compiled, and with each gradient in two programs, as for a direct call.
With --sanitize, the C runs under GCC's AddressSanitizer and UBSan.
"""

import argparse
import collections
import contextlib
import faulthandler
import importlib
import multiprocessing
import os
import queue
import subprocess
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple
from unittest import mock

import eager_paths
import keras_rabbet
import loop_forms
from fuzzing import harness
from fuzzing.common import Dice
from rabbet_kernels.cpu.machine import usable_cores
from rabbet_kernels.errors import DeviceError

# Each kind's share of 100 seeds in a row.
KINDS = {
    "fusion": 10,
    "resampling": 2,
    "rows": 2,
    "layouts": 2,
    "kernels": 13,
    "narrow_operands": 3,
    "attention": 5,
    "products": 3,
    "zeros": 2,
    "narrow": 2,
    "caches": 2,
    "prepared": 3,
    "slices": 2,
    "read_rows": 2,
    "chains": 2,
    "epilogues": 6,
    "mixed": 2,
    "invariants": 6,
    "transforms": 9,
    "lookups": 6,
    "updates": 2,
    "edited_arguments": 3,
    "edited_models": 2,
    "direct_calls": 2,
    "unknown_sizes": 3,
    "new_sizes": 2,
    "onnx_exports": 2,
}
_CYCLE = [kind for kind, share in KINDS.items() for _ in range(share)]
_BATCH, _BATCHES_PER_PROCESS, _PATIENCE = 100, 50, 600


class Outcome(NamedTuple):
    seed: int
    kind: str
    seconds: float = 0.0
    launches: tuple[str, ...] = ()
    failure: str = ""


def run_program(kind, seed, **options):
    """Raises if the program fails. Returns the hand-written C kernels that it launched."""
    dice = Dice(seed)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, RABBET_EXECUTOR="c", RABBET_VERIFY="1"))
        # A random program may well ignore an argument, which `grad` warns of.
        stack.enter_context(warnings.catch_warnings(action="ignore", category=UserWarning))
        stack.enter_context(harness.poisoned_memory())
        stack.enter_context(eager_paths.on_the_reference())
        if dice.chance(0.6):
            stack.enter_context(harness.low_thresholds())
        if dice.chance(0.5) and "-fsanitize" in os.environ.get("CC", ""):
            stack.enter_context(harness.buffers_apart())
        launches = stack.enter_context(harness.counting_launches())
        importlib.import_module(f"fuzzing.{kind}").check(dice, **options)
    return tuple(launches)


def _outcome(seed, kind, **options):
    """Also returns the program's calls, for compiled loops to repeat."""
    start = time.process_time()
    try:
        with loop_forms.interpreted_calls() as calls:
            launches = run_program(kind, seed, **options)
    except Exception:
        return Outcome(seed, kind, failure=traceback.format_exc(limit=-6)), []
    return Outcome(seed, kind, time.process_time() - start, launches), calls


def _with_compiled_loops(outcome, calls):
    try:
        with harness.poisoned_memory():
            loop_forms.assert_same_compiled(calls)
    except Exception:
        return outcome._replace(failure=traceback.format_exc(limit=-6))
    return outcome


def run_batch(programs, compile_every=1, **options):
    """The outcomes of some (seed, kind) pairs. Their loops are interpreted. Those of each seed that
    `compile_every` divides are then compiled too, and must give the same bits."""
    runs = []
    for seed, kind in programs:
        outcome, calls = _outcome(seed, kind, **options)
        runs.append((outcome, [] if seed % compile_every else calls))
    with contextlib.suppress(DeviceError):  # The program to blame will meet it again.
        loop_forms.compile_together([call for _, calls in runs for call in calls])
    return [_with_compiled_loops(*run) for run in runs]


def _start_worker():
    os.environ.pop("LD_PRELOAD", None)  # The compiler itself needs no sanitizer.
    keras_rabbet.activate()


def _run_batch_in_time(programs):
    faulthandler.dump_traceback_later(_PATIENCE, exit=True)
    return run_batch(programs)


class _Worker:
    """A process that is replaced if it dies, and before it has loaded too many libraries."""

    def __init__(self):
        self._pool = None

    def run(self, programs):
        self._pool = self._pool or ProcessPoolExecutor(
            1,
            multiprocessing.get_context("spawn"),
            _start_worker,
            max_tasks_per_child=_BATCHES_PER_PROCESS,
        )
        try:
            return self._pool.submit(_run_batch_in_time, programs).result()
        except BrokenProcessPool:
            self._pool = None
        crash = "The process crashed or hung."
        if len(programs) == 1:
            return [Outcome(*programs[0], failure=crash)]
        outcomes = [outcome for program in programs for outcome in self.run([program])]
        if not any(outcome.failure for outcome in outcomes):
            outcomes[0] = Outcome(*programs[0], failure=f"{crash} No seed of its batch does alone.")
        return outcomes

    def stop(self):
        if self._pool:
            self._pool.shutdown()


def _outcomes(programs, jobs):
    """Batch by batch, in order."""
    idle = queue.SimpleQueue()
    for _ in range(jobs):
        idle.put(_Worker())

    def run(start):
        worker = idle.get()
        try:
            return worker.run(programs[start : start + _BATCH])
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(jobs) as threads:
        yield from threads.map(run, range(0, len(programs), _BATCH))
    for _ in range(jobs):
        idle.get().stop()


def _report(outcomes):
    for kind in KINDS:
        if own := [outcome for outcome in outcomes if outcome.kind == kind]:
            failed = sorted(outcome.seed for outcome in own if outcome.failure)
            mean = 1000 * sum(outcome.seconds for outcome in own) / len(own)
            print(
                f"{kind:12}{len(own):7} programs, {mean:4.0f} ms each, failed: {failed or 'none'}"
            )
    counts = collections.Counter(name for outcome in outcomes for name in outcome.launches)
    listed = (f"{name} {counts[name]}" for name in sorted(harness.hand_written_kernels()))
    print("Programs that launched each kernel:", ", ".join(listed))


def _sanitize():
    """Takes effect in the processes that start from now on."""
    # Unless it finds the C++ library at the start, ASan aborts when an extension module throws.
    commands = (["gcc", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so.6"))
    preload = " ".join(subprocess.check_output(command, text=True).strip() for command in commands)
    # At -O0, GCC 12 crashes on widening a 512-bit vector of int32 to float64.
    flags = "-Og -fsanitize=address,undefined -fno-sanitize-recover=all"
    os.environ.update(LD_PRELOAD=preload, ASAN_OPTIONS="detect_leaks=0", CC=f"gcc {flags}")


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, help="the seed after the last")
    parser.add_argument("--only", choices=KINDS, help="make this kind of program from every seed")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="processes")
    parser.add_argument("--sanitize", action="store_true")
    args = parser.parse_args(arguments)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("RABBET_NUM_THREADS", "2")
    if args.sanitize:
        _sanitize()

    seeds, outcomes, failures = range(args.first, args.last), [], 0
    programs = [(seed, args.only or _CYCLE[seed % len(_CYCLE)]) for seed in seeds]
    for batch in _outcomes(programs, args.jobs):
        outcomes += batch
        for seed, kind, *_, failure in sorted(batch):
            if failure:
                failures += 1
                print(f"Seed {seed} ({kind}) failed:\n{failure}", flush=True)
        if len(outcomes) % 1000 == 0 and len(outcomes) < len(programs):
            print(f"{len(outcomes)} programs, {failures} failed", flush=True)
    _report(outcomes)
    print(f"{len(outcomes) - failures} of {len(outcomes)} programs passed.")
    raise SystemExit(1 if failures else 0)


if __name__ == "__main__":
    main()
