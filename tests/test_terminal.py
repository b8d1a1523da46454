"""The chat in a pseudo-terminal, as a client of a scripted server and with a model of its own."""

import io
import json
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from rich.console import Console
from tiny import low_bit_model

from lowbit_llm import Chat, cli
from lowbit_llm.cli.chat_settings import parse_setting
from lowbit_llm.cli.rendering import _GrowingReply

pexpect = pytest.importorskip("pexpect")

REPLY = (
    "Some **bold** text\x1b]0;title\x07 &#13;<div>\n\n```python\nx = 1\n\ny = 2\n```\n\nThe end."
)


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"key": self.headers["Authorization"]})
        self.send_response(200)
        self.end_headers()
        deltas = [{"reasoning_content": "Pondering"}, *({"content": each} for each in REPLY)]
        events = [{"choices": [{"delta": delta}]} for delta in deltas]
        events.append({"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 7}})
        for event in [*map(json.dumps, events), "[DONE]"]:
            self.wfile.write(f"data: {event}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.requests, server.url = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def terminal(tmp_path):
    started = []

    def start(*words):
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        environment["LOWBIT_CACHE"] = str(tmp_path)
        arguments = ["-m", "lowbit_llm", "chat", *map(str, words)]
        started.append(
            pexpect.spawn(sys.executable, arguments, 90, env=environment, encoding="utf-8")
        )
        return started[-1]

    yield start
    for child in started:
        child.close(force=True)


def typed(child, keys, until):
    """Returns what the terminal got in between."""
    child.expect_exact("\x1b[?2004h")  # the editor has begun to read
    child.send(keys)
    child.expect(until)
    return child.before


def test_a_session_and_the_one_after_it(server, terminal, tmp_path):
    child = terminal("--url", server.url)
    typed(child, "/system Be brief.\r", r"system message: Be brief")
    typed(child, "/set parameter temperature 0.5\r", r"\[set ")
    shown = typed(child, "one\x1b\rtwo\r", "7 new")
    assert "\x1b[1mbold" in shown and re.search(r"\x1b\[2m *Pondering", shown) and "<div>" in shown
    assert "\x1b]" not in shown and "\x07" not in shown and "**bold** text" not in shown
    typed(child, '"""three\rfour"""\r', "7 new")
    typed(child, "\x1b[200~five\rsix\x1b[201~\r", "7 new")
    typed(child, f"/save {tmp_path}/saved\r", "saved to")
    typed(child, "/load other\r", "goes on with other")
    typed(child, "last words\r", "7 new")
    typed(child, "\x04", pexpect.EOF)
    *_, last = server.requests
    asked = [each["content"] for each in last["messages"] if each["role"] != "assistant"]
    assert asked == ["Be brief.", "one\ntwo", "three\nfour", "five\nsix", "last words"]
    assert (last["temperature"], last["model"], last["messages"][2]["content"]) == (
        0.5,
        "other",
        REPLY,
    )

    child = terminal("--url", server.url, "--resume", tmp_path / "saved")
    child.expect(r">>> five\s+six.*The end")
    child.expect_exact("\x1b[?2004h")
    child.send("\x1b[A")
    child.expect_exact("last words")
    child.send("\r")
    child.expect("7 new")
    typed(child, "/bye\r", pexpect.EOF)
    assert len(server.requests[-1]["messages"]) == 8 and child.wait() == 0


@pytest.mark.slow(30)
def test_a_model_of_its_own(terminal, tmp_path, tokenizer):
    (model := low_bit_model()).save_low_bit(tmp_path / "model")
    child = terminal(tmp_path / "model")
    typed(child, "/set max_new_tokens 3\r", r"\[set ")
    typed(child, "Hello\nthere\r", "3 new")
    typed(child, "/load ./missing\r", "no such folder")
    typed(child, f"/load {tmp_path}/model\r", "goes on with")
    typed(child, f"/save {tmp_path}/chat\r", "saved to")
    typed(child, "/clear\r", "cleared")
    typed(child, f"/load {tmp_path}/chat\r", r">>> Hello\s+there")
    typed(child, "/bye\r", pexpect.EOF)
    chat = Chat.load(tmp_path / "chat", model, tokenizer)
    chat.send("More")
    assert chat.history[0]["content"] == "Hello\nthere" and chat.stats[-1].new_tokens == 3


def test_a_pipe_gets_plain_text(server, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("piped"))
    flags = "--url", server.url, "--api-key", "k", "--temperature", "0", "--max-new-tokens", "9"
    assert cli.main(["generate", *flags, "Why?"]) == 0
    said, (request,) = capsys.readouterr(), server.requests
    assert said.out == REPLY.replace("\x1b", "").replace("\x07", "") + "\n"
    assert request["messages"] == [{"role": "user", "content": "piped\n\nWhy?"}]
    assert [request[name] for name in ("key", "temperature", "max_tokens")] == ["Bearer k", 0, 9]


def test_a_reply_is_rendered_alike_however_it_is_cut():
    def rendered(pieces):
        console = Console(file=io.StringIO(), width=40)
        reply = _GrowingReply(console)
        for piece in pieces:
            reply.add(piece, False)
        reply.finish()
        return [line.rstrip() for line in console.file.getvalue().split("\n") if line.strip()]

    text = f"{REPLY}\n\n1. a\n\n2. b\n\n| c | d |\n|---|---|\n| e | f |\n\nline\nbreak &#x202e;"
    assert rendered(text) == rendered([text]) and rendered(text)[-2:] == ["line", "break"]


@pytest.mark.parametrize("text", ["", "heat 1", "top_p 2", "top_k 1.5", "temperature nan", "seed"])
def test_a_bad_setting(text):
    with pytest.raises(ValueError, match="must be|Type /set"):
        parse_setting(text)


def test_a_chat_shows_as_its_conversation_in_a_notebook(tokenizer):
    chat = Chat(low_bit_model(), tokenizer, history=[("<b>Hi</b>", "**Yes** <script>")])
    page = chat._repr_html_()
    assert "&lt;b&gt;Hi" in page and "<strong>Yes</strong> &lt;script&gt;" in page
