"""A real server process.

usage: python benchmarks/server.py speed SAVED_MODEL
       python benchmarks/server.py restart SAVED_MODEL
       python benchmarks/server.py soak SAVED_MODEL OTHER_SAVED_MODEL EMBEDDER RERANKER [FLAGS]

`speed` races one stream against `generate`. `restart` times the first token behind a long prompt,
with and without the prompt cache on disk. `soak` sends many mixed requests to all routes.
"""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import psutil

REQUESTS, CLIENTS, PROMPTS, NEW_TOKENS = 2000, 32, 40, 8
LONG_PROMPT = 8000
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
ROUTES = CHAT, COMPLETE, "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/rerank"
MALFORMED = [b"{", b"[]", b'{"messages": 3}', b'{"messages": [], "x": 1}', b"\xff", b" " * 3000000]
TOOL = {"name": "pick", "strict": True, "parameters": {"type": "object", "properties": {}}}


@contextmanager
def serving(*words: object) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [sys.executable, "-m", "lowbit_llm", "serve", *map(str, words), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:

        def show_trouble() -> None:
            for line in process.stderr:
                if not re.search(r"(GET|POST) /", line):
                    print("server:", line, end="")

        try:
            line = next(line for line in process.stderr if "Serving at" in line)
            threading.Thread(target=show_trouble, daemon=True).start()
            with httpx.Client(base_url=re.findall(r"http://[\d.:]+", line)[0], timeout=300) as http:
                http.get("/health").raise_for_status()
                yield http, psutil.Process(process.pid)
        finally:
            process.terminate()
            process.wait()


def events(response: httpx.Response) -> Iterator[Any]:
    response.raise_for_status()
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line[6:])


def speed(folder: str) -> None:
    import lowbit_llm
    from lowbit_llm.generation.timing import time_generate

    model, ratios = lowbit_llm.AutoModelForCausalLM.load_low_bit(folder), []
    body = {"prompt": [5] * 8, "max_tokens": 48, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "lookahead": 0}
    with serving(folder) as (http, _):
        for _ in range(45):
            direct = time_generate(model, 8, 48)["decode"]
            with http.stream("POST", COMPLETE, json=body) as response:
                times = [time.perf_counter() for _ in events(response)]
            ratios.append(47 / (times[-1] - times[0]) / direct)
    low, middle, high = statistics.quantiles(ratios)
    print(f"The server has {middle:.0%} of generate's speed (quartiles {low:.0%}, {high:.0%})")


