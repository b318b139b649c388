"""Tokenizers and configurations of `transformers` models, fetched once and kept with the run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rcp
from rcp_text.cache import write_folder


@contextlib.contextmanager
def fetching(name: str, what: str) -> Iterator[None]:
    """Quiet `transformers`, and turn its failure to load `what` of `name` into a message."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (rcp.InputError, rcp.RunError):
        raise
    except Exception as error:  # The library passes on the errors of many others.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise rcp.InputError(
            f"cannot load {what} of {name}: {cause}",
            "Check the name, the network and `hf auth login`, or give a local folder.",
        ) from error


def kept_tokenizer(name: str, context: rcp.Context, remote_code: bool = False) -> Path:
    """The run's copy of the tokenizer of `name`, a Hub name or a folder.

    It is a folder for `AutoTokenizer`, whose `tokenizer.json` suits `rcp_text.tokenizer.Tokenizer`.
    """
    return _kept("AutoTokenizer", name, context.assets / "tokenizer", remote_code)


def kept_config(name: str, context: rcp.Context, remote_code: bool = False) -> Any:
    """The configuration of the model `name`, from the run's copy."""
    folder = _kept("AutoConfig", name, context.assets / "config", remote_code)
    with fetching(str(folder), "the configuration"):
        import transformers

        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=remote_code)


def _kept(loader: str, name: str, folder: Path, remote_code: bool) -> Path:
    if folder.exists():
        return folder
    with fetching(name, f"the {folder.name}"):
        import transformers

        loaded = getattr(transformers, loader).from_pretrained(name, trust_remote_code=remote_code)
    write_folder(folder, loaded.save_pretrained)
    return folder
