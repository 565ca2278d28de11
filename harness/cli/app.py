"""The `harness` command. Each command imports what it needs, so that `--help` is instant."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Argument, Exit, Option, Typer

from harness.errors import BadInput, format_error
from harness.utils.files import SPACE_ERRORS
from harness.utils.imports import hide_pytest, suspend_gc

if TYPE_CHECKING:
    from harness.execution.run_context import RunContext, RunOptions
    from harness.reporting.results import Results

app = Typer(
    help="Benchmark adversarial robustness. Start with: harness init && harness run grid.yaml",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
GridPath = Annotated[Path, Argument(help="The grid file.")]
_OUT_OPTION = Option(metavar="DIR", help="The output directory.")
Submissions = Annotated[
    list[Path] | None, Option("--with", metavar="FILE", help="Add a submission's entries.")
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"robustness-harness {version('robustness-harness')}")
        raise Exit


@app.callback()
def _read_global_options(
    _: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    grid: GridPath,
    out: Annotated[Path | None, _OUT_OPTION] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the cells with their status, and estimate the time.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Recompute cells and retrain models.")] = False,
    device: Annotated[
        str | None, Option(help="cpu, cuda, cuda:1 or mps. Default: the fastest available.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="For evaluation only. Default: estimated from memory use.")
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="KIND=LABEL", help="Run only this dataset, model, defense or seed."),
    ] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Run shard I of N, from 1.")] = None,
    submissions: Submissions = None,
    workers: Annotated[int | None, Option(min=1, help="Worker processes. Default: none.")] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Use the workers of this Dask cluster.")
    ] = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Fail a cell if one chunk takes longer.")
    ] = None,
    debug: Annotated[bool, Option("--debug", help="Stop at any error, with a traceback.")] = False,
) -> None:
    """Run a grid's uncached cells, print the tables and write the report.

    Results go to reports/NAME by default. Exit status: 0 success, 1 a cell failed or a
    requirement was missed, 2 bad input.
    """
    from harness.cli.rerun_cache import RerunCache, record_accesses

    is_plain = not any((dry_run, force, only, shard, submissions, workers, scheduler, timeout))
    with _handle_errors(debug), record_accesses() as accesses:
        reruns = RerunCache(grid, out, device, batch_size, _get_terminal_width())
        if not (output := is_plain and timeout is None and reruns.find_output()):
            manager = _open_run(grid, out, device, submissions, is_dry_run=dry_run, force=force)
            from harness.execution.run_context import RunOptions

            settings = batch_size, only or (), shard, workers, scheduler, timeout
            options = RunOptions(*settings, debug=debug)
            with manager as context:
                if dry_run:
                    print(_format_dry_run(context, options))
                    return
                results = context.run(options)
                paths = context.list_built_in_inputs() if is_plain else None
            directory, failures = context.store.directory, results.verdict["failed_cells"]
            # One shard cannot determine whether the full grid meets its requirements.
            status = int(bool(failures if shard else results.verdict["status"] != "passed"))
            output = _format_report(results, out or directory.relative_to(Path.cwd())), status
            if paths is not None and not failures:
                reruns.save_output(*output, accesses, paths, directory)
        print(output[0])
    raise Exit(output[1])


@app.command()
def report(
    directories: Annotated[list[Path], Argument(metavar="DIR...", help="Run directories.")],
    out: Annotated[Path | None, _OUT_OPTION] = None,
) -> None:
    """Rebuild a run's report from its store, or merge several runs into one leaderboard."""
    with _handle_errors(), hide_pytest():
        from harness.reporting.results import load_results
        from harness.reporting.writer import write_report

        if len(directories) > 1 and out is None:
            raise BadInput("merging several runs requires --out DIR")
        results = load_results(directories)
        write_report(results, out or directories[0])
        print(_format_report(results, out or directories[0]))
    raise Exit(0 if results.verdict["status"] == "passed" else 1)


@app.command()
def init(grid: GridPath = Path("grid.yaml")) -> None:
    """Write a starter grid, which needs no download."""
    with _handle_errors():
        from harness.cli.scaffold import write_starter_grid

        write_starter_grid(grid)
        print(f"Wrote {grid}. Now: harness run {shlex.quote(str(grid))}")


