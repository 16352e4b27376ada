"""`load` and `Model`: the user's Hugging Face model, ready to be edited."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from causal.data.encoding import Encoder
from causal.data.lines import Line, Reads
from causal.data.prompts import Prompts, as_prompts
from causal.errors import CausalError, check_choice
from causal.hooks import lens
from causal.hooks.description import describe
from causal.hooks.edits import as_edits
from causal.hooks.futility import warn_if_futile
from causal.hooks.generation import generate
from causal.hooks.live import editing
from causal.hooks.network import Network
from causal.hooks.record import Recording, recorders_for, stacked
from causal.hooks.sites import Site
from causal.hooks.sources import Sources
from causal.hooks.traits import hub_options, load_pretrained
from causal.interrupts import guarded


class Run(Recording):
    """The result of `Model.run`. `run[site]` is a recorded site, after the edits.

    Attributes:
        logits: `[example, vocab]` at the readout; `[example, class]` for a classifier.
        mask: `[example, position]`, true where an example has a token. On an encoder-decoder
            it is the encoder's; `mask_of(site)` serves any site.
    """

    def __init__(
        self, logits: Tensor, mask: Tensor, values: dict[Site, Tensor], masks: dict[Site, Tensor]
    ) -> None:
        super().__init__(values)
        self.logits, self.mask, self._masks = logits, mask, Recording(masks)

    def mask_of(self, site: Any) -> Any:
        """`[example, position]` for a recorded site: which of its positions exist."""
        return self._masks[site]


class Model:
    """A borrowed Hugging Face model. Make one with `load`.

    After any call, exception or interrupt, its weights, hooks, mode, `requires_grad` flags and
    attention backend are as they were. Sizes are the decoder's on an encoder-decoder.
    """

    def __init__(self, network: Network, origin: tuple[str, dict[str, Any]] | None = None) -> None:
        self._network, self._origin = network, origin

    @property
    def hf(self) -> Any:
        """The Hugging Face model itself."""
        return self._network.hf

    @property
    def tokenizer(self) -> Any:
        return self._network.encoder.tokenizer

    @property
    def encoder(self) -> Encoder:
        return self._network.current_encoder()

    @property
    def n_layers(self) -> int:
        return self._network.anatomy.depth(None)

    @property
    def n_heads(self) -> int:
        return self._size("head", "heads") or 0

    @property
    def n_kv_heads(self) -> int:
        return self._size("k", "heads") or self.n_heads

    @property
    def d_model(self) -> int:
        return self._size("resid_pre", "width") or 0

    @property
    def d_mlp(self) -> int | None:
        """`None` for a mixture of experts."""
        return self._size("neuron", "width")

    def _size(self, kind: str, name: str) -> int | None:
        anatomy = self._network.anatomy
        wanted = (anatomy.stacks[-1].name, kind)
        return next((getattr(t, name) for p, t in anatomy.taps.items() if p[:2] == wanted), None)

    def describe(self) -> pd.DataFrame:
        """One row per kind of site: the `layers` that have it, and the `reason` why others do not.

        On an encoder-decoder the rows are by stack and kind.
        """
        with self._network.borrowed():
            return describe(self._network.anatomy)

    def tokens(self, text: Any, *, bos: bool | None = None, chat: bool = False) -> Any:
        """A prompt's tokens as the model gets them; for several prompts, a list for each."""
        prompts = as_prompts(text)
        if bos is not None or chat:
            prompts = prompts.replace(bos=bos, chat=chat)
        lines = self.encoder.examples(prompts, read=False)
        shown = [self.encoder.show(line.tracks[0].ids) for line in lines]
        return shown[0] if len(shown) == 1 else shown

    def run(self, prompts: Any, edits: Any = (), record: Any = ()) -> Run:
        """One forward pass, with edits applied and sites recorded.

            run = model.run("The capital of France is", record=Site("resid_post", 6))

        An answer of several tokens is teacher-forced, so its tokens are recorded too.
        Gradients flow to any edit's tensor that requires them, and never to the weights.
        """
        prompts, network = as_prompts(prompts), self._network
        with network.borrowed():
            lines = [line for line in self.encoder.lines(prompts) if not line.spare]
            run = self._sources().open(lines, len(prompts))
            actions = run.bind(as_edits(edits))
            if not record:
                warn_if_futile(run, [actions], Reads(lines, only_first=True))
            recorders = recorders_for(run.scope, record)
            run.prefetch()
            everything = [*actions, *(r for own in recorders.values() for r in own)]
            logits = run.execute(everything, Reads(lines, only_first=True))
        assert logits is not None
        masks = {site: torch.from_numpy(own[0].filled) for site, own in recorders.items()}
        mask = torch.from_numpy(run.scope.positions(None, 0).table >= 0).to(logits.device)
        return Run(logits, mask, {site: stacked(own) for site, own in recorders.items()}, masks)

    def generate(self, prompts: Any, edits: Any = (), **generate_options: Any) -> list[Any]:
        """The continuations, greedy and 20 tokens long unless the options say otherwise.

        Options go to the model's own `generate`. Without a tokenizer, each is a list of ids.
        """
        lines = self.encoder.examples(as_prompts(prompts), read=False)
        self._network.loan.warn_if_left_out()
        found = generate(self._network, lines, as_edits(edits), generate_options)
        return [
            self._continuation(line.tracks[-1].ids, tokens)
            for line, sequences in zip(lines, found, strict=True)
            for tokens in sequences
        ]

    def _continuation(self, prompt: tuple[int, ...], tokens: tuple[int, ...]) -> Any:
        if self.tokenizer is None:
            return list(tokens)
        # Decoded after the prompt, a first token keeps its leading space.
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        before, whole = (self.tokenizer.decode(ids, **options) for ids in (prompt, prompt + tokens))
        return whole[len(os.path.commonprefix([before, whole])) :]

    @guarded
    def edit(self, *edits: Any) -> Iterator[None]:
        """Change the model itself for everything that this thread does inside the block. It nests.

        with model.edit(Zero(Site("head", 9, head=9))):
            model.hf.generate(**inputs)
        """
        with editing(self._network, as_edits(edits)):
            yield

    def _sources(self) -> Sources:
        self._network.loan.warn_if_left_out()
        return Sources(self._network, self._network.loan.frames)

    def _describe(self, prompts: Prompts, lines: Sequence[Line]) -> dict[str, Any]:
        """What a result records about the model that made it."""
        config = self.hf.config
        packages = {"causal": "causal-hooks", "torch": "torch", "transformers": "transformers"}
        return {
            "model": config.name_or_path or type(self.hf).__name__,
            "revision": getattr(config, "_commit_hash", None),
            "dtype": str(self.hf.dtype).removeprefix("torch."),
            "device": str(self._network.device),
            "special_tokens": self._special_tokens(lines),
            "bos": prompts.bos,
            "chat": prompts.chat,
            "model_edits": [repr(edit) for frame in self._network.loan.frames for edit in frame],
            "versions": {name: _version(package) for name, package in packages.items()},
        }

    def _special_tokens(self, lines: Sequence[Line]) -> list[str]:
        special = set(() if self.tokenizer is None else self.tokenizer.all_special_ids)
        return self.encoder.show(
            [token for token in lines[0].tracks[0].ids if token in special], alone=True
        )

    def __repr__(self) -> str:
        name = self.hf.config.name_or_path or type(self.hf).__name__
        sizes = f"{self.n_layers} layers, {self.n_heads} heads, d_model {self.d_model}"
        return f"Model({name!r}, {self.encoder.task}, {sizes})"


