"""A run's results as text, Markdown and JSON."""

import os
import platform
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from bench.arena import Options
from bench.results import Result, Series, Target

FORMAT_VERSION = 1
Table = list[list[str]]  # the first row is the heading


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" if abs(value) >= 0.0001 else "0"


def conditions(options: Options) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    programs = [f"{p} {options.versions[p] or 'absent'}" for p in options.programs if p != "bare"]
    return (
        f"{cores}, Linux {platform.release()}, Python {platform.python_version()}; "
        f"{', '.join(programs)}. Medians of {options.rounds} rounds of {options.seconds:g} s."
    )


def headline(contenders: dict[str, Series]) -> str | None:
    return next((next(iter(one.samples[0])) for one in contenders.values() if one.samples), None)


def _load_table(load: str, contenders: dict[str, Series]) -> Table:
    samples = [sample for series in contenders.values() for sample in series.samples]
    if not samples:
        return [[load, ""], *([name, series.note] for name, series in contenders.items())]
    first, *others = dict.fromkeys(metric for sample in samples for metric in sample)
    ours = contenders.get("turnout", Series()).median(first)
    table = [[load, first, "spread", "turnout ÷ it", *others, "failed", "misrouted", ""]]
    for name, series in contenders.items():
        if not series.samples:
            table.append([name, series.note, *[""] * (len(others) + 5)])
            continue
        values, middle = series.values(first), series.median(first)
        spread = f"±{(max(values) - min(values)) / middle / 2:.0%}" if middle and values[1:] else ""
        ratio = f"{ours / middle:.2f}" if ours and middle and name != "turnout" else ""
        rest = ["" if (v := series.median(metric)) is None else number(v) for metric in others]
        flows = series.ok + series.failed + series.misrouted
        counts = [f"{count:,}" if flows else "" for count in (series.failed, series.misrouted)]
        table.append([name, number(middle), spread, ratio, *rest, *counts, series.note])
    used = [column for column in range(len(table[0])) if any(row[column] for row in table[1:])]
    return [[row[column] for column in used] for row in table]


def _target_row(result: Result, target: Target) -> list[str]:
    measured = "" if target.value is None else number(target.value) + target.unit
    wanted = f"{target.relation} {number(target.bound)}{target.unit}" if target.bound else ""
    return [f"{result.name}: {target.what}", measured, wanted, target.verdict]


def _lines(table: Table, markdown: bool) -> Iterator[str]:
    if markdown:
        rule = ["---", *["---:"] * (len(table[0]) - 1)]
        yield from (f"| {' | '.join(row)} |" for row in [table[0], rule, *table[1:]])
    else:
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for name, *cells in table:
            padded = map(str.rjust, cells, widths[1:])
            yield "  ".join(["", name.ljust(widths[0]), *padded]).rstrip()
    yield ""


def as_text(results: list[Result], options: Options, markdown: bool) -> str:
    def heading(title: str) -> list[str]:
        return [f"### {title}", ""] if markdown else [title]

    details = []
    for result in results:
        details += heading(f"{result.title} ({result.name})")
        for load, contenders in result.loads.items():
            details += _lines(_load_table(load, contenders), markdown)
        for problem in result.problems:
            details += [f"Problem: {problem}", ""]
    rows = [_target_row(result, target) for result in results for target in result.targets]
    targets = [*heading("Targets"), *_lines([["", "measured", "target", ""], *rows], markdown)]
    # A page is read from its top, and a terminal from its bottom.
    parts = targets + details if markdown else details + targets
    return "\n".join([conditions(options), "", *parts]).rstrip()


def as_json(results: list[Result], options: Options) -> dict:
    def series_json(series: Series) -> dict:
        metrics = series.samples[0] if series.samples else ()
        summary = {
            name: {"median": series.median(name), "min": min(values), "max": max(values)}
            for name, values in zip(metrics, map(series.values, metrics), strict=True)
        }
        return {"metrics": summary, **asdict(series)}

    scenarios = {
        result.name: {
            "title": result.title,
            "targets": [asdict(target) | {"verdict": target.verdict} for target in result.targets],
            "problems": result.problems,
            "loads": {
                load: {name: series_json(series) for name, series in contenders.items()}
                for load, contenders in result.loads.items()
            },
        }
        for result in results
    }
    run = {"conditions": conditions(options), "programs": options.versions}
    return {"version": FORMAT_VERSION, **run, "scenarios": scenarios}
