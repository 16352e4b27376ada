"""Loads a model from the hub or a folder, with no pickle and no remote code.

A model's *task*, such as "decoder" or "classifier", is read from its class's name. Its *medium* is
"image" or "audio" if it reads that in place of tokens, as ViT and Whisper do.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from causal.data.tokenising.model_tokenizer import Task
from causal.hooks.architecture.adapters import load_adapter
from causal.hooks.architecture.config import medium_of, no_readout, task_of
from causal.support.errors import CausalError, attempt, check_choice

if TYPE_CHECKING:
    from transformers import (
        BaseImageProcessor,
        PreTrainedConfig,
        PreTrainedModel,
        PreTrainedTokenizerBase,
        ProcessorMixin,
    )

_AUTO_CLASSES: dict[Task, str] = {
    "classifier": "AutoModelForSequenceClassification",
    "masked": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "decoder": "AutoModelForCausalLM",
    "tagger": "AutoModelForTokenClassification",
    "extractor": "AutoModelForQuestionAnswering",
}
_KINDS_OF_PLAN = {"tp": "tensor parallelism", "ep": "expert parallelism", "fsdp": "FSDP"}
# The options of `from_pretrained` that say where files come from.
_HUB_OPTIONS = (
    "revision",
    "token",
    "cache_dir",
    "local_files_only",
    "trust_remote_code",
    "subfolder",
)


def load_by_name(
    name: str,
    tokenizer: PreTrainedTokenizerBase | None,
    processor: object,
    device: torch.device | str | int | None,
    dtype: torch.dtype | str | None,
    options: dict[str, object],
) -> tuple[
    PreTrainedModel,
    PreTrainedTokenizerBase | None,
    Callable[[], ProcessorMixin | BaseImageProcessor | None],
]:
    """Returns the model, its tokenizer, and a function that loads its processor when it is needed.

    `name` is a folder or a name on the hub, of a model or of a PEFT adapter. A `tokenizer` or
    `processor` that is given is used in place of the saved one. `options` go to `from_pretrained`.
    """
    if options.get("distributed_config") is not None:
        from causal.hooks.architecture.distributed_loading import options_for_this_rank

        device, options = options_for_this_rank(device, options)
    if device is not None and options.get("device_map") is not None:
        raise CausalError("Give device= or device_map=, not both.")
    if isinstance(dtype, str):
        check_choice("dtype", dtype, ("auto", "float64", "float32", "bfloat16", "float16"))
    device = _checked_device(device)
    dtype = dtype or (torch.float32 if device.type == "cpu" else "auto")
    _require_readable_folder(name)
    hub_options = {"trust_remote_code": False} | _hub_options(options)
    model_options = options | {"dtype": dtype}
    # A processor shows that the user wants the towers, which encode images and sound.
    load = partial(_load_pretrained, device=device, with_towers=processor is not None)
    is_adapter = _is_adapter(name, hub_options)
    if is_adapter:
        # The adapter's config names its base model, which `load_adapter` loads with this function.
        hf = load_adapter(name, partial(load, options=_for_base_model(model_options)), hub_options)
        base_name = hf.name_or_path
    else:
        hf = load(name, model_options)
        base_name = name

    load_processor = processor_of(processor, base_name, hub_options)
    if tokenizer is not None:
        return hf, tokenizer, load_processor
    # A model that reads images or sound in place of tokens keeps any tokenizer in its processor.
    if medium_of(hf) is not None:
        tokenizer = getattr(load_processor(), "tokenizer", None)
    elif is_adapter and not _has_file(name, "tokenizer_config.json", hub_options):
        tokenizer = _load_tokenizer(base_name, _for_base_model(hub_options))
    else:
        tokenizer = _load_tokenizer(name, hub_options)
    return hf, tokenizer, load_processor


def _require_readable_folder(name: str) -> None:
    """Raises if the name is clearly a path, but no folder that can be read."""
    try:
        if os.path.isabs(name) or os.path.isdir(name):
            os.listdir(name)
    except OSError as error:
        raise CausalError(
            f"Cannot load {name!r}: {error.strerror}. Give a readable folder with a config and "
            "safetensors weights, or a model's name on the hub."
        ) from None


def _for_base_model(options: dict[str, object]) -> dict[str, object]:
    """Returns the options without the revision and the subfolder, which are an adapter's."""
    return {key: value for key, value in options.items() if key not in ("revision", "subfolder")}


