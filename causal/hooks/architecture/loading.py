"""Loads a model from the hub or a folder, with no pickle and no remote code."""

import functools
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from causal.data.encoding import Task
from causal.errors import CausalError, attempt, check_choice
from causal.hooks.architecture.adapters import load_adapter
from causal.hooks.architecture.config import medium_of, no_readout, task_of

_AUTO_CLASSES: dict[Task, str] = {
    "classifier": "AutoModelForSequenceClassification",
    "masked": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "decoder": "AutoModelForCausalLM",
    "tagger": "AutoModelForTokenClassification",
    "extractor": "AutoModelForQuestionAnswering",
}


def load_by_name(
    name: str,
    tokenizer: Any,
    processor: Any,
    device: torch.device | str | int | None,
    dtype: torch.dtype | str | None,
    options: dict[str, Any],
) -> tuple[Any, Any, Callable[[], Any]]:
    """The model, its tokenizer, and what gives its processor."""
    import transformers

    if device is not None and "device_map" in options:
        raise CausalError("Give device= or device_map=, not both.")
    if isinstance(dtype, str):
        check_choice("dtype", dtype, ("auto", "float64", "float32", "bfloat16", "float16"))
    device = torch.device(device or torch.accelerator.current_accelerator(True) or "cpu")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise CausalError("torch finds no CUDA device here. Drop device=, or pass 'cpu'.")
    dtype = dtype or (torch.float32 if device.type == "cpu" else "auto")
    try:
        files = os.listdir(name) if os.path.isabs(name) or os.path.isdir(name) else None
    except OSError as error:
        raise CausalError(
            f"Cannot load {name!r}: {error.strerror}. Give a readable folder with a config and "
            "safetensors weights, or a model's name on the hub."
        ) from None
    where = {"trust_remote_code": False} | _hub_options(options)
    load = partial(_load_pretrained, device=device, whole=processor is not None)
    if adapted := _is_adapter(name, where):
        # A revision or a subfolder is the adapter's.
        own = {key: v for key, v in options.items() if key not in ("revision", "subfolder")}
        hf = load_adapter(name, partial(load, options=own | {"dtype": dtype}), where)
    else:
        hf = load(name, options | {"dtype": dtype})
    sources = [name, hf.name_or_path][: 1 + adapted]
    processing = processor_of(processor, sources[-1], where)
    if tokenizer is None and medium_of(hf) is not None:
        return hf, getattr(processing(), "tokenizer", None), processing
    if adapted and tokenizer is None and not _has(name, "tokenizer_config.json", where):
        name, where = (
            sources[-1],
            {k: v for k, v in where.items() if k not in ("revision", "subfolder")},
        )
        files = os.listdir(name) if os.path.isdir(name) else None
    saved_with_tokenizer = files is None or any(
        file.startswith(("tokenizer", "vocab", "spiece")) for file in files
    )
    if tokenizer is None and saved_with_tokenizer:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **where)
    return hf, tokenizer, processing


def processor_of(
    given: Any, name: str | None = None, where: dict[str, Any] | None = None
) -> Callable[[], Any]:
    """What gives a processor: the one given or named, else that of the model `name`, or none."""
    source = name if given is None else given
    if not isinstance(source, str | os.PathLike):
        return lambda: source

    @functools.cache
    def load() -> Any:
        import transformers

        try:
            options = (given is None and where) or {"trust_remote_code": False}
            return transformers.AutoProcessor.from_pretrained(source, **options)
        except (OSError, ValueError, ImportError) as error:
            raise CausalError(
                f"Cannot load the processor of {os.fspath(source)!r}. Install what it lacks, or "
                f"use causal.load(..., processor=). ({str(error).strip():.300})"
            ) from error

    return load


def _has(name: str, file: str, where: dict[str, Any]) -> bool:
    from transformers.utils import cached_file

    options = {key: value for key, value in where.items() if key != "trust_remote_code"}
    return isinstance(attempt(lambda: cached_file(name, file, **options)), str)


def _is_adapter(name: str, where: dict[str, Any]) -> bool:
    return not _has(name, "config.json", where) and _has(name, "adapter_config.json", where)


def _model_class(config: Any, task: Task, whole: bool) -> Any:
    """Where transformers has a class for a checkpoint's text alone, that, unless `whole`."""
    import transformers

    auto = getattr(transformers, _AUTO_CLASSES[task])
    saved = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    known = type(config) in auto._model_mapping or hasattr(config, "auto_map")
    return saved if saved is not None and (whole or not known or medium_of(saved)) else auto


def _load_pretrained(name: str, options: dict[str, Any], device: torch.device, whole: bool) -> Any:
    """The model under a hub name or in a folder, with the head that it was saved with."""
    import transformers

    options = {"use_safetensors": True, "trust_remote_code": False} | options
    try:
        config = transformers.AutoConfig.from_pretrained(name, **_hub_options(options))
        task = task_of(config.architectures or ["ForCausalLM"], config)
        if task is None:
            raise no_readout(f"{name!r} ({', '.join(config.architectures)})")
        if "quantization_config" in options or hasattr(config, "quantization_config"):
            options.setdefault("device_map", device)  # Quantised weights cannot be moved later.
        cls = _model_class(config, task, whole)
        model, report = cls.from_pretrained(name, output_loading_info=True, **options)
        if report["missing_keys"] and cls is not (saved := _model_class(config, task, True)):
            model, report = saved.from_pretrained(name, output_loading_info=True, **options)
    except OSError as error:
        raise CausalError(
            f"Cannot load {name!r}. Give a model's name on the hub, or a folder with its config "
            f"and safetensors weights. ({error})"
        ) from error
    if lacking := sorted(report["missing_keys"]):
        raise CausalError(
            f"{name!r} has no weights for {lacking[:3]}, which would be left random. If you mean "
            "that, load it with transformers and pass the model."
        )
    return model if "device_map" in options else model.to(device)


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """The options that say where files come from."""
    names = ("revision", "token", "cache_dir", "local_files_only", "trust_remote_code", "subfolder")
    return {name: options[name] for name in names if name in options}
