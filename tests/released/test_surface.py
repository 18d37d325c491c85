"""Whatever a release had, every later one has. Add to `surface.txt` at a release; never remove."""

from pathlib import Path

from tests.released.surface import surface


def test_nothing_that_was_released_is_gone(server):
    lines = Path(__file__).with_name("surface.txt").read_text().splitlines()
    released = {place: set(names.split()) for place, names in (each.split(" = ") for each in lines)}
    current = surface(server)
    gone = {place: names - current.get(place, set()) for place, names in released.items()}
    assert {place: names for place, names in gone.items() if names} == {}
