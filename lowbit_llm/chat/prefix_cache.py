"""A KV cache that knows its tokens, so that a turn can reuse just the part that still applies."""

import copy
from typing import Any

from transformers.cache_utils import DynamicCache

from ..generation.drafters import common_length
from ..generation.steppers import keep_whole_past, rope_boundary
from ..nn.cache import holds_every_token
from .fingerprint import Fingerprint, fingerprint

# Recurrent layers take new tokens one at a time, each about as slow as this many in a prefill.
_RECURRENT_TOKEN_COST = 4
_FEW_TOKENS = 64


class ChatCache(DynamicCache):
    """What `stream_chat` returns as `past_key_values`.

    Attributes:
        token_ids: The tokens that it holds.
        reused_tokens: How many of the latest prompt's tokens came from the cache passed in.
        reuse_note: Why fewer were reused than matched, if so.
    """

    def __init__(self, model: Any, identity: Fingerprint) -> None:
        super().__init__(config=model.config.get_text_config(decoder=True))
        keep_whole_past(model, self)
        self.fingerprint = identity
        self.token_ids: list[int] = []
        self.reused_tokens = 0
        self.reuse_note: str | None = None
        self.past_rope_boundary = False
        # True while a forward runs, and after it was interrupted.
        self.is_mid_step = False

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        del self.token_ids[self.get_seq_length() :]

    def reset(self) -> None:
        super().reset()
        self.token_ids = []


def check_same_model(theirs: Fingerprint, ours: Fingerprint, remedy: str) -> None:
    if theirs.weights != ours.weights:
        raise ValueError(f"This cache was made by another model: its weights differ. {remedy}")
    if theirs.adapter != ours.adapter:
        raise ValueError(f"This cache was made by the model with another adapter. {remedy}")


def _why_unusable(
    old: ChatCache, new: ChatCache, model: Any, matched: int, total: int
) -> str | None:
    if old.fingerprint.hooks != new.fingerprint.hooks:
        return "a hook or a custom forward may have changed what the model computes"
    if old.fingerprint[:2] != new.fingerprint[:2]:
        return "the model's weights or adapter have changed"
    if old.fingerprint != new.fingerprint:
        return "the cache was computed by other kernels or settings"
    boundary, keeps_changing = rope_boundary(model.config)
    beyond = total > boundary
    if old.past_rope_boundary != beyond or (beyond and keeps_changing):
        return f"this model's rotary embedding changes past {boundary} tokens"
    if holds_every_token(old):
        return None
    if old.is_mid_step or matched < len(old.token_ids):
        return "this model's recurrent layers cannot go back to an earlier token"
    if total - matched > max(_FEW_TOKENS, total // _RECURRENT_TOKEN_COST):
        return "for this model's recurrent layers, starting again is quicker"
    return None


def cache_for_prompt(
    model: Any,
    prompt: list[int],
    old: object,
    identity: Fingerprint | None = None,
    is_own: bool = False,
) -> ChatCache:
    """A cache with the longest usable prefix of `prompt` that `old` has. `old` stays valid.

    A cache of other weights is the caller's mistake, unless it `is_own`: then they were edited.
    """
    cache = ChatCache(model, identity or fingerprint(model))
    if old is not None:
        remedy = "Pass past_key_values=None: the history is enough."
        if not isinstance(old, ChatCache):
            raise TypeError(
                f"past_key_values is a {type(old).__name__}, which does not know its tokens. It "
                f"must be a cache that stream_chat returned. {remedy}"
            )
        if not is_own:
            check_same_model(old.fingerprint, cache.fingerprint, remedy)
        # The last token is always run, for its logits.
        matched = common_length(old.token_ids, prompt[:-1])
        note = _why_unusable(old, cache, model, matched, len(prompt))
        if matched and note is None:
            cache = copy.deepcopy(old)
            if holds_every_token(cache):
                # After an interrupt, layers can differ in length.
                for layer in cache.layers:
                    layer.crop(matched - layer.get_seq_length())
            cache.token_ids, cache.is_mid_step = prompt[:matched], False
        cache.reuse_note = note
    cache.reused_tokens = len(cache.token_ids)
    return cache
