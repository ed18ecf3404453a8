"""The GPU memory and the time of whole training steps, for each recipe."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from .svg import (
    BAR_HEIGHT,
    FAINT_INK,
    GRID,
    MARGIN,
    PLOT_TOP,
    WIDTH,
    Report,
    Result,
    add,
    blank_chart,
    colour_of,
)

MEMORY_LEFT, MEMORY_WIDTH, TIME_LEFT, TIME_WIDTH, ROW_PITCH = 220, 220, 500, 120, 18
CARD_GB = (8, 16, 24, 48, 80)  # Marked on the axis of memory.


def draw_training(reports: list[Report], batch: str | None, without: list[str]) -> Element:
    batch = batch or reports[0]["results"][0]["batch"]
    groups = [group for report in reports for group in training_groups(report, batch, without)]
    if not groups:
        sys.exit(f"there are no whole steps on a GPU with batches of {batch}")
    rows = [row for _, group in groups for row in group]
    bottom = PLOT_TOP + (len(rows) + 2 * len(groups)) * ROW_PITCH - ROW_PITCH // 2
    title = f"GPU memory and time of a training step on {batch} tokens"
    svg = blank_chart(title, reports[0], bottom + 52)
    note = "bare has no optimizer. +host keeps the state on the host, and +grads the gradients."
    add(svg, "text", note, x=MARGIN, y=bottom + 38, fill=FAINT_INK)
    for label, x in [("GPU memory", MEMORY_LEFT), ("Time over bare", TIME_LEFT)]:
        add(svg, "text", label, x=x, y=PLOT_TOP - 14, font_weight=600)
    host_column = {"x": WIDTH - MARGIN, "text_anchor": "end"}
    add(svg, "text", "Host", y=PLOT_TOP - 14, font_weight=600, **host_column)

    most_gb = max(row["gpu_bytes"] for row in rows) / 1e9
    memory_scale, time_scale = MEMORY_WIDTH / most_gb, TIME_WIDTH / max(r["ratio"] for r in rows)
    for card in (card for card in CARD_GB if card * memory_scale < MEMORY_WIDTH + 40):
        x = MEMORY_LEFT + card * memory_scale
        add(svg, "line", x1=x, x2=x, y1=PLOT_TOP, y2=bottom, stroke=GRID)
        add(svg, "text", str(card), x=x, y=bottom + 16, text_anchor="middle", fill=FAINT_INK)

    y = PLOT_TOP
    for heading, group in groups:
        add(svg, "text", heading, x=MARGIN, y=y + 11, font_weight=600)
        for row in group:
            y += ROW_PITCH
            colour, gb = colour_of(row["package"]), row["gpu_bytes"] / 1e9
            add(svg, "text", row["recipe"], x=MARGIN, y=y + 11)
            draw_bar(svg, MEMORY_LEFT, y, gb * memory_scale, colour, f"{gb:.1f} GB")
            draw_bar(svg, TIME_LEFT, y, row["ratio"] * time_scale, colour, f"{row['ratio']:.2f}x")
            if row["host_bytes"]:
                host = f"{row['host_bytes'] / 1e9:.1f} GB"
                add(svg, "text", host, y=y + 11, font_size=11, **host_column)
        y += 2 * ROW_PITCH
    return svg


def training_groups(
    report: Report, batch: str, without: list[str]
) -> Iterator[tuple[str, list[Result]]]:
    """A heading and rows for each model, with times relative to the bare step of the same run."""
    cap = f", capped at {report['gpu_cap_bytes'] / 1e9:g} GB" if report["gpu_cap_bytes"] else ""
    results = [
        result
        for result in report["results"]
        if (result["batch"], result["status"]) == (batch, "ok") and result["gpu_bytes"]
    ]
    for bare in (result for result in results if result["recipe"] == "bare"):
        rows = [
            {**result, "ratio": result["ms"] / bare["ms"]}
            for result in results
            if result["model"] == bare["model"]
            and not {result["recipe"], result["package"]} & set(without)
        ]
        if rows:
            yield bare["model"] + cap, rows


def draw_bar(svg: Element, x: int, y: int, length: float, colour: str, label: str) -> None:
    add(svg, "rect", x=x, y=y, width=length, height=BAR_HEIGHT, rx=2, fill=colour)
    add(svg, "text", label, x=x + length + 6, y=y + 11, font_size=11)
