"""Reads `# workbench: ignore[CODE]`, by which a line of the script accepts a finding."""

import io
import linecache
import re
import tokenize
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from workbench.core.findings import Finding, Where

ACCEPTED = "accepted"
"""The key in a note's evidence that holds the severity which it would have had."""

# Looser than the right spelling, so that a near miss gets a hint.
_DIRECTIVE = re.compile(
    r"\bworkbench\s*:?\s*ignore\b\s*(?:\[(?P<codes>[^\]]*)\])?", flags=re.IGNORECASE
)
_OUTSIDE_STATEMENTS = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT)


def accepts(code: str, where: Where) -> bool:
    return code in (_codes_at(where) or ())


def with_comments(finding: Finding) -> Finding:
    """Makes it a note if its statement accepts it, or says why a comment there does not."""
    named = _codes_at(finding.where)
    if named is None or finding.severity == "note":
        return finding
    if "exit_status" in finding.evidence:
        hint = "A failure of the script cannot be accepted by a comment."
    elif finding.code in named:
        message = f"Accepted by a comment. {finding.message}"
        evidence = finding.evidence | {ACCEPTED: finding.severity}
        return replace(finding, severity="note", message=message, evidence=evidence)
    else:
        given = ", ".join(map(repr, named))[:200] or "no code in square brackets"
        hint = (
            f"The comment on this line names {given}. To accept this finding, write "
            f"`# workbench: ignore[{finding.code}]`."
        )
    return replace(finding, fix=f"{finding.fix}\n{hint}".strip())


def _codes_at(where: Where) -> list[str] | None:
    """Gives what the statement's comments name, or None if it has no such comment."""
    return _directives("".join(linecache.getlines(where.file or ""))).get(where.line or 0)


@lru_cache(maxsize=32)
def _directives(source: str) -> dict[int, list[str]]:
    """Gives the codes for each line. Of a compound statement, only the header counts."""
    found: dict[int, list[str]] = {}
    if not _DIRECTIVE.search(source):
        return found
    first = 0
    named: list[str] = []
    with suppress(tokenize.TokenError, SyntaxError):  # The file may have changed since it ran.
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type == tokenize.NEWLINE:
                if named:
                    codes = re.findall(r"[^\s,;'\"]+", " ".join(named).lower())
                    found |= dict.fromkeys(range(first, token.start[0] + 1), codes)
                first, named = 0, []
            elif token.type not in _OUTSIDE_STATEMENTS:
                first = first or token.start[0]
            elif token.type == tokenize.COMMENT and first:
                named += _DIRECTIVE.findall(token.string)
    return found
