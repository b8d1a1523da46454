"""NUMA nodes and control groups, read from made-up files."""

import os
import sys
import threading

import pytest
import torch
from tiny import low_bit_model, random_ids

from lowbit_llm.kernels import cgroups, memory, numa
from lowbit_llm.kernels.matrix import float_linear

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's files")


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(*cpu_lists, policy="default", allowed=None):
        write_files(tmp_path, {f"node{i}/cpulist": cpus for i, cpus in enumerate(cpu_lists)})
        write_files(tmp_path, {"numa_maps": f"55d0 {policy} file=/usr/bin/python"})
        monkeypatch.setattr(numa, "_NODES", tmp_path)
        monkeypatch.setattr(numa, "_OWN_POLICY", tmp_path / "numa_maps")
        if allowed is not None:
            monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
        numa._nodes.cache_clear()

    for name in numa._USERS_PLACEMENT:
        monkeypatch.delenv(name, raising=False)
    yield make
    numa._nodes.cache_clear()


@pytest.mark.parametrize(
    "cpu_lists, allowed, threads, expected",
    [
        (["0-3,8-11", "4-7,12-15"], range(16), 8, [0] * 4 + [1] * 4),
        (["0,2,4,6", "", "1,3,5,7"], range(8), 3, [0, 2, 2]),
        (["0-3", "4-7"], [0, 1, 2, 4], 4, [0, 0, 0, 1]),
        (["0-3", "4-7"], range(4), 4, []),
        (["0-3", "4-7"], range(8), 1, []),
        (["0-7"], range(8), 8, []),
    ],
)
def test_nodes_get_runs_of_workers(machine, cpu_lists, allowed, threads, expected):
    machine(*cpu_lists, allowed=allowed)
    assert numa.worker_nodes(threads) == expected


def test_a_users_own_placement_is_left_alone(machine, monkeypatch):
    machine("0", "1", policy="interleave:0-1", allowed=[0, 1])
    assert numa.worker_nodes(2) == []
    monkeypatch.setenv("OMP_PROC_BIND", "spread")
    machine("0", "1", allowed=[0, 1])
    assert numa.worker_nodes(2) == []


def test_workers_are_pinned_and_the_caller_is_not(machine):
    cpus, seen = sorted(os.sched_getaffinity(0)), []
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    machine(cpus[0], cpus[1])

    def multiply():
        torch.set_num_threads(4)
        others = set(os.listdir("/proc/self/task"))
        for allowed in ({cpus[0], cpus[1]}, {cpus[1]}):
            os.sched_setaffinity(0, allowed)
            float_linear(torch.ones(8, 8), torch.ones(8, 8))
            workers = sorted(map(int, set(os.listdir("/proc/self/task")) - others))
            seen.append([os.sched_getaffinity(each) for each in (0, *workers)])

    # A thread of its own has workers of its own, which end with it.
    caller = threading.Thread(target=multiply)
    caller.start()
    caller.join()
    assert seen == [[set(cpus[:2]), {cpus[0]}, {cpus[1]}, {cpus[1]}], [{cpus[1]}] * 4]


def test_rows_move_to_the_node_whose_workers_read_them(machine, monkeypatch):
    model, moved = low_bit_model(), {}
    machine("0-3", "4-7", allowed=range(8))
    monkeypatch.setattr("lowbit_llm.kernels.library.pin_workers", lambda *_: None)
    monkeypatch.setattr(
        numa,
        "move_to_node",
        lambda panels, node: moved.update({panel.data_ptr(): node for panel in panels}),
    )
    torch.set_num_threads(4)
    model(random_ids(1, 3))

    def nodes_of(*linears):
        return [moved[panel.data_ptr()] for each in linears for panel in each.parsed().panels]

    attention = model.model.layers[1].self_attn
    assert nodes_of(attention.q_proj, attention.k_proj, attention.v_proj) == [0] * 16 + [1] * 16
    assert nodes_of(model.model.layers[0].mlp.down_proj) == [0] * 4 + [1] * 5


def test_a_node_that_refuses_pages_costs_a_warning(machine):
    if not os.path.exists("/proc/self/numa_maps"):
        pytest.skip("needs a kernel with NUMA")
    panels = torch.arange(1 << 16).view(16, -1)
    machine(*[""] * 900, "0", "1", allowed=[0, 1])
    torch.set_num_threads(2)
    with pytest.warns(UserWarning, match="could not be moved to the NUMA nodes"):
        numa.place_rows([panels])
    memory.mark_paged(panels)
    numa.place_rows([panels])
    assert panels.flatten().equal(torch.arange(1 << 16))


@pytest.fixture
def groups(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "own")
    return lambda own, files: write_files(tmp_path, {"own": own, **files})


@pytest.mark.parametrize(
    "own, files, expected",
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 2.5),
        ("3:cpu:/x", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, torch.inf),
    ],
)
def test_cpu_quotas(groups, own, files, expected):
    groups(own, files)
    assert cgroups.cpu_quota() == expected


@pytest.mark.parametrize(
    "own, files, expected",
    [
        (
            "0::/a/b",
            {"a/b/memory.max": "max", "a/memory.max": 900, "a/memory.stat": "anon 200\nfile 700"},
            700,
        ),
        ("0::/a", {"a/memory.max": 900, "a/memory.high": 500}, 500),
        (
            "4:memory:/x",
            {"memory/x/memory.limit_in_bytes": 900, "memory/x/memory.stat": "total_rss 100"},
            800,
        ),
        ("0::/", {}, torch.inf),
    ],
)
def test_memory_limits(groups, own, files, expected):
    groups(own, files)
    assert cgroups.memory_left() == expected
