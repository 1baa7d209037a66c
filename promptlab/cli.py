"""The `promptlab` command. It imports torch only for the subcommands that need it."""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from promptlab.core.errors import PromptlabError
from promptlab.course import classroom
from promptlab.course.notebooks import assign_parameters, execute_notebook, find_notebooks
from promptlab.experiments.profiles import PROFILES, get_profile


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of the command line. Each subcommand sets `handler` to the function that runs it."""
    description = "A course on adapting a model through its prompt."
    parser = argparse.ArgumentParser(prog="promptlab", description=description)
    parser.add_argument("--version", action="version", version=version("promptlab"))
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = []
    for name, handler, summary in [
        ("run", _run_notebooks, "execute notebooks with papermill"),
        ("reproduce", _reproduce_study, "do the runs that a study still lacks"),
        ("init", _copy_notebooks, "copy the notebooks and assignments to a directory"),
        ("stamp", _stamp_notebooks, "put a fork's URL and Colab badges in the notebooks"),
        ("download", _download_inputs, "fetch models and data ahead of a class"),
    ]:
        commands.append(subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False))
        commands[-1].set_defaults(handler=handler)
    run, reproduce, init, stamp, download = commands

    run.add_argument("notebooks", nargs="*", metavar="NOTEBOOK", help="03, controlpe or a path; none for all")
    run.add_argument("--data", metavar="D", help="bundled, a public set's short name, or your own file")
    run.add_argument(
        "-p", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="set a notebook parameter"
    )
    reproduce.add_argument("study", metavar="STUDY", help="such as pcp-main; a notebook, such as 03; or a .py file")
    for flag, summary in [("--only", "do only the runs that match"), ("--set", "change a setting of the runs")]:
        reproduce.add_argument(flag, action="append", default=[], metavar="NAME=VALUE", help=summary)
    reproduce.add_argument("--dry-run", action="store_true", help="list the runs, and do none")
    reproduce.add_argument(
        "--grid", nargs=2, action="append", default=[], metavar=("NAME", "LIST"), help="a notebook parameter's values"
    )
    workers = reproduce.add_mutually_exclusive_group()
    workers.add_argument("--jobs", type=int, default=1, metavar="N", help="do N runs at a time on this machine")
    workers.add_argument("--scheduler", metavar="ADDRESS", help="do the runs on a Dask cluster")
    init.add_argument("directory", metavar="DIR")
    init.set_defaults(solutions="folded")
    solutions = init.add_mutually_exclusive_group()
    for flag, value, summary in [
        ("--no-solutions", "removed", "leave out the solutions of the exercises and assignments"),
        ("--solved", "inserted", "put each solution in the place of its stub"),
    ]:
        solutions.add_argument(flag, dest="solutions", action="store_const", const=value, help=summary)
    stamp.add_argument("url", metavar="URL", help="https://github.com/OWNER/NAME")
    stamp.add_argument("--branch", default="main")
    stamp.add_argument("--folder", dest="directory", default="notebooks", metavar="DIR")
    download.add_argument("notebooks", nargs="*", metavar="NOTEBOOK", help="03 or controlpe; none for all")
    for command in (run, reproduce, download):
        command.add_argument("--profile", choices=["auto", *PROFILES], help="default: gpu with a CUDA device, else cpu")
    for command in (run, reproduce):
        command.add_argument("--out", metavar="DIR", help="where everything is written (default: runs)")
    return parser


def _run_notebooks(arguments: argparse.Namespace) -> None:
    flags = {"profile": arguments.profile, "data": arguments.data, "out": arguments.out}
    values = dict(arguments.p) | {name: value for name, value in flags.items() if value is not None}
    for notebook, parameters in assign_parameters(find_notebooks(arguments.notebooks), values).items():
        print(f"\nRunning {notebook.stem} ...", flush=True)
        start_time = time.monotonic()
        directory = execute_notebook(notebook, parameters)
        print(f"Done in {time.monotonic() - start_time:.0f} s.")
        print(f"  notebook  {directory / notebook.name}\n  HTML      {directory / notebook.stem}.html")
        results = directory / "results.json"
        if results.exists():
            print(f"  results   {results}\n{json.loads(results.read_bytes())['summary']}", flush=True)


def _reproduce_study(arguments: argparse.Namespace) -> None:
    from promptlab.course.grid import create_grid_study, find_grid_notebook
    from promptlab.experiments import selection
    from promptlab.experiments.agreement import tabulate_agreement
    from promptlab.experiments.cluster import connect_cluster
    from promptlab.experiments.recorded import read_runs
    from promptlab.experiments.reproduce import StudyRunner
    from promptlab.experiments.study_file import load_study_file

    out = Path(arguments.out or "runs").expanduser()
    profile = get_profile(arguments.profile or "auto")
    name = arguments.study
    study = None
    if name.endswith(".py") and not arguments.grid:
        study = load_study_file(Path(name).expanduser())
        name = Path(name).stem
    elif arguments.grid or name[:1].isdigit() or name.endswith(".ipynb"):
        notebook = find_grid_notebook(name)
        name = notebook.stem
        study = create_grid_study(notebook, dict(arguments.grid), out)
    runner = StudyRunner(name, profile, out / "studies", study)
    recorded = [] if study else read_runs(name, profile.name)  # before `--out data` adds to them
    changed = selection.override_settings(selection.select_trials(runner.trials, arguments.only), arguments.set)
    runner.trials = [trial for trial, _ in changed]
    if arguments.only or arguments.set:
        runner.table_file = runner.table_file.with_suffix(".slice.csv")
    failure_count = 0
    with connect_cluster(arguments.jobs, arguments.scheduler) as client:
        if arguments.dry_run:
            saved = runner.find_saved_rows(client)
            for index, trial in enumerate(runner.trials):
                print("done " if index in saved else "to do", trial)
            return
        for number, (trial, result) in enumerate(runner.run(client), 1):
            prefix = f"{number}/{len(runner.trials)} {trial}:"
            if isinstance(result, Exception):
                failure_count += 1
                print(prefix, f"{type(result).__name__}: {result}", file=sys.stderr, flush=True)
            else:
                print(prefix, f"{result['score']:.1%}" if "score" in result else result["summary"], flush=True)
    table = runner.write_table()
    print(f"\n{table.to_string()}")
    if recorded and runner.rows:
        new = [row for _, row in sorted(runner.rows.items())]
        agreement = tabulate_agreement(new, recorded, {trial.row: row for trial, row in changed})
        print(f"\n{agreement.to_string(index=False)}")
    print(f"\n  rows   {runner.file}\n  table  {runner.table_file}")
    if failure_count:
        raise PromptlabError(f"{failure_count} of {len(runner.trials)} runs failed. The same command tries them again.")


def _copy_notebooks(arguments: argparse.Namespace) -> None:
    directory = Path(arguments.directory).expanduser()
    for path, is_written in classroom.copy_notebooks(directory, arguments.solutions):
        print(f"wrote {path}" if is_written else f"kept  {path} (it was already there)")


def _stamp_notebooks(arguments: argparse.Namespace) -> None:
    notebooks = classroom.stamp_notebooks(Path(arguments.directory).expanduser(), arguments.url, arguments.branch)
    print(f"Stamped {len(notebooks)} notebooks. Commit and push them, and the badges will work.")


def _download_inputs(arguments: argparse.Namespace) -> None:
    from promptlab.course.downloads import download_inputs

    total_bytes = 0
    failure_count = 0
    for name, result in download_inputs(find_notebooks(arguments.notebooks), get_profile(arguments.profile or "auto")):
        if isinstance(result, PromptlabError):
            failure_count += 1
            print(f"  missing    {name}: {result}", file=sys.stderr, flush=True)
        else:
            total_bytes += result
            print(f"{result / 1e6:8,.0f} MB  {name}", flush=True)
    if failure_count:
        raise PromptlabError(f"{failure_count} could not be fetched. The same command tries again, and keeps the rest.")
    print(f"{total_bytes / 1e6:8,.0f} MB  in all. To work without a connection, set HF_HUB_OFFLINE=1.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status.

    Args:
        argv: The arguments after the program's name. None means the process's own.
    """
    arguments = build_parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # a Windows pipe cannot encode λ
    try:
        arguments.handler(arguments)
    except PromptlabError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from the saved steps.", file=sys.stderr)
        return 130
    return 0
