"""How much of an accelerator's memory is free."""

import torch


def free_bytes(device: torch.device) -> int | None:
    """With what torch keeps for reuse. None for the CPU, and where torch cannot tell."""
    module = getattr(torch, device.type, None)
    if module is None or not hasattr(module, "mem_get_info"):
        return None
    unused = module.memory_reserved(device) - module.memory_allocated(device)
    return int(module.mem_get_info(device)[0] + unused)


def in_words(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
