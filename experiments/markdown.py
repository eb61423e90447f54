"""The Markdown tables that the studies print."""

import re


def escape(text: object) -> str:
    """A user's text, as Markdown that shows it unchanged."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(str(text).split()))


def table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
