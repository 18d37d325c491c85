import json
import shutil

import pytest

RENAMED = {
    "<repo_name>": "</think>",
    "<reponame>": "<fim_prefix>",
    "<filename>": "<fim_suffix>",
    "<gh_stars>": "<fim_middle>",
}


@pytest.fixture(scope="session")
def thinker(tiny_chat, tmp_path_factory):
    """Its template opens a think block, and it has the tokens to fill in the middle. A bias
    makes it write one of them."""
    from tests.support.server import Server  # The GPU tests load this file without its packages.

    folder = shutil.copytree(tiny_chat, tmp_path_factory.mktemp("thinker") / "model")
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    for path in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
        text = path.read_text()
        for old, new in RENAMED.items():
            text = text.replace(old, new)
        path.write_text(text)
    (template := folder / "own.jinja").write_bytes(
        "{% for m in messages %}{{ m.content }}{% endfor %}\r\n<think>".encode("utf-8-sig")
    )
    with Server(folder, "--chat-template", template) as running:
        running.ids = {RENAMED.get(each["content"], each["content"]): each["id"] for each in added}
        running.closing_tag = running.ids["</think>"]
        yield running
