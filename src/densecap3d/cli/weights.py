"""`densecap3d weights`: the published weights that commands take by name."""

import argparse

from rich import box
from rich.console import Console
from rich.table import Column, Table

from densecap3d.formats.downloads import PUBLISHED, cache_folder


def run(command: str, args: list[str]) -> None:
    """List them. Nothing is fetched."""
    argparse.ArgumentParser(f"densecap3d {command}", description="List the published weights.").parse_args(
        args
    )
    headings = (
        Column("name", no_wrap=True),
        "gives",
        "inputs",
        "authors' CIDEr@0.5",
        Column("source", overflow="fold"),
        "licence",
    )
    table = Table(*headings, box=box.HORIZONTALS, show_edge=False, pad_edge=False)
    for name, one in PUBLISHED.items():
        table.add_row(name, one.gives, one.inputs, f"{one.cider or ''}", one.source, one.licence)
    console = Console(highlight=False)
    console.print(table)
    console.print(
        "All were trained on ScanNet, whose terms allow non-commercial research only. The scores are their "
        f"authors', on ScanRefer, and not ours. Downloads are kept in {cache_folder()}",
        markup=False,
    )
