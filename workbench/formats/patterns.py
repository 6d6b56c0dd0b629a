"""Regular expressions with possessive quantifiers, which keep a hostile file from taking hours.

Python's own have them from 3.11 on. Before that, the `regex` package stands in.
"""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING or sys.version_info >= (3, 11):
    import re
else:
    import regex as re

__all__ = ["re"]
