"""Loading the studies that ship with the course, and comparing their rows."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from promptlab.core.cache import read_records
from promptlab.core.errors import PromptlabError
from promptlab.core.paths import COURSE
from promptlab.evaluation.intervals import Interval, compute_paired_difference
from promptlab.experiments.profiles import PROFILES, get_profile
from promptlab.experiments.reproduce import Row, find_study, format_mean_and_std

STUDIES_DIRECTORY = COURSE / "data" / "studies"
COLUMNS = ["row", "column", "seed", "score", "training_seconds", "trained_parameters", "correct", "hardware"]
ANSWER_COLUMNS = ["column", "strength", "profile"]


def load_study(*names: str, columns: Iterable[str] = (), profile: str | None = None) -> pd.DataFrame:
    """Return one row for each recorded run, with its `score` in percent and its cell in `row` and `column`.

    Args:
        *names: The studies' names.
        columns: Further columns that must exist, even if no run has them.
        profile: The profile whose runs to load. None loads all, and appends its profile to a `row` that is not
            `cpu`'s, as in "PCP (gpu)".
    """
    runs = []
    for name in names:
        for run in _read_profiles(name, profile):
            settings = run["settings"]
            model = (settings | settings.get("options", {}))["model"].rpartition("/")[2]
            score = 100 * run.get("score", np.nan)  # a run may have only a summary
            runs.append(run | {"seed": settings["seed"], "score": score, "model": model})
    table = pd.DataFrame(runs)
    return table.reindex(columns=table.columns.union([*COLUMNS, "model", "profile", "settings", *columns], sort=False))


def load_answers(name: str, profile: str | None = None) -> pd.DataFrame:
    """Return one row for each recorded answer of a ControlPE study, with its metrics.

    Its run gives `run`, `column`, `strength` and `profile`. `row` is the question's index, as in `ControlPE.sweep`.

    Args:
        name: The study's name.
        profile: As for `load_study`. The profile is appended to `run`.
    """
    tables = [
        pd.DataFrame(run["answers"]).assign(run=run["row"], **{key: run[key] for key in ANSWER_COLUMNS})
        for run in _read_profiles(name, profile)
    ]
    if not tables:
        raise PromptlabError(f"No run of {name} is recorded at {f'the profile {profile}' if profile else 'all'}.")
    return pd.concat(tables).rename_axis("row").reset_index()


def _read_profiles(name: str, profile: str | None) -> Iterator[Row]:
    """Yield the runs of one profile, or those of every profile with a `row` that tells them apart."""
    for profile_name in [get_profile(profile).name] if profile else PROFILES:
        suffix = "" if profile or profile_name == "cpu" else f" ({profile_name})"
        for run in read_runs(name, profile_name):
            yield run | {"row": run["row"] + suffix, "profile": profile_name}


def read_runs(name: str, profile: str) -> list[Row]:
    """Return a profile's runs in the study's order, since parallel runs are written in any order.

    Args:
        name: The study's name.
        profile: The profile's name.
    """
    rows = read_records(STUDIES_DIRECTORY / f"{name}.jsonl").values()
    # Every row's command ends with its profile. A later run of a cell and seed replaces an earlier one.
    own_rows = (row for row in rows if row["command"].endswith(f"--profile {profile}"))
    runs = list({(row["row"], row["column"], row["settings"]["seed"]): row for row in own_rows}.values())
    with contextlib.suppress(PromptlabError):  # a benchmark's study is not in the library
        cells = [trial[:2] for trial in find_study(name).list_trials(PROFILES[profile])] if runs else []
        order = {cell: index for index, cell in enumerate(dict.fromkeys(cells))}
        runs.sort(key=lambda run: order.get((run["row"], run["column"]), len(order)))
    return runs


def describe_study(name: str) -> str:
    """Return a caption that says where a study's recorded runs come from and how complete they are, for each profile.

    Args:
        name: The study's name.
    """
    runs = load_study(name)
    lines = []
    for profile in list(runs["profile"].unique()) or ["cpu"]:
        own_runs = runs[runs["profile"] == profile]
        count = f"{len(own_runs)} of its {len(find_study(name).list_trials(PROFILES[profile]))} runs"
        models, hardware = (" and ".join(own_runs[column].unique()) for column in ("model", "hardware"))
        details = f", with {models} on {hardware}" if len(own_runs) else ""
        lines.append(f"Recorded by `promptlab reproduce {name} --profile {profile}`, not run here: {count}{details}.")
    return "\n".join(lines)


def tabulate_scores(runs: pd.DataFrame) -> pd.DataFrame:
    """Return each cell's mean (standard deviation) over seeds, with the seed counts in a last column.

    Args:
        runs: Runs from `load_study`.
    """
    if runs.empty:
        return pd.DataFrame({"method": ["No runs are recorded."]})
    cells = runs.groupby(["row", "column"], sort=False)["score"]
    table = cells.agg(format_mean_and_std).unstack()
    table = table.reindex(index=runs["row"].unique(), columns=runs["column"].unique())
    seeds = cells.count().groupby("row").agg(lambda counts: " to ".join(map(str, sorted({min(counts), max(counts)}))))
    return table.fillna("").assign(seeds=seeds).rename_axis(index="method", columns=None)


def compare_examples(runs: pd.DataFrame, row: str, other: str, column: str) -> Interval:
    """Return the paired difference of two rows over test examples, whose scores (`each`) are averaged over seeds.

    Two trained rows are compared on the seeds that both have, since a seed's stage 2 starts from its own stage 1.

    Args:
        runs: Runs of PRCA's studies, from `load_study`.
        row: The first row's name.
        other: The second row's name.
        column: The column to compare them in.
    """
    first, second = (runs[(runs["row"] == name) & (runs["column"] == column)] for name in (row, other))
    if not any(settings["contexts"] for settings in [*first["settings"], *second["settings"]]):
        first = first[first["seed"].isin(second["seed"])]
        second = second[second["seed"].isin(first["seed"])]
    if first.empty or second.empty:
        return compute_paired_difference([], [])
    return compute_paired_difference(np.mean(list(first["each"]), axis=0), np.mean(list(second["each"]), axis=0))


def tabulate_differences(runs: pd.DataFrame, pairs: Iterable[tuple[str, str]]) -> pd.DataFrame:
    """Return `compare_examples` for each pair of rows and each column. A cell is empty if either run is missing.

    Args:
        runs: Runs of PRCA's studies, from `load_study`.
        pairs: The names of the rows to compare.
    """
    columns = runs["column"].unique()
    cells = {}
    for row, other in pairs:
        differences = [compare_examples(runs, row, other, column) for column in columns]
        cells[f"{row} minus {other}"] = ["" if np.isnan(item.mean) else f"{item:+.1%}" for item in differences]
    return pd.DataFrame(cells, index=columns).T.rename_axis("F1, question by question (95% interval)")
