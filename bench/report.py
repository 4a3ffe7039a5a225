"""Regenerate the tables and the chart of docs/performance.md.

    python -m bench.report                 run every benchmark first
    python -m bench.report -k workloads    run some first
    python -m bench.report RUN.json        use a saved run

Only the tables that a run holds are replaced, and never by fewer rows. To shorten one, empty it on the page first.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

from bench.tables import Row, describe_machine, format_markdown, group_by_table

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
LAST_RUN = ROOT / ".benchmarks" / "report.json"


def find_table(page: str, table: str) -> re.Match[str]:
    """The text between the table's markers."""
    start, end = f"<!-- {table} -->", f"<!-- /{table} -->"
    match = re.search(f"(?<={re.escape(start)}).*?(?={re.escape(end)})", page, re.DOTALL)
    if not match:
        raise SystemExit(f"The page has no markers for the table {table!r}: add the lines {start} and {end}.")
    return match


def replace_table(page: str, table: str, text: str) -> str:
    old = find_table(page, table)
    return f"{page[: old.start()]}\n{text}\n{page[old.end() :]}"


def draw_chart(rows: list[Row]) -> Figure:
    """Bars of the ratios, grouped by shape, for rows named shape-cell."""
    ratios = {tuple(row.name.split("-")): row.ratio for row in rows}
    shapes, cells = (list(dict.fromkeys(names)) for names in zip(*ratios, strict=True))
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    width = 0.84 / len(cells)
    for index, cell in enumerate(cells):
        offset = (index - (len(cells) - 1) / 2) * width
        bars = {
            position + offset: ratios[shape, cell] for position, shape in enumerate(shapes) if (shape, cell) in ratios
        }
        axes.bar_label(axes.bar(list(bars), list(bars.values()), width, label=cell.upper()), fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", zorder=0, label="fastest peer")
    axes.set_xticks(range(len(shapes)), shapes)
    axes.set(title="Forward and backward pass, float32", ylabel="speed relative to the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(cells) + 1, frameon=False)
    return figure


def update_page(run: Path, path: Path) -> None:
    saved = json.loads(run.read_text(encoding="utf-8"))
    tables = group_by_table(Row.from_json(record["extra_info"]) for record in saved["benchmarks"])
    machine = describe_machine(saved["machine_info"])
    chart = path.with_suffix(".png")
    page = path.read_text(encoding="utf-8")
    for table, rows in [*tables.items()]:
        if f"\n{format_markdown(rows)}".count("\n|") < find_table(page, table)[0].count("\n|"):
            print(f"Left {table} as it was: the run has only some of its rows.")
            del tables[table]
            continue
        image_link = f"![Speed relative to the fastest peer]({chart.name})\n\n" if table == "workloads" else ""
        page = replace_table(page, table, f"{image_link}{format_markdown(rows)}\n\n{machine}")
    if "workloads" in tables:
        draw_chart(tables["workloads"]).savefig(chart, dpi=120)
    path.write_text(page, encoding="utf-8")
    print(f"Updated {path}: " + ", ".join(f"{table} ({len(rows)} rows)" for table, rows in tables.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("run", nargs="?", type=Path, help="a file from --benchmark-json or --benchmark-save")
    source.add_argument("-k", default="", metavar="EXPRESSION", help="which benchmarks to run, as for pytest")
    parser.add_argument("--page", type=Path, default=PAGE, help="the page to update")
    arguments = parser.parse_args()
    if arguments.run is None:
        LAST_RUN.parent.mkdir(exist_ok=True)
        command = [sys.executable, "-m", "pytest", "--benchmark", f"--benchmark-json={LAST_RUN}", "-k", arguments.k]
        if subprocess.run(command, cwd=ROOT).returncode:
            raise SystemExit("The benchmarks did not pass, so the page is unchanged.")
    update_page(arguments.run or LAST_RUN, arguments.page)


if __name__ == "__main__":
    main()
