"""The default thread count beside other processes, on made-up clocks."""

import math
import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from lowbit_llm.kernels import busy_cpus, threads


class Machine:
    """Ten CPUs, of which this process may use the first `cores`."""

    def __init__(self, cores):
        self.cores, self.now, self.own = cores, 0.0, 0.0
        self.times = [SimpleNamespace(user=0.0, system=0.0, nice=0.0) for _ in range(10)]

    def threads_after(self, seconds, own=0.0, cpu=0, **others):
        """`own` and the kinds of time in `others` are loads, in CPUs."""
        self.now += seconds
        self.own += own * seconds
        self.times[0].user += own * seconds
        for kind, load in others.items():
            vars(self.times[cpu])[kind] += load * seconds
        return threads.threads_for_next_call()


@pytest.fixture
def machine(monkeypatch):
    def make(cores):
        made = Machine(cores)
        clocks = SimpleNamespace(monotonic=lambda: made.now, process_time=lambda: made.own)
        monkeypatch.setattr(busy_cpus, "time", clocks)
        monkeypatch.setattr(busy_cpus, "_last", None)
        monkeypatch.setattr(busy_cpus, "_free", math.inf)
        monkeypatch.setattr(psutil, "cpu_times", lambda percpu: made.times)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
        monkeypatch.setattr(threads, "usable_cores", lambda: cores)
        monkeypatch.setattr(threads, "_IS_TORCHS_GUESS", True)
        monkeypatch.setattr(threads, "_shares_machine", lambda: True)
        torch.set_num_threads(cores)
        assert threads.threads_for_next_call() == cores
        return made

    return make


@pytest.mark.parametrize(
    "cores, load, expected",
    [
        (2, {"own": 2}, 2),
        (2, {"own": 1.3, "user": 0.7}, 1),
        (2, {"own": 1.7, "system": 0.3}, 2),
        (2, {"user": 2}, 1),
        (2, {"nice": 2}, 2),
        (2, {"user": 1, "cpu": 5}, 2),
        (8, {"own": 7.9, "user": 0.1}, 8),
        (8, {"own": 7.6, "user": 0.4}, 7),
        (8, {"own": 5, "user": 2, "system": 1}, 5),
    ],
)
def test_threads_leave_busy_cores_alone(machine, cores, load, expected):
    assert machine(cores).threads_after(0.25, **load) == expected


def test_the_cores_are_taken_back(machine):
    laptop = machine(4)
    assert laptop.threads_after(0.05, user=3) == 4  # too short to judge
    assert laptop.threads_after(0.2, user=3) == 1
    assert laptop.threads_after(0.25, own=1) == 4


def test_what_ran_during_a_pause_does_not_count(machine):
    laptop = machine(4)
    assert laptop.threads_after(10, user=4) == 4
    assert laptop.threads_after(10, own=1, user=2) == 2
    assert laptop.threads_after(10) == 2


def test_a_chosen_count_stays(machine):
    laptop = machine(4)
    torch.set_num_threads(3)
    assert laptop.threads_after(0.25, user=4) == 3
