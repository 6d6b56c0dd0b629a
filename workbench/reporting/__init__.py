"""One summary of a report, and its renderings as text and as HTML.

This is the lowest layer. It reads a report as the plain data that `--json` writes, and needs only
the standard library, so `Report` can print itself in a notebook or inside a watched script.
"""
