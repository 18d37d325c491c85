import pytest
from playwright.sync_api import expect

from tests.support.browser import KEY, chromium, enter_key, visit
from tests.support.plugin import install_parrot
from tests.support.server import Server


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def parrots(tmp_path_factory):
    """Two models that repeat what they are told, slowly, behind a key."""
    folder = tmp_path_factory.mktemp("parrots")
    entry = '[[backends]]\nkind = "parrot"\nserved_model_name = ["{}"]\npause = 0.03\n'
    (folder / "config.toml").write_text(entry.format("polly") + entry.format("<i>kea</i>"))
    arguments = ("--config", folder / "config.toml", "--api-key", KEY)
    with Server(*arguments, env=install_parrot(folder)) as running:
        running.http.headers["authorization"] = f"Bearer {KEY}"
        yield running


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
