"""Plain-text layout for the commands."""

from collections.abc import Container, Sequence


def format_table(rows: Sequence[Sequence[str]], right_aligned: Container[int] = ()) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = (
        "  ".join(
            cell.rjust(width) if column in right_aligned else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths))
        )
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)
