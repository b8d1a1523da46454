"""`serve`: checks its settings, and starts the server."""

import argparse
import re
import signal
import socket

from ..quantize.config import size_in_bytes
from ..serve.settings import Settings
from . import ranks
from .terminal import note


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
