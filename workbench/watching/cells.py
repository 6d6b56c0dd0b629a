"""Names the cells of a notebook, whose code Python knows only by made-up file names."""

import re
import sys


def cell_of(file: str | None) -> str | None:
    """Gives a name such as `In[3]` if the file is one of IPython's cells."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython and hasattr(ipython, "get_ipython") else None
    if named := getattr(getattr(shell, "compile", None), "format_code_name", None):
        return found[1] if (found := named(file)) else None
    # Releases before 8.5 lack that method.
    numbers = getattr(getattr(shell, "compile", None), "_filename_map", {})
    in_name = re.fullmatch(r"<ipython-input-(\d+)-\w+>", file or "")
    number = numbers.get(file) or (in_name and in_name[1])
    return f"In[{number}]" if number else None
