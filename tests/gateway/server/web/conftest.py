import pytest
from playwright.sync_api import expect

from tests.gateway.server.web.upstream import upstream_url
from tests.support.browser import KEY, chromium, enter_key, visit
from tests.support.in_process import InProcessServer
from tests.support.plugin import install_parrot
from tests.support.scripted import Script
from tests.support.server import Server
from tests.support.stand_in import CHATML, placing_stand_ins, write_stand_in


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="session")
def parrots(tmp_path_factory):
    """Two models that repeat what they are told, slowly, behind a key."""
    folder = tmp_path_factory.mktemp("parrots")
    entry = '[[backends]]\nkind = "parrot"\nserved_model_name = ["{}"]\npause = 0.03\n'
    (folder / "config.toml").write_text(entry.format("polly") + entry.format("<i>kea</i>"))
    arguments = ("--config", folder / "config.toml", "--api-key", KEY)
    with Server(*arguments, env=install_parrot(folder)) as running:
        running.http.headers["authorization"] = f"Bearer {KEY}"
        yield running


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    """Serves `scripted`, which follows the server's `script`, and an upstream's two models."""
    folder = tmp_path_factory.mktemp("weightless")
    # A template that knows the tags is what makes a model one that thinks.
    template = CHATML.replace("message.content", "message.content.split('</think>')[-1]")
    write_stand_in(folder / "model", template, ["<think>", "</think>"], script=folder)
    script = Script(folder)
    script.says("Fine.")
    config = f'[[backends]]\nmodel = "{folder / "model"}"\nserved_model_name = "scripted"\n'
    with upstream_url() as url, placing_stand_ins():
        for name in ("sight", "blind"):
            config += f'[[backends]]\nkind = "upstream"\nurl = "{url}"\n'
            config += f'model = "{name}"\nserved_model_name = "{name}"\n'
        (folder / "config.toml").write_text(config)
        with InProcessServer(folder / "config.toml") as running:
            running.script = script
            yield running


@pytest.fixture
def script(weightless):
    weightless.script.says("Fine.")
    return weightless.script


@pytest.fixture
def tab(browser, weightless, script):
    with visit(browser, weightless.url) as opened:
        expect(opened.get_by_role("status")).to_have_text("Ready")
        yield opened


@pytest.fixture
def page(browser, server):
    with visit(browser, server.url) as opened:
        expect(opened.get_by_role("status")).to_have_text("Ready")
        opened.get_by_label("Temperature").fill("0")
        opened.get_by_label("Max tokens").fill("12")
        yield opened


@pytest.fixture
def parrot_page(browser, parrots):
    with visit(browser, parrots.url) as opened:
        enter_key(opened, KEY)
        expect(opened.get_by_role("status")).to_have_text("Ready")
        yield opened
