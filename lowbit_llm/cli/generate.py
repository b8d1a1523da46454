"""Stream one reply to a prompt."""

import argparse
from typing import Any

from transformers import TextStreamer

from ..chat.conversation import Chat
from ..quantize.texts import require_utf8
from . import loading
from .piped import read_piped
from .terminal import note, show_progress, write

_CONTINUATION_TOKENS = 128


class _SafeStreamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        write(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser)
    # With nargs="?", a prompt that comes after a flag would not be found.
    prompt = parser.add_argument("prompt", help="follows any piped text; may be - or left out")
    prompt.required = False
    parser.add_argument(
        "--raw",
        action="store_true",
        help="continue the text itself, as models without a chat template always do",
    )
    loading.add_sampling_arguments(parser)
    loading.add_running_arguments(parser)


def _continue_text(model: Any, tokenizer: Any, text: str, options: dict[str, Any]) -> None:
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
    streamer = _SafeStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**inputs.to(model.device), streamer=streamer, **options)
    print()


def run(arguments: argparse.Namespace) -> None:
    is_typed = arguments.prompt not in (None, "-")
    prompt = require_utf8(arguments.prompt, "The prompt") if is_typed else read_piped(wait=True)
    if not prompt and not is_typed:
        raise ValueError("There is no prompt. Give one after the model, or pipe text in.")
    model, tokenizer = loading.load_generator(arguments)
    # Only now, so that a slow writer has had the time that loading takes.
    if is_typed and (piped := read_piped(wait=False)):
        prompt = f"{piped}\n\n{prompt}"
    options = loading.sampling_options(arguments) | loading.drafting_options(arguments, tokenizer)
    if arguments.raw or not tokenizer.chat_template:
        if arguments.system is not None:
            raise ValueError("--system needs a chat template. Put its text in the prompt.")
        _continue_text(model, tokenizer, prompt, options)
        return
    chat = Chat(model, tokenizer, system=arguments.system, **options)
    for piece in chat.stream(prompt, on_progress=show_progress):
        write(piece)
    print(flush=True)
    note(chat.stats[-1])
