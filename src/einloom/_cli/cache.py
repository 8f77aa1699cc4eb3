"""`einloom cache`."""

from __future__ import annotations

import click

from einloom._cli.options import debug_option


@click.command()
@click.option("--clear", is_flag=True, help="Delete what it holds. The next start of each model is then slower.")
@debug_option
def cache(clear: bool) -> None:
    """Show or clear the cache of compiled code.

    It holds kernels, compiled programs and vocabularies. Downloaded models are in Hugging Face's cache, and stay.
    """
    from einloom._backends import disk_cache

    if clear:
        disk_cache.shrink_to(0)
    sizes = {kind: [entry.size for entry in disk_cache.entries(kind)] for kind in disk_cache.KINDS}
    click.echo(f"folder        {click.format_filename(disk_cache.cache_folder())}")
    for kind, own in sizes.items():
        click.echo(f"{kind:<14}{len(own):,} in {_mebibytes(sum(own))}")
    total = sum(map(sum, sizes.values()))
    click.echo(f"in all        {_mebibytes(total)} of at most {_mebibytes(disk_cache.LARGEST_SIZE)}")


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