def restart(folder: str) -> None:
    prompt = random.Random(0).choices(range(100, 4000), k=LONG_PROMPT)
    body = {"prompt": prompt, "max_tokens": 16, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    first = None
    with tempfile.TemporaryDirectory() as cache:
        for case in ("no files", "files in the page cache", "files on the disk only"):
            files = list(Path(cache).glob("prompts/*"))
            for file in files if "only" in case else ():
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with serving(folder, "--prompt-cache", cache) as (http, _):
                start = time.perf_counter()
                with http.stream("POST", COMPLETE, json=body) as response:
                    chunks = [(time.perf_counter() - start, each) for each in events(response)]
            text = "".join(choice["text"] for _, each in chunks for choice in each["choices"])
            seconds, usage = chunks[0][0], chunks[-1][1]["usage"]
            first = first or (seconds, text)
            print(
                f"{case}: {seconds:.2f} s, {first[0] / seconds:.0f} times sooner, "
                f"{usage['prompt_tokens_details']['cached_tokens']} tokens cached, "
                f"{sum(file.stat().st_size for file in files) / 1e6:.0f} MB, "
                f"{'the same' if text == first[1] else 'ANOTHER'} text"
            )


class Soak:
    """Each kind of request is a method, which gives a key and an answer. One key has one answer."""

    KINDS = (
        *("chat", "chat_stream", "responses", "responses_stream", "messages", "messages_stream"),
        *("sampled", "long_prompt", "schema", "tool", "echo", "tokenize", "count_tokens"),
        *("embeddings", "rerank", "leave", "malformed", "status"),
    )

    def __init__(self, http: httpx.Client, model: str, index: int, number: int) -> None:
        self._http, self._index, self._random = http, index, random.Random(number)
        self._text = question(index)
        self._greedy = {"model": model, "temperature": 0}
        self._messages = [{"role": "user", "content": self._text}]
        self._chat = self._greedy | {"messages": self._messages, "max_tokens": NEW_TOKENS}
        self._response = self._greedy | {"input": self._text, "max_output_tokens": NEW_TOKENS}

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        return self._http.post(route, json=body).raise_for_status().json()

    def _stream(self, route: str, body: dict[str, Any]) -> list[Any]:
        with self._http.stream("POST", route, json=body | {"stream": True}) as response:
            return list(events(response))

    def chat(self) -> tuple[str, Any]:
        return "text", self._post(CHAT, self._chat)["choices"][0]["message"]["content"]

    def chat_stream(self) -> tuple[str, Any]:
        deltas = [each["choices"][0]["delta"] for each in self._stream(CHAT, self._chat)]
        return "text", "".join(each.get("content") or "" for each in deltas)

    def responses(self) -> tuple[str, Any]:
        output = self._post("/v1/responses", self._response)["output"]
        return "text", "".join(part["text"] for item in output for part in item["content"])

    def responses_stream(self) -> tuple[str, Any]:
        found = self._stream("/v1/responses", self._response)
        return "text", "".join(e["delta"] for e in found if e["type"].endswith("output_text.delta"))

    def messages(self) -> tuple[str, Any]:
        return "text", "".join(b["text"] for b in self._post("/v1/messages", self._chat)["content"])

    def messages_stream(self) -> tuple[str, Any]:
        found = self._stream("/v1/messages", self._chat)
        return "text", "".join(each.get("delta", {}).get("text", "") for each in found)

    def sampled(self) -> tuple[str, Any]:
        body = self._chat | {"temperature": 0.8, "top_k": 40, "seed": self._index}
        return "sampled", self._post(CHAT, body)["choices"]

    def long_prompt(self) -> tuple[str, Any]:
        prefix = f"Rule {self._index % 4}: be brief. " * 40
        body = self._greedy | {"prompt": prefix + self._text, "max_tokens": NEW_TOKENS}
        return "long", self._post(COMPLETE, body)["choices"]

    def schema(self) -> tuple[str, Any]:
        format = {"type": "json_schema", "json_schema": {"schema": {"enum": [self._index % 4]}}}
        return "schema", self._post(CHAT, self._chat | {"response_format": format})["choices"]

    def tool(self) -> tuple[str, Any]:
        tools = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"}
        message = self._post(CHAT, self._chat | tools | {"max_tokens": 24})["choices"][0]["message"]
        return "tool", [call["function"] for call in message.get("tool_calls") or ()]

    def echo(self) -> tuple[str, Any]:
        body = self._greedy | {"prompt": self._text, "max_tokens": 1, "echo": True, "logprobs": 1}
        return "echo", self._post(COMPLETE, body)["choices"]

    def tokenize(self) -> tuple[str, Any]:
        return "ids", self._post("/tokenize", {"model": self._chat["model"], "content": self._text})

    def count_tokens(self) -> tuple[str, Any]:
        body = {"model": self._chat["model"], "messages": self._messages}
        return "count", self._post("/v1/messages/count_tokens", body)

    def embeddings(self) -> tuple[str, Any]:
        return "vectors", self._post("/v1/embeddings", {"input": [self._text, "A number."]})["data"]

    def rerank(self) -> tuple[str, Any]:
        body = {"query": self._text, "documents": ["Seven is prime.", "Cats sleep."]}
        return "ranks", self._post("/v1/rerank", body)["results"]

    def leave(self) -> tuple[str, Any]:
        with self._http.stream("POST", CHAT, json=self._chat | {"stream": True}) as response:
            return "ok", response.raise_for_status().status_code

    def malformed(self) -> tuple[str, Any]:
        route, body = self._random.choice(ROUTES), self._random.choice(MALFORMED)
        return "refused", self._http.post(route, content=body).is_client_error or None

    def status(self) -> tuple[str, Any]:
        route = self._random.choice(["/health", "/metrics", "/v1/models"])
        return "ok", self._http.get(route).raise_for_status().status_code


def question(index: int) -> str:
    return "Be brief. " * (index % 7) + f"Tell me about the number {index}."


def texts_alone(folders: dict[str, str]) -> dict[tuple[str, str, int], Any]:
    import lowbit_llm

    known = {}
    for name, folder in folders.items():
        model = lowbit_llm.AutoModelForCausalLM.load_low_bit(folder)
        tokenizer = lowbit_llm.AutoTokenizer.from_pretrained(folder)
        chats = [[{"role": "user", "content": question(index)}] for index in range(PROMPTS)]
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "progress": False}
        replies = lowbit_llm.generate_many(model, tokenizer, chats, max_streams=1, **options)
        known |= {("text", name, index): reply.text for index, reply in enumerate(replies)}
    return known


def soak(first: str, second: str, *others: str) -> None:
    """One model gets most requests for a while, and then the other."""
    known, lock, names = texts_alone({"a": first, "b": second}), threading.Lock(), "ab"

    def one(number: int) -> str:
        if number % 250 == 0:
            print(f"request {number}: {server.memory_info().rss / 1e6:.0f} MB", flush=True)
        choice = random.Random(number)
        model, index = (
            names[(number // 250 + (choice.random() < 0.1)) % 2],
            choice.randrange(PROMPTS),
        )
        kind = choice.choice(Soak.KINDS)
        try:
            key, answer = getattr(Soak(http, model, index, number), kind)()
        except httpx.HTTPStatusError as error:
            return f"{kind} STATUS {error.response.status_code}"
        with lock:
            is_right = (
                answer is not None and known.setdefault((key, model, index), answer) == answer
            )
        return f"{kind} {'right' if is_right else 'WRONG'}"

    with (
        tempfile.TemporaryDirectory() as cache,
        serving(f"a={first}", f"b={second}", *others, "--prompt-cache", cache) as (http, server),
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        print(dict(sorted(Counter(pool.map(one, range(REQUESTS))).items())))
        print(f"at the end: {server.memory_info().rss / 1e6:.0f} MB")
        print(*re.findall(r"^lowbit_\w+_total.*", http.get("/metrics").text, re.M), sep="\n")


if __name__ == "__main__":
    {"speed": speed, "restart": restart, "soak": soak}[sys.argv[1]](*sys.argv[2:])
