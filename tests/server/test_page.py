"""The chat page in Chromium, against a scripted server."""

import json
import mimetypes
import re

import pytest
from playwright.sync_api import Error as BrowserError
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.testclient import TestClient

from einloom._server.chat_page import page_routes
from tests.support.browser import (
    PATIENCE_SECONDS,
    PLAIN_HTTP_HOST,
    ask,
    button,
    chromium,
    error_body,
    last_answer,
    message_box,
    model,
    open_chat,
    scripted_server,
    send,
    wait_for_answer,
    watched_page,
    watching,
)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared_server():
    with scripted_server() as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.reset()
    return shared_server


@pytest.fixture(scope="module")
def shared_tab(browser):
    """Starting a tab takes longer than most tests do."""
    return browser.new_context(viewport={"width": 900, "height": 600}, reduced_motion="reduce").new_page()


@pytest.fixture
def blank_page(shared_tab, server):
    with watching(shared_tab.context, server.url):
        yield shared_tab
        for other_tab in shared_tab.context.pages[1:]:
            other_tab.close()
        shared_tab.goto(f"{server.url}page/icon.svg")  # of the same origin, but with no script that would save again
        shared_tab.evaluate("localStorage.clear(); sessionStorage.clear()")
        shared_tab.context.set_offline(False)


@pytest.fixture
def page(blank_page, server):
    open_chat(blank_page, server.url)
    return blank_page


def content(page):
    return last_answer(page).locator(".content")


def chat_titles(page):
    return page.get_by_role("navigation").get_by_role("link")


def last_messages(server):
    return [message["content"] for message in server.requests[-1]["messages"]]


def another_tab(page, url):
    tab = page.context.new_page()
    open_chat(tab, url)
    return tab


def pasted(page):
    message_box(page).fill("")
    message_box(page).press("ControlOrMeta+v")
    return message_box(page).input_value()


def tab_to(page, target, key="Tab"):
    for _ in range(20):
        page.keyboard.press(key)
        if target.evaluate("element => element === document.activeElement"):
            break
    expect(target).to_be_focused()
    expect(target).to_have_css("outline-style", "solid")


# Serving


def test_files_have_their_types_and_guards_whatever_the_system_says(monkeypatch):
    mimetypes.init()
    monkeypatch.setitem(mimetypes.types_map, ".js", "text/plain")
    client = TestClient(Starlette(routes=page_routes()))
    types = {"/": "text/html", "/page/main.js": "text/javascript", "/page/style.css": "text/css"}
    for path, content_type in (types | {"/page/icon.svg": "image/svg+xml"}).items():
        headers = client.get(path).headers
        assert headers["content-type"].startswith(content_type)
        assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(headers["content-security-policy"].split("; "))
        assert headers["x-content-type-options"] == "nosniff"
        assert headers["referrer-policy"] == "no-referrer"
        assert headers["cache-control"] == "no-cache"
    for path in ["/page/missing.js", "/page/..%2Fchat_page.py"]:
        assert client.get(path).status_code == 404


def test_the_browser_itself_refuses_to_parse_a_string_as_html(shared_tab, server):
    shared_tab.goto(server.url)
    with pytest.raises(BrowserError, match="TrustedHTML"):
        shared_tab.evaluate("document.body.innerHTML = '<b>text</b>'")
    shared_tab.goto("about:blank")


def test_the_page_stays_under_a_path_prefix_and_keeps_its_chats_apart(blank_page, server):
    open_chat(blank_page, f"{server.url}proxy/")
    ask(blank_page, "Hello")
    expect(content(blank_page)).to_have_text("Fine.")
    assert all(path.startswith("/proxy/") for path in server.paths)
    open_chat(blank_page, server.url)
    expect(chat_titles(blank_page)).to_have_count(0)


# Answers


