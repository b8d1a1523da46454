"""Shows a reply in a terminal as it grows: Markdown rendered, reasoning dimmed."""

from collections.abc import Iterator
from contextlib import contextmanager

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment

from .conversation import Show
from .terminal import printable

# A model's HTML is text, which rich would drop.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])


class _Blocks:
    """Some Markdown. With `tail`, only as much of its end as the screen can redraw."""

    def __init__(self, text: str, is_reasoning: bool, tail: bool = False) -> None:
        self._text, self._style, self._tail = text, "dim" if is_reasoning else "none", tail

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        markdown = Markdown("", "ansi_dark", style=self._style, hyperlinks=False)
        markdown.parsed = _PARSER.parse(self._text)
        for token in (child for each in markdown.parsed for child in each.children or ()):
            token.type = "hardbreak" if token.type == "softbreak" else token.type
        lines = console.render_lines(markdown, options.update(height=None), pad=False)
        while lines and not "".join(each.text for each in lines[0]).strip():
            del lines[0]
        for line in lines[2 - console.height :] if self._tail else lines:
            # An entity such as &#13; becomes a control character only here.
            yield from (Segment(printable(each.text), each.style) for each in line)
            yield Segment.line()


class _GrowingReply:
    """Blocks that are complete are printed for good. Only the last is drawn again and again."""

    def __init__(self, console: Console) -> None:
        self._text, self._is_reasoning = "", False
        self._live = Live(console=console, transient=True, get_renderable=self._last_block)

    def _last_block(self) -> _Blocks:
        return _Blocks(self._text, self._is_reasoning, tail=True)

    def _print(self, end: int) -> None:
        done, self._text = self._text[:end], self._text[end:]
        if done.strip():
            self._live.console.print(_Blocks(done, self._is_reasoning), "")

    def add(self, piece: str, is_reasoning: bool) -> None:
        if not piece:
            return
        if is_reasoning != self._is_reasoning:
            self._print(len(self._text))
        self._text, self._is_reasoning = self._text + printable(piece), is_reasoning
        self._live.start(refresh=True)  # only now, since a long prompt shows its progress first
        if "\n" in piece:
            # An unfinished line may still turn out to go on with the block before it.
            whole = self._text[: self._text.rindex("\n") + 1]
            starts = [each.map[0] for each in _PARSER.parse(whole) if each.map and not each.level]
            self._print(sum(len(line) + 1 for line in whole.split("\n")[: max(starts, default=0)]))

    def finish(self) -> None:
        self._print(len(self._text))
        self._live.stop()


@contextmanager
def rendered_reply() -> Iterator[Show]:
    reply = _GrowingReply(Console())
    try:
        yield reply.add
    finally:
        reply.finish()