def _load_tokenizer(name: str, hub_options: dict[str, object]) -> PreTrainedTokenizerBase | None:
    """Returns the tokenizer of that name, or `None` for a folder that was saved without one."""
    import transformers

    if os.path.isdir(name):
        files = os.listdir(name)
        if not any(file.startswith(("tokenizer", "vocab", "spiece")) for file in files):
            return None
    return transformers.AutoTokenizer.from_pretrained(name, **hub_options)


def _checked_device(requested: torch.device | str | int | None) -> torch.device:
    """Returns the requested device if it is present, and by default the best one that is.

    A number, also as text, is the index of an accelerator.
    """
    accelerator = torch.accelerator.current_accelerator(True)  # `True` checks that it is available.
    if requested is None:
        return accelerator or torch.device("cpu")
    is_index = not isinstance(requested, torch.device) and str(requested).isdigit()
    accelerator_type = accelerator.type if accelerator else "cuda"
    try:
        device = torch.device(f"{accelerator_type}:{requested}" if is_index else requested)
    except (RuntimeError, TypeError):
        raise CausalError(
            f"device={requested!r} is no device. Give 'cpu', 'cuda', 'mps' or a GPU's number. To "
            "split the model over several, use device_map='auto'."
        ) from None
    if device.type in ("cuda", "mps", "xpu"):
        count = torch.get_device_module(device).device_count()
        name = device.type.upper()
        if not count:
            raise CausalError(f"torch finds no {name} device here. Drop device=, or pass 'cpu'.")
        if (device.index or 0) >= count:
            raise CausalError(f"There is no {device}. Give a {name} device from 0 to {count - 1}.")
    # There is one MPS device, and transformers cannot load to it by its number (its issue 41908).
    return torch.device("mps") if device.type == "mps" else device


def processor_of(
    processor: object, model_name: str | None = None, hub_options: dict[str, object] | None = None
) -> Callable[[], ProcessorMixin | BaseImageProcessor | None]:
    """Returns a function that returns a processor, and loads it at most once.

    `processor` is a processor or the name of one. If it is `None`, the model's processor is loaded
    with the `hub_options`. If the model has no name either, the function returns `None`.
    """
    source = model_name if processor is None else processor
    if not isinstance(source, str | os.PathLike):
        return lambda: source
    options = hub_options if processor is None and hub_options else {"trust_remote_code": False}

    @functools.cache
    def load() -> ProcessorMixin | BaseImageProcessor:
        import transformers

        try:
            return transformers.AutoProcessor.from_pretrained(source, **options)
        except (OSError, ValueError, ImportError) as error:
            raise CausalError(
                f"Cannot load the processor of {os.fspath(source)!r}. Install what it lacks, or "
                f"use causal.load(..., processor=). ({str(error).strip():.300})"
            ) from error

    return load


def _has_file(name: str, file: str, hub_options: dict[str, object]) -> bool:
    """Returns whether a folder or a repository on the hub has the file."""
    from transformers.utils import cached_file

    options = {key: value for key, value in hub_options.items() if key != "trust_remote_code"}
    # `attempt` returns the error, and not a path, if the file is not there.
    return isinstance(attempt(lambda: cached_file(name, file, **options)), str)


def _is_adapter(name: str, hub_options: dict[str, object]) -> bool:
    """Returns whether the name has an adapter's config, and no model's."""
    if _has_file(name, "config.json", hub_options):
        return False
    return _has_file(name, "adapter_config.json", hub_options)


