"""Fill the tables in results.md from the studies' reports: `python -m docs.excerpts`.

Above each table stands a comment such as `<!-- cars | Model | Minus cls -->`. It names a study, and
then columns of one table in its report.
"""

import re
from pathlib import Path

from support.tables import table

PAGE = Path(__file__).with_name("results.md")


def refreshed(page: str) -> str:
    return re.sub(r"<!-- (.*) -->\n(?:\|.*\n)*", excerpt, page)


def excerpt(comment: re.Match[str]) -> str:
    study, *columns = comment[1].split(" | ")
    report = (PAGE.parent / "results" / f"{study}.md").read_text("utf-8")
    for block in re.findall(r"(?:^\|.*\n)+", report, re.MULTILINE):
        header, _, *rows = (line[2:-2].split(" | ") for line in block.splitlines())
        if set(columns) <= set(header):
            cells = [[row[header.index(column)] for column in columns] for row in rows]
            return f"<!-- {comment[1]} -->\n{table(columns, cells)}"
    raise ValueError(f"no table of {study} has the columns {columns}")


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text("utf-8")), "utf-8")
