"""The time of one kind of step over its floor, for each workload and optimizer."""

from __future__ import annotations

import math
import sys
from xml.etree.ElementTree import Element

from .svg import (
    BAR_HEIGHT,
    FAINT_INK,
    GRID,
    INK,
    MARGIN,
    PLOT_TOP,
    Report,
    Result,
    add,
    blank_chart,
    colour_of,
)

PLOT_LEFT, PLOT_RIGHT, BAR_PITCH, GROUP_GAP = 130, 670, 16, 16


def draw_step(report: Report, step: str, gradients: str, without: list[str]) -> Element:
    results = [
        result
        for result in report["results"]
        if (result["step"], result["gradients"], result["status"]) == (step, gradients, "ok")
        and result.get("groups", "one") == "one"
        and result["optimizer"] not in without
    ]
    if not results:
        sys.exit(f"the report has no {step} times with {gradients} gradients")

    workloads = list(dict.fromkeys(result["workload"] for result in results))
    bottom = PLOT_TOP + len(results) * BAR_PITCH + len(workloads) * GROUP_GAP
    name = step.replace("adamw", "AdamW").replace("lamb", "LAMB")
    title = f"Time of one {name} step over its memory floor (shorter is faster)"
    svg = blank_chart(title, report, bottom + 52)
    draw_legend(svg, results)

    longest = max(1.0, *(result["ratio"] for result in results))
    scale = (PLOT_RIGHT - PLOT_LEFT) / longest
    draw_axis(svg, longest, scale, bottom)
    y = PLOT_TOP + GROUP_GAP // 2
    for workload in workloads:
        group = [result for result in results if result["workload"] == workload]
        draw_group(svg, group, report["workloads"][workload], scale, y)
        y += len(group) * BAR_PITCH + GROUP_GAP
    floor = PLOT_LEFT + scale
    add(svg, "line", x1=floor, x2=floor, y1=PLOT_TOP, y2=bottom, stroke=INK, stroke_dasharray=3)
    return svg


def draw_legend(svg: Element, results: list[Result]) -> None:
    x = MARGIN
    for name in dict.fromkeys(result["optimizer"] for result in results):
        add(svg, "rect", x=x, y=72, width=12, height=12, rx=2, fill=colour_of(name))
        add(svg, "text", name, x=x + 18, y=82)
        x += 40 + 7 * len(name)


def draw_axis(svg: Element, longest: float, scale: float, bottom: int) -> None:
    for tick in range(1, int(longest) + 1, math.ceil(longest / 10)):
        x = PLOT_LEFT + tick * scale
        add(svg, "line", x1=x, x2=x, y1=PLOT_TOP, y2=bottom, stroke=GRID)
        add(svg, "text", f"{tick}x", x=x, y=bottom + 16, text_anchor="middle", fill=FAINT_INK)
    note = "The floor, 1x, is the time that a plain copy takes to move the same bytes."
    add(svg, "text", note, x=PLOT_LEFT, y=bottom + 38, fill=FAINT_INK)


def draw_group(
    svg: Element, group: list[Result], workload: dict[str, int], scale: float, top: int
) -> None:
    middle = top + len(group) * BAR_PITCH // 2
    size = f"{workload['parameters'] / 1e6:,.0f}M in {workload['tensors']}"
    size += " tensor" if workload["tensors"] == 1 else " tensors"
    add(svg, "text", group[0]["workload"], x=MARGIN, y=middle - 3, font_weight=600)
    add(svg, "text", size, x=MARGIN, y=middle + 10, font_size=9, fill=FAINT_INK)
    for row, result in enumerate(group):
        y, length = top + row * BAR_PITCH, result["ratio"] * scale
        colour = colour_of(result["optimizer"])
        add(svg, "rect", x=PLOT_LEFT, y=y, width=length, height=BAR_HEIGHT, rx=2, fill=colour)
        # Past the floor's line, even where the bar ends before it.
        x = PLOT_LEFT + max(length, scale) + 6
        digits = 2 if result["ms"] < 100 else 0
        add(svg, "text", f"{result['ms']:.{digits}f} ms", x=x, y=y + 11, font_size=11)
