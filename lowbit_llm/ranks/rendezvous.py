"""How ranks find each other: by torchrun's environment variables, through torch.distributed."""

import math
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Any

import psutil
import torch.distributed as dist

LOOPBACK = "127.0.0.1"
_DEFAULT_SECONDS = 60
_meetings = count()


class RankError(ConnectionError):
    """Another rank has ended, has failed, or does not answer."""


def timeout_seconds() -> float:
    text = os.environ.get("LOWBIT_RANK_TIMEOUT") or str(_DEFAULT_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e7:
        raise ValueError(f"LOWBIT_RANK_TIMEOUT must be from 0 to 1e7 seconds, not {text!r}.")
    return seconds


def _number(name: str, allowed: range, default: str = "") -> int:
    text = os.environ.get(name, default)
    if not text.isdecimal() or int(text) not in allowed:
        raise ValueError(
            f"The environment variable {name} must be from {allowed[0]} to {allowed[-1]}, not "
            f"{text!r}. Start the program with torchrun, which sets it."
        )
    return int(text)


def rank_and_count() -> tuple[int, int]:
    """Those of torch's default group, or else of the environment. Without either: (0, 1)."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    ranks = _number("WORLD_SIZE", range(1, 1025), "1")
    return _number("RANK", range(ranks)) if ranks > 1 else 0, ranks


def machines_are_several(ranks: int) -> bool | None:
    """None if the launcher has not said."""
    local = os.environ.get("LOCAL_WORLD_SIZE")
    return None if local is None else local != str(ranks)


def _master_address() -> str:
    return os.environ.get("MASTER_ADDR") or LOOPBACK


def _interface_towards(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # sends nothing, but chooses a route
        own = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own for each in addresses):
            return name
    raise OSError(f"no network interface has the address {own}. Set GLOO_SOCKET_IFNAME")


@contextmanager
def _meeting(ranks: int) -> Iterator[None]:
    """gloo would listen on the address of the host's name, even for ranks on one machine."""
    if not dist.is_available():
        raise ValueError("Ranks need torch.distributed, which this build of torch lacks.")
    is_given = "GLOO_SOCKET_IFNAME" in os.environ
    try:
        if not is_given:
            host = LOOPBACK if machines_are_several(ranks) is False else _master_address()
            os.environ["GLOO_SOCKET_IFNAME"] = _interface_towards(host)
        yield
    except (OSError, RuntimeError) as error:
        raise RankError(
            f"The {ranks} ranks did not meet: {str(error).splitlines()[0]}. Start all within "
            f"{timeout_seconds():g} seconds (LOWBIT_RANK_TIMEOUT), with one MASTER_ADDR and "
            "MASTER_PORT."
        ) from None
    finally:
        if not is_given:
            os.environ.pop("GLOO_SOCKET_IFNAME", None)


def start_default_group(rank: int, ranks: int, listener: socket.socket | None = None) -> None:
    """As transformers does for `tp_plan`. Rank 0 may bring the socket at which the ranks meet."""
    timeout = timedelta(seconds=timeout_seconds())
    if listener is None:
        host, port = _master_address(), _number("MASTER_PORT", range(1, 2**16))
    else:
        host, port = listener.getsockname()[:2]
    with _meeting(ranks):
        if not (listener or rank or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"):
            # Left to itself, torch's store listens on every interface.
            family = socket.getaddrinfo(host, port)[0][0]
            listener = socket.create_server((host, port), family=family)
        own: Any = {"is_master": True, "master_listen_fd": listener.detach()} if listener else {}
        server = dist.TCPStore(host, port, ranks, timeout=timeout, wait_for_workers=False, **own)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"lowbit_llm/{attempt}/{next(_meetings)}", server)
        # The default group's own timeout is half an hour.
        store.set(f"rank {rank}", "")
        store.wait([f"rank {each}" for each in range(ranks)], timeout)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)


def new_group(rank: int, ranks: int) -> Any:
    """Of all ranks, for one model."""
    if not (dist.is_available() and dist.is_initialized()):
        start_default_group(rank, ranks)
    timeout = timedelta(seconds=timeout_seconds())
    with _meeting(ranks):
        return dist.new_group(timeout=timeout, backend="gloo")
