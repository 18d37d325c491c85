"""A picture that a tool returns, such as a PDF's scanned page, keeps its place in the result."""

import pytest

from backends.chat.templates.template import ChatTemplate
from backends.contract.request import Chat
from tests.support.dialects import ROUND_TRIP
from tests.support.templates import model_of


@pytest.mark.parametrize(
    ("name", "marker"),
    [
        # Its template writes the marker itself. The others write one only for a user.
        ("Qwen3.5-4B", "<|vision_start|><|image_pad|><|vision_end|>"),
        ("gemma-4", "<|image|>"),
        ("Mistral-Small-3.2", "[IMG]"),
        ("Ministral-3", "[IMG]"),
    ],
)
def test_a_results_picture_gets_one_marker(name, marker):
    template = ChatTemplate(model_of(name).tokenizer, {}, {"image": "image"})
    content = [
        {"type": "text", "text": "Page one."},
        {"type": "image_url", "image_url": "QUJD"},
        {"type": "text", "text": "Page two."},
    ]
    chat = Chat([*ROUND_TRIP[:-1], ROUND_TRIP[-1] | {"content": content}])
    prompt = template.render(chat, with_media=True).text
    assert f"Page one.{marker}Page two." in prompt
    assert prompt.count(marker) == 1
