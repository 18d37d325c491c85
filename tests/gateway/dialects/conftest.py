import pytest

_THINKING_TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}\r\n<think>"


@pytest.fixture(scope="session")
def thinker(in_process, tmp_path_factory):
    """Its template opens a think block, and it has the tokens to fill in the middle. A bias
    makes it write one of them."""
    from tests.support.stand_in import write_stand_in

    folder = tmp_path_factory.mktemp("thinker")
    markers = ["</think>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
    tokenizer = write_stand_in(folder, markers=markers)
    template = folder / "own.jinja"
    template.write_bytes(_THINKING_TEMPLATE.encode("utf-8-sig"))
    with in_process(f'[[backends]]\nmodel = "{folder}"\nchat_template = "{template}"') as running:
        running.ids = tokenizer.get_added_vocab()
        running.closing_tag = running.ids["</think>"]
        yield running


@pytest.fixture(scope="session")
def _scripted_server(in_process, tmp_path_factory):
    from tests.support.scripted import CONTEXT, TEMPLATES, Script
    from tests.support.stand_in import write_stand_in
    from tests.support.templates import EOS, model_of, source_of

    folder = tmp_path_factory.mktemp("scripted")
    config = ""
    for name, template in TEMPLATES.items():
        markers = [token.content for token in model_of(template).tokenizer.added.values()]
        special = {"bos_token": "<s>", "eos_token": EOS}
        write_stand_in(
            folder / name, source_of(template), markers, context=CONTEXT, script=folder, **special
        )
        config += f'[[backends]]\nmodel = "{folder / name}"\n'
        config += f'served_model_name = "{name}"\nlazy = true\n'
    with in_process(config) as running:
        running.script = Script(folder)
        yield running


@pytest.fixture
def scripted(_scripted_server):
    """A server whose models have real templates, and say what `.script.says` tells them to.
    Call it with a name from `tests.support.scripted.TEMPLATES`."""
    _scripted_server.script.says("Fine.")

    def loaded(name):
        """So that the prompt of its warm-up is not among a test's own."""
        model = _scripted_server.asking(name)
        model.post("/tokenize", prompt="a")
        model.script.says("Fine.")
        return model

    return loaded
