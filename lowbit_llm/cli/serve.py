"""Serve models with OpenAI's and Anthropic's HTTP APIs."""

import argparse
import os
import re
import signal
import socket
from pathlib import Path

from ..quantize.config import size_in_bytes
from ..serve.settings import Settings
from . import loading, ranks
from .terminal import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser)
    loading.add_running_arguments(parser)
    loading.add_drafting_arguments(parser)
    ranks.add_arguments(parser)
    add, count = parser.add_argument, loading.at_least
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


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise OSError(f"Cannot listen: {error}. Choose another --host or --port.") from None
    # Connections inherit this. asyncio sets it only on its own listeners, and without it a body
    # waits 40 ms for the client to acknowledge the headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def _origin(given: str) -> str:
    """As a browser writes it."""
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*,\s]+", origin):
        raise ValueError(
            f"--cors takes one origin, such as http://localhost:3000, and not {given!r}. "
            "Repeat it for several."
        )
    return origin


def settings_of(arguments: argparse.Namespace) -> Settings:
    if arguments.api_key == "":
        raise ValueError("The API key is empty. Give one, or leave it unset.")
    if arguments.prompt_cache_size and not arguments.prompt_cache:
        raise ValueError("--prompt-cache-size needs a folder. Add --prompt-cache FOLDER.")
    if arguments.prompt_cache and arguments.ranks > 1:
        raise ValueError(
            "--prompt-cache cannot go with --ranks, since each rank holds only a part of a cache. "
            "Leave out one of them."
        )
    disk_bytes = size_in_bytes(arguments.prompt_cache_size, "--prompt-cache-size")
    return Settings(
        arguments.model,
        arguments.api_key,
        arguments.max_streams,
        arguments.max_queue,
        size_in_bytes(arguments.max_body, "--max-body") or 0,
        arguments.max_length,
        size_in_bytes(arguments.cache_budget, "--cache-budget"),
        arguments.prefill_tokens,
        memory_budget=size_in_bytes(arguments.memory_budget, "--memory-budget"),
        prompt_cache=arguments.prompt_cache and arguments.prompt_cache.expanduser(),
        prompt_cache_bytes=disk_bytes or Settings.prompt_cache_bytes,
        cors=list(map(_origin, arguments.cors)),
    )


def run(arguments: argparse.Namespace) -> None:
    try:
        from ..serve.app import app_for
        from ..serve.connections import Server
        from ..serve.hosting import Hosts
        from ..serve.request_log import log_requests_to_stderr
        from . import served
    except ImportError as error:
        raise ImportError(f"{error}. In the checkout, run: pip install '.[serve]'") from None
    settings = settings_of(arguments)
    if ranks.own_rank(arguments):
        ranks.follow(served.first_arguments(arguments))
        return
    if not arguments.no_request_log:
        log_requests_to_stderr()
    # Before the model loads, so that a port in use shows at once. Clients wait until it has.
    with (
        listen(arguments.host, arguments.port) as listener,
        served.sources(arguments) as sources,
    ):
        hosts = Hosts(sources, settings)
        host = f"[{arguments.host}]" if listener.family == socket.AF_INET6 else arguments.host
        note(f"Serving at http://{host}:{listener.getsockname()[1]}/v1")
        server = Server(app_for(hosts), arguments.drain_seconds, hosts.stop)
        # uvicorn drains, and then raises the signal again for the handler that it found.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        server.run([listener])
    if not server.started:
        raise OSError("The model failed its first request, so it is not served. See above.")
