"""Everything that the notebooks share. Each name is imported on first use: to export one, add its import here."""

from typing import TYPE_CHECKING

from promptlab.core.exports import create_lazy_exports

if TYPE_CHECKING:
    import promptlab.course.plots as plots
    from promptlab.classification.augmentation import drop_words
    from promptlab.core.paths import COURSE
    from promptlab.course.diagrams import Diagram
    from promptlab.course.equality import compute_relative_error, get_tolerance
    from promptlab.course.exercises import check_function
    from promptlab.course.lesson import format_intervals, import_peft, print_warnings, show_table
    from promptlab.course.runs import Run, parse_numbers
    from promptlab.course.sliders import show_sliders
    from promptlab.data.sources import load_bundled
    from promptlab.data.tasks import read_texts_to_label
    from promptlab.data.validation import get_label_words, parse_mapping
    from promptlab.evaluation.intervals import (
        compute_mean_interval,
        compute_paired_difference,
        compute_ratio_interval,
        summarize_groups,
    )
    from promptlab.evaluation.metrics import (
        compute_fact_recall,
        compute_repetition,
        compute_rouge_l,
        contains_phrase,
        extract_final_number,
    )
    from promptlab.experiments.profiles import EMBEDDER, RANKER
    from promptlab.experiments.recorded import (
        compare_examples,
        describe_study,
        load_answers,
        load_study,
        tabulate_differences,
        tabulate_scores,
    )
    from promptlab.experiments.scoring import load_or_fit, load_or_score
    from promptlab.generation.sampling import SamplingParams, select_tokens
    from promptlab.models.loading import load_pretrained

__getattr__, __dir__, __all__ = create_lazy_exports(__file__)
