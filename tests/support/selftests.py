"""Running some of the self-test's checks through the command."""

import json

from einloom._selftest import speeds, suite
from tests.support.commands import run


def only(monkeypatch, *checks):
    """Each is a check or the name of one. Nothing is timed."""
    by_name = {check.name: check for check in suite.all_checks()}
    chosen = [by_name[check] if isinstance(check, str) else check for check in checks]
    monkeypatch.setattr(suite, "all_checks", lambda: chosen)
    monkeypatch.setattr(speeds, "trials", list)


def report(*arguments):
    """The exit status and the JSON, in which Python's NaN and Infinity are refused as other readers refuse them."""

    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    done = run("selftest", "--json", *arguments)
    return done.exit_code, json.loads(done.stdout, parse_constant=refuse)


def failed(found):
    return [check["name"] for check in found["checks"] if not check["passed"]]
