"""Draw the speeds in a benchmark's JSON as an SVG bar chart, each row to its own scale."""

import json
import sys
from html import escape
from pathlib import Path

from benchmarks.report import number

COLOURS = {
    "Causeway": "#0b7285",
    "llama.cpp": "#e8890c",
    "ik_llama.cpp": "#c2255c",
    "OpenVINO": "#9775fa",
    "transformers": "#adb5bd",
}
LEFT = 430
BAR = 15
WIDTH = 440


def draw(report: dict) -> str:
    figures = [f for f in report["figures"] if f["unit"] == "tokens/s" and f["engine"] in COLOURS]
    title = f"{report['model']}, {report['threads']} threads, in tokens a second"
    marks = [f'<text x="12" y="24" font-weight="bold">{escape(title)}</text>']
    y = 44
    for work in dict.fromkeys(figure["work"] for figure in figures):
        row = [figure for figure in figures if figure["work"] == work]
        marks.append(f'<text x="12" y="{y + 12}">{escape(work)}</text>')
        for figure in row:
            width = WIDTH * figure["value"] / max(f["value"] for f in row)
            colour = COLOURS[figure["engine"]]
            label = f"{figure['engine']} {number(figure['value'])}"
            marks.append(
                f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'
            )
            marks.append(
                f'<text x="{LEFT + width + 6:.0f}" y="{y + 11}" font-size="11">{label}</text>'
            )
            y += BAR
        y += 12
    size = f'width="{LEFT + WIDTH + 120}" height="{y}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *marks, "</svg>"])


if __name__ == "__main__":
    print(draw(json.loads(Path(sys.argv[1]).read_text())))
