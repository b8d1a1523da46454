"""Drafts by Gemma 4's assistant, a small decoder without a cache of its own.

Its layers attend to the model's keys and values. Its input is the newest token's embedding and the
model's hidden state at the token before, and then its own guess and output, all at one position.
"""

import copy
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from ..checkpoints.origin import Origin
from ..devices import operations
from ..executors.choice import program_of
from ..models import find_family
from ..models.builder import Common
from ..models.plan import build_layers
from ..models.rotary import rotary_tables
from ..nn.packed_module import PackedModule, is_low_bit
from ..ops import definitions as ops
from ..ops.lowering import Segment
from ..ops.program import RotaryTables, Span
from ..quantize.config import LowBitConfig
from ..quantize.request import Request, requesting
from ..state.layout import Layout
from ..state.program_state import Advance, ProgramState
from .drafters import LONGEST_MATCH, Drafter, DraftRequest, chain_drafts, embed, greedy_tokens
from .runner import Piece
from .runtime import LanguageModel, runtime_of


def check_pair(model: LanguageModel, assistant: Any) -> None:
    if runtime_of(model).ranks:
        raise ValueError(
            "Gemma's assistant reads all of the model's KV heads, so it cannot go with tp_plan or "
            "--ranks. Use lookahead or a draft model."
        )
    config, own = model.config.get_text_config(decoder=True), assistant.config
    found = config.hidden_size, config.vocab_size
    needed = own.backbone_hidden_size, own.get_text_config().vocab_size
    if not config.model_type.startswith(("gemma4", "gemma3n")) or found != needed:
        raise ValueError(
            f"This assistant drafts for a Gemma 4 whose hidden size and vocabulary are {needed}, "
            f"not for a {config.model_type} with {found}. Use the one released with the model."
        )


def _in_8_bits(assistant: Any) -> Any:
    state = {name: each.to("cpu", copy=True) for name, each in assistant.state_dict().items()}
    options = {"config": copy.deepcopy(assistant.config), "state_dict": state}
    with requesting(Request(Origin(""))):
        return type(assistant).from_pretrained(
            None, **options, quantization_config=LowBitConfig("sym_int8")
        )


class _ClusteredHead:
    """The vocabulary is in clusters, and only the tokens of the likeliest ones are scored.

    A cluster's rows lie all over the packed head, and gathering them costs as much as the whole
    multiply. So each cluster is decoded once, when it is first chosen.
    """

    def __init__(self, head: Any, clusters: Any) -> None:
        self._head, self._clusters = head, clusters
        self._ids = clusters.token_ordering.view(clusters.num_centroids, -1).long()
        self._rows: dict[int, torch.Tensor] = {}

    def _rows_of(self, cluster: int) -> torch.Tensor:
        if cluster not in self._rows:
            head, ids = self._head, self._ids[cluster]
            is_packed = isinstance(head, PackedModule)
            rows = operations.embedding(head.parsed(), ids) if is_packed else head.weight[ids]
            self._rows[cluster] = rows.half()
        return self._rows[cluster]

    def guess(self, hidden: torch.Tensor) -> list[int]:
        clusters, guesses = self._clusters, []
        best = clusters.centroids(hidden).topk(clusters.centroid_intermediate_top_k).indices
        for row, chosen in zip(hidden, best, strict=True):
            scores = torch.cat([self._rows_of(each).float() @ row for each in chosen.tolist()])
            guesses.append(int(self._ids[chosen].flatten()[scores.argmax()]))
        return guesses


def _prepared(assistant: Any, device: torch.device) -> tuple[Any, _ClusteredHead | None]:
    """The ops take packed weights, so a float assistant gets a copy. All replies share both."""
    kept = runtime_of(assistant).for_drafts
    weights = [(p.data_ptr(), p.is_inference() or p._version) for p in assistant.parameters()]
    if kept.value is None or kept.value[0] != (weights, device):
        packed_copy = None if is_low_bit(assistant) else _in_8_bits(assistant).to(device)
        head, clusters = (source := packed_copy or assistant).lm_head, source.masked_embedding
        kept.value = (weights, device), packed_copy, clusters and _ClusteredHead(head, clusters)
    return kept.value[1] or assistant, kept.value[2]


def _with_whole_window(op: ops.Op) -> ops.Op:
    """A window counts the query's own key. The assistant has none, and sees one more before."""
    if not isinstance(op, ops.Attend) or not (store := op.attention.store).spec.window:
        return op
    store = store._replace(spec=replace(store.spec, window=store.spec.window + 1))
    return replace(op, attention=replace(op.attention, store=store))


class _Lookback(Advance):
    """One query that sees what the last cached token saw."""

    def __init__(self, state: ProgramState) -> None:
        self.state, self.past, self.tokens, self.tentative = state, state.length - 1, 1, 0
        self.new = None
        for pool, pages in enumerate(state.pools):
            if not pages.holds_window(
                state.length, (size := state.windows.get(pool, 0)) and size + 2
            ):
                raise ValueError("the cache does not hold the keys that the assistant reads")


