"""The cache of a multi-token-prediction layer, which travels with the model's own."""

import copy
from typing import Any

import torch
from transformers.cache_utils import Cache

from ..nn.stock_state import state_of
from ..state.program_state import ProgramState
from ..state.stored import Tensors, restore_state, store_state
from .caches import growing_cache
from .mtp import MtpLayer, find_mtp_layer
from .runtime import LanguageModel

# As an attribute of the model's cache, it is copied, kept and freed with that.
_ATTRIBUTE = "_lowbit_mtp_cache"


class MtpCache:
    """What the layer has read of a text. It steers drafts only, so it may be incomplete."""

    def __init__(self, layer: MtpLayer) -> None:
        self.cache = growing_cache(layer.block)
        self.state = state_of(self.cache)
        self.first = 1  # the place in the text of `state.tokens[0]`
        # The model's hidden states at the token before `end` and after it.
        self.unread = torch.empty(0, layer.hidden_width)

    @property
    def end(self) -> int:
        return self.first + len(self.state.tokens)

    def rewind(self, length: int) -> None:
        """Always reaches `length`. If need be, Qwen4's indexer gets one run's key wrong."""
        state = self.state
        if isinstance(state, ProgramState) and state.recurrent and state.reachable(length) < length:
            stale, state.recurrent = state.recurrent, None
            state.rewind(length)
            state.recurrent = stale.without_last(len(stale.log))
        state.rewind(length)
        state.drop_snapshots()

    def cut(self, length: int) -> None:
        if length < len(self.state.tokens):
            self.rewind(length)
            self.unread = self.unread[:0].clone()

    def follow(self, cached: int) -> None:
        """The model holds so many tokens. Afterwards `unread` ends with the last of them."""
        self.cut(max(0, cached + 1 - self.first))
        needed = cached + 1 - self.end
        if needed == len(self.unread) + 1:
            # A prompt parts from a cached text here, whose hidden states are gone.
            self.unread = torch.cat((self.unread, torch.zeros(1, self.unread.shape[1])))
        elif 0 <= needed <= len(self.unread):
            self.unread = self.unread[:needed]
        else:
            # The model has read a prefix without the layer, for which the text begins here.
            self.cut(0)
            self.first, self.unread = cached + 1, self.unread[:0]


def mtp_cache_of(cache: Cache) -> MtpCache | None:
    return vars(cache).get(_ATTRIBUTE)


def drop_mtp_cache(cache: Cache) -> None:
    vars(cache).pop(_ATTRIBUTE, None)


def ensure_mtp_cache(cache: Cache, layer: MtpLayer) -> MtpCache:
    mtp = vars(cache)[_ATTRIBUTE] = mtp_cache_of(cache) or MtpCache(layer)
    return mtp


def store_mtp_cache(cache: Cache, tensors: Tensors) -> dict[str, Any] | None:
    """For a saved chat. Adds its tensors."""
    if (mtp := mtp_cache_of(cache)) is None or not isinstance(mtp.state, ProgramState):
        return None
    (mtp := copy.deepcopy(mtp)).rewind(len(mtp.state.tokens))  # a step may have been interrupted
    assert isinstance(mtp.state, ProgramState)
    tensors["mtp.token_ids"] = torch.tensor(mtp.state.tokens, dtype=torch.long)
    tensors["mtp.unread"] = mtp.unread.clone()
    state = store_state(mtp.state, "mtp", tensors) if mtp.state.tokens else None
    return {"first": mtp.first, "state": state}


def restore_mtp_cache(
    cache: Cache, model: LanguageModel, record: dict[str, Any] | None, tensors: Tensors
) -> None:
    """Raises ValueError if it does not fit the model's layer."""
    if record is None or (layer := find_mtp_layer(model)) is None:
        return
    mtp, unread = ensure_mtp_cache(cache, layer), tensors["mtp.unread"].float()
    if not isinstance(mtp.state, ProgramState) or unread.shape[1:] != mtp.unread.shape[1:]:
        raise ValueError("its MTP cache is not that of this model")
    if record["state"] is not None:
        restore_state(mtp.state, record["state"], tensors)
    mtp.state.tokens = tensors["mtp.token_ids"].tolist()
    mtp.first, mtp.unread = int(record["first"]), unread
