"""Small unsigned integers that are packed into bytes."""

import torch


def bit_fields(data: torch.Tensor, bits: int, dim: int = -1) -> torch.Tensor:
    """Each byte's fields, lowest first, along a new dimension."""
    fields = [data >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=dim)


def unpack_words(words: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [rows, fields] from rows of little-endian words, lowest bits first."""
    data = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if 8 % bits == 0:
        return bit_fields(data, bits).flatten(1)
    stream = bit_fields(data, 1).flatten(1)
    stream = stream[:, : stream.shape[1] // bits * bits].unflatten(1, (-1, bits))
    return (stream << torch.arange(bits, dtype=torch.uint8)).sum(-1, dtype=torch.uint8)
