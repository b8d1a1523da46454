"""Tries a client's grammar in a process that may die of it.

llguidance recurses along references and multiplies out intersections, so a schema of a few
kilobytes can overflow the stack or fill the memory, and no count of its parts foretells that.
This file is also the child's script. It imports nothing of the package, so as to start quickly.
"""

import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer

STACK_BYTES = 8 << 20
_MEMORY_BYTES = 512 << 20
_CPU_SECONDS = 2
_WALL_SECONDS = 20  # for a busy machine, and for systems without the other limits
_WALK_STEPS = 200
_STARTED = b"started"


@lru_cache(32)
def require_affordable(grammar: str) -> None:
    """Raises OverflowError if the grammar passes a limit. Other faults in it are not reported."""
    problem = OverflowError(
        f"it needs more than {_CPU_SECONDS} s, {_MEMORY_BYTES >> 20} MB or a stack of "
        f"{STACK_BYTES >> 20} MB. Make it smaller, or its chains of references shorter."
    )
    try:
        child = subprocess.run(
            [sys.executable, __file__],
            input=grammar.encode(),
            capture_output=True,
            timeout=_WALL_SECONDS,
            start_new_session=True,  # out of the reach of Ctrl-C
        )
    except subprocess.TimeoutExpired:
        raise problem from None
    if not child.stdout.startswith(_STARTED):
        raise OSError(f"The process that tries schemas did not start: {child.stderr[-300:]!r}")
    if child.returncode:
        raise problem


def _walk(grammar: str) -> None:
    """Writes values at random, since some parts of a grammar are expanded only when reached."""
    matcher, draw = LLMatcher(LLTokenizer("byte"), grammar, log_level=0), random.Random(0)
    forced = 0
    for _ in range(_WALK_STEPS):
        matcher.consume_tokens(text := list(matcher.compute_ff_bytes()))
        forced += len(text)
        mask = matcher.compute_logit_bias()
        if matcher.is_error():
            return
        allowed = [byte for byte in range(256) if mask[byte]]
        # Punctuation leads on to the next part.
        preferred = [byte for byte in allowed if byte in b'",[]{}' and draw.random() < 0.7]
        if allowed:
            matcher.consume_token(draw.choice(preferred or allowed))
        elif forced < _WALK_STEPS:
            matcher.reset()
        else:
            return


def _main() -> None:
    grammar = sys.stdin.buffer.read().decode()
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    print(_STARTED.decode(), flush=True)
    threading.stack_size(STACK_BYTES)
    ThreadPoolExecutor(1).submit(_walk, grammar).result()


if __name__ == "__main__":
    _main()