_version = cache(version)


def load(
    source: Any,
    *,
    tokenizer: Any = None,
    device: Any = None,
    dtype: Any = None,
    **from_pretrained_options: Any,
) -> Model:
    """Wrap a model: a hub name, a folder, a live Hugging Face model or a `TransformerBridge`.

        model = causal.load("gpt2")

    By name it goes to the best device present, in float32 on a CPU. A live model stays where
    and as it is, and needs `tokenizer=` unless its prompts are token ids.
    """
    import transformers

    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    if isinstance(source, str | os.PathLike):
        return _load_by_name(os.fspath(source), tokenizer, device, dtype, from_pretrained_options)
    if device is not None or dtype is not None or from_pretrained_options:
        raise CausalError(
            "A live model is borrowed, not moved or converted. Call its .to(...) first, and "
            "drop device=, dtype= and loading options."
        )
    # What `torch.compile(model)` returns wraps the model.
    source = getattr(source, "_orig_mod", source)
    if isinstance(source, Model):
        source, tokenizer = source.hf, tokenizer or source.tokenizer
    if lens.is_bridge(source):
        twin, own, guard = lens.unwrap(source)
        return Model(Network(twin, tokenizer or own, guard))
    if not isinstance(source, transformers.PreTrainedModel):
        raise CausalError(
            f"Cannot load a {type(source).__name__}. Give a name, a folder or a Hugging Face model "
            "(of a PEFT model, its get_base_model()); causal.hooks.HookManager edits any module."
        )
    return Model(Network(source, tokenizer))


def _load_by_name(
    name: str, tokenizer: Any, device: Any, dtype: Any, options: dict[str, Any]
) -> Model:
    import transformers

    origin = (name, options | {"device": device, "dtype": dtype})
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
    hf = load_pretrained(name, options | {"dtype": dtype})
    if "device_map" not in options:
        hf.to(device)
    saved_with_tokenizer = files is None or any(
        file.startswith(("tokenizer", "vocab", "spiece")) for file in files
    )
    if tokenizer is None and saved_with_tokenizer:
        where = {"trust_remote_code": False} | hub_options(options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **where)
    return Model(Network(hf, tokenizer), origin)


def require_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise CausalError(
            f"The first argument must be a causal Model, not {type(model).__name__}. "
            "Wrap it: causal.load(model, tokenizer=tokenizer)."
        )
    return model
