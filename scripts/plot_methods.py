"""Draw the README's figure, docs/methods.png, from notebook 03's sweep and the recorded studies."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes

from promptlab.course import COURSE, load_study, plots, summarize_groups
from promptlab.data.tables import read_rows


def plot_scores(ax: Axes, runs: pd.DataFrame, labels: dict[str, str]) -> None:
    """Plot the rows in `labels`, of which the first is the method: a bar for the mean, and a dot for each seed."""
    by_seed = runs.groupby(["row", "seed"])["score"].mean()
    for index, row in enumerate(labels):
        scores = by_seed[row]
        ax.barh(index, scores.mean(), 0.4, color="0.72" if index else plots.BLUE)
        ax.plot(scores, [index] * len(scores), "k.", markersize=4)
        ax.text(1, index - 0.26, f"{labels[row]}: {scores.mean():.0f}")
    ax.set(xlim=(0, 100), ylim=(len(labels) - 0.65, -0.6), yticks=[])
    ax.grid(False)


plots.use_style()
figure, axes = plt.subplots(2, 3, figsize=(10, 4.8))
figure.get_layout_engine().set(hspace=0.08)
dial, pcp, tuning, udg, prca, key = axes.ravel()

sweep = pd.DataFrame(read_rows(COURSE / "docs" / "brevity.jsonl")).astype({"short": float, "tokens": float})
plots.plot_curve(dial, summarize_groups(sweep, "short", "tokens"))
plots.set_labels(dial, "ControlPE: a dial for brevity", "strength of the prompt", "mean tokens")
dial.set_ylim(0)

labels = {"PCP": "PCP-tuning", "fine-tuning": "a new head", "manual prompt": "a manual prompt"}
plot_scores(pcp, load_study("pcp-main", profile="cpu"), labels)
plots.set_labels(pcp, "PCP-tuning: 16 labels a class", "mean score on ten tasks")

runs = load_study("tuning-size", profile="cpu")
labels = {"prompt tuning": "20 vectors", "no tuning": "no tuning", "full tuning": "every weight"}
plot_scores(tuning, runs, {f"flan-t5-base: {row}": label for row, label in labels.items()})
plots.set_labels(tuning, "Prompt tuning: a frozen model", "accuracy on ten intents")

labels = {"UDG": "UDG", "the classifier, untrained": "untrained", "label names, embedded": "label names, embedded"}
plot_scores(udg, load_study("udg-intents", profile="cpu"), labels)
plots.set_labels(udg, "UDG: no labels", "accuracy on five intents")

labels = {"stage 2": "after rewards", "untrained": "untrained", "BM25 sentences": "BM25's sentences"}
labels["raw passages"] = "the whole passages"
runs = load_study("prca-main", profile="cpu")
plot_scores(prca, runs[runs["column"].str.startswith("squad")], labels)
plots.set_labels(prca, "PRCA: a tenth of the context", "the generator's F1 on SQuAD")

key.axis("off")
key.text(
    0.05, 0.5, "Blue: the method\nGrey: its baselines\nDots: seeds\nBand: 95% interval", va="center", linespacing=1.7
)
figure.savefig(COURSE / "docs" / "methods.png", dpi=110)
