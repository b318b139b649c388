"""An image as one line of text, and the command that shows such lines."""

import re

import click

import rcp

SIDE = 8
INK = "0123456789abcdefg"
SHADES = " ░▒▓█"


def to_line(pixels):
    """One character for each pixel, from `0` for paper to `g` for ink."""
    return "".join(INK[round(8 * min(max(pixel, -1), 1)) + 8] for pixel in pixels)


def from_line(line):
    return [INK.index(character) / 8 - 1 for character in line]


@click.command()
@click.argument("file", type=click.File(encoding="utf-8-sig", errors="replace"), default="-")
def draw(file):
    """Show the images that `rcp generate` wrote to FILE, or to standard input."""
    lines = [line.strip() for line in file]
    if not any(lines):
        raise rcp.InputError(f"{file.name} is empty", "Pipe in what `rcp generate` prints.")
    for number, line in enumerate(lines, 1):
        if line and not re.fullmatch(f"[{INK}]{{{SIDE * SIDE}}}", line):
            raise rcp.InputError(
                f"{file.name}, line {number}: not an image",
                "Pipe in what `rcp generate` prints for a run of the recipe digits.",
            )
    images = ["".join(SHADES[(INK.index(c) + 1) // 4] for c in line) for line in lines if line]
    for first in range(0, len(images), 10):
        for row in range(0, SIDE * SIDE, SIDE):
            click.echo(" ".join(image[row : row + SIDE] for image in images[first : first + 10]))
