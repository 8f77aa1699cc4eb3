"""Running the command inside the test's own process."""

from click.testing import CliRunner

from einloom._cli.main import einloom


def run(*arguments, stdin=None):
    return CliRunner().invoke(einloom, list(map(str, arguments)), input=stdin, catch_exceptions=False)


def succeed(*arguments):
    done = run(*arguments)
    assert done.exit_code == 0, done.stderr
    return done


def refusal(*arguments):
    """The message of a command that must fail."""
    done = run(*arguments)
    assert done.exit_code == 2, done.stderr
    return done.stderr.splitlines()[-1]
