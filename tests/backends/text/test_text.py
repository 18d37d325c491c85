import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.text.detokenizer import Detokenizer
from backends.text.stops import StopFilter
from backends.text.tokenizer import Tokenizer

words = st.text("abc", min_size=1, max_size=4)


@given(st.lists(st.text("abc", max_size=4), max_size=12), st.lists(words, max_size=3))
def test_stop_strings_do_not_depend_on_how_text_is_split(pieces, stops):
    whole, emitted, stopper = "".join(pieces), "", StopFilter(stops)
    for piece in pieces:
        emitted += stopper.push(piece)
        if stopper.match:
            break
    ends = (whole[:end] for end in range(len(whole) + 1))
    seen = next((text for text in ends if text.endswith(tuple(stops))), None)
    expected = whole if seen is None else min((seen.removesuffix(s) for s in stops), key=len)
    assert emitted + stopper.flush() == expected


def test_only_a_possible_stop_string_is_held_back():
    stopper = StopFilter(["</end>"])
    assert [stopper.push(piece) for piece in ("a <", "/e", "x <b")] == ["a ", "", "</ex <b"]


@pytest.fixture(scope="module")
def tokenizer(smol_tokenizer):
    return Tokenizer(smol_tokenizer)


@given(st.lists(st.integers(0, 400) | st.integers(0, 49151), max_size=20))
def test_streamed_text_equals_the_tokenizers_own(tokenizer, ids):
    decoder = Detokenizer(tokenizer, hidden=frozenset(), starts_text=True)
    assert "".join(map(decoder.push, ids)) + decoder.flush() == tokenizer.decode(ids)


def test_a_typed_bos_is_not_doubled(smol):
    from transformers import AutoTokenizer

    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(smol, add_bos_token=True))
    plain, typed = (tokenizer.encode(t, add_special_tokens=True) for t in ("Hi", "<|im_start|>Hi"))
    assert plain == typed
    assert plain.count(1) == 1


@pytest.mark.parametrize("unit", ["1", "tide mill ", "水", " ", "a"])
def test_a_long_text_is_ruled_out_early_and_never_wrongly(smol_tokenizer, unit):
    tokenizer, text = Tokenizer(smol_tokenizer), unit * (600_000 // len(unit))
    count = len(tokenizer.encode(text, add_special_tokens=False))
    assert not tokenizer.surely_exceeds(text, count)
    assert tokenizer.surely_exceeds(text, count - 300)
