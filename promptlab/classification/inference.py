"""Running a classifier's module over any number of texts of any length, in batches of bounded size."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from promptlab.classification.collation import Collator
from promptlab.core.batching import Batch, move_batch, split_by_token_count
from promptlab.core.devices import autocast, explain_out_of_memory
from promptlab.core.errors import PromptlabError
from promptlab.core.progress import create_progress_bar
from promptlab.data.validation import Text
from promptlab.models.inference import freeze_weight_layout


@torch.no_grad()
@explain_out_of_memory("Lower max_length, or choose a smaller model.")
def run_inference(
    module: nn.Module,
    collator: Collator,
    texts: Sequence[Text],
    dtype: torch.dtype,
    function: Callable[[Batch], Tensor] | None = None,
) -> Tensor:
    """Return the mean output over each text's windows, as [texts, ...] in float32 on the CPU.

    Args:
        module: The module, which is in eval mode for the duration of the call.
        collator: Its collator.
        texts: Validated texts.
        dtype: The autocast dtype.
        function: Maps a batch to [batch, ...]. The default is the module's `forward`.
    """
    if not texts:
        raise PromptlabError("Give at least one text.")
    examples = collator.encode(texts)
    windows = [window for example in examples for window in example]
    lengths, order = torch.tensor([len(window.input_ids) for window in windows]).sort(stable=True)
    windows = [windows[index] for index in order.tolist()]
    token_counts = [collator.count_tokens(length, training=False) for length in lengths.tolist()]
    parts = list(split_by_token_count(token_counts, collator.limits.prediction_tokens))

    outputs = []
    was_training = module.training
    module.eval()
    with (
        create_progress_bar(len(windows), "predicting") as progress_bar,
        autocast(collator.device, dtype),
        freeze_weight_layout(len(parts)),
    ):
        for part in parts:  # the outputs stay on the device, so that a GPU runs while the next batch is padded
            batch = move_batch(collator.pad(windows[part]), collator.device)
            outputs.append((function or module)(batch).float())
            progress_bar.update(part.stop - part.start)
    module.train(was_training)

    window_outputs = torch.cat(outputs).cpu()[order.argsort()]
    return torch.segment_reduce(window_outputs, "mean", lengths=torch.tensor([len(example) for example in examples]))
