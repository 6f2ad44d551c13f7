"""`python -m foredraft.learn FOLDER SERVER_PID` is one round. `TrainerProcess` starts it."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from foredraft.core.errors import ForedraftError

_PR_SET_PDEATHSIG = 1


def main() -> None:
    if sys.platform == "linux":
        # A paused process could not notice that the server has been killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(sys.argv[2]):
            sys.exit("the server has ended")
        with suppress(OSError):  # if memory runs out, the kernel should end this and not the server
            Path("/proc/self/oom_score_adj").write_text("1000")

    # Only now, since PyTorch takes seconds to import.
    from foredraft.core.threads import limit_default_threads
    from foredraft.learn.round import run_round

    limit_default_threads()
    try:
        run_round(Path(sys.argv[1]))
    except ForedraftError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
