"""Keeping transformers' notices and errors out of our one-line messages."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet() -> Iterator[None]:
    """For loading and probing. What matters in its reports is checked and said by us."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            logging.disable_progress_bar()
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            with warnings.catch_warnings(action="ignore"):
                logging.enable_progress_bar()


def summary(error: BaseException) -> str:
    """Its errors often give the cause only on a later line."""
    return " ".join(str(error).split())[:200].rstrip(". ") or type(error).__name__


def fix_for(error: BaseException, otherwise: str) -> str:
    if "trust_remote_code" in str(error):
        return "if you trust its code, pass --trust-remote-code"
    return "install what it needs" if isinstance(error, ImportError) else otherwise
