"""Saved erasers and subspaces, and labelled text."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from causal.concepts.erasure import Eraser, Shift
from causal.data.prompts import Prompts
from causal.data.tables import read_text
from causal.errors import CausalError, check_choice, warn
from causal.hooks.sites import Site, site_from_json, site_to_json
from causal.results.storage import PathLike, read_tensors, write_tensors


def save(fitted: Eraser | Site, path: PathLike) -> None:
    """Write an eraser, or a site with directions, as safetensors."""
    if isinstance(fitted, Eraser):
        shift = fitted.function
        tensors = {"reads": shift.reads, "writes": shift.writes, "centre": shift.centre}
        write_tensors(
            path,
            "eraser",
            tensors,
            {"site": site_to_json(fitted.site), "push": shift.push, "info": fitted.info},
        )
    elif isinstance(fitted, Site) and fitted.directions is not None:
        where = site_to_json(fitted._narrow(directions=None))
        write_tensors(
            path,
            "subspace",
            {"directions": fitted.directions},
            {"site": where, "classes": fitted.classes},
        )
    else:
        raise CausalError(f"Cannot save {fitted!r:.80}. Give an eraser, or a site with directions.")


def load(path: PathLike, *, features: Any = None) -> Any:
    """Read an eraser or a subspace. One on an autoencoder's features needs it as `features`."""
    kind, tensors, stored = read_tensors(path, "eraser", "subspace")
    site = site_from_json(stored["site"], features)
    if kind == "subspace":
        classes = stored.get("classes")
        return site.replace(directions=tensors["directions"])._narrow(
            classes=classes and tuple(classes)
        )
    return Eraser(site, Shift(**tensors, push=stored["push"]), stored["info"])


def read_conllu(path: PathLike, column: str = "upos") -> Prompts:
    """A treebank's sentences, with words apart and their `column` as `data[column]`.

    A sentence in which a word lacks its label is skipped, and a warning counts those. A lemma may
    be `_` itself.
    """
    import conllu

    check_choice("column", column, ("upos", "xpos", "deprel", "lemma"))
    try:
        sentences = conllu.parse("\n".join(read_text(Path(path).expanduser()).splitlines()))
    except conllu.exceptions.ParseException as error:
        raise CausalError(f"{path} is not CoNLL-U: {error}. Correct it.") from None
    rows = [
        own
        for sentence in sentences
        if (own := [word for word in sentence if isinstance(word["id"], int)])
    ]
    for number, words in enumerate(rows, 1):
        if [word["id"] for word in words] != list(range(1, len(words) + 1)) or any(
            len(word) < 10 for word in words
        ):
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
