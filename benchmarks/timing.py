"""Timing rivals in one process. They take turns, so the machine's moods reach all alike."""

import statistics
import time

import numpy as np


def _burst(job, budget):
    time.sleep(0.25)  # Lets the threads of whatever ran before fall asleep.
    job()
    times, end = [], time.perf_counter() + budget
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def alternating(*measures, rounds=5):
    """The median of what each returns."""
    return np.median([[measure() for measure in measures] for _ in range(rounds)], 0)


def timed(*jobs, rounds=5, budget=0.4):
    """The median seconds of a warm call of each. A turn lasts `budget` seconds."""
    return alternating(*(lambda job=job: _burst(job, budget) for job in jobs), rounds=rounds)
