"""The flags of every command. It imports nothing large, so that --help answers at once."""

import argparse
import difflib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .. import __version__

Parser = argparse.ArgumentParser

# The names in formats/table.py, which cannot be imported without torch.
FORMATS = "int4", "int3", "int2", "int5", "int6", "int8", "sym_int4", "asym_int4", "nf4", "sym_int8"
# What a server decides for itself.
_NOT_FOR_A_CLIENT = (
    "tokenizer format threads trust_remote_code kv_cache no_optimize no_cache device gpu_memory "
    "lookahead draft mtp drop_old_turns"
)


def _at_least(lowest: float, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not lowest <= kind(text) < 2**63:
            raise argparse.ArgumentTypeError(f"must be {lowest} or more")
        return kind(text)

    return number


def _probability(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be from 0 to 1")
    return float(text)


def _pattern_and_format(text: str) -> tuple[str, str]:
    pattern, _, format = text.rpartition("=")
    if not pattern or format not in FORMATS:
        raise argparse.ArgumentTypeError(
            f"must be PATTERN=FORMAT, with one of {', '.join(FORMATS)}"
        )
    return pattern, format


def _output_file(text: str) -> Path:
    """Checked in advance, since the work takes minutes."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} must name a file in a folder that exists")
    return path


def _add_model_arguments(parser: Parser, optional: bool = False) -> None:
    parser.add_argument(
        "model",
        nargs="?" if optional else None,
        help="a hub name, a folder, a GGUF file, or one on the hub: OWNER/REPOSITORY:Q4_K_M",
    )
    parser.add_argument("--tokenizer", help="a hub name or a folder, in place of the model's own")
    parser.add_argument("--format", choices=FORMATS, help="for a float checkpoint (default: int4)")
    parser.add_argument("--threads", type=_at_least(1), help="default: the usable cores")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the checkpoint's own code"
    )


def _add_conversion_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--calibration", metavar="FILE", type=Path, help="text, or JSON Lines of chats")
    add("--quality", choices=("default", "best"), default="default", help="best takes minutes")
    add("--memory-budget", metavar="SIZE", help='choose formats to fit a size such as "5 GB"')
    add(
        "--layer-format",
        action="append",
        type=_pattern_and_format,
        metavar="PATTERN=FORMAT",
        help="for the weights whose names match; may be repeated",
    )
    add(
        "--keep-float",
        action="append",
        metavar="NAME",
        help="leave modules whose names contain this in float; may be repeated",
    )


def _add_fusion_arguments(parser: Parser) -> None:
    parser.add_argument("--kv-cache", choices=("float16", "int8", "int4"), help="default: float16")
    parser.add_argument("--no-optimize", action="store_true", help="keep transformers' forwards")


def _add_cache_argument(parser: Parser) -> None:
    parser.add_argument(
        "--no-cache", action="store_true", help="neither use a kept conversion nor keep this one"
    )


def _add_running_arguments(parser: Parser) -> None:
    _add_fusion_arguments(parser)
    _add_cache_argument(parser)
    parser.add_argument(
        "--device", help="such as cuda or cuda:1; auto puts on the GPUs what fits (default: cpu)"
    )
    parser.add_argument(
        "--gpu-memory", metavar="SIZE", help="the most to use of a GPU; the rest stays on the CPU"
    )


def _add_drafting_arguments(parser: Parser) -> None:
    parser.add_argument("--lookahead", type=_at_least(0), help="the longest draft; 0: no drafts")
    drafter = parser.add_mutually_exclusive_group()
    drafter.add_argument("--draft", metavar="MODEL", help="a small model with the same tokenizer")
    drafter.add_argument(
        "--mtp",
        action=argparse.BooleanOptionalAction,
        help="draft with the model's MTP layer alone, or never; by default it shares the work",
    )


def _add_reply_arguments(parser: Parser) -> None:
    """Those of chat and generate."""
    _add_model_arguments(parser, optional=True)
    parser.add_argument("prompt", nargs="?", help="follows any piped text; may be - or left out")
    parser.add_argument("--url", help="ask this running server, such as localhost:8000, instead")
    parser.add_argument("--api-key", help="for --url (default: $LOWBIT_API_KEY)")
    _add_running_arguments(parser)
    _add_drafting_arguments(parser)
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--max-new-tokens", type=_at_least(1), help="per reply")
    parser.add_argument(
        "--temperature", type=_at_least(0, float), help="0 is greedy (default: the model's setting)"
    )
    parser.add_argument("--top-p", type=_probability, help="turns sampling on")
    parser.add_argument("--seed", type=_at_least(0), help="makes sampling repeatable")


def _chat(parser: Parser) -> None:
    """Chat in the terminal."""
    _add_reply_arguments(parser)
    parser.add_argument(
        "--lines", action="store_true", help="each piped line is a message or a command by itself"
    )
    parser.add_argument("--resume", metavar="FILE", help="go on with a chat saved by /save")
    parser.add_argument(
        "--drop-old-turns", action="store_true", help="when the window is full, instead of an error"
    )


def _generate(parser: Parser) -> None:
    """Stream one reply to a prompt."""
    _add_reply_arguments(parser)
    parser.add_argument(
        "--raw",
        action="store_true",
        help="continue the text itself, as models without a chat template always do",
    )


def _serve(parser: Parser) -> None:
    """Serve models with OpenAI's and Anthropic's HTTP APIs."""
    _add_model_arguments(parser)
    _add_running_arguments(parser)
    _add_drafting_arguments(parser)
    parser.add_argument(
        "--ranks",
        type=_at_least(1),
        default=1,
        help="split the model over so many processes, on this machine or under torchrun",
    )
    add, count = parser.add_argument, _at_least
    add(
        "more",
        nargs="*",
        default=[],
        metavar="MODEL",
        help="further models, LoRA adapters, embedders and rerankers; NAME=MODEL renames any",
    )
    add("--host", default="127.0.0.1", help="default: this machine only")
    add("--port", type=count(0), default=8000, help="0 picks a free one (default: 8000)")
    add("--api-key", default=os.environ.get("LOWBIT_API_KEY"), help="default: $LOWBIT_API_KEY")
    add("--max-streams", type=count(1), default=16, help="replies at a time (default: 16)")
    add("--max-queue", type=count(0), default=64, help="replies that may wait (default: 64)")
    add("--max-length", type=count(2), help="tokens of prompt and reply (default: the model's)")
    add("--max-body", default="32 MB", metavar="SIZE", help="of a request (default: 32 MB)")
    add(
        "--cors",
        action="append",
        nargs="?",
        const="*",
        default=[],
        metavar="ORIGIN",
        help="let web pages of this origin read replies; without one, any page",
    )
    add("--no-request-log", action="store_true", help="write no line for each request")
    add("--cache-budget", metavar="SIZE", help="for KV caches (default: 1/4 of the free memory)")
    add(
        "--memory-budget",
        metavar="SIZE",
        help="for the weights of all loaded models (default: 1/2 of the free memory)",
    )
    add("--prompt-cache", type=Path, metavar="FOLDER", help="keep prompts' caches there, on disk")
    add("--prompt-cache-size", metavar="SIZE", help="of that folder's files (default: 10 GB)")
    add(
        "--prefill-tokens",
        type=count(1),
        default=48,
        help="read from new prompts between two tokens of running replies (default: 48)",
    )
    add(
        "--drain-seconds",
        type=count(0),
        default=20,
        help="for open replies to finish after SIGTERM or Ctrl-C (default: 20)",
    )


def _convert(parser: Parser) -> None:
    """Convert a model to low bits and save it."""
    _add_model_arguments(parser)
    parser.add_argument("output", help="the folder to save to")
    _add_conversion_arguments(parser)


def _verify(parser: Parser) -> None:
    """Check that a low-bit model runs right, and measure what rounding cost it."""
    _add_model_arguments(parser)
    add = parser.add_argument
    add("--original", metavar="MODEL", help="the float model, if the first is converted already")
    add("--formats", nargs="+", choices=FORMATS, default=(), help="others to measure beside it")
    add("--text", metavar="FILE", type=Path, help="to measure on: text, or JSON Lines of chats")
    add("--tokens", type=_at_least(64), default=2048, help="how much text to use at most")
    add("--long-tokens", type=_at_least(0), default=1280, help="0 skips all checks")
    add("--json", metavar="FILE", type=_output_file, help="write the results")
    add("--html", metavar="FILE", type=_output_file, help="write a page with plots")
    add("--logits", metavar="FILE", type=_output_file, help="write all logits as safetensors")
    _add_conversion_arguments(parser)
    _add_fusion_arguments(parser)


def _info(parser: Parser) -> None:
    """Show the kernels that this machine runs and, for a model, its formats and paths."""
    _add_model_arguments(parser, optional=True)
    _add_cache_argument(parser)


def _bench(parser: Parser) -> None:
    """Time prefill and decode through generate, on random tokens."""
    _add_model_arguments(parser)
    _add_running_arguments(parser)
    parser.add_argument("--prompt-tokens", type=_at_least(1), default=512)
    parser.add_argument("--new-tokens", type=_at_least(2), default=64)
    parser.add_argument("--rounds", type=_at_least(1), default=3, help="the best counts")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def _export(parser: Parser) -> None:
    """Write a float folder or a GGUF file, for other programs. An adapter is merged on the way."""
    _add_model_arguments(parser)
    add = parser.add_argument
    add("output", type=Path, help="a new folder, or a new file whose name ends in .gguf")
    add("--adapter", metavar="FOLDER", help="a LoRA adapter that was trained on the model")
    add("--dtype", choices=("q8_0", "bf16", "f16", "f32"), help="default: bf16; for GGUF, q8_0")
    add("--llama-cpp", metavar="FOLDER", help="a checkout to take the converter from")


def _eval(parser: Parser) -> None:
    """Run lm_eval, with all its flags, so that it can open saved low-bit models."""


def _list(parser: Parser) -> None:
    """List the conversions that are kept."""


def _rm(parser: Parser) -> None:
    """Remove kept conversions. The downloads and folders that they were made from stay."""
    parser.add_argument("names", nargs="*", metavar="MODEL", help="a model or an ID, as listed")
    parser.add_argument("--all", action="store_true", help="remove every one")


_COMMANDS = _chat, _generate, _serve, _convert, _export, _list, _rm, _verify, _eval, _info, _bench


def _suggestion(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word.partition("=")[0], known, 1)
    return f" Did you mean {close[0]}?" if close else ""


def _check_model_or_url(parser: Parser, arguments: argparse.Namespace) -> None:
    if not arguments.url:
        if arguments.model is None:
            parser.error("name a model, or a running server with --url")
        if arguments.api_key is not None:
            parser.error("--api-key needs --url")
        return
    for name in _NOT_FOR_A_CLIENT.split():
        if name in arguments and vars(arguments)[name] is not parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} has no effect with --url. Give it to serve")
    if arguments.command == "generate" and arguments.prompt is None:
        arguments.model, arguments.prompt = None, arguments.model


def parse(words: Sequence[str]) -> argparse.Namespace:
    top = Parser(prog="lowbit-llm", description="Language models in low bits.")
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add_arguments in _COMMANDS:
        name, about = add_arguments.__name__[1:], add_arguments.__doc__
        add_arguments(commands.add_parser(name, help=about, description=about))
    command, *rest = words or ["--help"]
    if command not in commands.choices:
        if not command.startswith("-"):
            top.error(f"there is no command {command}.{_suggestion(command, [*commands.choices])}")
        top.parse_args(words)
    parser, arguments = commands.choices[command], argparse.Namespace(command=command, argv=words)
    if command == "eval":
        return arguments
    # This way a prompt is found after flags too, unless "--" shields it.
    read = parser.parse_known_args if "--" in rest else parser.parse_known_intermixed_args
    arguments, unknown = read(rest, arguments)
    if "--" in rest and "prompt" in arguments:
        for name in [name for name in ("model", "prompt") if vars(arguments)[name] is None]:
            unknown = unknown[unknown[:1] == ["--"] :]
            vars(arguments)[name] = unknown.pop(0) if unknown else None
    if unknown:
        flags = re.findall(r"--[\w-]+", parser.format_usage())
        parser.error(f"unrecognized argument {unknown[0]}.{_suggestion(unknown[0], flags)}")
    if "url" in arguments:
        _check_model_or_url(parser, arguments)
    return arguments
