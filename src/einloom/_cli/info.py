"""`einloom info`."""

from __future__ import annotations

import click

from einloom._cli.options import debug_option


@click.command()
@debug_option
def info() -> None:
    """Show the CPU, threads, devices and cache folder."""
    from einloom._backends.registry import describe_devices

    facts = describe_devices()
    width = max(map(len, facts))
    for label, value in facts.items():
        click.echo(f"{label:<{width}}  {value}")
