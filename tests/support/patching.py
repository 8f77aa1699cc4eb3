"""A cached program's key covers the compiler's source, but not what a test has patched in it."""

import pytest

from einloom._backends.cpu.runtime.program_cache import ProgramCache

_BEFORE_THE_PLAN = ("einloom._compiler", "einloom._control", "einloom._ir", "einloom._ops", "einloom._passes")


class _MindingTheCache(pytest.MonkeyPatch):
    def setattr(self, target, *arguments, **options):
        home = target if isinstance(target, str) else getattr(target, "__module__", getattr(target, "__name__", ""))
        if home.startswith(_BEFORE_THE_PLAN):
            super().setattr(ProgramCache, "of", lambda *_: None)
        super().setattr(target, *arguments, **options)


@pytest.fixture
def monkeypatch():
    """A test that patches the compiler neither reads nor writes cached programs."""
    with _MindingTheCache.context() as patches:
        yield patches
