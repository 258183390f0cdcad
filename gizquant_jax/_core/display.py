"""Sizes, names and tables for people to read."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

_WIDEST_COLUMN = 100


class TensorRecord(TypedDict):
    """What `summary` and `inspect` say of a tensor."""

    name: str
    format: str
    packed: bool
    shape: list[int]
    weights: int
    bits: float
    bytes: int


def printable(text: str, keep: str = "") -> str:
    """The text with control characters escaped, so that a name cannot steer a terminal."""
    return "".join(
        char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text
    )


def size(count: float) -> str:
    """Bytes in decimal units."""
    for power, unit in ((9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count:.0f} B"


def table(rows: Sequence[Sequence[str]], left_aligned: int = 1) -> str:
    """Aligned columns. All but the first `left_aligned` are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]

    def aligned(column: int, cell: str) -> str:
        return cell.ljust(widths[column]) if column < left_aligned else cell.rjust(widths[column])

    lines = ("  ".join(aligned(column, cell) for column, cell in enumerate(row)) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def bits_per_weight(nbytes: int, weights: int) -> float:
    return 8 * nbytes / max(weights, 1)


def totals(records: Sequence[TensorRecord]) -> tuple[int, int]:
    """The weights and the bytes of some tensors."""
    return sum(record["weights"] for record in records), sum(record["bytes"] for record in records)


def by_reason(
    records: Sequence[TensorRecord], reasons: Mapping[str, str]
) -> dict[str, list[TensorRecord]]:
    """The tensors that have a reason to be dense, grouped by it, with the most bytes first."""
    groups: dict[str, list[TensorRecord]] = {}
    for record in records:
        if record["name"] in reasons:
            groups.setdefault(reasons[record["name"]], []).append(record)
    return dict(sorted(groups.items(), key=lambda item: -totals(item[1])[1]))


def _total_row(label: str, records: Sequence[TensorRecord]) -> tuple[str, ...]:
    weights, nbytes = totals(records)
    return label, "", f"{weights:,}", f"{bits_per_weight(nbytes, weights):.3f}", size(nbytes)


def tensor_table(
    records: Sequence[TensorRecord], dense_reasons: Mapping[str, str] | None = None
) -> str:
    """A row for each tensor, a subtotal for each reason to be dense, and the total."""
    rows: list[tuple[str, ...]] = [("name", "format", "shape", "bits", "size")]
    for record in records:
        shape, bits = str(record["shape"]), f"{record['bits']:.3f}"
        rows.append((record["name"], record["format"], shape, bits, size(record["bytes"])))
    for reason, group in by_reason(records, dense_reasons or {}).items():
        rows.append(_total_row(f"{len(group)} dense: {reason}", group))
    rows.append(_total_row(f"{len(records)} tensors", records))
    return table(rows, left_aligned=3)
