"""Loading a model that generates text, whichever its family."""

from pathlib import Path

from promptlab.core.devices import Device
from promptlab.models.causal import CausalLM
from promptlab.models.loading import load_config, resolve_model_name
from promptlab.models.seq2seq import Seq2SeqLM


def load_text_model(
    name: str | Path, device: Device = None, dtype: str | None = None, *, revision: str | None = None
) -> CausalLM | Seq2SeqLM:
    """Load a causal or a sequence-to-sequence model, as the checkpoint is.

    Args:
        name: A hub name or a directory.
        device: The device. The default is the best available.
        dtype: The weights' dtype. The default depends on the device.
        revision: The revision that a saved object was trained on.
    """
    wrapper = Seq2SeqLM if load_config(resolve_model_name(name), revision).is_encoder_decoder else CausalLM
    return wrapper(name, device, dtype, revision=revision)
