"""The images of a prompt, as runners need them: rows to put in, positions, and spans."""

import inspect
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, zip_longest
from typing import Any, NamedTuple

import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ..models.vision_wrappers import vision_wrapper_of
from ..nn.wrappers import wrapped_model
from .rope import Positions
from .runtime import LanguageModel


@dataclass(frozen=True, eq=False)
class EncodedImage:
    # [1 + layers, tokens, size]: the embeddings, then what is added after each of the first layers.
    rows: torch.Tensor
    key: str = ""  # a digest of its pixels and of the processor's settings
    text: str = ""  # what the processor writes for it in a prompt
    grid: list[list[int]] | None = None  # frames, height and width in patches, for M-RoPE


class PlacedImage(NamedTuple):
    places: list[int]  # in the prompt, of the token for each row
    image: EncodedImage


def feature_rows(output: Any) -> torch.Tensor:
    """What `get_image_features` gave for any number of images, as `EncodedImage.rows`."""
    layers = output.pooler_output, *(getattr(output, "deepstack_features", None) or ())
    joined = [torch.cat([part.reshape(-1, part.shape[-1]) for part in each]) for each in layers]
    return torch.stack(joined).float().cpu()


def _runs(places: Iterable[int]) -> list[range]:
    groups = groupby(enumerate(places), lambda pair: pair[1] - pair[0])
    return [range(run[0][1], run[-1][1] + 1) for run in (list(group) for _, group in groups)]


@dataclass(frozen=True, eq=False)
class PromptImages:
    """The default is a prompt without images. Tokens after the prompt are text."""

    placed: Sequence[PlacedImage] = ()
    # Tokens that all attend to each other, and so must go through the model in one step.
    spans: Sequence[range] = ()
    positions: torch.Tensor | None = field(default=None, repr=False)  # [3, prompt], for M-RoPE

    @classmethod
    def of(
        cls,
        model: LanguageModel,
        prompt: list[int],
        images: Sequence[EncodedImage],
        positions: torch.Tensor | None = None,
    ) -> "PromptImages":
        """The images' rows go to the prompt's image tokens, in order."""
        wrapper, config = vision_wrapper_of(model), model.config
        assert wrapper is not None
        is_image = torch.tensor(prompt) == config.image_token_id
        places, counts = is_image.nonzero()[:, 0], [image.rows.shape[1] for image in images]
        if len(places) != sum(counts):
            raise ValueError(
                f"The prompt has {len(places)} image tokens, and the images give {sum(counts)}. "
                "Use the processor that belongs to this model."
            )
        if wrapper.has_position_axes and positions is None:
            grids = torch.tensor([each for image in images for each in image.grid or ()])
            positions = wrapped_model(model).model.get_rope_index(
                torch.tensor([prompt]), mm_token_type_ids=is_image[None].int(), image_grid_thw=grids
            )[0][:, 0]
        placed = list(map(PlacedImage, (each.tolist() for each in places.split(counts)), images))
        spans = _runs(places.tolist()) if wrapper.is_bidirectional(config.text_config) else []
        return cls(placed, spans, positions)

    def __bool__(self) -> bool:
        return bool(self.placed)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PromptImages":
        return self

    def span_around(self, length: int) -> range:
        """The span that would be cut at this length. If there is none, an empty one there."""
        cut = (span for span in self.spans if span.start < length < span.stop)
        return next(cut, range(length, length))

    def shared_length(self, other: "PromptImages", equal_tokens: int) -> int:
        """Of a prefix with equal tokens, the part in which the images are equal too."""
        for pair in zip_longest(self.placed, other.placed):
            ours, theirs = (each and (each.places, each.image.key) for each in pair)
            if ours != theirs:
                equal_tokens = min(equal_tokens, *(each.places[0] for each in pair if each))
                break
        return self.span_around(equal_tokens).start

    def rows_in(self, run: range) -> tuple[list[int], torch.Tensor | None]:
        """The places of image tokens, counted from the run's start, and their rows if any."""
        found, rows = [], []
        for places, image in self.placed:
            first, last = bisect_left(places, run.start), bisect_left(places, run.stop)
            if first < last:
                found += [place - run.start for place in places[first:last]]
                rows.append(image.rows[:, first:last])
        return found, torch.cat(rows, 1) if rows else None

    def tokens_ahead(self, run: range) -> list[int]:
        """For each token, how many later ones it attends to."""
        counts = [0] * len(run)
        for span in self.spans:
            for place in range(max(span.start, run.start), min(span.stop, run.stop)):
                counts[place - run.start] = span.stop - 1 - place
        return counts

    def positions_in(self, run: range) -> Positions:
        """A range, unless the axes differ: then [3, tokens]."""
        if self.positions is None:
            return run
        length, last = self.positions.shape[1], self.positions[:, -1].tolist()
        if run.start >= length and len(set(last)) == 1:
            return range(run.start + last[0] + 1 - length, run.stop + last[0] + 1 - length)
        indices = torch.arange(run.start, run.stop)
        return self.positions[:, indices.clamp(max=length - 1)] + (indices - length + 1).relu()

    def forward_inputs(self, model: LanguageModel, run: range) -> dict[str, Any]:
        """What the model's own forward, or `generate`, needs beside the ids of these tokens."""
        if not self or (wrapper := vision_wrapper_of(model)) is None:
            return {}
        inputs: dict[str, Any] = {}
        if self.positions is not None:
            counted, axes = torch.arange(run.start, run.stop), self.positions_in(run)
            axes = torch.as_tensor(axes).expand(3, -1)
            inputs["position_ids"] = torch.cat((counted[None], axes))[:, None].to(model.device)
        places, rows = self.rows_in(run)
        if rows is None:
            return inputs
        if "mm_encoder_outputs" not in inspect.signature(wrapped_model(model).forward).parameters:
            raise ValueError(
                "In this release of transformers the model's own forward takes no encoded images, "
                "which beams and layers that are not fused need. Upgrade transformers."
            )
        embeddings, *additions = rows.to(model.device)
        features = BaseModelOutputWithPooling(
            pooler_output=embeddings[None] if wrapper.features_are_one_tensor else [embeddings]
        )
        features.deepstack_features = [[each] for each in additions] or None
        if self.spans:  # masks count these from the first cached token
            types = torch.zeros(1, run.stop, dtype=torch.long)
            types[0, run.start :][places] = 1
            inputs[wrapper.token_types] = types.to(model.device)
        return inputs | {"mm_encoder_outputs": {"image": features}}


