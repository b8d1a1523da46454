"""A KV cache that knows its tokens, so that a turn can reuse just the part that still applies."""

import copy

from transformers.cache_utils import DynamicCache

from ..generation.caches import keep_whole_past
from ..generation.drafters import common_length
from ..generation.images import NO_IMAGES, PromptImages
from ..generation.rope import rope_boundary
from ..generation.runtime import LanguageModel
from ..nn.stock_state import StockState, state_of
from ..state.program_state import ProgramState
from .fingerprint import Fingerprint, fingerprint

# Unfused recurrent layers take new tokens one at a time, each as slow as this many in a prefill.
_RECURRENT_TOKEN_COST = 4
_FEW_TOKENS = 64


class ChatCache(DynamicCache):
    """What `stream_chat` returns as `past_key_values`.

    Attributes:
        token_ids: The tokens that it holds.
        reused_tokens: How many of the latest prompt's tokens came from the cache passed in.
        reuse_note: Why fewer were reused than matched, if so.
    """

    def __init__(self, model: LanguageModel, identity: Fingerprint) -> None:
        super().__init__(config=model.config.get_text_config(decoder=True))
        keep_whole_past(model, self)
        self.fingerprint = identity
        self.state = state_of(self)
        if isinstance(self.state, ProgramState):
            self.state.frees_past = True
        # Of the latest prompt. All images have the same tokens, so those do not tell them apart.
        self.images = NO_IMAGES
        self.reused_tokens = 0
        self.reuse_note: str | None = None
        # Of the latest prompt, with the cache passed in. It may have been unable to go back there.
        self.matched_tokens = 0

    @property
    def token_ids(self) -> list[int]:
        return self.state.tokens

    def matching_length(self, prompt: list[int], images: PromptImages) -> int:
        """Of the prefix that it shares with a prompt, whose last token is run for its logits."""
        return images.shared_length(self.images, common_length(self.token_ids, prompt[:-1]))

    def crop(self, tokens_to_remove: int) -> None:
        """It may go further back than asked. A turn feeds whatever is missing."""
        if tokens_to_remove > 0:
            raise ValueError(f"crop(-n) removes n tokens; {tokens_to_remove} is not negative.")
        self.state.rewind(max(0, len(self.token_ids) + tokens_to_remove))

    def reset(self) -> None:
        self.state.rewind(0)


def check_same_model(theirs: Fingerprint, ours: Fingerprint, remedy: str) -> None:
    if theirs.weights != ours.weights:
        raise ValueError(f"This cache was made by another model: its weights differ. {remedy}")
    if theirs.adapter != ours.adapter:
        raise ValueError(f"This cache was made by the model with another adapter. {remedy}")


def _why_unusable(
    old: ChatCache, new: ChatCache, model: LanguageModel, matched: int, total: int
) -> str | None:
    if old.fingerprint.hooks != new.fingerprint.hooks:
        return "a hook or a custom forward may have changed what the model computes"
    if old.fingerprint[:2] != new.fingerprint[:2]:
        return "the model's weights or adapter have changed"
    if old.fingerprint != new.fingerprint:
        return "the cache was computed by other kernels or settings"
    boundary, keeps_changing = rope_boundary(model.config)
    beyond = total > boundary
    if old.state.is_past_rope_boundary != beyond or (beyond and keeps_changing):
        return f"this model's rotary embedding changes past {boundary} tokens"
    if matched and not old.state.reachable(matched):
        kind = "recurrent" if old.state.is_recurrent else "sliding"
        return f"this model's {kind} layers cannot go back to that token"
    is_slow = isinstance(old.state, StockState) and old.state.is_recurrent
    if is_slow and total - matched > max(_FEW_TOKENS, total // _RECURRENT_TOKEN_COST):
        return "for this model's recurrent layers, starting again is quicker"
    return None


def cache_for_prompt(
    model: LanguageModel,
    prompt: list[int],
    old: object,
    identity: Fingerprint | None = None,
    is_own: bool = False,
    images: PromptImages = NO_IMAGES,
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
        matched = old.matching_length(prompt, images)
        note = _why_unusable(old, cache, model, matched, len(prompt))
        if matched and note is None:
            cache = copy.deepcopy(old)
            state_of(cache)  # applies what was written to its keys and values
            if (reached := cache.state.rewind(matched)) < matched - _FEW_TOKENS:
                note = f"its layers could go back only to a snapshot, at token {reached}"
        cache.reuse_note, cache.matched_tokens = note, matched
    cache.reused_tokens, cache.images = len(cache.token_ids), images
    return cache
