"""Speculative decoding: which drafter a call gets, and how long its drafts are."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from transformers.cache_utils import Cache

from ..models.patch import is_assistant
from ..nn.cache import batch_of
from .assistant import AssistantDrafter
from .draft_length import Acceptance
from .drafters import LONGEST_MATCH, Drafter, DraftModel, DraftRequest, PromptLookup
from .mtp import has_fused_mtp_layer
from .mtp_cache import drop_mtp_cache
from .mtp_drafter import MtpDrafter
from .rope import rope_boundary
from .runtime import LanguageModel, Ranks, runtime_of
from .stream import Stream

_DEFAULT_LENGTH = 11
_LONGEST = 64


@dataclass
class SpeculationStats:
    steps: int = 0  # passes over the weights after the prompt
    drafted: int = 0
    accepted: int = 0

    @property
    def acceptance_length(self) -> float:
        """Tokens per pass."""
        return 1 + self.accepted / max(self.steps, 1)


@dataclass(frozen=True)
class Speculation:
    """What a call asks for. By default: MTP and prompt lookup, where they can change no bit."""

    lookahead: int | None = None  # the longest draft
    assistant_model: LanguageModel | None = None
    use_mtp: bool = False
    longest_match: int = LONGEST_MATCH
    mtp_by_default: bool = False  # nobody named a drafter, and the fused model has that layer

    @classmethod
    def requested(
        cls,
        model: LanguageModel,
        config: Any,
        lookahead: Any,
        assistant_model: LanguageModel | None,
    ) -> "Speculation":
        """`config` is a GenerationConfig, which holds transformers' names for these settings."""
        use_mtp = bool(getattr(config, "use_mtp", None))
        if assistant_model is not None and (use_mtp or config.prompt_lookup_num_tokens):
            raise ValueError("Pass one of assistant_model, use_mtp and prompt_lookup_num_tokens.")
        if lookahead is None:
            lookahead = config.prompt_lookup_num_tokens
        if lookahead is not None and (type(lookahead) is not int or not 0 <= lookahead <= _LONGEST):
            raise ValueError(f"lookahead must be from 0 to {_LONGEST} tokens, not {lookahead!r}.")
        named = getattr(config, "use_mtp", None), config.prompt_lookup_num_tokens, assistant_model
        is_open = lookahead != 0 and all(each is None for each in named)
        by_default = is_open and has_fused_mtp_layer(model)
        asked = cls(lookahead, assistant_model, use_mtp, mtp_by_default=by_default)
        if config.max_matching_ngram_size is None:
            return asked
        return replace(asked, longest_match=max(1, config.max_matching_ngram_size))

    @property
    def is_explicit(self) -> bool:
        has_drafter = self.assistant_model is not None or self.use_mtp
        return has_drafter if self.lookahead is None else self.lookahead > 0

    @property
    def needs_mtp_cache(self) -> bool:
        return self.mtp_by_default or (self.use_mtp and self.lookahead != 0)

    def start(
        self, model: LanguageModel, cache: Cache, max_length: int, is_fused: bool
    ) -> "Speculator | None":
        """For a text that goes on in `cache`."""
        if not self.needs_mtp_cache:
            drop_mtp_cache(cache)
        if self.lookahead == 0 or not (is_fused or self.is_explicit):
            return None
        drafters: list[Drafter] = [PromptLookup(self.longest_match)]
        ranks = runtime_of(model).ranks
        if self.use_mtp:
            drafters = [MtpDrafter(model, cache)]
        elif self.mtp_by_default and is_fused:
            drafters.append(MtpDrafter(model, cache))
        elif self.assistant_model is not None and is_assistant(self.assistant_model):
            batch = batch_of(cache) if is_fused else None
            layout = batch.layout if batch else None
            drafters = [AssistantDrafter(model, self.assistant_model, layout)]
        elif self.assistant_model is not None:
            vocabulary = model.config.get_text_config(decoder=True).vocab_size
            drafters = [DraftModel(self.assistant_model, vocabulary)]
        # The last token is never fed, and past the boundary a draft would change the rotary tables.
        limit = int(min(max_length - 1, rope_boundary(model.config)[0]))
        return Speculator(drafters, self.lookahead or _DEFAULT_LENGTH, limit, ranks)


class Speculator:
    """Drafts for one text, and learns which drafter to ask and how long drafts should be."""

    def __init__(
        self, drafters: list[Drafter], longest: int, limit: int, ranks: Ranks | None = None
    ) -> None:
        """The cheaper drafters come first. Only the last may need the model's hidden states."""
        self._ranks, self._longest, self._limit = ranks, longest, limit
        self._acceptances = {drafter: Acceptance() for drafter in drafters}
        self.observer = self.drafter = drafters[-1]  # the latter makes the next draft
        self._evidence = self._drafted = self._accepted = 0
        self.stats = SpeculationStats()

    def best_length(self, tokens: list[int], price: float) -> int:
        """Of a draft after the newest of `tokens`, by the drafter that is likeliest to be right."""
        for drafter, acceptance in self._acceptances.items():
            drafted = self._drafted if drafter is self.drafter else 0
            acceptance.record(self._evidence, drafted, self._accepted)
        evidence = {drafter: drafter.evidence(tokens) for drafter in self._acceptances}
        self.drafter = max(evidence, key=lambda d: self._acceptances[d].chance(evidence[d]))
        self._evidence, self._drafted, self._accepted = evidence[self.drafter], 0, 0
        longest = min(self._longest, self._limit - len(tokens)) if self._evidence else 0
        length = self._acceptances[self.drafter].best_length(self._evidence, price, max(longest, 0))
        return self._ranks.agreed("a draft", length) if self._ranks and longest > 0 else length

    def begin_step(self, drafted: int) -> None:
        self._drafted = drafted
        self.stats.steps += 1
        self.stats.drafted += drafted

    def accept(self) -> None:
        """The next token of the latest draft was chosen."""
        self._accepted += 1
        self.stats.accepted += 1


def propose(streams: Iterable[Stream], price: float) -> dict[Stream, list[int]]:
    """The tokens to feed after each stream's newest. Drafters of one kind share passes."""
    drafts: dict[Stream, list[int]] = {stream: [] for stream in streams}
    speculators = {stream: each for stream in drafts if (each := stream.speculator)}
    batches: dict[Hashable, dict[Stream, DraftRequest]] = defaultdict(dict)
    for stream, speculator in speculators.items():
        if length := speculator.best_length(stream.tokens, price):
            drafter = speculator.drafter
            batches[drafter.batch_key][stream] = DraftRequest(drafter, stream.tokens, length)
    for batch in batches.values():
        requests = list(batch.values())
        drafts.update(zip(batch, requests[0].drafter.draft_together(requests), strict=True))
    for stream, speculator in speculators.items():
        speculator.begin_step(len(drafts[stream]))
    return drafts
