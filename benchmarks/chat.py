"""What a chat's cache saves, and what stream_chat costs beside generate.

usage: python benchmarks/chat.py SAVED_MODEL TEXT_FILE
"""

import copy
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from lowbit_llm import AutoModelForCausalLM, AutoTokenizer, Chat
from lowbit_llm.generation.timing import Clock

CHAT_TOKENS, REPLY_TOKENS, TIMED_TOKENS = 4000, 2000, 12


def first_tokens(model: Any, tokenizer: Any, text: str) -> None:
    document = tokenizer.decode(tokenizer.encode(text[: 10 * CHAT_TOKENS])[:CHAT_TOKENS])
    history = [(document, "I have read it.")]
    chat = Chat(model, tokenizer, history=history, max_new_tokens=2)
    chat.send("What is it about?")
    chat.send("Who is named first?")
    cold, warm = (stats.first_token_seconds for stats in chat.stats)
    print(f"first token: {cold:.2f} s without the cache, {warm:.3f} s with it ({cold / warm:.0f}x)")
    with tempfile.TemporaryDirectory() as folder:
        chat.save(Path(folder, "chat"))
        start = time.perf_counter()
        Chat.load(Path(folder, "chat"), copy.copy(model), tokenizer).send(
            "And last?", max_new_tokens=1
        )
        resumed = time.perf_counter() - start
    print(f"from a saved chat to a first token: {resumed:.2f} s ({cold / resumed:.0f}x)")


def exactly(tokens: int) -> dict[str, int]:
    """Without drafts, which would race through a long reply that repeats itself."""
    return {"max_new_tokens": tokens, "min_new_tokens": tokens, "lookahead": 0}


def streaming(model: Any, tokenizer: Any) -> None:
    """Short runs of generate alternate with one long reply, on copies of its cache."""
    clock = Clock()
    # With room to spare, since tokens that add only white space yield nothing.
    options = exactly(2 * REPLY_TOKENS)
    stream = model.stream_chat(
        tokenizer, "Tell a story.", return_past_key_values=True, streamer=clock, **options
    )
    for place in (8, REPLY_TOKENS):
        while len(clock.times) < place:
            next(stream)
        ratios = []
        for _ in range(45):
            start, before = time.perf_counter(), len(clock.times)
            while len(clock.times) < before + TIMED_TOKENS:
                cache = next(stream)[2]
            ours = (time.perf_counter() - start) / (len(clock.times) - before)
            plain, ids = Clock(), torch.tensor([[*cache.token_ids, 0]])
            lengths = exactly(TIMED_TOKENS + 1)
            model.generate(ids, past_key_values=copy.deepcopy(cache), streamer=plain, **lengths)
            ratios.append((plain.times[-1] - plain.times[1]) / (len(plain.times) - 2) / ours)
        print(
            f"{place} tokens into a reply, stream_chat has "
            f"{statistics.median(ratios):.1%} of generate's speed"
        )


def main() -> None:
    model = AutoModelForCausalLM.load_low_bit(sys.argv[1])
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
    first_tokens(model, tokenizer, Path(sys.argv[2]).read_text(encoding="utf-8"))
    streaming(model, tokenizer)


if __name__ == "__main__":
    main()
