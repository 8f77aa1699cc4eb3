from functools import partial

import pytest

from einloom._engine.generator import Generator
from tests.support import served
from tests.support.serving import serving


@pytest.fixture(scope="module")
def model():
    return served.served_model()


@pytest.fixture(scope="module")
def site(model):
    with serving({"tiny": model}, {"temperature": 0.0, "max_tokens": 400}) as site:
        yield site


@pytest.fixture
def says(monkeypatch):
    return partial(served.says, monkeypatch)


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that is run."""
    seen, begin = [], Generator.begin_encoded

    def recording(generator, prompt, *rest):
        seen.append(generator.prompts.tokenizer.decode(prompt.ids))
        return begin(generator, prompt, *rest)

    monkeypatch.setattr(Generator, "begin_encoded", recording)
    return seen
