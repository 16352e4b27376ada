"""What a model's class and config say about how it is fed and read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from causal.data.encoding import Encoder, Task
from causal.errors import CausalError

_AUTO_CLASSES: dict[Task, str] = {
    "classifier": "AutoModelForSequenceClassification",
    "masked": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "decoder": "AutoModelForCausalLM",
}


def task_of(class_names: list[str], config: Any) -> Task | None:
    names = " ".join(class_names)
    if getattr(config, "is_encoder_decoder", False):
        return None if "ForSequenceClassification" in names else "seq2seq"
    if "ForSequenceClassification" in names:
        return "classifier"
    if "ForMaskedLM" in names:
        return "masked"
    generative = ("ForCausalLM", "LMHead", "ForConditionalGeneration")
    return "decoder" if any(ending in names for ending in generative) else None


def load_pretrained(name: str, options: dict[str, Any]) -> Any:
    """The model under a hub name or in a folder, with the head that it was saved with."""
    import transformers

    options = {"use_safetensors": True, "trust_remote_code": False} | options
    try:
        config = transformers.AutoConfig.from_pretrained(name, **hub_options(options))
        task = task_of(config.architectures or ["ForCausalLM"], config)
        if task is None:
            raise _no_readout(f"{name!r} ({', '.join(config.architectures)})")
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


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """The options that say where files come from."""
    names = ("revision", "token", "cache_dir", "local_files_only", "trust_remote_code", "subfolder")
    return {name: options[name] for name in names if name in options}


def _no_readout(what: str) -> CausalError:
    return CausalError(
        f"{what} is not a decoder, masked language model, encoder-only or decoder-only sequence "
        "classifier, or generating encoder-decoder, so it has no readout. Load it with such a "
        "head, or use causal.hooks.HookManager, which edits any module."
    )


def make_encoder(hf: Any, tokenizer: Any) -> Encoder:
    task = task_of([cls.__name__ for cls in type(hf).__mro__], getattr(hf, "config", None))
    if task is None:
        raise _no_readout(type(hf).__name__)
    config = hf.config.get_text_config() if task != "seq2seq" else hf.config
    context = getattr(config, "max_position_embeddings", None)
    for module in hf.modules():
        # RoBERTa counts positions from after its padding index.
        if isinstance(module, nn.Embedding) and module.num_embeddings == context:
            if module.padding_idx is not None and module is not hf.get_input_embeddings():
                context = module.num_embeddings - module.padding_idx - 1
                break
    start: tuple[int, ...] = ()
    if task == "seq2seq":
        first = hf.generation_config.decoder_start_token_id
        first = getattr(config, "decoder_start_token_id", None) if first is None else first
        if first is None:
            raise CausalError("The model has no decoder_start_token_id. Set it in its config.")
        forced = hf.generation_config.forced_bos_token_id
        start = (first,) if forced is None else (first, forced)
    bos = getattr(config if tokenizer is None else tokenizer, "bos_token_id", None)
    labels = dict(config.id2label) if task == "classifier" else {}
    if task == "classifier" and (
        len(labels) < 2 or config.problem_type == "multi_label_classification"
    ):
        # Such logits are not a distribution over classes; only a custom metric reads them rightly.
        labels = {}
    vocabulary = hf.get_input_embeddings().weight.shape[0]
    return Encoder(tokenizer, task, vocabulary, context, labels, start, bos)


def stretches_positions(config: Any) -> bool:
    """Whether rotary frequencies depend on the batch's length, as LongRoPE's do."""
    described = str(getattr(config.get_text_config(), "rope_parameters", ""))
    return "longrope" in described or "dynamic" in described


def probe_inputs(hf: Any, encoder: Encoder, device: torch.device) -> dict[str, Any]:
    """A few distinct tokens. The two stacks get different lengths, which tells them apart."""
    size = encoder.vocabulary

    def tokens(length: int) -> torch.Tensor:
        return (torch.arange(length, device=device)[None] * max(1, size // 97) + size // 3) % size

    inputs = {"input_ids": tokens(3), "attention_mask": torch.ones_like(tokens(3))}
    if encoder.task == "seq2seq":
        inputs["decoder_input_ids"] = tokens(2)
    return inputs | _call_options(hf)


def _call_options(hf: Any) -> dict[str, Any]:
    caches = getattr(hf.config.get_text_config(), "use_cache", None) is not None
    return {"return_dict": True} | ({"use_cache": False} if caches else {})


@contextmanager
def _batchable(config: Any) -> Iterator[None]:
    """A causal classifier refuses batches unless it has a padding token; -1 matches none."""
    lacking = getattr(config, "pad_token_id", 0) is None
    try:
        if lacking:
            vars(config)["pad_token_id"] = -1
        yield
    finally:
        if lacking:
            vars(config)["pad_token_id"] = None


def call_model(hf: Any, inputs: dict[str, Any]) -> Any:
    with _batchable(hf.config):
        return hf(**inputs, **_call_options(hf))
