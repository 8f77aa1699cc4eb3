"""The chat page in Chromium, against the real server and engine."""

from playwright.sync_api import expect

from tests.support.browser import ask, button, chromium, last_answer, message_box, watched_page
from tests.support.chats import ASK, END, chat_model
from tests.support.serving import script_answers, serving


def test_the_page_chats_with_a_server_that_has_a_key(monkeypatch):
    model = chat_model()
    script_answers(monkeypatch, model, "It is **low**.", eos=END)
    with (
        chromium() as browser,
        serving({"tiny": model}, key="secret") as site,
        watched_page(browser, site.url) as page,
    ):
        page.goto(site.url)
        button(page, "Enter key").click()
        page.get_by_label("API key").fill("secret")
        button(page, "Done").click()
        expect(page.get_by_role("option")).to_have_text(["tiny"])

        ask(page, ASK["content"])
        expect(last_answer(page).locator("strong")).to_have_text("low")
        tokens = site.openai.chat.completions.create(model="tiny", messages=[ASK]).usage.completion_tokens
        expect(last_answer(page)).to_contain_text(f"tokens/s · {tokens} tokens · tiny")

        too_long = "tide" * 2000
        ask(page, too_long)
        expect(last_answer(page)).to_contain_text("too long for the model")
        button(page, "Edit message").click()
        expect(message_box(page)).to_have_value(too_long)