@app.command()
def fetch(grid: GridPath, submissions: Submissions = None) -> None:
    """Download a grid's data and weights, for machines without a network."""
    # Planning opens every dataset, training set and model that the run would.
    with _handle_errors(), _open_run(grid, None, "cpu", submissions) as context:
        cell_count = sum(len(variant.cells) for variant in context.plan.variants)
        print(f"The data and weights of all {cell_count} cells are available offline.")


@app.command()
def new_plugin(name: Annotated[str, Argument(help="Such as harness-ripple.")]) -> None:
    """Write an installable plugin package, with an attack and its tests, to directory NAME."""
    with _handle_errors():
        from harness.cli.scaffold import write_plugin

        directory = shlex.quote(str(write_plugin(name)))
        print(f"Wrote {directory}. Now: cd {directory} && pip install -e '.[test]' && pytest")


@app.command()
def schema() -> None:
    """Print a JSON Schema of grid files, with the installed plugins, for editors."""
    with _handle_errors():
        from harness.cli.json_schema import create_grid_schema
        from harness.registry.discovery import Registry

        print(json.dumps(create_grid_schema(Registry()), indent=1))


@app.command()
def export(grid: GridPath, out: Annotated[Path, _OUT_OPTION]) -> None:
    """After a run, write the trained weights, and files such as DDA's bank, as safetensors."""
    directory = out.expanduser().absolute()  # before a model file can change the working directory
    with _handle_errors(), _open_run(grid, None, "cpu") as context:
        from harness.cli.export import export_weights

        for path in export_weights(context.plan, directory):
            print(out / path.name)


@app.command("list")
def list_components(
    kind: Annotated[str | None, Argument(help="A kind, such as datasets or attacks.")] = None,
    name: Annotated[str | None, Argument(help="A component, to see its options.")] = None,
) -> None:
    """List the components, or the options of one: harness list attacks pgd"""
    with _handle_errors():
        from harness.cli.list_components import format_listing

        print(format_listing(kind, name))


def _open_run(
    path: Path,
    out: Path | None,
    device: str | None,
    submissions: list[Path] | None = None,
    *,
    is_dry_run: bool = True,
    force: bool = False,
) -> AbstractContextManager["RunContext"]:
    """Read the input files first, so that an invalid one is rejected before torch is imported."""
    from harness.execution.run_inputs import check_component_names, read_run_inputs

    check_component_names(grid := read_run_inputs(path, submissions or (), out, is_dry_run))
    with suspend_gc():
        from harness.execution.run_context import create_run_context

    return create_run_context(grid, out, device, force=force)


def _format_dry_run(context: "RunContext", options: "RunOptions") -> str:
    from harness.cli.time_estimate import format_time_estimate
    from harness.execution.dry_run import format_cell_list

    cells, variants = context.list_cells(options), context.select_variants(options)
    estimate = format_time_estimate(variants, cells, context.device)
    return format_cell_list(cells, context.plan.skipped, estimate)


def _format_report(results: "Results", directory: Path) -> str:
    from harness.reporting.writer import format_terminal_report

    paths = (directory / name for name in ("index.html", "report.md", "results.csv"))
    report = format_terminal_report(results, _get_terminal_width())
    return "{}\n\nWrote {}, {} and {}".format(report, *paths)


def _get_terminal_width() -> int:
    return shutil.get_terminal_size((160, 24)).columns


@contextmanager
def _handle_errors(debug: bool = False) -> Iterator[None]:
    """Convert an exception to a one-line message and an exit status, unless `debug` is set."""
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. Finished cells are kept; the same command resumes.", file=sys.stderr)
        raise Exit(130) from None
    except BrokenPipeError:
        raise
    except BaseException as error:  # users' code may call sys.exit()
        if debug and isinstance(error, Exception):
            raise
        print(f"error: {format_error(error)}", file=sys.stderr)
        if isinstance(error, OSError) and error.errno in SPACE_ERRORS:
            print("Finished cells are kept; free some space, and run it again.", file=sys.stderr)
        raise Exit(2 if isinstance(error, BadInput) else 1) from None


def main() -> None:
    """Run the command. A component's `os._exit(0)` becomes a failure, or it would pass the run."""
    exit_immediately, process_id = os._exit, os.getpid()

    def exit_with_failure(status: int) -> NoReturn:
        if status == 0 and os.getpid() == process_id:
            print("error: a component called os._exit(0)", file=sys.stderr, flush=True)
            status = 1
        exit_immediately(status)

    os._exit = exit_with_failure
    app()
