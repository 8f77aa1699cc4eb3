"""What the manual points at exists: pages, headings, commands, flags and routes."""

import re

import pytest

from einloom._cli.main import einloom
from tests.support.manual import FROM_LLAMA_CPP, PAGES, ROOT, cells, code_spans, flags_in, text_of, without_blocks
from tests.support.models import tiny_model
from tests.support.serving import serving

FLAGS = {
    name: {"--help", *(flag for each in command.params for flag in flags_in(" ".join(each.opts + each.secondary_opts)))}
    for name, command in einloom.commands.items()
}
WITH_FLAGS_OF_OTHER_PROGRAMS = {"CONTRIBUTING.md", "performance.md"}


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)$", without_blocks(text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", without_blocks(text_of(page)))
    return [link for link in re.findall(r'(?:\]\(|src=")([^)"\s]+)', prose) if "://" not in link]


def resolves(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


def spans_about_einloom(page):
    """Of a table that compares, only the last column is about einloom."""
    text = text_of(page)
    if page == FROM_LLAMA_CPP:
        text = re.sub(r"^\|.*$", "", text, flags=re.MULTILINE) + cells(text, -1)
    return code_spans(text)


def test_every_link_resolves():
    assert links(ROOT / "README.md")
    assert [(page.name, link) for page in PAGES for link in links(page) if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in re.findall(r"^\| \[.*?\]\((.*?)\)", text_of(ROOT / "README.md"), re.MULTILINE)}
    assert set(PAGES) - listed == {ROOT / "README.md"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_commands_and_flags_that_exist(page):
    for span in spans_about_einloom(page):
        if command := re.match(r"einloom ([a-z]+)", span):
            assert command[1] in FLAGS and flags_in(span) <= FLAGS[command[1]], span
        elif span.startswith("--") and page.name not in WITH_FLAGS_OF_OTHER_PROGRAMS:
            assert any(flags_in(span) <= own for own in FLAGS.values()), span


def test_every_command_and_flag_is_in_the_manual():
    named = flags_in("\n".join(span for page in PAGES for span in spans_about_einloom(page)))
    assert set().union(*FLAGS.values()) - named - {"--help", "--program"} == set()  # the last is the default
    assert [name for name in FLAGS if f"| `einloom {name}" not in text_of(ROOT / "docs" / "command.md")] == []


def test_the_routes_and_fields_for_people_from_llama_cpp_are_as_the_page_says():
    text = text_of(FROM_LLAMA_CPP)
    ours, lacking = (
        [span for span in code_spans(part) if span.startswith("/")]
        for part in (cells(text, -1), text.partition("## What has no counterpart")[2])
    )
    with serving({"tiny": tiny_model()}) as site:
        exists = {route: site.http.get(route).status_code != 404 for route in ours + lacking}
        assert ours and lacking and exists == dict.fromkeys(ours, True) | dict.fromkeys(lacking, False)
        theirs = {"n_predict": 3, "repeat_penalty": 2, "json_schema": {}, "format": "json", "options": {"seed": 1}}
        for field, value in theirs.items():
            assert site.refusal("completions", prompt="a", **{field: value})["param"] == field
