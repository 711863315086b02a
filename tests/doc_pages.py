"""Reads the examples of a documentation page."""

import re
import shlex


def read_code_blocks(page, language):
    return [code for name, code in list_code_blocks(page) if name == language]


def list_code_blocks(page):
    """Return the language and the code of each block."""
    return re.findall(r"^```(\w*)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def split_commands(script):
    lines = script.replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def read_commands(page):
    return split_commands("".join(read_code_blocks(page, "sh")))