def test_an_answer_is_shown_as_it_arrives_however_its_bytes_are_split(page, server):
    stream = server.next_stream().raw(": keep-alive\n\n").write("One")
    send(page, "Count")
    expect(content(page)).to_have_text("One")
    expect(message_box(page)).to_be_empty()

    before, after = 'data: {"choices": [{"delta": {"content": " thrée"}}]}\r\n\r\n'.encode().split(b"\xa9")
    stream.write(" two").raw(before)
    expect(content(page)).to_have_text("One two")
    stream.raw(b"\xa9" + after).finish("length")
    expect(last_answer(page)).to_contain_text("cut off at the length limit")
    expect(content(page)).to_have_text("One two thrée")
    assert server.requests == [
        {
            "model": "acme/small",
            "messages": [{"role": "user", "content": "Count"}],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ]


def test_speed_is_the_servers_count_over_the_time_since_the_first_text(page, server):
    def set_clock(seconds):
        page.evaluate("seconds => { performance.now = () => seconds * 1000; }", seconds)

    stream = server.next_stream()
    set_clock(0)
    send(page, "Go")
    set_clock(10)
    stream.write("First")
    expect(content(page)).to_have_text("First")
    set_clock(11)
    stream.write(" second").write(" third")
    expect(page.locator(".figures")).to_have_text("about 2 tokens/s · small")
    set_clock(14)
    stream.finish(tokens=51)
    expect(page.locator(".figures")).to_have_text("12.5 tokens/s · 51 tokens · small")


def test_reasoning_is_folded_stays_open_once_opened_and_is_sent_back(page, server):
    stream = server.next_stream().think("Let me see.")
    send(page, "Why?")
    reasoning = page.locator(".reasoning .markdown")
    expect(page.get_by_text("Thinking…")).to_be_visible()
    expect(reasoning).to_be_hidden()
    page.get_by_text("Thinking…").click()
    stream.think(" Yes.").write("Because.").finish()
    wait_for_answer(page)
    expect(reasoning).to_be_visible()
    expect(reasoning).to_have_text("Let me see. Yes.")

    ask(page, "Really?")
    earlier_answer = server.requests[-1]["messages"][1]
    assert earlier_answer == {"role": "assistant", "content": "Because.", "reasoning_content": "Let me see. Yes."}


def test_stop_hangs_up_and_keeps_the_text_and_regenerate_replaces_it(page, server):
    stream = server.next_stream().write("Once upon")
    send(page, "A story")
    expect(content(page)).to_have_text("Once upon")
    button(page, "Stop").click()
    expect(last_answer(page)).to_contain_text("Stopped.")
    expect(content(page)).to_have_text("Once upon")
    assert stream.closed.wait(PATIENCE_SECONDS)

    server.next_error(429, "Too busy.")
    button(page, "Regenerate").click()
    expect(last_answer(page)).to_contain_text("Too busy.")
    expect(content(page)).to_have_text("Once upon")

    button(page, "Try again").click()
    expect(page.locator(".content")).to_have_text(["Fine."])
    assert last_messages(server) == ["A story"]


@pytest.mark.parametrize("host", ["127.0.0.1", PLAIN_HTTP_HOST])
def test_code_and_whole_answers_can_be_copied(blank_page, server, host):
    page = blank_page
    open_chat(page, server.url.replace("127.0.0.1", host))
    assert page.evaluate("'clipboard' in navigator") == (host != PLAIN_HTTP_HOST)
    code = f"if host < '{host}':\n    pass"
    answer = f"**Here**:\n```python\n{code}\n```"
    server.next_answer(answer)
    ask(page, "Code")

    button(page, "Copy code").click()
    expect(button(page, "Copy code")).to_have_text("Copied")
    expect(button(page, "Copy code")).to_be_focused()
    assert pasted(page) == code
    button(page, "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert pasted(page) == answer


def test_a_selection_outlasts_the_text_that_follows_it(page, server):
    stream = server.next_stream().write("First.\n\nSecond and")
    send(page, "Go")
    expect(content(page)).to_contain_text("Second and")
    content(page).evaluate(
        "({ firstChild, lastChild }) => getSelection().setBaseAndExtent(firstChild, 0, lastChild.firstChild, 6)"
    )
    stream.write(" **more**.\n\nThird.").finish()
    wait_for_answer(page)
    assert page.evaluate("getSelection().toString()").split() == ["First.", "Second"]


def test_the_page_follows_an_answer_only_while_the_reader_is_at_its_end(page, server):
    def write_screenful(last_line):
        stream.write("Line\n\n" * 30 + f"{last_line}\n\n")
        expect(page.get_by_text(last_line)).to_be_attached()

    stream = server.next_stream()
    send(page, "Go")
    write_screenful("Alpha")
    expect(page.get_by_text("Alpha")).to_be_in_viewport()

    transcript = page.get_by_role("region", name="Conversation")
    place = transcript.evaluate("element => element.scrollTop -= 10")
    write_screenful("Beta")
    assert transcript.evaluate("element => element.scrollTop") == place

    button(page, "Go to the latest message").click()
    write_screenful("Gamma")
    expect(page.get_by_text("Gamma")).to_be_in_viewport()


# Errors


def test_after_any_failure_the_question_and_what_was_written_remain(page, server):
    def expect_failure(message, written=""):
        expect(last_answer(page).locator(".notice")).to_contain_text(message)
        expect(page.get_by_role("status")).to_contain_text(message)
        expect(content(page)).to_have_text(written)
        expect(page.locator(".question")).to_have_text(["Hello"])

    retry = button(page, "Try again")
    server.next_error(503, "Shutting down.")
    send(page, "Hello")
    expect_failure("Shutting down.")

    server.next_proxy_error()
    retry.press("Enter")
    expect_failure("status 502")

    page.context.set_offline(True)
    retry.press("Enter")
    expect_failure("cannot be reached")
    page.context.set_offline(False)

    server.next_stream().write("One").event(error_body("Out of memory.")).break_off()
    retry.press("Enter")
    expect_failure("Out of memory.", "One")

    server.next_stream().write("Two").break_off()
    retry.press("Enter")
    expect_failure("The connection broke", "Two")

    server.next_stream().write("Three").raw("data: {oops\n\n")
    retry.press("Enter")
    expect_failure("could not be read", "Three")

    retry.press("Enter")
    expect(content(page)).to_have_text("Fine.")
    expect(retry).to_be_hidden()
    assert last_messages(server) == ["Hello"]


def test_a_question_without_an_answer_can_be_edited_or_added_to(page, server):
    server.next_error(400, "3000 tokens is over 2048.", "context_length_exceeded")
    ask(page, "A long one")
    expect(last_answer(page)).to_contain_text(re.compile("too long for the model.*3000 tokens", re.DOTALL))
    button(page, "Edit message").click()
    expect(message_box(page)).to_have_value("A long one")
    expect(page.get_by_role("article")).to_have_count(0)

    server.next_error(429, "Too busy.")
    ask(page, "A short one")
    ask(page, "And more")
    assert last_messages(server) == ["A short one\n\nAnd more"]


# Settings


def test_only_models_that_can_chat_are_offered_and_the_list_follows_the_server(blank_page, server):
    page = blank_page
    server.models = [model("embedder", task="embed"), model("base", has_chat_template=False)]
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_contain_text("no model that can chat")
    send(page, "Hello")
    expect(message_box(page)).to_have_value("Hello")

    server.models += [model("one/same"), model("two/same")]
    button(page, "Check again").click()
    expect(page.get_by_role("option")).to_have_text(["one/same", "two/same"])

    server.models = [model("acme/new")]
    server.next_error(404, "No such model.", "model_not_found")
    ask(page, "Hello")
    expect(page.get_by_role("option")).to_have_text(["new"])


def test_each_chat_keeps_its_model_system_prompt_and_temperature(page, server):
    def sent_settings():
        request = server.requests[-1]
        return request["model"], request["messages"][0], request.get("temperature", "left out")

    ask(page, "Plain")
    button(page, "New chat").click()
    page.get_by_label("Model", exact=True).select_option("acme/large")
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("7")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.get_by_label("Temperature").fill("0")
    button(page, "Done").click()

    open_chat(page, server.url)
    ask(page, "Tuned")
    assert sent_settings() == ("acme/large", {"role": "system", "content": "Be brief."}, 0)
    page.get_by_role("link", name="Plain").click()
    ask(page, "Again")
    assert sent_settings() == ("acme/small", {"role": "user", "content": "Plain"}, "left out")


def test_the_key_is_asked_for_and_outlasts_the_tab_only_if_wanted(blank_page, server):
    def enter_key(key):
        button(page, "Enter key").click()
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.insert_text(key)
        page.keyboard.press("Enter")

    page = blank_page
    server.key = "secret"
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_have_text("This server needs a key.")
    enter_key("wrong")
    expect(page.get_by_role("alert")).to_contain_text("did not accept the key")
    enter_key("secret…")
    expect(page.get_by_role("alert")).to_contain_text("cannot be sent")
    enter_key(" secret ")
    expect(message_box(page)).to_be_focused()
    open_chat(page, server.url)
    assert "secret" not in page.evaluate("JSON.stringify(localStorage)")

    server.key = "changed"
    ask(page, "Hello")
    enter_key("changed")
    button(page, "Try again").click()
    expect(content(page)).to_have_text("Fine.")

    button(page, "Settings").click()
    page.get_by_label("Remember the key").check()
    page.keyboard.press("Escape")
    expect(another_tab(page, server.url).get_by_role("option")).to_have_count(2)


# History


def test_chats_survive_a_reload_and_can_be_switched_deleted_and_restored(page, server):
    stream = server.next_stream()
    send(page, "First")
    button(page, "New chat").click()
    stream.write("Written unseen.").finish()
    assert stream.closed.wait(PATIENCE_SECONDS)
    ask(page, "Second")
    page.get_by_role("link", name="First").click()
    wait_for_answer(page)
    message_box(page).fill("Not yet sent")

    page.reload()
    expect(chat_titles(page)).to_have_text(["Second", "First"])
    expect(content(page)).to_have_text("Written unseen.")
    expect(message_box(page)).to_have_value("Not yet sent")
    page.go_back()
    expect(page.locator(".question")).to_have_text("Second")

    button(page, "Delete “Second”").click()
    expect(page.get_by_role("article")).to_have_count(0)
    button(page, "Delete “First”").click()
    button(page, "Undo").click()
    button(page, "Undo").click()
    button(page, "Delete “First”").click()
    page.reload()
    expect(chat_titles(page)).to_have_text(["Second"])


def test_a_reload_in_mid_answer_keeps_what_was_written(page, server):
    server.next_stream().write("Half of")
    send(page, "Go")
    expect(content(page)).to_have_text("Half of")
    page.reload()
    expect(content(page)).to_have_text("Half of")
    # Which of the two depends on whether the browser ends the request or the page first.
    expect(last_answer(page)).to_contain_text(re.compile("was not finished|broke before the answer was finished"))
    page.get_by_role("button", name=re.compile("Regenerate|Try again")).click()
    expect(content(page)).to_have_text("Fine.")


def test_deleting_a_chat_ends_its_answer_for_good(page, server):
    stream = server.next_stream().write("Half of")
    send(page, "Go")
    expect(content(page)).to_have_text("Half of")
    button(page, "Delete “Go”").click()
    assert stream.closed.wait(PATIENCE_SECONDS)
    assert page.evaluate("localStorage.length") == 0


def test_two_tabs_share_their_chats_and_lose_nothing_when_both_write_to_one(page, server):
    other = another_tab(page, server.url)
    ask(page, "Mine")
    ask(other, "Theirs")
    expect(chat_titles(page)).to_have_text(["Theirs", "Mine"])
    button(other, "Delete “Theirs”").click()
    expect(chat_titles(page)).to_have_text(["Mine"])

    other.get_by_role("link", name="Mine").click()
    stream = server.next_stream().write("Slow")
    send(page, "From the first tab")
    expect(content(other)).to_have_text("Slow")
    ask(other, "From the second tab")
    stream.write(" answer").finish()
    expect(content(page)).to_have_text("Slow answer")
    wait_for_answer(page)
    stored = page.evaluate("JSON.stringify(localStorage)")
    assert "Slow answer" in stored
    assert "From the second tab" in stored


def test_damaged_storage_costs_only_what_is_damaged(page):
    ask(page, "Sound")
    messages = [None, {"role": "user", "content": "Mended"}, {"role": "assistant", "content": 7, "tokens": "many"}]
    damaged = {
        "chat:cut": '{"messages": [',
        "chat:null": "null",
        "chat:empty": '{"messages": []}',
        "chat:odd": json.dumps({"messages": messages, "settings": 3, "updated": "never"}),
        "settings": '{"system": []}',
        "key": "{}",
    }
    page.evaluate(
        "items => items.forEach(([name, text]) => localStorage.setItem(name, text))",
        [[f"einloom:/:{name}", text] for name, text in damaged.items()],
    )
    page.reload()
    expect(chat_titles(page)).to_have_text(["Sound", "Mended"])
    page.get_by_role("link", name="Mended").click()
    button(page, "Regenerate").click()
    expect(content(page)).to_have_text("Fine.")


def test_full_storage_is_reported_until_a_deletion_makes_room(page, server):
    server.next_answer("Long. " * 200)
    ask(page, "Old")
    page.evaluate(
        """() => {
            for (let size = 2 ** 23; size >= 1; size /= 2) {
                try { localStorage.setItem(size, "x".repeat(size)); } catch {}
            }
        }"""
    )
    button(page, "New chat").click()
    ask(page, "New")
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    button(page, "Delete “Old”").click()
    expect(page.get_by_role("alert")).to_have_count(0)
    page.reload()
    expect(page.locator(".question")).to_have_text("New")


def test_the_page_works_where_storage_is_forbidden(browser, server):
    with watched_page(browser, server.url) as page:
        page.add_init_script(
            """for (const area of ["localStorage", "sessionStorage"]) {
                Object.defineProperty(window, area, { get() { throw new DOMException("", "SecurityError"); } });
            }"""
        )
        open_chat(page, server.url)
        ask(page, "Hello")
        expect(content(page)).to_have_text("Fine.")
        expect(page.get_by_role("alert")).to_contain_text("switched off")


# Keyboards and screens


def test_a_whole_chat_can_be_held_by_keyboard(page, server):
    stream = server.next_stream().think("Hm.").write("Well")
    keyboard = page.keyboard
    keyboard.press("Enter")
    keyboard.type("a")
    keyboard.press("Shift+Enter")
    keyboard.type("b")
    message_box(page).dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(message_box(page)).to_have_value("a\nb")
    keyboard.press("Enter")
    expect(content(page)).to_have_text("Well")
    assert last_messages(server) == ["a\nb"]

    keyboard.type("next")
    keyboard.press("Enter")
    expect(message_box(page)).to_have_value("next")

    tab_to(page, page.locator("summary"), "Shift+Tab")
    keyboard.press("Enter")
    expect(page.get_by_text("Hm.")).to_be_visible()
    tab_to(page, button(page, "Settings"), "Shift+Tab")
    keyboard.press("Enter")
    keyboard.type("Hi")
    keyboard.press("Escape")
    expect(button(page, "Settings")).to_be_focused()
    stream.write(", then")
    expect(content(page)).to_have_text("Well, then")

    keyboard.press("Escape")
    tab_to(page, button(page, "Regenerate"))
    keyboard.press("Enter")
    expect(content(page)).to_have_text("Fine.")
    expect(message_box(page)).to_be_focused()
    assert last_messages(server) == ["Hi", "a\nb"]

    tab_to(page, button(page, "Delete “a b”"), "Shift+Tab")
    keyboard.press("Enter")
    expect(button(page, "Undo")).to_be_focused()


def test_nothing_is_wider_than_a_phone_and_the_chats_are_in_a_drawer(browser, server):
    server.models = [model("long-name-" * 10)]
    word = "w" * 200
    server.next_answer(f"{word}\n\n```{word}\n{word}\n```\n\n| {word} | b |\n|-|-|\n\n- > `{word}`")
    with watched_page(browser, server.url, viewport={"width": 360, "height": 640}, has_touch=True) as page:
        open_chat(page, server.url)
        message_box(page).fill(word)
        button(page, "Send").tap()
        wait_for_answer(page)
        for part in ["body", "header", "footer", "#transcript", ".content"]:
            assert page.locator(part).evaluate("part => part.scrollWidth <= part.clientWidth"), part
        for name in ["Send", "Settings", "Regenerate"]:
            expect(button(page, name)).to_be_in_viewport(ratio=1)

        expect(page.get_by_role("navigation")).to_be_hidden()
        button(page, "Show chats").tap()
        expect(chat_titles(page)).to_have_count(1)
        page.keyboard.press("Escape")
        expect(button(page, "Show chats")).to_be_focused()
        button(page, "Show chats").tap()
        button(page, "New chat").tap()
        expect(page.get_by_role("navigation")).to_be_hidden()
        expect(page.get_by_role("article")).to_have_count(0)


def luminance(colour):
    """Of a colour written rgb(r, g, b), as WCAG defines it."""
    channels = [int(number) / 255 for number in re.findall(r"\d+", colour)]
    red, green, blue = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_colours_follow_the_systems_scheme_and_can_be_read_in_both(page, server):
    server.next_stream().think("Hm.").write(f"Text, `code` and [a link]({server.url})\n```py\npass").break_off()
    ask(page, "Hello")
    colours_on_backgrounds = """elements => elements.map((element) => {
        let behind = element;
        while (getComputedStyle(behind).backgroundColor.startsWith("rgba")) behind = behind.parentElement;
        return [getComputedStyle(element).color, getComputedStyle(behind).backgroundColor];
    })"""
    for scheme in ["light", "dark"]:
        page.emulate_media(color_scheme=scheme)
        [[_, background]] = page.locator("body").evaluate_all(colours_on_backgrounds)
        assert (luminance(background) < 0.1) == (scheme == "dark")
        texts = page.locator("p, a, code, span, summary, button, select, textarea, .question").filter(visible=True)
        for pair in texts.evaluate_all(colours_on_backgrounds):
            darker, lighter = sorted(map(luminance, pair))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair
