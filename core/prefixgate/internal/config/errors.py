"""The error that an operator can fix."""


class ConfigError(Exception):
    """A setting, file or checkpoint cannot be used. The CLI prints the message and no traceback."""
