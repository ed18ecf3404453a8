"""The clock's arithmetic, on a simulated host and device."""

import pytest

from fusedopt.bench.harness import timing


class Simulation:
    """A device that works through a queue while the host goes on."""

    def __init__(self):
        self.now = self.busy_until = 0.0

    def perf_counter(self):
        self.now += 1e-3
        return self.now

    def call(self, host, device=0.0):
        self.now += host
        self.busy_until = max(self.busy_until, self.now) + device

    def synchronize(self):
        self.now = max(self.now, self.busy_until)

    def make_stall(self, seconds):
        return lambda: self.call(0, 1.5 * seconds), 1.5 * seconds


@pytest.mark.parametrize("swap", [None, 0.1, 4.0])
@pytest.mark.parametrize(("host", "device"), [(1.0, 5.0), (5.0, 1.0), (2.0, 2.5)])
def test_times_do_not_depend_on_the_swap(monkeypatch, host, device, swap):
    machine = Simulation()
    monkeypatch.setattr(timing, "time", machine)
    pause = swap and timing.Pause.around(lambda: machine.call(swap), machine)

    def step():
        machine.call(host, device)

    # Eight steps of the slower side, and one of the other to fill or drain the queue.
    expected = max(host, device) + min(host, device) / 8
    assert timing.wall_seconds(step, machine, pause) == pytest.approx(expected, abs=0.01)
    assert timing.host_seconds(step, machine, pause) == pytest.approx(host, abs=0.01)
