"""Loading a model and its tokenizer, and identifying its weights."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import transformers
from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from promptlab.core import paths
from promptlab.core.cache import compute_digest
from promptlab.core.devices import Device, choose_device, choose_dtype, explain_out_of_memory
from promptlab.core.errors import PromptlabError
from promptlab.core.progress import is_batch_notebook
from promptlab.fast.cpu.matmul import limit_kernel_caches

MODEL_FILES = ("model*.safetensors", "*config.json", "tokenizer*", "vocab*", "merges*", "*.model", "chat_template*")
loaded_revisions: dict[str, str] = {}  # every model that this process has loaded, for results.json


class _HiddenBar(tqdm):
    __init__ = functools.partialmethod(tqdm.__init__, disable=True)


def resolve_model_name(name: str | Path) -> str:
    """Return a hub name as it is, or a model directory as its absolute path.

    Args:
        name: A hub name or a directory.
    """
    directory = Path(name).expanduser()
    return str(directory.resolve()) if (directory / "config.json").is_file() else str(name)


def get_revision(name: str | Path) -> str:
    """Return what identifies a model's weights: its hub commit, or a digest of a directory's content.

    Args:
        name: A hub name or a directory.
    """
    name = resolve_model_name(name)
    if Path(name).is_absolute():
        files = sorted({file for pattern in MODEL_FILES for file in Path(name).glob(pattern) if file.is_file()})
        return _compute_files_digest(tuple((file, file.stat().st_size, file.stat().st_ctime_ns) for file in files))
    config_file = huggingface_hub.try_to_load_from_cache(name, "config.json") if _is_hub_name(name) else None
    if not isinstance(config_file, str):
        with _explain_loading_error(name), _silence_loading():
            config_file = huggingface_hub.hf_hub_download(name, "config.json")
    return Path(config_file).parent.name


def get_converted_directory(name: str, revision: str | None = None) -> Path:
    """Return where `promptlab download` keeps a model whose safetensors are on a branch that is not found offline.

    Args:
        name: A hub name.
        revision: Its commit. The default is the latest that was downloaded.
    """
    return paths.USER_CACHE / "models" / compute_digest(name, revision or get_revision(name))


def fetch_model_files(name: str, revision: str, patterns: list[str]) -> Path:
    """Return a directory that holds those of a model's small files that match a pattern.

    Args:
        name: From `resolve_model_name`.
        revision: The model's revision.
        patterns: Globs, relative to the model's directory.
    """
    if Path(name).is_absolute():
        return Path(name)
    with _explain_loading_error(name):
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=_HiddenBar)
        )


def load_pretrained(
    auto_class: type | None,
    name: str | Path,
    device: Device = None,
    dtype: str | None = None,
    *,
    revision: str | None = None,
    allow_missing_weights: bool = False,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Return a frozen model on its device, and its tokenizer. Only safetensors are read, and no remote code is run.

    Args:
        auto_class: A transformers class such as `AutoModelForMaskedLM`, or None for the model that generates text.
        name: A hub name or a directory.
        device: The device. The default is the best available.
        dtype: The weights' dtype. The default depends on the device.
        revision: The revision that a saved object was trained on. A directory that holds another is refused.
        allow_missing_weights: Accept a checkpoint that lacks some weights, which are then random.
    """
    name = resolve_model_name(name)
    device = choose_device(device)
    limit_kernel_caches()
    config = load_config(name, revision)
    commit = None if Path(name).is_absolute() or revision == get_revision(name) else revision
    revision = revision or get_revision(name)
    if auto_class is None:
        auto_class = (
            transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        )
    converted = get_converted_directory(name, revision)
    with _explain_loading_error(name), _silence_loading(), explain_out_of_memory("Choose a smaller model."):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=commit, trust_remote_code=False)
        model, report = auto_class.from_pretrained(  # type: ignore[union-attr]
            converted if (converted / "config.json").is_file() else name,
            revision=commit or "main",
            output_loading_info=True,
            dtype=choose_dtype(device, dtype, config.model_type),
            device_map=device,
            use_safetensors=True,
            use_kernels=False,  # on CUDA, transformers would download layers from the hub and run them
            trust_remote_code=False,
        )
    if report["missing_keys"] and not allow_missing_weights:
        raise PromptlabError(
            f"{name} lacks weights that a {type(model).__name__} needs, such as {min(report['missing_keys'])}. "
            "Choose a model that was trained for this use."
        )
    loaded_revisions[name] = revision
    return model.eval().requires_grad_(False), tokenizer


def load_config(name: str, revision: str | None = None) -> transformers.PreTrainedConfig:
    """Return a model's configuration.

    Args:
        name: From `resolve_model_name`.
        revision: The revision that a saved object was trained on. A directory that holds another is refused.
    """
    is_directory = Path(name).is_absolute()
    if not _is_hub_name(name) and not (Path(name) / "config.json").is_file():
        raise PromptlabError(
            f"Cannot load the model {name!r}: it is neither a hub name nor a directory with a config.json. If a saved "
            "object's base model has moved, give its new location to `load` as model=."
        )
    if is_directory and revision not in (None, get_revision(name)):
        raise PromptlabError(
            f"{name} holds other weights than this object was trained on. Restore them, or give model= to `load` "
            "to use these all the same."
        )
    with _explain_loading_error(name), _silence_loading():
        commit = None if is_directory else revision
        return transformers.AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=False)


def _is_hub_name(name: str) -> bool:
    try:
        huggingface_hub.utils.validate_repo_id(name)
    except ValueError:
        return False
    return True


@functools.cache
def _compute_files_digest(files: tuple[tuple[Path, int, int], ...]) -> str:
    """The sizes and times are arguments so that a changed file is read again; the digest is of the content alone."""
    return compute_digest([(file.name, file) for file, _, _ in files])


@contextlib.contextmanager
def _explain_loading_error(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, huggingface_hub.errors.HfHubHTTPError) as error:
        cause: BaseException | None = error
        while cause is not None:
            status = getattr(getattr(cause, "response", None), "status_code", 0)
            if status == 429 or status >= 500:
                raise PromptlabError(
                    f"Cannot load the model {name!r}: the hub answered {status}. Try later."
                ) from error
            cause = cause.__cause__
        raise PromptlabError(
            f"Cannot load the model {name!r}: {str(error).strip().splitlines()[0]}\nCheck the spelling and the "
            "connection. For a gated model, accept its terms on huggingface.co and run `hf auth login`. If a saved "
            "object's base model has moved, give its new location to `load` as model=."
        ) from error


@contextlib.contextmanager
def _silence_loading() -> Iterator[None]:
    """Hide transformers' reports of unused weights. Downloads show progress, except in a notebook run in batch."""
    hides_downloads = is_batch_notebook() and not huggingface_hub.utils.are_progress_bars_disabled()
    verbosity = transformers.logging.get_logger().level
    transformers.logging.set_verbosity_error()
    hook = transformers.logging.set_tqdm_hook(lambda create, args, kwargs: create(*args, **kwargs | {"disable": True}))
    if hides_downloads:
        huggingface_hub.utils.disable_progress_bars()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(hook)
        if hides_downloads:
            huggingface_hub.utils.enable_progress_bars()
