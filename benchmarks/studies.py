"""The command line of a peer's study, whose rows are kept as those of `promptlab reproduce` are."""

import argparse
from pathlib import Path

from promptlab.experiments.profiles import get_profile
from promptlab.experiments.reproduce import Study, StudyRunner


def run_study(name: str, description: str | None, study: Study) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--profile", default="auto")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    arguments = parser.parse_args()
    runner = StudyRunner(name, get_profile(arguments.profile), arguments.out / "studies", study)
    for trial, result in runner.run():
        print(trial, result if isinstance(result, Exception) else f"{result['score']:.1%}", flush=True)
    print(runner.write_table().to_string())
