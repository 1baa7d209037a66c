"""The tables of docs/speed.md, from the benchmarks' results files.

python -m benchmarks.table data/benchmarks
python -m benchmarks.table runs/merged --sizes gpu --merge runs/ours runs/peers

In the GPU table, "cold" is the first call in a process, with any compilation or graph capture, and "warm" is the
second. Both gains divide by promptlab's cold time, so its capture is always counted.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.results import CPU_SIZES, compute_gain, merge_results, read_results
from promptlab.core.files import write_json

Row = dict[str, Any]
METHODS = {
    "controlpe": "ControlPE",
    "classifier": "",  # each contender is a method
    "prompt": "Prompt tuning",
    "udg": "UDG",
    "prca": "PRCA",
    "generation": "Local generator",
}
GAIN_COLUMNS = {"one": "Gain, smallest input (rows)", "large": "Gain, large input (rows)"}


def get_best_seconds(row: Row) -> float:
    return min(row[key] for key in ("seconds", "warm_seconds") if key in row)


def format_cpu_cells(ours: Row, peers: list[Row]) -> dict[str, str]:
    peer = min(peers, key=get_best_seconds)
    return {
        "Fastest peer": peer["contender"],
        "Seconds: ours, peer": f"{ours['seconds']:.3g}, {peer['seconds']:.3g}",
        "Gain": f"{compute_gain(peers, ours):.2f}×",
        "In products": f"{ours['in products']:.0%}" if "in products" in ours else "",
        "Seconds in a notebook": f"{ours['in a notebook']:.3g}" if "in a notebook" in ours else "",
        "GB: ours, peer": f"{ours['peak_mb'] / 1000:.1f}, {peer['peak_mb'] / 1000:.1f}",
    }


def format_limit_fraction(row: Row, limits: Row | None) -> str:
    """The fraction of the tighter limit that the cold and the warm call reach."""
    if not limits or "flops" not in row:
        return ""
    min_seconds, name = max((row["flops"] / limits["flops"], "matmul"), (row["bytes"] / limits["bytes"], "bandwidth"))
    fractions = [f"{min_seconds / row[key]:.0%}" for key in ("seconds", "warm_seconds") if key in row]
    return f"{', '.join(fractions)} of {name}"


def format_gpu_cells(ours: Row, peers: list[Row], limits: Row | None) -> dict[str, str]:
    cold_peer = min((row for row in peers if "seconds" in row), key=lambda row: row["seconds"], default=None)
    best_peer = min(peers, key=get_best_seconds)
    return {
        "Our seconds: cold, warm": f"{ours['seconds']:.3g}, {ours['warm_seconds']:.3g}",
        "Fastest cold peer": f"{cold_peer['contender']}: {cold_peer['seconds']:.3g}" if cold_peer else "",
        "Gain over it": f"{compute_gain(peers, ours):.2f}×" if cold_peer else "",
        "Fastest peer, cold or warm": f"{best_peer['contender']}: {get_best_seconds(best_peer):.3g}",
        "Gain": f"{get_best_seconds(best_peer) / ours['seconds']:.2f}×",
        "Of the GPU's limit: cold, warm": format_limit_fraction(ours, limits),
        "GB: ours, peer": f"{ours['peak_mb'] / 1000:.1f}, {best_peer['peak_mb'] / 1000:.1f}",
    }


def list_comparisons(path: Path, method: str) -> Iterator[dict[str, str]]:
    """Yield each of promptlab's contenders beside the fastest peer at the same workload."""
    results = read_results(path)
    rows = [row for row in results["rows"] if "error" not in row]
    for ours in rows:
        peers = [row for row in rows if row["peer"] and row["work"] == ours["work"]]
        if ours["peer"] or not peers:
            continue
        title = method or ours["contender"]
        cells = {"Work": f"{title[0].upper()}{title[1:]}: {ours['work']}", "Rows": f"{ours['rows']:,}"}
        if "warm_seconds" in ours:
            yield cells | format_gpu_cells(ours, peers, results.get("limits"))
        else:
            yield cells | format_cpu_cells(ours, peers)


def format_markdown(rows: list[dict[str, str]]) -> str:
    """Columns that are empty in every row are left out."""
    if not rows:
        return "There are no rows to show."
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in names if any(row.get(name) for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row.get(name, "") for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_table(directory: Path, sizes: Sequence[str]) -> str:
    """One line for each workload. If `sizes` has "small", the other CPU sizes add only a column with their gain."""
    secondary_sizes = [size for size in sizes if size in GAIN_COLUMNS and "small" in sizes]
    rows = []
    for name, method in METHODS.items():
        by_size = {size: list(list_comparisons(directory / f"{name}-{size}.json", method)) for size in sizes}
        method_rows = [row for size in sizes if size not in secondary_sizes for row in by_size[size]]
        for size in secondary_sizes:
            gains = {row["Work"]: f"{row['Gain']} ({row['Rows']})" for row in by_size[size]}
            method_rows = [row | {GAIN_COLUMNS[size]: gains.get(row["Work"], "")} for row in method_rows]
        rows += method_rows
    return format_markdown(rows)


def format_all_rows(directory: Path, sizes: Sequence[str]) -> str:
    """One line for each contender, with its checks and any error."""
    timing_keys = {"work", "rows", "contender", "peer", "flops", "bytes"}
    timing_keys |= {"seconds", "warm_seconds", "loading", "peak_mb"}
    lines = []
    for name in METHODS:
        for size in sizes:
            results = read_results(directory / f"{name}-{size}.json")
            for row in results["rows"]:
                notes = ", ".join(f"{key} {value}" for key, value in row.items() if key not in timing_keys)
                line = {
                    "Work": f"{name}: {row['work']}",
                    "Rows": f"{row['rows']:,}",
                    "Contender": row["contender"],
                    "Cold seconds": f"{row['seconds']:.3g}" if "seconds" in row else "",
                    "Warm seconds": f"{row['warm_seconds']:.3g}" if "warm_seconds" in row else "",
                    "Of the GPU's limit": format_limit_fraction(row, results.get("limits")),
                    "Checks": " ".join(notes.replace("|", "/").split()),
                }
                lines.append(line)
    return format_markdown(lines)


def merge_directory(source: Path, destination: Path, sizes: Sequence[str]) -> None:
    for name in (f"{method}-{size}.json" for method in METHODS for size in sizes):
        if (source / name).exists():
            earlier = read_results(destination / name)
            merged = merge_results(earlier, read_results(source / name))
            if earlier["rows"] and any(earlier[key] != merged[key] for key in ("hardware", "model", "versions")):
                print(f"{source / name} replaces rows from other hardware, another model or other versions.")
            write_json(destination / name, merged)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, nargs="?", default=Path("runs/benchmarks"))
    parser.add_argument("--sizes", nargs="+", choices=[*CPU_SIZES, "gpu", "equality"], default=CPU_SIZES)
    parser.add_argument("--merge", nargs="+", type=Path, default=[], help="first add these directories' rows, in order")
    parser.add_argument("--all-rows", action="store_true", help="show every contender")
    arguments = parser.parse_args()
    for source in arguments.merge:
        merge_directory(source, arguments.directory, arguments.sizes)
    formatter = format_all_rows if arguments.all_rows else format_table
    print(formatter(arguments.directory, arguments.sizes))


if __name__ == "__main__":
    main()
