"""The one exception for problems that the user can fix."""


class ForedraftError(Exception):
    """Bad input. The message is one line that names the cause and the fix."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        # The Python API rewrites the flags in the message as keyword arguments. This keeps them.
        self.for_command_line = str(self)


def first_line(error: BaseException) -> str:
    """Another library's error, cut to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__


def cause_of(error: BaseException) -> str:
    """As `first_line`, but for a system error only its reason, with no number or path."""
    return getattr(error, "strerror", None) or first_line(error)
