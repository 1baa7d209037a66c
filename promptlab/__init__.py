"""promptlab: ways to adapt a language model through its prompt. Names load on first use, and torch with them."""

from typing import TYPE_CHECKING

from promptlab.core.exports import create_lazy_exports

if TYPE_CHECKING:
    from promptlab.classification import FineTuning, ManualPrompt, label_file
    from promptlab.classification.embedding import EmbeddingClassifier
    from promptlab.classification.ensemble import Ensemble
    from promptlab.controlpe import ControlPE
    from promptlab.core.errors import PromptlabError
    from promptlab.course import Run
    from promptlab.data.tables import read_table, write_table
    from promptlab.data.tasks import load_task
    from promptlab.experiments.reproduce import Study, Trial
    from promptlab.generation.api import APIGenerator
    from promptlab.generation.local import LocalGenerator
    from promptlab.pcp import DART, LMBFF, PCP, Demonstrations, PTuning
    from promptlab.prca import BM25, PRCA, load_documents, load_questions
    from promptlab.tuning import FullTuning, PromptTuning
    from promptlab.udg import UDG

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = create_lazy_exports(__file__)
