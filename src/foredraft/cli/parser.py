"""An argument parser whose errors are ours."""

import argparse
from typing import Any, NoReturn

from foredraft.core.errors import ForedraftError


class Parser(argparse.ArgumentParser):
    """It raises `ForedraftError` where argparse would print its usage and exit."""

    def __init__(self, **settings: Any) -> None:
        # A flag that is not given is left out, so that its class supplies the default. Prefixes
        # are off because any later flag could make one ambiguous.
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise ForedraftError(f"{message}; see `{self.prog} --help`")
