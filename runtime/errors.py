"""The failures that a user can act on."""


class MmedgeError(Exception):
    """States the actual value, the expected one and the fix. Commands print it unchanged."""


class UsageError(MmedgeError):
    """An option does not fit the other options or the model. A command exits with status 2."""


class CellError(ValueError):
    """One cell cannot be used. It fails its own row and no other."""


def format_value(value: object, max_length: int = 80) -> str:
    """A user's value for a message: quoted, truncated, and with control characters escaped."""
    text = repr(value)
    return (
        text
        if len(text) <= max_length
        else f"{text[: max_length // 2]}...{text[-max_length // 2 :]}"
    )
