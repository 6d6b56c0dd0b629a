"""Short ways to inspect something and look at the result."""

import workbench


def inspect_text(tmp_path, text, encoding="utf-8", **options):
    path = tmp_path / "file"  # No suffix: the format must come from the content.
    path.write_bytes(text.encode(encoding) if isinstance(text, str) else text)
    return workbench.inspect(path, **options)


def codes(report, *severities):
    wanted = severities or ("error", "warning")
    return [finding.code for finding in report.findings if finding.severity in wanted]
