"""`einloom info`."""

from __future__ import annotations

import click

from einloom._cli.options import debug_option


@click.command()
@debug_option
def info() -> None:
    """Show the CPU, threads, devices and cache folder."""
    from einloom._devices.names import describe_devices
    from einloom._runtime.host import describe

    facts = describe() | describe_devices()
    width = max(map(len, facts))
    for label, value in facts.items():
        click.echo(f"{label:<{width}}  {value}")
