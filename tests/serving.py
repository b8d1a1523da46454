"""A server on a thread of this process, and a model that writes what a test tells it to."""

import socket
import threading
from contextlib import contextmanager

import httpx
import torch
from tiny import byte_tokenizer

from lowbit_llm.batching.job import Job
from lowbit_llm.cli.serve import listen
from lowbit_llm.serve import connections
from lowbit_llm.serve.app import Settings, create_app

# Like Qwen's: JSON in tags, a switch for reasoning, and one system message at most.
AGENT_TEMPLATE = (
    "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('Late.') }}{% endif %}"
    "<s>{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@contextmanager
def serving(model, drain_seconds=600, tokenizer=None, **settings):
    defaults = vars(Settings("tiny", None, 4, 4, 10**6, None, None, 48))
    app = create_app(model, tokenizer or byte_tokenizer(), Settings(**defaults | settings))
    server = connections.Server(app, drain_seconds, app.state.hosts.stop)
    with listen("127.0.0.1", 0) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        with httpx.Client(base_url=address, timeout=60) as http:
            assert http.get("/health").status_code == 200
            try:
                yield http, server
            finally:
                server.should_exit = True
                thread.join(60)
    assert not thread.is_alive()


class Script:
    """Each reply favours the next of `replies`, or else "OK". `prompts` are those that it saw."""

    def __init__(self, monkeypatch):
        self.replies, self.prompts = [], []
        tokenizer, unwritten, real = byte_tokenizer(), {}, Job.choose

        def choose(job, logits):
            if job not in unwritten:
                self.prompts.append(tokenizer.decode(job.tokens))
                reply = self.replies.pop(0) if self.replies else "OK"
                unwritten[job] = iter(tokenizer.encode(reply))
            logits = torch.zeros_like(logits)
            logits[0, next(unwritten[job], tokenizer.eos_token_id)] = 50
            return real(job, logits)

        monkeypatch.setattr(Job, "choose", choose)
