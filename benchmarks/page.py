"""Writes the results into docs/benchmarks.md, and draws its chart."""

import re
from pathlib import Path

from benchmarks import figures
from benchmarks.table import tables

PAGE = Path(__file__).resolve().parents[1] / "docs/benchmarks.md"

_PLACE = re.compile(r"(<!-- made from the results: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str, results: dict) -> str:
    made = tables(results)
    return _PLACE.sub(lambda place: f"{place[1]}\n{made[place[2]]}\n\n{place[3]}", page)


def main() -> None:
    results = figures.load(figures.RESULTS)
    PAGE.write_text(filled(PAGE.read_text(), results))
    if "whole-job" in results and figures.is_current(results["whole-job"]):
        from benchmarks import chart  # Only the peers' environment has matplotlib.

        chart.draw(results["whole-job"], PAGE.with_name("whole-job.svg"))


if __name__ == "__main__":
    main()
