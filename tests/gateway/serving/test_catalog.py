import pytest

from backends.contract.errors import NotFoundError
from backends.contract.request import GenerationRequest
from gateway.config.loading import load_config
from gateway.serving.balancing import candidates
from gateway.serving.catalog import Catalog

pytestmark = pytest.mark.in_process

COMPOSED, DECOMPOSED = "mar\u00e9e", "mare\u0301e"


@pytest.mark.parametrize("served", [COMPOSED, DECOMPOSED])
def test_a_name_is_found_however_its_accents_are_encoded(served):
    catalog = Catalog(load_config({"model": served}, {}).backends, 1)
    assert catalog.resolve(COMPOSED) == catalog.resolve(DECOMPOSED) == served
    with pytest.raises(NotFoundError, match="does not exist"):
        catalog.resolve("maree")


@pytest.mark.parametrize("index", [0, 1])
async def test_a_backend_that_hands_over_is_tried_last(index):
    entries = Catalog(load_config({"model": "m", "lazy": True}, {}).backends * 2, 1).entries
    await entries[index].hand_over()
    assert candidates(entries, GenerationRequest(["a"])) == [entries[1 - index], entries[index]]
