"""Tests of the sandbox skip where it can't be had."""

import pytest

from kleash.config.errors import InputError
from kleash.usercode.sandbox import checked_box


def _why_not():
    try:
        checked_box("bubblewrap")
    except InputError as error:
        return str(error)
    return ""


needs_box = pytest.mark.skipif(bool(reason := _why_not()), reason=reason)
