"""Finds Headrace's own error in the traceback by which Serve reports a failed start."""

import re


def own_error(text: str) -> str | None:
    found = re.findall(r"(?:Startup|Download)Error: (.+)", without_colours(text))
    return found[-1] if found else None


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", text)
