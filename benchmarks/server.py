"""A real server process: one stream beside `generate`, or many mixed requests.

usage: python benchmarks/server.py SAVED_MODEL speed|soak
"""

import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import psutil

import lowbit_llm
from lowbit_llm.generation.runtime import origin_of
from lowbit_llm.generation.timing import time_generate

REQUESTS, CLIENTS, PROMPTS = 2000, 32, 150
CHAT = "/v1/chat/completions"
MALFORMED = [b"{", b"[]", b'{"messages": 3}', b'{"messages": [], "x": 1}', b"\xff", b" " * 3000000]


def streamed(response: httpx.Response) -> Any:
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line[6:])["choices"][0]


def speed(http: httpx.Client, model: Any) -> None:
    request = {"prompt": [5] * 8, "max_tokens": 48, "temperature": 0, "ignore_eos": True}
    ratios = []
    for _ in range(45):
        direct = time_generate(model, 8, 48)["decode"]
        body = request | {"stream": True, "lookahead": 0}
        with http.stream("POST", "/v1/completions", json=body) as response:
            times = [time.perf_counter() for _ in streamed(response)]
        ratios.append(47 / (times[-1] - times[0]) / direct)
    low, middle, high = statistics.quantiles(ratios)
    print(f"The server has {middle:.0%} of generate's speed (quartiles {low:.0%}, {high:.0%})")


def soak(http: httpx.Client, model: Any, server: psutil.Process) -> None:
    tokenizer = origin_of(model).tokenizer
    chats = [
        [{"role": "user", "content": "Be brief. " * (i % 7) + f"Tell me about the number {i}."}]
        for i in range(PROMPTS)
    ]
    options = {"max_new_tokens": 12, "do_sample": True, "temperature": 0.8, "top_k": 40}
    alone = lowbit_llm.generate_many(
        model, tokenizer, chats, seed=range(PROMPTS), max_streams=1, progress=False, **options
    )

    def one(number: int) -> str:
        if number % 250 == 0:
            print(f"request {number}: {server.memory_info().rss / 1e6:.0f} MB", flush=True)
        choice = random.Random(number)
        index = choice.randrange(PROMPTS)
        kind = choice.choice(["whole", "stream"] * 3 + ["leave", "malformed", "json"])
        body = {"messages": chats[index], "max_tokens": 12, "seed": index}
        body |= {"temperature": 0.8, "top_k": 40}
        if kind == "malformed":
            return f"{kind} {http.post(CHAT, content=choice.choice(MALFORMED)).status_code}"
        if kind == "json":
            format = {"type": "json_schema", "json_schema": {"schema": {"enum": [index]}}}
            reply = http.post(CHAT, json=body | {"response_format": format}).json()
            is_right = json.loads(reply["choices"][0]["message"]["content"]) == index
        elif kind == "whole":
            reply = http.post(CHAT, json=body).json()
            is_right = reply["choices"][0]["message"]["content"] == alone[index].text
        else:
            with http.stream("POST", CHAT, json=body | {"stream": True}) as response:
                if kind == "leave":
                    return f"{kind} {response.status_code}"
                text = "".join(each["delta"].get("content", "") for each in streamed(response))
            is_right = text == alone[index].text
        return f"{kind} {'right' if is_right else 'WRONG'}"

    with ThreadPoolExecutor(CLIENTS) as pool:
        print(dict(Counter(pool.map(one, range(REQUESTS)))))
    print(f"at the end: {server.memory_info().rss / 1e6:.0f} MB")
    print(*re.findall(r"^lowbit_(?:replies|refusals)_[trw].*", http.get("/metrics").text, re.M))


def main() -> None:
    folder, mode = sys.argv[1:]
    model = lowbit_llm.AutoModelForCausalLM.load_low_bit(folder)
    command = [sys.executable, "-m", "lowbit_llm", "serve", folder, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "Serving at" in line)
            with httpx.Client(base_url=re.findall(r"http://[\d.:]+", line)[0], timeout=300) as http:
                speed(http, model) if mode == "speed" else soak(
                    http, model, psutil.Process(process.pid)
                )
        finally:
            process.terminate()


if __name__ == "__main__":
    main()
