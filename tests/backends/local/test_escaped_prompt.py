import json
from array import array

from transformers import AutoTokenizer

from backends.local.escaped_prompt import EscapedPrompt
from backends.text.tokenizer import Tokenizer

FILE = (
    'def greet(name):\n    """Say it."""\n\treturn "Grüß dich,\\n" + name\n\nprint(greet("you"))\n'
)


def test_a_file_is_drafted_as_a_json_string_has_it(smol):
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(smol))
    prompt = EscapedPrompt(tokenizer, tokenizer.encode(FILE * 2, add_special_tokens=False))
    reply = array(
        "i", tokenizer.encode(json.dumps(FILE, ensure_ascii=False), add_special_tokens=False)
    )
    match = prompt.find(reply[:5], limit=20)
    assert (match.length, match.draft) == (4, reply[5:25])
    assert not prompt.find(array("i", tokenizer.encode_piece("No such text")), limit=20).draft
