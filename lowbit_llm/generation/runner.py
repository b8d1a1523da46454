"""Runners feed tokens to a model and give logits: through its ops, or through its forward."""

import inspect
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

import torch
from transformers.cache_utils import Cache

from ..kernels.chunks import CHUNK_TOKENS
from ..models.text_model import TextModel, fused_text_model
from ..models.vision_wrappers import VISION_WRAPPERS, VisionWrapper
from ..nn.cache import adopt, batch_of
from ..nn.cache_argument import cache_argument_of
from ..nn.stock_state import StockState
from ..ops.program import Ahead, Span
from ..state.program_state import Advance, ProgramState
from ..state.sequence import SequenceState
from .images import NO_IMAGES, PromptImages
from .rope import Positions, RotarySource, rope_boundary
from .runtime import LanguageModel


class Piece(NamedTuple):
    """The next tokens of one sequence."""

    cache: Cache
    state: SequenceState  # its part of that cache
    tokens: list[int]
    keep: int  # the last tokens that need logits
    tentative: int  # the last tokens that a rewind must be able to take back
    text_length: int  # with the tokens that are still to come in this prompt
    images: PromptImages = NO_IMAGES  # of its whole text


class Output(NamedTuple):
    logits: torch.Tensor  # [keep, vocabulary], on any device
    hidden: torch.Tensor | None  # [the last tokens, size], after the final norm, on the CPU


class Runner(Protocol):
    # Whether a step's bits ignore its chunks, its drafts and its other pieces.
    is_fused: bool
    chunk_tokens: int
    rope_boundary: tuple[float, bool]

    def piece_tokens(self, state: SequenceState, unread: int, budget: int) -> int:
        """How many of a prompt's unread tokens its next piece should have."""

    def can_take_back(self, state: SequenceState) -> bool:
        """Whether a piece may have tentative tokens."""

    def step(self, pieces: Sequence[Piece], hidden_rows: Sequence[int] = ()) -> list[Output]:
        """Caches the pieces' tokens. If a fused runner raises, every state is as it was.

        `hidden_rows` says for how many of each piece's last tokens to give the hidden states.
        """


def _balanced(unread: int, most: int) -> int:
    """A short last chunk would read all weights for little."""
    return unread // -(-unread // most)


class ProgramRunner:
    """Goes straight to the ops, past the Python of transformers' forwards."""

    is_fused = True

    def __init__(self, text_model: TextModel) -> None:
        self._model, self._rotary = text_model, RotarySource(text_model.decoder)
        self.chunk_tokens = text_model.plan.chunk_tokens
        self.rope_boundary = rope_boundary(text_model.decoder.config)
        wrapper = VISION_WRAPPERS.get(text_model.config.model_type, VisionWrapper())
        self._replaced_ids = wrapper.replaced_ids(text_model.config)
        self._full_layers_see_ahead = wrapper.full_layers_see_ahead

    def piece_tokens(self, state: SequenceState, unread: int, budget: int) -> int:
        return _balanced(unread, budget)

    def can_take_back(self, state: SequenceState) -> bool:
        return True

    def _image_inputs(
        self, pieces: Sequence[Piece], runs: list[range], ids: list[int]
    ) -> dict[str, Any]:
        """For TextModel.run. `runs` has the places of each piece's tokens in its text."""
        places, rows, ahead = list[int](), list[torch.Tensor](), list[int]()
        for piece, run in zip(pieces, runs, strict=True):
            own_places, own_rows = piece.images.rows_in(run)
            places += [len(ahead) + place for place in own_places]
            rows += [] if own_rows is None else [own_rows]
            ahead += piece.images.tokens_ahead(run)
        if not rows:
            return {}
        embeddings = self._model.embed(ids)
        features = torch.cat(rows, 1).to(embeddings.device)
        additions = embeddings.new_zeros(len(features) - 1, *embeddings.shape)
        embeddings[places], additions[:, places] = features[0], features[1:]
        full = ahead if self._full_layers_see_ahead else [0] * len(ahead)
        inputs = {"embeddings": embeddings, "additions": list(additions)}
        return inputs | {"ahead": Ahead(full, ahead) if any(ahead) else None}

    def step(self, pieces: Sequence[Piece], hidden_rows: Sequence[int] = ()) -> list[Output]:
        if self._model.has_moved():
            self._model = TextModel(self._model.decoder, self._model.head, self._model.config)
        model, spans, runs, ids = self._model, list[Span](), list[range](), list[int]()
        for (_, state, tokens, keep, tentative, *_), wanted in zip_longest(pieces, hidden_rows):
            assert isinstance(state, ProgramState)
            state.free_behind_windows()
            count = len(tokens)
            spans.append(Span(Advance(state, count, tentative), 0, count, max(keep, wanted or 0)))
            runs.append(range(state.length, state.length + count))
            ids += tokens
        if self._replaced_ids:
            ids = [self._replaced_ids.get(token, token) for token in ids]
        positions, inputs = list[Positions](runs), {}
        if any(piece.images for piece in pieces):
            positions = [
                piece.images.positions_in(run) for piece, run in zip(pieces, runs, strict=True)
            ]
            inputs = self._image_inputs(pieces, runs, ids)
        rotary = self._rotary.tables_for(positions, max(piece.text_length for piece in pieces))
        counts = [piece.keep for piece in pieces]
        logits, hidden = model.run(spans, rotary, ids, counts, any(hidden_rows), **inputs)
        for span in spans:
            span.advance.commit()
        rows = logits.split(counts) if len(pieces) > 1 else [logits]
        if hidden is None or not hidden_rows:
            return [Output(each, None) for each in rows]
        parts = zip(
            rows, hidden.cpu().split([span.keep for span in spans]), hidden_rows, strict=True
        )
        return [Output(each, states[-count:] if count else None) for each, states, count in parts]


