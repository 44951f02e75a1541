"""How a result looks in a notebook."""

import html
from collections.abc import Iterable


def html_table(title: str, lines: Iterable[tuple[str, object]]) -> str:
    """Names and values as a notebook shows them. All of it stays text, and a long value is cut."""
    style = "text-align: left; white-space: pre-wrap; vertical-align: top"
    cells = ((html.escape(name), html.escape(str(value)[:2000])) for name, value in lines if value not in (None, ""))
    body = "".join(f'<tr><th style="{style}">{name}</th><td style="{style}">{value}</td></tr>' for name, value in cells)
    # Without these classes, a notebook reads the text between two dollar signs as mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{html.escape(title)}</caption>{body}</table>'
