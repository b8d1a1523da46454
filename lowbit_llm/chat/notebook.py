"""Shows a reply in Jupyter as it grows."""

import html
import sys
import time
from typing import Any

from .token_stream import PrefillProgress

_SECONDS_BETWEEN_UPDATES = 0.1


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def render(markdown: str) -> str:
    """HTML in which the model's own HTML is text. Images are off, since they load by themselves."""
    from markdown_it import MarkdownIt

    return str(MarkdownIt("js-default").disable("image").render(markdown))


class ShownText(str):
    """A reply that is on the page already, so the cell does not print it again."""

    def _ipython_display_(self) -> None:
        """Defining this takes the place of IPython's own output."""


class Stopped(KeyboardInterrupt):
    """The stop button. It ends the cell as usual, without a page of traceback."""

    def _render_traceback_(self) -> list[str]:
        return ["Stopped. The chat can go on."]


class NotebookView:
    def __init__(self) -> None:
        from IPython.display import display

        self._handle: Any = display({"text/plain": ""}, raw=True, display_id=True)
        self._updated = 0.0

    def _show(self, markup: str, text: str) -> None:
        self._handle.update({"text/html": markup, "text/plain": text}, raw=True)
        self._updated = time.monotonic()

    def show_progress(self, progress: PrefillProgress) -> None:
        if progress.is_long:
            self._show(
                f'<progress value="{progress.fraction}"></progress> {progress}', str(progress)
            )

    def show_reply(self, text: str) -> None:
        if time.monotonic() - self._updated > _SECONDS_BETWEEN_UPDATES:
            self._show(render(text), text)

    def finish(self, text: str, footer: str) -> None:
        self._show(f"{render(text)}<small><em>{html.escape(footer)}</em></small>", text)
