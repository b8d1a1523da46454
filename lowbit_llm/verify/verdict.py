"""The result of `verify`, as text, a page, and JSON."""

import base64
import dataclasses
import html
import io
import json
import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .results import Check, Cost, Estimate, Parting

Table = list[list[str]]


def _aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return "\n".join(f"  {row}" for row in rows)


def _html_table(table: Table) -> str:
    cell = '<td style="text-align:left;padding:2px 10px">{}</td>'
    rows = ("".join(cell.format(html.escape(text)) for text in row) for row in table)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def can_plot() -> bool:
    return find_spec("matplotlib") is not None


def _plot(costs: list[Cost]) -> str:
    """An <img> of KL against size, and of each layer's error."""
    if not can_plot():
        return "<p>Plots need matplotlib: <code>pip install matplotlib</code></p>"
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    by_size, by_layer = figure.subplots(1, 2)
    for cost in costs:
        by_size.errorbar(cost.nbytes / 1e6, cost.kl.value, cost.kl.error, fmt="o", label=cost.name)
        by_layer.plot([100 * error for error in cost.layer_errors.values()], marker=".")
    by_size.set(xlabel="size (MB)", ylabel="KL to the original", yscale="log")
    by_size.legend()
    by_layer.set(xlabel="layer (the last is the output head)", ylabel="own error (% of output)")
    by_layer.set_ylim(bottom=0)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    description = "KL against size, and the error of each layer"
    return f'<img alt="{description}" style="max-width:100%" src="{source}">'


@dataclass(repr=False)
class Verdict:
    """Print it, show it in a notebook, or read its fields."""

    model: str
    checks: list[Check] = field(default_factory=list)
    parting: Parting | None = None
    costs: list[Cost] = field(default_factory=list)
    original_perplexity: Estimate | None = None
    original_nbytes: int | None = None
    tokens: int = 0  # that the costs were measured on

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def _cost_table(self) -> Table:
        assert self.original_perplexity is not None and self.original_nbytes is not None

        def shown(figure: Estimate, style: str) -> str:
            return f"{figure.value:{style}} ± {figure.error:{style}}"

        original = shown(self.original_perplexity, ".2f")
        return [
            [
                "Weights",
                "MB",
                "KL",
                "KL 99%",
                "Same top token",
                "Perplexity",
                "Prefill/s",
                "Decode/s",
            ],
            ["original", f"{self.original_nbytes / 1e6:,.1f}", "", "", "", original, "", ""],
            *(
                [
                    cost.name,
                    f"{cost.nbytes / 1e6:,.1f}",
                    shown(cost.kl, ".4f"),
                    f"{cost.kl_99th_percentile:.3f}",
                    shown(cost.top1_agreement, ".1%"),
                    shown(cost.perplexity, ".2f"),
                    f"{cost.prefill_tokens_per_second:.0f}",
                    f"{cost.decode_tokens_per_second:.1f}",
                ]
                for cost in self.costs
            ),
        ]

    def _sections(self) -> list[tuple[str, Table]]:
        sections: list[tuple[str, Table]] = []
        if self.checks:
            rows = [["pass" if c.passed else "FAIL", c.name, c.detail] for c in self.checks]
            sections.append(
                (f"Is the implementation right? {'Yes' if self.passed else 'NO'}", rows)
            )
        if parting := self.parting:
            tie = "a near tie" if parting.near_tie else "not a near tie"
            pairs = zip(parting.ours, parting.reference, strict=True)
            rows = [[f"{token!r} {logit:.2f}" for token, logit in pair] for pair in pairs]
            title = f"The greedy texts part at position {parting.position}: {tie}"
            sections.append((title, [["Ours", "Reference"], *rows]))
        if not self.costs:
            return [
                *sections,
                ("What rounding cost was not measured: name the original model.", []),
            ]
        title = f"What did rounding cost? On {self.tokens} tokens, ± one standard error"
        errors = self.costs[0].layer_errors
        worst = sorted(errors, key=errors.__getitem__, reverse=True)[:5]
        rows = [[name, f"{errors[name]:.1%} of its output"] for name in worst]
        return [
            *sections,
            (title, self._cost_table()),
            (f"The largest errors in {self.costs[0].name}", rows),
        ]

    def __repr__(self) -> str:
        sections = (f"{title}\n{_aligned(table)}".rstrip() for title, table in self._sections())
        return "\n\n".join([self.model, *sections])

    def _repr_html_(self) -> str:
        parts = [f"<h3>{html.escape(self.model)}</h3>"]
        parts += [f"<h4>{html.escape(title)}</h4>{_html_table(t)}" for title, t in self._sections()]
        return "\n".join([*parts, _plot(self.costs) if self.costs else ""])

    def save_html(self, path: str | os.PathLike[str]) -> None:
        head = '<!doctype html><meta charset="utf-8"><title>lowbit-llm verify</title>'
        page = f'{head}<body style="font-family:sans-serif">{self._repr_html_()}</body>\n'
        Path(path).write_text(page, encoding="utf-8")

    def save_json(self, path: str | os.PathLike[str]) -> None:
        """A figure that is not finite becomes null."""
        record: Any = json.dumps({"passed": self.passed, **dataclasses.asdict(self)})
        record = json.loads(record, parse_constant=lambda _: None)
        Path(path).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
