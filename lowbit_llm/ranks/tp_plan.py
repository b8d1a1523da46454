"""`from_pretrained(..., tp_plan="auto")`: its arguments, and the check that ranks load the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from ..generation.runtime import runtime_of
from ..kernels.library import active_isa
from ..replies.fingerprint import digest, fingerprint, library_digest
from .model import split_model
from .program import Ranks
from .rendezvous import rank_and_count
from .world import World

# Ranks wait this many timeouts for each other's load, which may download or convert the model.
_TIMEOUTS_FOR_A_LOAD = 10
_OTHER_PARALLELISM = ("fsdp_size", "dp_replicate_size", "pp_size")
_NOT_SUPPORTED = ("enable_sequence_parallel", "ep_plan", "fsdp_plan")


def _is_on_cpu(device_map: Any) -> bool:
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return not torch.accelerator.is_available()
    devices = device_map.values() if isinstance(device_map, dict) else [device_map or "cpu"]
    return device_map != 0 and all(str(each) in ("cpu", "disk") for each in devices)


def _take_request(kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """`tp_plan` and `tp_size`, which newer releases of transformers have in a DistributedConfig."""
    plan, size = kwargs.pop("tp_plan", None), kwargs.pop("tp_size", None)
    if kwargs.get("device_mesh") is not None:
        raise ValueError('A low-bit model takes no device_mesh. tp_plan="auto" uses all ranks.')
    if (config := kwargs.pop("distributed_config", None)) is None:
        return plan, size
    fields = config if isinstance(config, dict) else vars(config)
    refused = [name for name in _OTHER_PARALLELISM if fields.get(name) not in (None, 1)]
    if refused := refused + [name for name in _NOT_SUPPORTED if fields.get(name)]:
        raise ValueError(f'A low-bit model does not support {refused[0]}. Pass tp_plan="auto".')
    if (plan, size) != (None, None):
        raise ValueError("Pass either distributed_config or tp_plan, not both.")
    return fields.get("tp_plan") or "auto", fields.get("tp_size")


def join_ranks(kwargs: dict[str, Any], optimize: object) -> World | None:
    """Takes the arguments about ranks out of `kwargs`. None: this process is the only rank."""
    plan, size = _take_request(kwargs)
    if plan is None and size is None:
        return None
    if plan not in (None, "auto"):
        raise ValueError(
            f'tp_plan must be "auto" for a low-bit model, not {plan!r:.200}. How it is split '
            "follows from its layers."
        )
    rank, count = rank_and_count()
    if size is not None and size != count:
        raise ValueError(
            f"tp_size is {size!r}, but the number of ranks is {count}. Start the program with "
            "torchrun --nproc-per-node, and leave tp_size out."
        )
    if count == 1:
        return None
    if not optimize:
        raise ValueError("tp_plan splits fused layers, so it needs optimize_model=True.")
    if not _is_on_cpu(kwargs.get("device_map")):
        raise ValueError(
            f"tp_plan runs on CPUs only, and not with device_map={kwargs['device_map']!r}. "
            "Remove one of them."
        )
    return World(rank, count)


@contextmanager
def telling_of_failure(world: World | None) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if world is not None:
            world.fail(error)
        raise


def _identity(model: Any) -> dict[str, Any]:
    """By the words for a difference, the likeliest cause first."""
    own, generation = fingerprint(model), getattr(model, "generation_config", None)
    return {
        "releases of lowbit_llm": library_digest(),
        "releases of torch or transformers": [torch.__version__, transformers.__version__],
        "instruction sets (set LOWBIT_ISA to one that all have)": active_isa(),
        "checkpoints, or formats of one": own.weights,
        "adapters": own.adapter,
        "kv_cache settings": runtime_of(model).cache_format,
        "configs": own.kernels,
        "generation configs": generation and digest(generation.to_dict()),
    }


def split_loaded(model: Any, world: World) -> None:
    with telling_of_failure(world):
        split_model(model, Ranks(world))
        identity = _identity(model)
    timeout, world.timeout = world.timeout, world.timeout * _TIMEOUTS_FOR_A_LOAD
    first, *others = world.all_values("the end of a load", identity)
    world.timeout = timeout
    for rank, other in enumerate(others, 1):
        if differing := [name for name in first if other.get(name) != first[name]]:
            raise ValueError(
                f"Ranks 0 and {rank} have different {differing[0]}. Every rank must load the same "
                "checkpoint with the same arguments."
            )
