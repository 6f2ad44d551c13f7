"""Keeping transformers' notices and errors out of our one-line messages."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_SUMMARY_LENGTH = 200


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' logs, progress bars and warnings while a model is loaded and probed.

    We check what matters in its reports ourselves.
    """
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            logging.disable_progress_bar()
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            with warnings.catch_warnings(action="ignore"):
                logging.enable_progress_bar()


def summary(error: BaseException) -> str:
    """An error's message on one line. transformers often gives the cause only on a later line."""
    one_line = " ".join(str(error).split())
    return one_line[:_MAX_SUMMARY_LENGTH].rstrip(". ") or type(error).__name__


def fix_for(error: BaseException, otherwise: str) -> str:
    """What the user should do about an error from transformers: a known fix, or `otherwise`."""
    if "trust_remote_code" in str(error):
        return "if you trust its code, pass --trust-remote-code"
    if isinstance(error, ImportError):
        return "install what it needs"
    return otherwise
