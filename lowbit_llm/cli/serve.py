"""Serve a model with OpenAI's HTTP API."""

import argparse
import os
import signal
import socket
from pathlib import Path

from ..quantize.config import size_in_bytes
from . import loading, ranks
from .terminal import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser)
    loading.add_running_arguments(parser)
    loading.add_drafting_arguments(parser)
    ranks.add_arguments(parser)
    add, count = parser.add_argument, loading.at_least
    add("--host", default="127.0.0.1", help="default: this machine only")
    add("--port", type=count(0), default=8000, help="0 picks a free one (default: 8000)")
    add("--api-key", default=os.environ.get("LOWBIT_API_KEY"), help="default: $LOWBIT_API_KEY")
    add("--max-streams", type=count(1), default=16, help="replies at a time (default: 16)")
    add("--max-queue", type=count(0), default=64, help="replies that may wait (default: 64)")
    add("--max-length", type=count(2), help="tokens of prompt and reply (default: the model's)")
    add("--max-body", default="2 MB", metavar="SIZE", help="of a request (default: 2 MB)")
    add("--cache-budget", metavar="SIZE", help="for KV caches (default: 1/4 of the free memory)")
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


def run(arguments: argparse.Namespace) -> None:
    if ranks.own_rank(arguments):
        ranks.follow(arguments)
        return
    try:
        from ..serve.app import Settings, create_app
        from ..serve.connections import Server
    except ImportError as error:
        raise ImportError(f"{error}. In the checkout, run: pip install '.[serve]'") from None
    if arguments.api_key == "":
        raise ValueError("The API key is empty. Give one, or leave it unset.")
    settings = Settings(
        Path(arguments.model).name if os.path.exists(arguments.model) else arguments.model,
        arguments.api_key,
        arguments.max_streams,
        arguments.max_queue,
        size_in_bytes(arguments.max_body, "--max-body") or 0,
        arguments.max_length,
        size_in_bytes(arguments.cache_budget, "--cache-budget"),
        arguments.prefill_tokens,
    )
    # Before the model loads, so that a port in use shows at once. Clients wait until it has.
    with listen(arguments.host, arguments.port) as listener, ranks.generator(arguments) as loaded:
        model, tokenizer = loaded
        settings.drafting = loading.drafting_options(arguments, tokenizer)
        app = create_app(model, tokenizer, settings)
        host = f"[{arguments.host}]" if listener.family == socket.AF_INET6 else arguments.host
        note(f"Serving at http://{host}:{listener.getsockname()[1]}/v1")
        server = Server(app, arguments.drain_seconds, app.state.hosts.stop)
        # uvicorn drains, and then raises the signal again for the handler that it found.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        server.run([listener])
    if not server.started:
        raise OSError("The model failed its first request, so it is not served. See above.")
