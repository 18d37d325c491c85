"""The page's Markdown renderer, run in the browser."""

import pytest

from tests.support.browser import visit

RENDER = """async (texts) => {
    const { markdown } = await import("./static/markdown.js");
    return texts.map((text) => {
        const root = document.createElement("div");
        root.append(...markdown(text));
        for (const node of root.querySelectorAll("*")) {
            for (const name of ["dir", "tabindex", "title", "target", "rel"]) {
                node.removeAttribute(name);
            }
        }
        for (const caption of root.querySelectorAll(".code > div")) caption.remove();
        return root.innerHTML;
    });
}"""


def code(text):
    return f'<div class="code"><pre><code>{text}</code></pre></div>'


CASES = {
    "a\nb\n\nc": "<p>a\nb</p><p>c</p>",
    "# A *b*\n---": "<h3>A <em>b</em></h3><hr>",
    "**a *b* c** ~~d~~": "<p><strong>a <em>b</em> c</strong> <del>d</del></p>",
    "***a*** _b_": "<p><strong><em>a</em></strong> <em>b</em></p>",
    r"2 * 3 * 4, a_b_c, \*d\*, **open": "<p>2 * 3 * 4, a_b_c, \\*d\\*, **open</p>",
    r"2*3*4 __init__ \\server\a (a)*b*c": r"<p>2*3*4 __init__ \\server\a (a)*b*c</p>",
    "*args, **kwargs, src/*.py and */*": "<p>*args, **kwargs, src/*.py and */*</p>",
    "a\n\n    if b:\n        *c*": "<p>a</p>" + code("    if b:\n        *c*"),
    "def a():\n    return _b_": "<p>def a():\n    return _b_</p>",
    "1. a\n5. b": '<ol start="1"><li><p>a</p></li><li value="5"><p>b</p></li></ol>',
    "`*a* <b>` ``c`d``": "<p><code>*a* &lt;b&gt;</code> <code>c`d</code></p>",
    "```py\n# a\n\n  <b>\n```\nc": code("# a\n\n  &lt;b&gt;") + "<p>c</p>",
    "```\nstill open": code("still open"),
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "- a\n  - b\n- c": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul>",
    "3. a\n\n4. b\n\nc": '<ol start="3"><li><p>a</p></li><li><p>b</p></li></ol><p>c</p>',
    "1. a\n   ```\n   b\n   ```": f'<ol start="1"><li><p>a</p>{code("b")}</li></ol>',
    "|a|b|\n|-|-:|\n|c\\|d|e|": '<div class="table"><table>'
    '<thead><tr><th>a</th><th class="end">b</th></tr></thead>'
    '<tbody><tr><td>c|d</td><td class="end">e</td></tr></tbody></table></div>',
    "[a](http://localhost/b_(c))": '<p><a href="http://localhost/b_(c)">a</a></p>',
    "http://localhost/a.": '<p><a href="http://localhost/a">http://localhost/a</a>.</p>',
    "![a](http://localhost/b.png)": '<p><a href="http://localhost/b.png">a</a></p>',
    "[a](javascript:alert(1))": "<p>[a](javascript:alert(1))</p>",
    "[a](data:text/html,b) [c](/v1/models)": "<p>[a](data:text/html,b) [c](/v1/models)</p>",
    "<img src=a onerror=b> &amp;": "<p>&lt;img src=a onerror=b&gt; &amp;amp;</p>",
}


@pytest.fixture(scope="module")
def render(browser, server):
    with visit(browser, server.url) as page:
        yield lambda *texts: page.evaluate(RENDER, texts)


@pytest.mark.parametrize("text", CASES)
def test_markdown(render, text):
    assert render(text) == [CASES[text]]


def test_a_reply_renders_wherever_it_is_cut(render):
    whole = "\n\n".join(CASES)
    assert all(render(*(whole[:end] for end in range(1, len(whole)))))


@pytest.mark.parametrize("mark", ["> ", "- ", "1. ", "*a ", "_a ", "`", "[", "[a](", "~~a ", "|"])
def test_a_model_stuck_on_one_mark_does_not_break_the_page(render, mark):
    [shown] = render(mark * 20_000 + "\nend")
    assert "end" in shown
