"""Shows a reply in Jupyter as it grows."""

import html
import sys
import time
from collections.abc import Callable
from typing import Any

from ..replies.token_stream import PrefillProgress
from .history import Message

_SECONDS_BETWEEN_UPDATES = 0.1
# An update renders the whole reply, so a long one waits this many times as long as that took.
_PAUSE_PER_RENDERING = 20


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def render(markdown: str) -> str:
    """HTML in which the model's own HTML is text. Images are off, since they load by themselves."""
    from markdown_it import MarkdownIt

    return str(MarkdownIt("js-default").disable("image").render(markdown))


def conversation_as_html(messages: list[Message]) -> str:
    """Only replies are Markdown."""

    def row(message: Message) -> str:
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = " ".join(part.get("text", "[image]") for part in content)
        if message["role"] == "assistant":
            calls = (each.get("function", each) for each in message.get("tool_calls") or ())
            shown = render(content) + "".join(f"<pre>{html.escape(str(c))}</pre>" for c in calls)
        else:
            shown = f'<p style="white-space:pre-wrap">{html.escape(content)}</p>'
        return f"<dt><b>{html.escape(message['role'])}</b></dt><dd>{shown}</dd>"

    return f"<dl>{''.join(map(row, messages))}</dl>" if messages else "<em>An empty chat</em>"


class ShownText(str):
    """A reply that is on the page already, so the cell that asked does not print it again."""

    def __init__(self, text: str) -> None:
        self._shell = sys.modules["IPython"].get_ipython()
        self._cell = self._shell.execution_count

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    @property
    def _ipython_display_(self) -> Callable[[], None] | None:
        """A function takes the place of IPython's own output. `display(reply)` still shows it."""
        # A kernel's hook has a message while it formats a result. It never sets `is_active`.
        is_cells_result = getattr(self._shell.displayhook, "msg", None) is not None
        is_shown = is_cells_result and self._shell.execution_count == self._cell
        return (lambda: None) if is_shown else None


class Stopped(KeyboardInterrupt):
    """The stop button. It ends the cell as usual, without a page of traceback."""

    def _render_traceback_(self) -> list[str]:
        return ["Stopped. The chat can go on."]


class NotebookView:
    def __init__(self) -> None:
        from IPython.display import display

        self._handle: Any = display({"text/plain": ""}, raw=True, display_id=True)
        self._next_update = 0.0

    def _show(self, markup: str, text: str) -> None:
        self._handle.update({"text/html": markup, "text/plain": text}, raw=True)

    def show_progress(self, progress: PrefillProgress) -> None:
        if progress.is_long:
            self._show(
                f'<progress value="{progress.fraction}"></progress> {progress}', str(progress)
            )

    def show_reply(self, text: str) -> None:
        if (start := time.monotonic()) >= self._next_update:
            self._show(render(text), text)
            pause = (time.monotonic() - start) * _PAUSE_PER_RENDERING
            self._next_update = start + max(pause, _SECONDS_BETWEEN_UPDATES)

    def finish(self, text: str, footer: str) -> None:
        self._show(f"{render(text)}<small><em>{html.escape(footer)}</em></small>", text)