class ForwardRunner:
    """Calls the model's forward, for one piece after the other."""

    is_fused, chunk_tokens = False, CHUNK_TOKENS

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._cache_argument = model, cache_argument_of(type(model).forward)
        self.rope_boundary = rope_boundary(model.config)
        self._trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def piece_tokens(self, state: SequenceState, unread: int, budget: int) -> int:
        if state.is_recurrent or self.rope_boundary[0] != float("inf"):
            return unread
        # Float layers round by the chunk, which therefore must not depend on the budget.
        return _balanced(unread, CHUNK_TOKENS)

    def can_take_back(self, state: SequenceState) -> bool:
        return not state.is_recurrent

    def _forward(self, piece: Piece, start: int, tokens: list[int], **options: Any) -> Any:
        options |= {"logits_to_keep": max(1, piece.keep)} if self._trims_logits else {}
        options |= piece.images.forward_inputs(self._model, range(start, start + len(tokens)))
        return self._model(input_ids=torch.tensor([tokens], device=self._model.device), **options)

    def _feed(self, piece: Piece, **options: Any) -> Any:
        cache, state, tokens = piece[:3]
        # Some recurrent layers continue from their state only when given a single token.
        parts = [[each] for each in tokens] if state.is_recurrent and state.tokens else [tokens]
        if isinstance(state, StockState):
            state.is_mid_step = True
        options |= {"use_cache": True, self._cache_argument: cache}
        for start, part in enumerate(parts, len(state.tokens)):
            output = self._forward(piece, start, part, **options)
        if isinstance(state, ProgramState) and batch_of(cache) is None:
            raise ValueError("The model was changed after this cache was made. Start a new one.")
        if not state.is_recurrent and not cache.get_seq_length():
            raise ValueError(
                f"This {type(self._model).__name__} did not fill the cache that it was given. Call "
                "model.eval() if it is training, or else pass use_cache=False."
            )
        if isinstance(state, StockState):
            state.is_mid_step = False
        return output

    def step(self, pieces: Sequence[Piece], hidden_rows: Sequence[int] = ()) -> list[Output]:
        outputs = []
        for piece, wanted in zip_longest(pieces, hidden_rows):
            output = self._feed(piece, **{"output_hidden_states": True} if wanted else {})
            logits = output.logits[0, output.logits.shape[1] - piece.keep :].float().cpu()
            hidden = output.hidden_states[-1][0, -wanted:].float().cpu() if wanted else None
            outputs.append(Output(logits, hidden))
        return outputs


class UncachedRunner(ForwardRunner):
    """For `use_cache=False`: runs the whole text again at every step."""

    def piece_tokens(self, state: SequenceState, unread: int, budget: int) -> int:
        return unread

    def can_take_back(self, state: SequenceState) -> bool:
        return False

    def _feed(self, piece: Piece, **options: Any) -> Any:
        return self._forward(piece, 0, piece.state.tokens + piece.tokens, use_cache=False)


def runner_for(model: LanguageModel, cache: Any) -> Runner:
    """The quickest one for this cache and for others like it."""
    text_model = fused_text_model(model) if isinstance(cache, Cache) else None
    if text_model is None or adopt(cache, text_model.plan.layout) is None:
        return ForwardRunner(model)
    return ProgramRunner(text_model)