NO_IMAGES = PromptImages()


def take_images(
    model: LanguageModel, ids: torch.Tensor, arguments: dict[str, Any]
) -> list[PromptImages]:
    """One for each row of whole prompts. Removes the model `arguments` that they stand for.

    Those that say more, such as a video's, are left for the model's forward.
    """
    wrapper, encoded = vision_wrapper_of(model), arguments.get("mm_encoder_outputs")
    none = [NO_IMAGES] * len(ids)
    if wrapper is None or not isinstance(encoded, dict) or encoded.keys() != {"image"}:
        return none
    is_image, positions = ids == model.config.image_token_id, arguments.get("position_ids")
    real = arguments.get("attention_mask", torch.ones_like(ids)).bool()
    types = arguments.get(wrapper.token_types, torch.zeros_like(ids))
    marks_images = types.shape == ids.shape and bool((types == is_image).all())
    if (
        encoded["image"] is None
        or real.shape != ids.shape
        or (is_image & ~real).any()
        or (wrapper.is_bidirectional(model.config.text_config) and not marks_images)
        or (wrapper.has_position_axes and getattr(positions, "shape", ()) != (4, *ids.shape))
        or (rows := feature_rows(encoded["image"])).shape[1] != is_image.sum()
    ):
        return none
    del arguments["mm_encoder_outputs"]
    if marks_images:
        del arguments[wrapper.token_types]
    axes = None
    if wrapper.has_position_axes and positions is not None:
        arguments["position_ids"], axes = positions[0], positions[1:]
    return [
        PromptImages.of(
            model,
            ids[row, real[row]].tolist(),
            [EncodedImage(own)] * bool(own.shape[1]),
            None if axes is None else axes[:, row, real[row]],
        )
        for row, own in enumerate(rows.split(is_image.sum(1).tolist(), 1))
    ]
