"""`rcp paraphrase`."""

from __future__ import annotations

from pathlib import Path

import click

from rcp_guided_diffusion.paraphraser import MAX_TOKENS, TEMPERATURE, TOP_P


@click.command(context_settings={"show_default": True})
@click.argument("texts", nargs=-1, required=True)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="FILE",
    required=True,
    help="A new .jsonl file.",
)
@click.option(
    "--model",
    metavar="NAME",
    default="tuner007/pegasus_paraphrase",
    help="A seq2seq model, on the Hub or in a folder.",
)
@click.option("--prompt", default="{}", help="What the model reads, with {} for the text.")
@click.option("--field", metavar="NAME", default="text", help="The text's field or column.")
@click.option("--keep", metavar="NAME", multiple=True, help="Copy this field too; repeatable.")
@click.option(
    "--temperature", type=click.FloatRange(0, 100), default=TEMPERATURE, help="0 is no sampling."
)
@click.option(
    "--top-p", type=click.FloatRange(0, 1, min_open=True), default=TOP_P, help="Mass to draw from."
)
@click.option(
    "--max-tokens", type=click.IntRange(4), default=MAX_TOKENS, help="Of input and of output."
)
@click.option("--batch-size", type=click.IntRange(1), default=32, help="Texts at once.")
@click.option("--seed", type=int, default=1, help="For sampling.")
def paraphrase(texts: tuple[str, ...], out: Path, **options: object) -> None:
    """Paraphrase TEXTS, to make training pairs for the paraguide recipe.

    TEXTS are files with a text on each line; JSONL, TSV, CSV or Parquet files; or
    hf://OWNER/NAME:SPLIT. After an interruption, the same command goes on where it was.
    """
    from rcp_guided_diffusion.pairing import Pairing

    Pairing(**options).write(texts, out, lambda line: click.echo(line, err=True))  # type: ignore[arg-type]
