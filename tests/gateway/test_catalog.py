import pytest

from backends.errors import NotFoundError
from gateway.catalog import Catalog
from gateway.config.loading import load_config

COMPOSED, DECOMPOSED = "mar\u00e9e", "mare\u0301e"


@pytest.mark.parametrize("served", [COMPOSED, DECOMPOSED])
def test_a_name_is_found_however_its_accents_are_encoded(served):
    catalog = Catalog(load_config({"model": served}, {}).backends)
    assert catalog.resolve(COMPOSED) == catalog.resolve(DECOMPOSED) == served
    with pytest.raises(NotFoundError, match="does not exist"):
        catalog.resolve("maree")
