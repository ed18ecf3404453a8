"""The frame, sizes and colours that the charts share."""

from __future__ import annotations

from typing import Any
from xml.etree.ElementTree import Element, SubElement

Report = dict[str, Any]
Result = dict[str, Any]

WIDTH, MARGIN, PLOT_TOP, BAR_HEIGHT = 760, 20, 104, 13
INK, FAINT_INK, GRID = "#1f2328", "#59636e", "#e4e7eb"
_COLOURS = {
    "fusedopt": "#0b6bcb",
    "torch": "#c4cad1",
    "torch-fused": "#7d8792",
    "deepspeed": "#e0a458",
    "apex": "#7fb77e",
    "bitsandbytes": "#d98880",
    "flashoptim": "#6fb7b7",
}


def colour_of(package: str) -> str:
    return _COLOURS.get(package, "#b596c9")


def add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> None:
    values = {
        name.replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
        for name, value in attributes.items()
    }
    SubElement(parent, tag, values).text = text


def blank_chart(title: str, report: Report, height: int) -> Element:
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img", fill=INK)
    svg.attrib |= {"viewBox": f"0 0 {WIDTH} {height}", "width": str(WIDTH)}
    svg.attrib |= {"font-family": "system-ui, sans-serif", "font-size": "12"}
    subtitle = f"{report['hardware']['name']}, torch {report['versions']['torch']}"
    add(svg, "title", title)
    # An opaque ground keeps the chart legible on dark pages.
    add(svg, "rect", width=WIDTH, height=height, rx=8, fill="white")
    add(svg, "text", title, x=MARGIN, y=32, font_size=16, font_weight=600)
    add(svg, "text", subtitle, x=MARGIN, y=52, fill=FAINT_INK)
    return svg
