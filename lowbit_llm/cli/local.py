"""A conversation with a model in this process."""

import argparse
from pathlib import Path
from typing import Any

import transformers

from ..chat.conversation import Chat
from ..chat.pictures import read_picture
from . import loading
from .conversation import Content, Message, Options, Show, read_messages, sampling_options
from .terminal import note, show_progress

_CONTINUATION_TOKENS = 128


class _Streamer(transformers.TextStreamer):
    show: Show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.show(text, False)


class Local:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._options = arguments, sampling_options(arguments)
        if vars(arguments).get("drop_old_turns"):
            self._options["when_full"] = "drop"
        self._load(arguments, [])
        if arguments.seed is not None:
            transformers.set_seed(arguments.seed % 2**32)

    def _load(self, arguments: argparse.Namespace, history: list[Message]) -> None:
        """If it fails, the model before it stays."""
        model, tokenizer = loading.load_generator(arguments)
        try:
            processor, why_no_images = loading.processor_of(model), None
        except ValueError as error:
            processor, why_no_images = tokenizer, str(error)
        has_template = bool(processor.chat_template or tokenizer.chat_template)
        if not has_template and arguments.command == "chat":
            raise ValueError(f"{arguments.model} has no chat template. Use `lowbit-llm generate`.")
        self._drafting = loading.drafting_options(arguments, tokenizer)
        self._model, self._tokenizer, self._processor = model, tokenizer, processor
        self._why_no_images, self.has_template, self._turns = why_no_images, has_template, 0
        if has_template:
            self._chat = Chat(model, processor, history=history, **self._options | self._drafting)

    @property
    def history(self) -> list[Message]:
        return self._chat.history

    @history.setter
    def history(self, messages: list[Message]) -> None:
        if not self.has_template:
            raise ValueError("--system needs a chat template. Put its text in the prompt.")
        self._chat.history = messages

    def reply(self, question: Content, show: Show, separates_reasoning: bool) -> None:
        def show_reasoning(delta: dict[str, Any]) -> None:
            show(delta.get("reasoning_content", ""), True)

        if not self.has_template and isinstance(question, str):
            self.continue_text(question, show)
            return
        self._turns = len(self._chat.stats)
        listener: Any = {"on_delta": show_reasoning} if separates_reasoning else {}
        for piece in self._chat.stream(question, on_progress=show_progress, **listener):
            show(piece, False)

    def summary(self) -> str | None:
        has_begun = self.has_template and len(self._chat.stats) > self._turns
        return str(self._chat.stats[-1]) if has_begun else None

    def continue_text(self, text: str, show: Show) -> None:
        model, tokenizer, options = self._model, self._tokenizer, self._options | self._drafting
        inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False, verbose=False)
        length = inputs["input_ids"].shape[1]
        window = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
        if not 0 < length < window:
            raise ValueError(f"The prompt has {length} tokens; this model takes 1 to {window - 1}.")
        if options.get("max_new_tokens", 0) > window - length:
            note(f"the model's window leaves room for only {window - length} new tokens")
        options["max_new_tokens"] = min(
            options.get("max_new_tokens", _CONTINUATION_TOKENS), window - length
        )
        streamer = _Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        streamer.show = show
        model.generate(**inputs.to(model.device), streamer=streamer, **options)

    def set_options(self, options: Options) -> None:
        for own in (self._options, self._chat._options):
            own |= options
            for name in [name for name, value in options.items() if value is None]:
                del own[name]

    def image_part(self, source: str) -> dict[str, Any]:
        if self._why_no_images:
            raise ValueError(f"The image {source:.300} is refused: {self._why_no_images}.")
        return {"type": "image", "image": read_picture(source)}

    def save(self, path: Path) -> None:
        self._chat.save(path)

    def load_chat(self, path: Path) -> None:
        options = self._options | self._drafting
        if (messages := read_messages(path)) is None:
            self._chat = Chat.load(path, self._model, self._processor, **options)
        else:
            self._chat = Chat(self._model, self._processor, history=messages, **options)

    def load_model(self, name: str) -> None:
        """The flags that belong to the first model do not apply."""
        own = {"model": name} | dict.fromkeys(("tokenizer", "format", "draft", "mtp"))
        self._load(argparse.Namespace(**vars(self._arguments) | own), self.history)
