"""Draws docs/speed.svg from the table of every side in docs/benchmarks.md."""

from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
COLORS = {"mmedge --max-drop 1": "#2b7bba", "fastest peer": "#d9700a", "paper stack": "#888"}


def read_throughputs():
    """By case: mmedge, the fastest hand-built peer within 1 point, and the paper stack."""
    section = (DOCS / "benchmarks.md").read_text().split("### Every side")[1].split("\n- ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| ")]
    for case, mmedge_cell, _, *other_cells in list(
        zip(*(line.split("|")[2:-1] for line in lines), strict=True)
    ):
        peer_cells = [cell for cell in other_cells if ";" in cell]
        peers = [
            c for c in peer_cells if float(c.split(";")[1].replace("\N{MINUS SIGN}", "-")) <= 1
        ]
        yield (
            case.strip(),
            [
                parse_throughput(mmedge_cell),
                max(map(parse_throughput, peers)),
                parse_throughput(other_cells[len(peer_cells)]),
            ],
        )


def parse_throughput(cell):
    return float(cell.split()[0].replace(",", ""))


if __name__ == "__main__":
    elements = []
    for i, (name, color) in enumerate(COLORS.items()):
        elements.append(f'<rect x="{190 + 170 * i}" y="10" width="12" height="12" fill="{color}"/>')
        elements.append(f'<text x="{208 + 170 * i}" y="21">{name}</text>')
    for row, (case, throughputs) in enumerate(read_throughputs()):
        top = 40 + 56 * row
        elements.append(f'<text x="180" y="{top + 27}" text-anchor="end">{escape(case)}</text>')
        for i, (value, color) in enumerate(zip(throughputs, COLORS.values(), strict=True)):
            width, y = round(420 * value / throughputs[0], 1), top + 15 * i
            elements.append(f'<rect x="190" y="{y}" width="{width}" height="13" fill="{color}"/>')
            elements.append(f'<text x="{196 + width}" y="{y + 11}">{value:,g} rows/s</text>')
    attributes = f'width="710" height="{top + 56}" font-family="sans-serif" font-size="13"'
    svg_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>'
    elements.insert(0, '<rect width="100%" height="100%" fill="#fff"/>')
    (DOCS / "speed.svg").write_text("\n".join([svg_tag, *elements, "</svg>\n"]))
