"""The one exception for problems that the user can fix."""


class ForedraftError(Exception):
    """Bad input. The message is one line that names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
