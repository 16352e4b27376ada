"""Saved erasers, lenses and subspaces, and labelled text."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from causal.concepts.erasure import Eraser, Shift
from causal.data.prompts import Prompts
from causal.data.tables import read_text
from causal.errors import CausalError, check_choice, warn
from causal.hooks.sites import Site, SparseAutoencoder, site_from_json, site_to_json
from causal.results.tuned_lens import TunedLens
from causal.storage import PathLike, read_tensors, write_tensors


def save(fitted: Eraser | TunedLens | Site, path: PathLike) -> None:
    """Write an eraser, a tuned lens, or a site with directions.

    Args:
        fitted: One of them.
        path: The safetensors file.

    Returns:
        Nothing.

    Examples:
        >>> causal.concepts.save(Site("resid_pre", 4, directions=[1.0] * 768), "ones.safetensors")
    """
    if isinstance(fitted, Eraser | TunedLens):
        fitted.save(path)
    elif isinstance(fitted, Site) and fitted.directions is not None:
        stored = {"site": site_to_json(fitted._narrow(directions=None)), "classes": fitted.classes}
        write_tensors(path, "subspace", {"directions": fitted.directions}, stored)
    else:
        raise CausalError(
            f"Cannot save {fitted!r:.80}. Give an eraser, a lens, or a site with directions."
        )


def load(path: PathLike, *, features: SparseAutoencoder | None = None) -> Eraser | TunedLens | Site:
    """Read what `save` wrote.

    Args:
        path: The safetensors file.
        features: The autoencoder, if it was fitted on one's features.

    Returns:
        The eraser, the lens or the site.

    Examples:
        >>> causal.concepts.erase(model, sentences, last, number).save("number.safetensors")
        >>> causal.concepts.load("number.safetensors").rank
        1
    """
    kind, tensors, stored = read_tensors(path, "eraser", "subspace", "tuned_lens")
    if kind == "tuned_lens":
        return TunedLens(tensors["weight"], tensors["bias"], stored)
    site = site_from_json(stored["site"], features)
    if kind == "subspace":
        site, classes = site.replace(directions=tensors["directions"]), stored.get("classes")
        return site._narrow(classes=classes and tuple(classes))
    return Eraser(site, Shift(**tensors, push=stored["push"]), stored["info"])


def read_conllu(path: PathLike, column: str = "upos") -> Prompts:
    """Read a treebank.

    A sentence in which a word lacks its label is skipped, and a warning counts those. A lemma may
    be `_` itself.

    Args:
        path: A CoNLL-U file.
        column: The labels: `"upos"`, `"xpos"`, `"deprel"` or `"lemma"`.

    Returns:
        Its sentences, with their words apart and their labels as `data[column]`.

    Examples:
        >>> _ = Path("hi.conllu").write_text("1\\tHi\\thi\\tINTJ\\t_\\t_\\t0\\troot\\t_\\t_")
        >>> causal.concepts.read_conllu("hi.conllu").data
        {'upos': [['INTJ']]}
    """
    import conllu

    check_choice("column", column, ("upos", "xpos", "deprel", "lemma"))
    try:
        sentences = conllu.parse("\n".join(read_text(Path(path).expanduser()).splitlines()))
    except conllu.exceptions.ParseException as error:
        raise CausalError(f"{path} is not CoNLL-U: {error}. Correct it.") from None
    rows = [[word for word in sentence if isinstance(word["id"], int)] for sentence in sentences]
    rows = [words for words in rows if words]
    for number, words in enumerate(rows, 1):
        if any(word["id"] != place or len(word) < 10 for place, word in enumerate(words, 1)):
            raise CausalError(
                f"{path}, sentence {number}: number its words from 1, each with ten columns."
            )
    lacking = [_lacks(words, column) for words in rows]
    if any(lacking):
        cause = f"{sum(lacking)} of {len(rows)} sentences, first sentence {lacking.index(True) + 1}"
        if all(lacking):
            raise CausalError(
                f"{path}: {cause}, have words without a {column}. Use another column."
            )
        warn(f"{path}: skipped {cause}, in which a word has no {column}.")
        rows = [words for words, lacks in zip(rows, lacking, strict=True) if not lacks]
    if not rows:
        raise CausalError(f"{path} has no sentences. Give a CoNLL-U file.")
    texts = [" ".join("".join(word["form"].split()) for word in words) for words in rows]
    return Prompts(texts, data={column: [[word[column] for word in words] for words in rows]})


def _lacks(words: list[Any], column: str) -> bool:
    missing = [word[column] in (None, "_") for word in words]
    return all(missing) if column == "lemma" else any(missing)
