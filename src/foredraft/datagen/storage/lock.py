"""Keeping two runs out of one folder."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from foredraft.core.errors import ForedraftError
from foredraft.core.files import nearest_existing
from foredraft.distributed.parallel_dims import ParallelDims

LOCK = ".lock"


def is_lock(path: Path) -> bool:
    """Whether it is our lock file, which is empty. Locking would empty any other file."""
    return path.name == LOCK and path.is_file() and path.stat().st_size == 0


def check_writable(folder: Path) -> None:
    """Refuse a folder that `claimed` could not make, and leave nothing behind."""
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    except OSError as error:
        raise _unwritable(folder, error) from None


@contextmanager
def claimed(folder: Path, ranks: ParallelDims) -> Iterator[None]:
    """Make the folder, and keep other runs out of it."""

    def claim() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / LOCK, timeout=0))
        except Timeout:
            raise ForedraftError(f"another run is using {folder}; wait, or stop it") from None
        except OSError as error:
            raise _unwritable(folder, error) from None

    with ExitStack() as stack:
        ranks.run_on_first_rank(claim)
        if not all(ranks.world.all_gather_object(folder.is_dir())):
            raise ForedraftError(f"some ranks cannot see {folder}; put --out on shared storage")
        yield


def _unwritable(folder: Path, error: OSError) -> ForedraftError:
    return ForedraftError(f"cannot write in --out {folder} ({error.strerror}); give another folder")
