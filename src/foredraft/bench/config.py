"""What a user can ask of a benchmark, besides how to decode."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from foredraft.core.errors import ForedraftError
from foredraft.core.files import user_path
from foredraft.core.options import Options


class BenchConfig(Options):
    """The prompts, further runs, and a report."""

    limit: int | None = Field(None, ge=1)
    """Use only the first so many prompts."""
    field: str | None = None
    """The field or dotted path that holds the prompt, messages or token ids. Default: detected."""
    batch_sizes: tuple[PositiveInt, ...] = ()
    """Also measure at each of these."""
    depths: tuple[Annotated[int, Field(ge=1, le=64)], ...] = ()
    """Also measure chains of these lengths, as other engines draft them."""
    report: Path | None = None
    """Write an HTML page with plots here."""

    def check(self, prompts: int) -> None:
        if max(self.batch_sizes, default=0) > prompts:
            raise ForedraftError(f"{prompts} prompts cannot fill --batch-sizes; give more")
        path = self.report and user_path(self.report)
        if path and (path.suffix not in (".html", ".htm") or not path.parent.is_dir()):
            raise ForedraftError(
                f"--report {path} is no .html file in a folder that exists; mend it"
            )
