"""PRCA: a small model rewrites the retrieved passages for a generator that only accepts text."""

from typing import TYPE_CHECKING

from promptlab.core.exports import create_lazy_exports

if TYPE_CHECKING:
    from promptlab.prca.adapter import PRCA
    from promptlab.prca.baselines import (
        add_summary_targets,
        has_hallucination,
        join_passages,
        select_gold_sentences,
        select_top_sentences,
        truncate_passages,
    )
    from promptlab.prca.data import Questions, load_questions
    from promptlab.prca.documents import Passage, load_documents, split_document
    from promptlab.prca.examples import Example, validate_examples
    from promptlab.prca.extraction import build_target, collate_targets, select_target_sentences
    from promptlab.prca.modeling import (
        ActorCritic,
        RewardSettings,
        compute_clipped_objective,
        compute_explained_variance,
        compute_gae,
        compute_leave_one_out_advantages,
        distribute_reward,
    )
    from promptlab.prca.processing import Episode
    from promptlab.prca.reader import (
        compare_contexts,
        compute_answer_rouge_l,
        compute_f1,
        contains_evidence,
        format_reader_prompt,
    )
    from promptlab.prca.retrieval import BM25, CrossEncoder, rank_with_bm25
    from promptlab.prca.segmentation import Span, segment_passages

__getattr__, __dir__, __all__ = create_lazy_exports(__file__)
