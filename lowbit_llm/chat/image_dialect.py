"""Conversations with images, by a vision model's processor.

A processor would resize all images of a conversation in every turn. Here it sees each image once
and alone, and the text that it writes for the image is put into the template's prompt.
"""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ..generation.images import NO_IMAGES, EncodedImage, PromptImages, feature_rows
from ..generation.runtime import LanguageModel
from ..models.vision_wrappers import sees_images
from ..nn.wrappers import wrapped_model
from ..replies.fingerprint import Fingerprint, digest
from .dialect import SEAM, Dialect, dialect_of, with_seams
from .history import Message, image_parts, require_known_parts
from .image_store import image_store_of
from .pictures import label_of, read_pictures
from .template import Template

_SETTING = bool, int, float, str, list, tuple, dict
_TEXT_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}


class _Prepared(NamedTuple):
    text: str
    inputs: dict[str, Any]  # what the processor gave


@contextmanager
def _naming(picture: Any, stage: str) -> Iterator[None]:
    """Very small or narrow images fail deep inside some models."""
    try:
        yield
    except (ValueError, ArithmeticError, IndexError, RuntimeError) as error:
        raise ValueError(
            f"The model's {stage} refused the image {label_of(picture).name}: "
            f"{str(error).rstrip('.')}. Send it in another size."
        ) from error


def _settings(processor: Any) -> str:
    own = {name: value for name, value in vars(processor).items() if isinstance(value, _SETTING)}
    own.pop("chat_template", None)
    images = processor.image_processor
    for_images = {name: value for name, value in vars(images).items() if not callable(value)}
    return digest([type(processor).__name__, own, type(images).__name__, for_images])


def _tokenizer_of(processor: Any) -> Any:
    """With the processor's chat template, which is the one that knows images."""
    tokenizer = copy.copy(processor.tokenizer)
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    return tokenizer


class ImageDialect(Dialect):
    why_no_images = None

    def __init__(self, model: LanguageModel, processor: Any) -> None:
        super().__init__(_tokenizer_of(processor))
        # Seams do that here, since the tokenizer sees only the finished prompt.
        self._sanitizes = getattr(self.tokenizer, "sanitize_control_tokens", False)
        self.tokenizer.sanitize_control_tokens = False
        self._model, self._processor, self._store = model, processor, image_store_of(model)
        self._image_token = self.tokenizer.convert_ids_to_tokens(model.config.image_token_id)
        # What the template writes for an image, and the processor replaces.
        self._mark: str = getattr(processor, "image_token", self._image_token)
        self._prepared: dict[str, _Prepared] = {}  # by key, until they are encoded

    def read_images(self, messages: list[Message]) -> None:
        require_known_parts(messages, self.why_no_images)
        read_pictures(messages)

    def _pictures(self, messages: list[Message]) -> list[tuple[str, Any]]:
        """In order, each with its key."""
        pictures = [part["image"] for _, part in image_parts(messages)]
        settings = _settings(self._processor) if pictures else ""
        return [(digest([settings, label_of(each).digest]), each) for each in pictures]

    def _prepare(self, key: str, picture: Any) -> _Prepared:
        if key in self._prepared:
            return self._prepared[key]
        with _naming(picture, "processor"):
            inputs = self._processor(
                text=[self._mark], images=[[picture]], add_special_tokens=False, return_tensors="pt"
            )
        # As text, since its ends can merge with what stands around them into other tokens.
        text = self.tokenizer.decode(inputs["input_ids"][0], clean_up_tokenization_spaces=False)
        return self._prepared.setdefault(key, _Prepared(text, dict(inputs)))

    def _reserved_tokens(self) -> re.Pattern[str]:
        """Those that stay text when a message spells them."""
        tokens = {self._mark, self._image_token}
        if self._sanitizes:
            tokens |= {t.content for t in self.tokenizer.added_tokens_decoder.values() if t.special}
        return re.compile("|".join(map(re.escape, filter(None, tokens))))

    def _tokenize(self, messages: list[Message], arguments: dict[str, Any]) -> list[int]:
        reserved, pictures = self._reserved_tokens(), self._pictures(messages)
        variables = with_seams(arguments, reserved)
        variables["chat_template"] = arguments.get("chat_template")
        template = Template(self.tokenizer, variables)
        text = template.prompt(with_seams(messages, reserved))
        text, *after_images = text.split(self._mark)
        if len(after_images) != len(pictures):
            raise ValueError(
                f"The model's chat template shows {len(after_images)} images, and the history has "
                f"{len(pictures)}. Put each image into a user's message."
            )
        self._prepared = {
            key: self._prepared[key] for key in dict(pictures).keys() & self._prepared
        }
        for (key, picture), after in zip(pictures, after_images, strict=True):
            text += (self._store.get(key) or self._prepare(key, picture)).text + after
        # As the processor does. Its templates may leave the first token to the tokenizer.
        adds_first = not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))
        ids = []
        for index, part in enumerate(text.split(SEAM)):
            ids += self.tokenizer.encode(
                part, add_special_tokens=adds_first and not index, verbose=False
            )
        return ids

    @torch.no_grad()
    def _run_tower(self, key: str, picture: Any) -> EncodedImage:
        (text, inputs), model = self._prepare(key, picture), wrapped_model(self._model)
        tensors = {name: torch.as_tensor(inputs[name]) for name in inputs.keys() - _TEXT_INPUTS}
        arguments = {
            name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
            for name, tensor in tensors.items()
        }
        with _naming(picture, "vision tower"):
            rows = feature_rows(model.model.get_image_features(**arguments, return_dict=True))
        del self._prepared[key]
        grid = tensors.get("image_grid_thw")
        return EncodedImage(rows, key, text, None if grid is None else grid.tolist())

    def encode_images(
        self, messages: list[Message], prompt: list[int], identity: Fingerprint
    ) -> tuple[PromptImages, int]:
        self._store.follow_model(identity)
        pictures, count = self._pictures(messages), 0
        # All are looked up first, or the new ones could push the old ones out of the store.
        known = {key: self._store.get(key) for key, _ in pictures}
        images = list[EncodedImage]()
        for key, picture in pictures:
            count += known[key] is None
            image = known[key] = known[key] or self._run_tower(key, picture)
            self._store.keep(image)
            images.append(image)
        return PromptImages.of(self._model, prompt, images) if images else NO_IMAGES, count


def _why_no_images(model: LanguageModel, has_processor: bool) -> str:
    name = type(wrapped_model(model)).__name__
    if sees_images(model) and not has_processor:
        return "For images, pass the model's processor in place of its tokenizer."
    if getattr(model.config, "vision_config", None) is not None:
        return f"For images with a {name}, use its processor and model.generate."
    return (
        f"A {name} is a text model. For images, load a vision model with "
        "AutoModelForImageTextToText, and pass its processor."
    )


def dialect_with_images(model: LanguageModel, tokenizer: Any) -> Dialect:
    """`tokenizer` may be a processor. Messages can then name files and URLs, which are read."""
    has_processor = hasattr(tokenizer, "image_processor")
    if has_processor and sees_images(model):
        return ImageDialect(model, tokenizer)
    dialect = dialect_of(model, _tokenizer_of(tokenizer) if has_processor else tokenizer)
    dialect.why_no_images = _why_no_images(model, has_processor)
    return dialect
