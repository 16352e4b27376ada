"""Loads a model from the hub or a folder, with no pickle and no remote code."""

import os
from typing import Any

import torch

from causal.data.encoding import Task
from causal.errors import CausalError, check_choice
from causal.hooks.architecture.config import no_readout, task_of

_AUTO_CLASSES: dict[Task, str] = {
    "classifier": "AutoModelForSequenceClassification",
    "masked": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "decoder": "AutoModelForCausalLM",
}


def load_by_name(
    name: str,
    tokenizer: Any,
    device: torch.device | str | int | None,
    dtype: torch.dtype | str | None,
    options: dict[str, Any],
) -> tuple[Any, Any]:
    """The model and its tokenizer."""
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
    hf = _load_pretrained(name, options | {"dtype": dtype})
    if "device_map" not in options:
        hf.to(device)
    saved_with_tokenizer = files is None or any(
        file.startswith(("tokenizer", "vocab", "spiece")) for file in files
    )
    if tokenizer is None and saved_with_tokenizer:
        where = {"trust_remote_code": False} | _hub_options(options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **where)
    return hf, tokenizer


def _load_pretrained(name: str, options: dict[str, Any]) -> Any:
    """The model under a hub name or in a folder, with the head that it was saved with."""
    import transformers

    options = {"use_safetensors": True, "trust_remote_code": False} | options
    try:
        config = transformers.AutoConfig.from_pretrained(name, **_hub_options(options))
        task = task_of(config.architectures or ["ForCausalLM"], config)
        if task is None:
            raise no_readout(f"{name!r} ({', '.join(config.architectures)})")
        auto = getattr(transformers, _AUTO_CLASSES[task])
        model, report = auto.from_pretrained(name, output_loading_info=True, **options)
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
    return model


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """The options that say where files come from."""
    names = ("revision", "token", "cache_dir", "local_files_only", "trust_remote_code", "subfolder")
    return {name: options[name] for name in names if name in options}
