"""The error that an operator can fix."""


class ConfigError(Exception):
    """A setting, file or checkpoint cannot be used. The CLI prints the message and no traceback."""


def first_line(error: Exception) -> str:
    """Returns the first line of a library's error, or its type's name if it has no message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
