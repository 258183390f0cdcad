"""Sizes, names and tables for people to read."""

from collections.abc import Mapping, Sequence
from typing import Any


def printable(text: str, keep: str = "") -> str:
    """The text with control characters escaped, so that a name cannot steer a terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def size(count: float) -> str:
    """Bytes in decimal units."""
    for power, unit in ((9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count:.0f} B"


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Aligned columns, all but the first `left` of them to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 100) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(widths[at]) if at < left else cell.rjust(widths[at])
            for at, cell in enumerate(row)
        )
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)


def tensor_table(records: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        (
            record["name"],
            record["format"],
            str(record["shape"]),
            f"{record['bits']:.3f}",
            size(record["bytes"]),
        )
        for record in records
    ]
    weights, total = (sum(record[key] for record in records) for key in ("weights", "bytes"))
    last = (
        f"{len(records)} tensors",
        "",
        f"{weights:,}",
        f"{8 * total / max(weights, 1):.3f}",
        size(total),
    )
    return table([("name", "format", "shape", "bits", "size"), *rows, last], left=3)
