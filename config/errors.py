"""The errors that users see. Each message says what is wrong, where, and what to do."""


class KleashError(Exception):
    """Any error that kleash can explain in one message."""


class InputError(KleashError):
    """Bad settings or data. The command exits with status 2."""


class RunError(KleashError):
    """A run that had started could not go on. The command exits with status 1."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