def _model_class(config: PreTrainedConfig, task: Task, with_towers: bool) -> Any:
    """Returns the class with which to load a checkpoint.

    The task's auto class loads a multimodal checkpoint's language model alone, without the towers
    that encode images and sound. The class that was saved is used if the towers are wanted, if the
    model reads such a medium in place of tokens, or if the auto class does not know the config.
    """
    import transformers

    auto_class = getattr(transformers, _AUTO_CLASSES[task])
    saved_name = config.architectures[0] if config.architectures else ""
    saved_class = getattr(transformers, saved_name, None)
    if saved_class is None:
        return auto_class
    # A config's `auto_map` points the auto classes to the checkpoint's own code.
    auto_class_knows_it = type(config) in auto_class._model_mapping or hasattr(config, "auto_map")
    if with_towers or medium_of(saved_class) or not auto_class_knows_it:
        return saved_class
    return auto_class


def _load_pretrained(
    name: str, options: dict[str, object], device: torch.device, with_towers: bool
) -> PreTrainedModel:
    """Returns the model under a hub name or in a folder, with the head that it was saved with."""
    import transformers

    # Hub kernels are remote code too, and our methods would switch them off anyway.
    options = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False} | options
    if all(options.get(key) is None for key in ("device_map", "distributed_config", "tp_plan")):
        # Each weight goes straight to the device. With one device, accelerate adds no hooks.
        options["device_map"] = device
    try:
        config = transformers.AutoConfig.from_pretrained(name, **_hub_options(options))
        # A config that names no class is taken for a decoder's.
        task = task_of(config.architectures or ["ForCausalLM"], config)
        if task is None:
            # The checkpoint has no head whose outputs this library can read.
            raise no_readout(f"{name!r} ({', '.join(config.architectures)})")
        cls = _model_class(config, task, with_towers)
        with _threads_only_where_safe(device):
            model, report = cls.from_pretrained(name, output_loading_info=True, **options)
            # The language model's class may not find its weights under a multimodal model's names.
            full_class = _model_class(config, task, with_towers=True)
            if report["missing_keys"] and cls is not full_class:
                del model  # The device may have no room for two.
                model, report = full_class.from_pretrained(
                    name, output_loading_info=True, **options
                )
    except OSError as error:
        raise CausalError(
            f"Cannot load {name!r}. Give a model's name on the hub, or a folder with its config "
            f"and safetensors weights. ({error})"
        ) from error
    except ValueError as error:
        _explain_missing_plan(name, error)
        raise
    missing = sorted(report["missing_keys"])
    if missing:
        raise CausalError(
            f"{name!r} has no weights for {missing[:3]}, which would be left random. If you mean "
            "that, load it with transformers and pass the model."
        )
    return model


def _explain_missing_plan(name: str, error: ValueError) -> None:
    """Raises a clearer error, if transformers refused to split this family between ranks."""
    missing = re.search(r"has no `(tp|ep|fsdp)_plan`", str(error))
    if missing is not None:
        kind = missing[1]
        raise CausalError(
            f"transformers has no plan for {_KINDS_OF_PLAN[kind]} on {name!r}. Give your own as "
            f"{kind}_plan, or drop {kind}_size. Any family can run as replicas of the whole model, "
            "with DistributedConfig()."
        ) from error


@contextmanager
def _threads_only_where_safe(device: torch.device) -> Iterator[None]:
    """Makes transformers load in one thread on MPS, where its threads crash (its issue 48029)."""
    switch = "HF_DEACTIVATE_ASYNC_LOAD"
    if device.type != "mps" or switch in os.environ:
        yield
        return
    try:
        os.environ[switch] = "1"
        yield
    finally:
        os.environ.pop(switch, None)


def _hub_options(options: dict[str, object]) -> dict[str, Any]:
    """Returns those of the options that say where files come from."""
    return {name: options[name] for name in _HUB_OPTIONS if name in options}
