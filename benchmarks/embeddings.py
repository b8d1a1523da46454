"""The server's embeddings beside sentence-transformers in float, and llama.cpp.

usage: python benchmarks/embeddings.py MODEL [LLAMA_BENCH GGUF_FILE...]
"""

import base64
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from peers import output_of
from sentence_transformers import SentenceTransformer
from server import serving

import lowbit_llm

CASES = (32, 128), (1, 16)  # texts, and the tokens of each
ROUNDS = 3


def main() -> None:
    name, *peer = sys.argv[1:]
    in_float, threads = SentenceTransformer(name, device="cpu"), torch.get_num_threads()
    sample = (Path(lowbit_llm.__file__).parent / "quantize/sample.txt").read_text("utf-8")
    ids = in_float.tokenizer.encode(sample, add_special_tokens=False, verbose=False)

    def cut(count: int, tokens: int) -> list[str]:
        starts = np.linspace(0, len(ids) - tokens, count).astype(int)
        return [in_float.tokenizer.decode(ids[start : start + tokens - 2]) for start in starts]

    def timed(encode: Callable[[list[str]], object], count: int, tokens: int) -> float:
        texts, repeats, start = cut(count, tokens), max(1, 30 // count), time.perf_counter()
        for _ in range(repeats):
            encode(texts)
        return repeats * count / (time.perf_counter() - start)

    def llama(file: str, count: int, tokens: int) -> float:
        options = f"-embd 1 -p {tokens} -n 0 -r 30 -t {threads} -o json"
        return json.loads(output_of(peer[0], "-m", file, *options.split()))[0]["avg_ts"] / tokens

    with serving(name) as (http, _):

        def ours(texts: list[str]) -> np.ndarray:
            body = {"input": texts, "encoding_format": "base64"}
            data = http.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
            return np.stack([np.frombuffer(base64.b64decode(e["embedding"]), "<f4") for e in data])

        texts = [text for tokens in (8, 32, 128) for text in cut(32, tokens)]
        cosines = torch.cosine_similarity(
            *(torch.tensor(f(texts)) for f in (ours, in_float.encode))
        )
        print(f"Cosine to float: mean {cosines.mean():.5f}, least {cosines.min():.5f}")
        runners = {"ours": partial(timed, ours), "float": partial(timed, in_float.encode)}
        runners |= {Path(file).name: partial(llama, file) for file in peer[1:]}
        speeds = defaultdict(list)
        for _ in range(ROUNDS):
            for case in CASES:
                for runner, run in runners.items():
                    speeds[case, runner].append(run(*case))
    for ((count, tokens), runner), each in speeds.items():
        print(f"{count} x {tokens} tokens, {runner}: {max(each):.1f} ({min(each):.1f}) texts/s")


if __name__ == "__main__":
    main()
