"""Who waits for whom, by the order of events."""

import threading

import pytest

from helpers import in_a_thread
from rabbet.core import locks
from rabbet.core.locks import Claim, claiming

A, B = object(), object()


class Holder:
    """A thread that queues for a claim, and keeps it until told."""

    def __init__(self, claim):
        self.granted, self._done = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=claiming(claim, self._hold), args=[60], daemon=True)
        self._thread.start()
        while not any(queued is claim for queued, _ in locks._queue.copy().values()):
            self._thread.join(0.001)

    def _hold(self, seconds):
        self.granted.set()
        self._done.wait(seconds)

    def release(self):
        assert self.granted.wait(60)
        self._done.set()
        self._thread.join()


@pytest.mark.parametrize(
    ("first", "second", "waits"),
    [
        (([A],), ([A],), False),
        (([A], [A]), ([B], [B]), False),
        (([A, B], [A]), ([B],), False),
        (([A, B], [A]), ([A],), True),
        (([A],), ([A, B], [A]), True),
        (([A], [A]), ([A], [A]), True),
    ],
)
def test_a_call_waits_only_where_one_writes_what_the_other_uses(first, second, waits):
    earlier, later = Holder(Claim.on(*first)), Holder(Claim.on(*second))
    assert later.granted.wait(0.05 if waits else 60) != waits
    earlier.release()
    later.release()


def test_a_writer_is_not_overtaken_by_later_readers():
    reader, writer, late = (Holder(Claim.on([A], written)) for written in ([], [A], []))
    reader.release()
    assert writer.granted.wait(60) and not late.granted.wait(0.05)
    writer.release()
    late.release()


def test_a_claim_inside_another_does_not_wait_for_those_behind_it():
    def outer(_):
        behind = Holder(Claim.on([A], [A]))
        return behind, claiming(Claim.on([A]), threading.Event.is_set)(behind.granted)

    behind, was_granted = in_a_thread(lambda: claiming(Claim.on([A], [A]), outer)(None))
    assert not was_granted
    behind.release()