class _FusedAssistant:
    """Its layers as ops on the model's stores, to which they write nothing."""

    def __init__(self, assistant: Any, layout: Layout) -> None:
        """Raises ValueError, with the reason, unless that is possible."""
        self._model, self._head = _prepared(assistant, layout.device)
        decoder = self._model.model
        family = find_family(decoder.config.model_type)
        assert family is not None
        self._family = family
        builders = build_layers(Common(family, decoder.config, decoder, copy.deepcopy(layout)))
        for builder in builders:
            if builder.problem or any(isinstance(op, ops.STATEFUL) for op in builder.ops):
                raise ValueError(builder.problem or "it has keys and values of its own")
        segments = [
            Segment(list(map(_with_whole_window, each.ops)), each.site) for each in builders
        ]
        self._program = program_of(segments, layout)

    def step(self, pieces: Sequence[Piece], inputs: torch.Tensor) -> tuple[list[int], torch.Tensor]:
        """For each piece's text, a guess and the hidden state that goes with it."""
        model, states = self._model, [cast(ProgramState, piece.state) for piece in pieces]
        positions = torch.tensor([[state.length for state in states]])
        tables = rotary_tables(model.model, self._family, positions)
        spans = [Span(_Lookback(state), 0, 1, 1) for state in states]
        hidden = model.pre_projection(inputs.to(self._program.device))
        self._program.run(spans, RotaryTables([(c[0], s[0]) for c, s in tables]), hidden=hidden)
        hidden = model.model.norm(hidden)
        guesses = self._head.guess(hidden) if self._head else greedy_tokens(model.lm_head(hidden))
        return guesses, model.post_projection(hidden).cpu()


class _ForwardAssistant:
    """Its own forward, on copies of the keys and values."""

    def __init__(self, assistant: Any, config: Any) -> None:
        self._model = assistant
        own_layers = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
        self._sources = {kind: index for index, kind in enumerate(own_layers)}  # the last of each

    def _step_one(self, piece: Piece, row: torch.Tensor) -> Any:
        model, length, shared = self._model, len(piece.state.tokens), {}
        for kind, index in self._sources.items():
            layer = piece.cache.layers[index]
            shared[kind] = tuple(
                each.to(model.device, model.dtype) for each in (layer.keys, layer.values)
            )
        return model(
            inputs_embeds=row[None, None].to(model.device, model.dtype),
            position_ids=torch.tensor([[length]], device=model.device),
            shared_kv_states=shared,
        )

    def step(self, pieces: Sequence[Piece], inputs: torch.Tensor) -> tuple[list[int], torch.Tensor]:
        outputs = list(map(self._step_one, pieces, inputs))
        hidden = torch.cat([output.last_hidden_state[0] for output in outputs]).float().cpu()
        return greedy_tokens(torch.cat([output.logits[0] for output in outputs])), hidden


class AssistantDrafter(Drafter):
    # The model's latest piece, the place of the first token that got logits, and their states.
    piece: Piece
    _first: int
    _hidden: torch.Tensor

    def __init__(self, model: LanguageModel, assistant: Any, layout: Layout | None) -> None:
        """`layout` is that of the model's stores, if its layers are fused."""
        check_pair(model, assistant)
        self._model, self._key = model, id(assistant)
        self._assistant: _FusedAssistant | _ForwardAssistant
        self._assistant = _ForwardAssistant(assistant, model.config.get_text_config(decoder=True))
        try:
            if layout is not None:
                self._assistant = _FusedAssistant(assistant, layout)
        except ValueError as reason:
            message = f"The assistant runs its own forward, which is slower, because {reason}."
            warnings.warn(message, stacklevel=2)

    @property
    def batch_key(self) -> Hashable:
        return self._key

    def evidence(self, tokens: list[int]) -> int:
        return LONGEST_MATCH

    def before_step(self, tokens: list[int], piece: Piece) -> int:
        self.piece, self._first = piece, len(piece.state.tokens) + len(piece.tokens) - piece.keep
        return piece.keep

    def observe(self, hidden: torch.Tensor) -> None:
        self._hidden = hidden

    def draft_together(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        def step(
            texts: dict[AssistantDrafter, list[int]], hidden: torch.Tensor
        ) -> tuple[list[int], torch.Tensor]:
            embeddings = embed(self._model, [token for [token] in texts.values()])
            pieces = [drafter.piece for drafter in texts]
            return self._assistant.step(pieces, torch.cat((embeddings, hidden), dim=1))

        hidden = [each._hidden[len(tokens) - 2 - each._first] for each, tokens, _ in requests]
        texts = {drafter: tokens[-1:] for drafter, tokens, _ in requests}
        lengths = {drafter: length for drafter, _, length in requests}
        return list(chain_drafts(step, texts, torch.stack(hidden), lengths).values())
