"""Write a report's files, and format its text for the terminal."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from harness.reporting.csv_format import format_csv
from harness.reporting.environments import describe_environments
from harness.reporting.flag_descriptions import FLAG_LETTERS, collect_flags, describe_flag
from harness.reporting.grouping import group_by
from harness.reporting.json_format import format_json
from harness.reporting.latex import format_latex
from harness.reporting.leaderboard.entries import collect_entries
from harness.reporting.leaderboard.html import render_page
from harness.reporting.leaderboard.plots import create_plots, render_figure_files
from harness.reporting.leaderboard.ranking import build_leaderboards
from harness.reporting.leaderboard.tables import create_leaderboard_frame, create_leaderboard_tables
from harness.reporting.requirement_checks import format_verdict_lines
from harness.reporting.result_tables import create_run_tables, create_worst_sample_tables
from harness.reporting.results import Results
from harness.reporting.runs import Run
from harness.reporting.samples import render_samples_file
from harness.reporting.table import Table, escape_markdown
from harness.storage.labels import format_cell_name, format_threat, format_variant_name, get_cell_id
from harness.storage.output_files import open_report_files
from harness.storage.schemas import Row, is_combined_row, is_mean_row
from harness.utils.formatting import escape_control_characters

_LEADERBOARD_FORMAT = 1
_CERTIFIED_LEGEND = (
    "certified counts only the samples for which a certifier proves that no attack within the "
    "budget succeeds. The true value is between it and worst-case."
)
_CORRUPTION_LEGEND = (
    "For corruptions, the columns are severities, and all is the mean over those that ran. The "
    "headline is mean, over the corruptions; worst-case covers only its own severity."
)
_LEGEND = (
    "± is the larger half-width of the 95% interval, +a/-b gives both where ± would pass the "
    "metric's range, and sd is the standard deviation over seeds. "
    "worst-case takes, for each sample, the worst of all attacks up to that budget."
)


def write_report(results: Results, directory: Path) -> None:
    tables = [list(create_run_tables(run)) for run in results.runs]
    files: dict[str, str | bytes] = {
        "results.csv": format_csv(results.rows),
        "report.md": _join_blocks(chain(*map(_format_markdown, results.runs, tables))),
        "tables.tex": format_latex(chain(*tables)),
        "verdict.json": format_json(results.verdict, indent=2),
    }
    for name in ("slices", "comparisons", "seed_comparisons", "radii", "training"):
        if len(frame := results.concatenate_frames(name)):
            files[f"{name}.csv"] = format_csv(frame)
    files |= render_samples_file(results.runs) | _render_leaderboard_files(results)
    open_report_files(directory).replace_all(files)


def format_terminal_report(results: Results, width: int) -> str:
    blocks = []
    for run in results.runs:
        if len(results.runs) > 1:
            blocks.append(escape_control_characters(f"== {run.name} =="))
        for table in chain(create_run_tables(run), create_worst_sample_tables(run)):
            blocks.append(f"{escape_control_characters(table.title)}\n{table.to_text(width)}")
        for heading, lines in _collect_notes(run).items():
            blocks.append("\n  ".join([f"{heading}:", *map(escape_control_characters, lines)]))
    return "\n\n".join(blocks)


def _render_leaderboard_files(results: Results) -> dict[str, str | bytes]:
    entries = collect_entries(runs := results.runs)
    boards = build_leaderboards(entries)
    shows_run = len({entry.run.name for entry in entries}) > 1
    tables = create_leaderboard_tables(boards, shows_run, has_prose=True)
    plots = create_plots(boards)
    figures = render_figure_files(boards, plots)
    name = ", ".join(dict.fromkeys(str(run.manifest["name"]) for run in runs))
    document = {
        "format": _LEADERBOARD_FORMAT,
        "name": name,
        "outdated": [run.name for run in runs if "entries" not in run.manifest],
        "entries": [entry.details for entry in entries],
        "boards": [board.to_json() for board in boards],
        "notes": [
            {"run": run.name, "heading": heading, "lines": lines}
            for run in runs
            for heading, lines in _collect_notes(run).items()
        ],
        "figures": list(figures),
    }
    json_text = format_json(document)
    return {f"figures/{file_name}": content for file_name, content in figures.items()} | {
        "leaderboard.json": json_text,
        "leaderboard.csv": format_csv(create_leaderboard_frame(document)),
        "leaderboard.md": _join_blocks(["# Leaderboard", *map(Table.to_markdown, tables)]),
        "leaderboard.tex": format_latex(
            create_leaderboard_tables(boards, shows_run, has_prose=False)
        ),
        "index.html": render_page(name, json_text, boards, plots, results.verdict),
    }


def _join_blocks(blocks: Iterable[str]) -> str:
    return "\n\n".join(blocks) + "\n"


def _format_markdown(run: Run, tables: list[Table]) -> Iterator[str]:
    yield from (f"# {escape_markdown(run.name)}", _LEGEND)
    if run.has_certifiers:
        yield _CERTIFIED_LEGEND
    if run.has_corruptions:
        yield _CORRUPTION_LEGEND
    yield from map(Table.to_markdown, chain(tables, create_worst_sample_tables(run)))
    cells = [cell for variant in run.variants for cell in variant.read_environments()]
    sections = _collect_notes(run) | {"Environment": describe_environments(cells)}
    for heading, lines in sections.items():
        yield f"## {heading}\n\n" + "\n".join(f"- {escape_markdown(line)}" for line in lines)


def _format_flag_legend(run: Run) -> list[str]:
    """A flag whose advice differs between attacks has a line for each advice, with its attacks."""
    attacks: dict[str, dict[str, dict[str, None]]] = {flag: {} for flag in FLAG_LETTERS}
    for variant in run.variants:
        rows = list({get_cell_id(row): row for row in variant.rows if "flags" in row}.values())
        for row in rows:
            for flag in collect_flags([row]) & FLAG_LETTERS.keys():
                attacks[flag].setdefault(describe_flag(flag, row, rows), {})[row["attack"]] = None
    return [
        f"!{FLAG_LETTERS[flag]} {flag}{f' ({", ".join(labels)})' * (len(lines) > 1)}: {description}"
        for flag, lines in attacks.items()
        for description, labels in lines.items()
    ]


def _collect_notes(run: Run) -> dict[str, list[str]]:
    """Return the lines of each non-empty section that follows the tables, by heading."""
    rows = [row for variant in run.variants for row in variant.rows]
    failed = (row for row in rows if row["status"] != "ok" and not is_combined_row(row))
    skipped = (line for variant in run.variants for line in variant.summary.get("skipped", []))
    groups, failures = group_by(failed, lambda row: (format_variant_name(row), row["error"])), []
    for (name, error), group in groups.items():
        first, *remaining = dict.fromkeys(map(format_cell_name, group))
        suffix = f" and {len(remaining)} more" if remaining else ""
        failures.append(f"{name} / {first}{suffix}: {error}")
    caveats = (_format_caveat(row) for row in rows if row.get("caveat"))
    count = run.unfinished_count
    notes = {
        "Flags": _format_flag_legend(run),
        "Caveats": list(dict.fromkeys(caveats)),
        "Failed": failures,
        "Skipped": [*run.manifest["skipped"], *dict.fromkeys(skipped)],
        "Unfinished": [f"{count} cells have not run; run the grid again"] if count else [],
        "Requirements": format_verdict_lines(run),
    }
    return {heading: lines for heading, lines in notes.items() if lines}


def _format_caveat(row: Row) -> str:
    """The caveat of a mean is about its corruptions, and any other about its metric."""
    metric = row["metric"].removeprefix(f"{row.get('family', '')}-")
    subject = format_threat(row["norm"], row["threat"]) if is_mean_row(row) else metric
    return f"{row['dataset']}, {subject}: {row['caveat']}"
