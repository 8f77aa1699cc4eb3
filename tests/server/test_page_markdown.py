"""What the chat page makes of a model's text."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import ask, chromium, last_answer, model, open_chat, scripted_server, watched_page

# Gives each text in turn to one view, and returns its elements in a short form: p(some |em(text)).
OUTLINE = """async (texts) => {
    const { MarkdownView } = await import("./page/markdown-view.js");
    const root = document.createElement("div");
    const view = new MarkdownView(root);
    for (const text of texts) view.show(text);

    const outlineAll = (parent) => Array.from(parent.childNodes, outline).join("|");
    function outline(node) {
        if (node instanceof Text) return node.data;
        if (node.matches(".table")) return outlineAll(node);
        if (node.matches(".code-block")) {
            return `pre[${node.querySelector(".language").textContent}](${node.querySelector("code").textContent})`;
        }
        const detail = node.href ?? node.start ?? node.className.replace(/align-(start)?/, "");
        return `${node.localName}${detail === "" ? "" : `[${detail}]`}(${outlineAll(node)})`;
    }
    return outlineAll(root);
}"""

# In these, @/ stands for the address of the scripted server.
EXAMPLES = {
    "one\ntwo\n\nthree": "p(one\ntwo)|p(three)",
    "one\r\n\r\n# two\r\n": "p(one)|h2(two)",
    "# A #\n### C#\n###### F\n#tag": "h2(A)|h4(C#)|h6(F)|p(#tag)",
    "Title\n===\nPart\n---": "h2(Title)|h3(Part)",
    "a\n\n---\n* * *": "p(a)|hr()|hr()",
    "*a* **b** _c_ __d__ ~~e~~": "p(em(a)| |strong(b)| |em(c)| |strong(d)| |del(e))",
    "***both*** **a *b* c**": "p(em(strong(both))| |strong(a |em(b)| c))",
    "*a**b**c*": "p(em(a|strong(b)|c))",
    "2 * 3 * 4, snake_case_name, ~5 or ~6, **open": "p(2 * 3 * 4, snake_case_name, ~5 or ~6, **open)",
    "**注意：**这里": "p(strong(注意：)|这里)",
    r"\*a\* C:\dir": r"p(*a* C:\dir)",
    "`*a*` `` b`c `` `open": "p(code(*a*)| |code(b`c)| `open)",
    "```py\nif a:\n\t*b*\n\n```\nafter": "pre[py](if a:\n\t*b*\n)|p(after)",
    "````md\n```\ninner\n```\n````": "pre[md](```\ninner\n```)",
    "text\n~~~\nnot closed": "p(text)|pre[](not closed)",
    "text\n\n    indented\n      more": "p(text)|pre[](indented\n  more)",
    "- a\n  - b\n    - c\n- d": "ul(li(p(a)|ul(li(p(b)|ul(li(p(c))))))|li(p(d)))",
    "3. a\nlazy\n\n4. b\n  - c\n\nafter": "ol[3](li(p(a\nlazy))|li(p(b)|ul(li(p(c)))))|p(after)",
    "1. Run:\n   ```sh\n   ls\n\n     - x\n   ```\nafter": "ol[1](li(p(Run:)|pre[sh](ls\n\n  - x)))|p(after)",
    "- a\n1. b\n\n-1 is less": "ul(li(p(a)))|ol[1](li(p(b)))|p(-1 is less)",
    "> a\n>\n> > b\n> - c": "blockquote(p(a)|blockquote(p(b))|ul(li(p(c))))",
    "text\n| a | b |\n|:-:|--:|\n| `x\\|y` | 2 | 3 |\nafter": (
        "p(text)|table(thead(tr(th[center](a)|th[end](b)))|tbody(tr(td[center](code(x|y))|td[end](2 | 3))))|p(after)"
    ),
    "a | b\n--|-x": "p(a | b\n--|-x)",
    '[*a*](@/x_(y) "title") [b] [c](<@/d e>)': "p(a[@/x_(y)](em(a))| [b] |a[@/d%20e](c))",
    "(see @/a_b_c). <@/d> **@/e**": "p((see |a[@/a_b_c](@/a_b_c)|). |a[@/d](@/d)| |strong(a[@/e](@/e)))",
    "[@/a](@/b)": "p(a[@/b](span(@/a)))",
    "[write](mailto:me@localhost)": "p(a[mailto:me@localhost](write))",
    "![cat](@/cat.png)": "p(a[@/cat.png](Image: cat))",
    "[a](javascript:alert(1)) [b](/path)": "p(span(a)| |span(b))",
    "<b>a</b> &lt;": "p(<b>a</b> &lt;)",
}

RUN = 50_000
PATHOLOGICAL = {
    "stars": "*" * RUN + "a" + "*" * RUN,
    "open emphasis": "*a _b " * RUN,
    "closers without openers": "_a " * RUN + "a* " * RUN,
    "nested emphasis": "*a " * RUN + "b" + " a*" * RUN,
    "brackets": "[" * RUN + "a" + "]" * RUN,
    "nested links": "![" * RUN + "a" + "](b)" * RUN,
    "open links": "[a](" * RUN + '[a](b "' * RUN + "[a](<" * RUN,
    "backticks": "`" * RUN + "a`" + "".join("`" * length + " " for length in range(2, 600)),
    "quotes": ">" * RUN + " a",
    "lists": "- 1. > " * RUN + "a",
    "staircase": "".join(" " * (2 * depth) + "- a\n" for depth in range(500)),
    "spaces": "# a" + " " * RUN * 4 + "b\n" + " " * RUN * 4 + "c [a](" + " " * RUN * 4 + "d",
    "wide table": "|a" * RUN + "\n" + "|-" * RUN + "\n" + "|\n" * RUN,
    "addresses": "<http://" * RUN + "http://" + ")" * RUN,
}


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        yield server


@pytest.fixture(scope="module")
def page(server):
    with chromium() as browser, watched_page(browser, server.url) as page:
        open_chat(page, server.url)
        yield page


@pytest.mark.parametrize("example", EXAMPLES)
def test_markdown_becomes_these_elements(page, server, example):
    text = example.replace("@/", server.url)
    assert page.evaluate(OUTLINE, [text]) == EXAMPLES[example].replace("@/", server.url)


@pytest.mark.parametrize("separator", ["\n", "\n\n"])
def test_text_that_arrives_letter_by_letter_ends_as_if_it_came_whole(page, server, separator):
    closed_examples = [example for example in EXAMPLES if "not closed" not in example]
    text = separator.join(closed_examples).replace("@/", server.url)
    beginnings = [text[:length] for length in range(len(text) + 1)]
    assert page.evaluate(OUTLINE, beginnings) == page.evaluate(OUTLINE, [text])


def test_another_text_replaces_all_of_the_first(page):
    assert page.evaluate(OUTLINE, ["a\n\nb\n\nc\n\nd\n\ne", "# f"]) == "h2(f)"


@pytest.mark.parametrize("name", PATHOLOGICAL)
def test_pathological_markdown_stays_shallow_and_what_follows_is_shown(page, name):
    depth, last_block = page.evaluate(
        """async (text) => {
            const { MarkdownView } = await import("./page/markdown-view.js");
            const root = document.createElement("div");
            new MarkdownView(root).show(text);
            const depthOf = (node) => [...node.children].reduce((most, child) => Math.max(most, 1 + depthOf(child)), 0);
            return [depthOf(root), root.lastChild.outerHTML];
        }""",
        PATHOLOGICAL[name] + "\n\n**The end**",
    )
    assert depth < 50
    assert last_block == "<p><strong>The end</strong></p>"


def test_hostile_text_stays_text_wherever_it_comes_from(page, server):
    trap = f"{server.url}trap"
    html = f'<img src="{trap}" onerror="document.title=1"><script src="{trap}"></script><iframe src="{trap}"></iframe>'
    markdown = "\n\n".join(
        [
            html,
            f'<style>@import "{trap}";</style><svg onload="document.title=1"><a href="{trap}">',
            f"![picture]({trap}) ![](data:image/gif;base64,R0lGOD) [![inner]({trap})]({trap})",
            "[a](javascript:document.title=1) [b](JaVaScRiPt:1) [c](<java\tscript:1>) [d](data:text/html,x)",
            f"[e](\x01javascript:1) [f](blob:{trap}) [g]({trap.removeprefix('http:')}) <javascript:1>",
            f'[h]({trap}"onmouseover="document.title=1)',
            f'```"><img/src="{trap}">\n</code></pre>{html}\n```',
            f"| {html} |\n|-|\n| {html} |",
        ]
    )
    server.models = [model(html), model(f"another/{html}")]
    open_chat(page, server.url)
    stream = server.next_stream().think(markdown).write(markdown)
    stream.event({"error": {"message": html}}).break_off()
    ask(page, html)
    page.reload()
    page.get_by_text("Reasoning").click()

    for place in ["option", ".question", ".reasoning p", ".content p", ".content td", ".answer .notice p"]:
        expect(page.locator(place).first).to_have_text(html)
    expect(page.locator("#chats a")).to_contain_text(f'<img src="{trap}"')
    expect(last_answer(page).get_by_role("link", name="Image: picture")).to_have_count(2)
    expect(page.locator("#messages, #chats, #model").locator("img, script, iframe, style")).to_have_count(0)
    links = last_answer(page).locator("a").evaluate_all("links => links.map(a => [a.href, a.rel, a.target])")
    assert all(href.startswith(trap) for href, _, _ in links)
    assert {(rel, target) for _, rel, target in links} == {("noopener noreferrer", "_blank")}
    attributes = page.locator(".markdown *").evaluate_all("all => all.flatMap(each => each.getAttributeNames())")
    assert not [name for name in attributes if name.startswith("on") or name in ("src", "style")]
    assert not [path for path in server.paths if "trap" in path]
