"""With `compile=True`, a model that is split between ranks decodes eagerly, and says so."""

import warnings

import pytest

from causal import Site, Zero
from tests.distributed.models import loaded, save
from tests.families import tokens

pytestmark = pytest.mark.slow


def decoded(path, sizes, compiles):
    """Returns the texts of `generate` and of `sample`, and the warnings."""
    model = loaded(path, **sizes)
    arguments = ([tokens(6), tokens(4, 1)], Zero(Site("head", 1, head=5)))
    options = {"max_new_tokens": 5, "eos_token_id": None, "compile": compiles}
    with warnings.catch_warnings(record=True, action="always") as caught:
        texts = model.generate(*arguments, **options), model.sample(*arguments, **options).text
    return texts, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("way", ["tp_size", "fsdp_size"])
def test_a_sharded_model_decodes_eagerly_and_says_so(two, folder, way):
    path = save("llama", folder)
    expected, _ = decoded(path, {}, False)
    (first_texts, messages), (second_texts, _) = two.run(decoded, path, {way: 2}, True)
    assert first_texts == second_texts == expected
    assert sum("sharded between processes" in message for message in messages) == 2
