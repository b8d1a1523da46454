"""A ProgramState as JSON and named tensors, for saved chats. docs/formats.md describes both."""

from typing import Any

import torch

from ..kernels.pages import Pages, PageShape
from ..kernels.structs import PAGE_TOKENS
from .layout import Layout, RecurrentPlace
from .program_state import ProgramState, Recurrent, Snapshot, empty_recurrent

Tensors = dict[str, torch.Tensor]

# Enough for a template that rewrites the last reply, and for one undo.
_SAVED_SNAPSHOTS = 2


def _places(layout: Layout) -> list[RecurrentPlace]:
    return [place for places in layout.recurrent.values() for place in places]


def _joined(layout: Layout, recurrent: Recurrent) -> tuple[torch.Tensor, torch.Tensor]:
    """The block and the log that a model on a single device would have."""
    if not recurrent.others:
        return recurrent.block, recurrent.log.clone()
    parts = [(place, recurrent.on(place.device)) for place in _places(layout)]
    block = torch.cat([place.state_in(part.block).cpu() for place, part in parts])
    return block, torch.cat([place.log_in(part.log).cpu() for place, part in parts], dim=1)


def _spread(layout: Layout, block: torch.Tensor, log: torch.Tensor) -> Recurrent:
    """The reverse of `_joined`."""
    if len(layout.blocks) == 1:
        (device,) = layout.blocks
        return Recurrent(block.to(device), log.to(device))
    recurrent, places = empty_recurrent(layout, len(log)), _places(layout)
    states = block.split([place.spec.state_floats for place in places])
    logs = log.split([place.spec.log_floats for place in places], dim=1)
    for place, own_state, own_log in zip(places, states, logs, strict=True):
        place.state_in(recurrent.on(place.device).block).copy_(own_state)
        place.log_in(recurrent.on(place.device).log).copy_(own_log)
    return recurrent


def store_state(state: ProgramState, prefix: str, tensors: Tensors) -> dict[str, Any]:
    """Adds the state's tensors, each only once. The record refers to them by name."""
    names: dict[int, str] = {}

    def name_of(tensor: torch.Tensor) -> str:
        name = names.setdefault(id(tensor), f"{prefix}.{len(names)}")
        tensors[name] = tensor
        return name

    def page_names(pages: Pages, length: int) -> list[str | None]:
        held = pages.pages[: -(-length // PAGE_TOKENS)]
        # The rest of the last page may still hold a turn that was undone.
        if held and held[-1] is not None:
            held[-1] = last = held[-1].clone()
            pages.shape.clear_after(last, length)
        return [None if page is None else name_of(page) for page in held]

    def part(length: int, pools: dict[int, Pages], recurrent: Recurrent | None) -> dict[str, Any]:
        return {
            "length": length,
            "pages": {str(pool): page_names(pages, length) for pool, pages in pools.items()},
            "recurrent": recurrent and list(map(name_of, _joined(state.layout, recurrent))),
        }

    latest = sorted(state.snapshots)[-_SAVED_SNAPSHOTS:]
    return part(state.length, dict(enumerate(state.pools)), state.recurrent) | {
        "page_shapes": [list(pages.shape) for pages in state.pools],
        "snapshots": [part(length, *state.snapshots[length]) for length in latest],
    }


def restore_state(state: ProgramState, record: dict[str, Any], tensors: Tensors) -> None:
    """Fills an empty state. Raises ValueError unless the kernels can safely read all of it."""
    layout, shapes = state.layout, list(state.layout.pools.values())
    if [PageShape(*shape) for shape in record["page_shapes"]] != shapes:
        raise ValueError("its pages are not those of this model")

    moved: Tensors = {}  # snapshots share pages

    def pages_of(part: dict[str, Any], pool: int) -> Pages:
        names, device = part["pages"][str(pool)], state.pools[pool].device
        moved.update({name: tensors[name].to(device) for name in set(names) - {None, *moved}})
        pages = Pages(shapes[pool], [name and moved[name] for name in names], device)
        if not pages.holds_window(part["length"], state.windows.get(pool, 0)):
            raise ValueError("a page is missing")
        return pages

    def recurrent_of(part: dict[str, Any]) -> Recurrent | None:
        if not layout.recurrent:
            return None
        block, log = (tensors[name] for name in part["recurrent"])
        fits = block.shape == (layout.state_floats,) and log.shape[1:] == (layout.log_floats,)
        if not fits or {block.dtype, log.dtype} != {torch.float32} or len(log) > part["length"]:
            raise ValueError("its recurrent state is not that of this model")
        return _spread(layout, block, log)

    state.pools = [pages_of(record, pool) for pool in range(len(shapes))]
    state.recurrent, state.length = recurrent_of(record), record["length"]
    for part in record["snapshots"]:
        windows = {pool: pages_of(part, pool) for pool in state.windows}
        state.snapshots[part["length"]] = Snapshot(windows, recurrent_of(part))
