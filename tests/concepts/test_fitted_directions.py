"""Whatever was fitted serves as the directions of a site."""

import pytest
import torch
import xarray as xr

import causal
from causal import Add, CausalError, Pairs, Site, Zero, concepts
from tests.concepts.test_concepts import IDS, LAST, USED
from tests.conftest import close
from tests.families import tiny

ELSEWHERE = Site("resid_post", 2)


def fitted(name):
    """The thing, and its one direction."""
    model, ids = tiny("llama"), IDS[:80]
    if name == "direction":
        return (site := concepts.direction(model, ids, LAST, USED[:80])), site.directions[0]
    if name == "eraser":
        return (eraser := concepts.erase(model, ids, LAST, USED[:80])), eraser.function.writes[0]
    if name == "alignment":
        found = concepts.align(model, Pairs(ids[:8], ids[8:16], 3, 4), LAST, steps=1)
        return found, torch.tensor(found.dataset["directions"].values[0])
    basis = concepts.basis(model, ids, LAST, size=4, steps=2)
    return basis.site(2), basis.decode(torch.eye(4)[2]) - basis.decode(torch.zeros(4))


@pytest.mark.parametrize("name", ["direction", "eraser", "alignment", "feature"])
def test_it_gives_its_direction_to_a_site_in_another_layer(name):
    model, (thing, vector) = tiny("llama"), fitted(name)
    stream, unit = model.run(IDS[:3], record=ELSEWHERE)[ELSEWHERE], (vector / vector.norm()).float()
    for given in (thing, [thing], xr.DataArray(vector.numpy())):
        erased = model.run(IDS[:3], Zero(Site("resid_post", 2, directions=given)), ELSEWHERE)
        close(erased[ELSEWHERE], stream - (stream @ unit)[..., None] * unit)
    close(model.run(IDS[:3], Add(ELSEWHERE, thing), ELSEWHERE)[ELSEWHERE], stream + vector)


def test_a_directions_classes_go_with_it():
    site, _ = fitted("direction")
    assert Site("mlp_out", 0, directions=site).classes == (0, 1)
    assert ELSEWHERE.replace(directions=site).classes == (0, 1)


def test_what_has_no_single_set_of_directions_is_refused():
    model, layers = tiny("llama"), LAST.replace(layer=[0, 1])
    for given, message in (
        (concepts.direction(model, IDS, layers, USED), "different layers"),
        (concepts.probe(model, IDS, layers, USED), r"\.site\(layer\)"),
        (LAST, "has no directions"),
        ("happy", "takes vectors"),
        ([torch.ones(2), torch.ones(3)], "of one width"),
    ):
        with pytest.raises(CausalError, match=message):
            Site("resid_post", 2, directions=given)
    with pytest.raises(CausalError, match="has 2 directions"):
        Add(LAST, concepts.direction(model, IDS, LAST, IDS[:, -1] % 3))


def test_an_eraser_is_fitted_again_from_its_file(tmp_path):
    eraser, _ = fitted("eraser")
    eraser.save(tmp_path / "eraser.safetensors")
    again = concepts.load(tmp_path / "eraser.safetensors").rerun(tiny("llama"))
    close(again.directions, eraser.directions)


def test_steering_takes_a_fitted_direction_and_names_its_class():
    def steered(direction):
        options = {"controls": 0, "max_new_tokens": 2, "do_sample": False}
        return causal.steer(tiny("llama"), IDS[:2], ELSEWHERE, direction, [3], **options)

    eraser, vector = fitted("eraser")
    assert steered(eraser).to_frame().equals(steered(vector).to_frame())
    assert steered(fitted("direction")[0]).info["title"].endswith("toward 1")
