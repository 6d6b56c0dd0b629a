"""No text shows Python's nan, inf or None in the place of a number."""

import json
import math
import re

import pytest

from workbench.core.files import strict_json
from workbench.core.findings import Finding, Report
from workbench.reporting.html import notebook_html
from workbench.reporting.summary import EARLIER
from workbench.reporting.words import figure, span


def test_figures_and_intervals():
    values = [0.12345, 1234.6, 1e15, math.nan, "-inf", None]
    assert list(map(figure, values)) == ["0.123", "1,235", "1e+15", "NaN", "-∞", "unknown"]
    assert [span(-1, 0.25), span(math.nan, math.nan), span(0, "inf")] == ["-1 to 0.25", "", ""]


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("odd", [math.nan, math.inf, None])
def test_a_report_of_numbers_that_are_not_finite(odd, stored):
    estimate = {"per": "step", "value": odd, "low": odd, "high": odd}
    estimates = {
        "estimates": {"ips": estimate},
        "true": {"step": estimate},
        "logged": {"step": odd},
        "support": {"probabilities": "logged"},
        "metrics": {},
        "series": {"loss": {"count": 1, "nonfinite": 1, "last": odd, "last_step": 0}},
    }
    end = {"mean": odd, "lowest": odd, "highest": odd, "runs": 2, "nonfinite": 2}
    sides = {"before": ["a"], "after": ["b"], "settings": {}} | {key: [] for key in EARLIER}
    compared = sides | {"curves": {"return": {"before": end, "after": end}}}
    inputs = [{"dtype": "float32", "shape": [2], "min": odd, "max": odd, "value": odd}]
    finding = Finding("grad.none", "warning", "Look.", evidence={"inputs": inputs})
    for command, data, part in (("train", estimates, "IPS"), ("compare", compared, "ends at")):
        report = Report(command, "it", "cpu", [finding], data=data)
        if stored:
            report = Report.from_dict(json.loads(strict_json(report.to_dict())))
        text = re.sub(r"(?s)<style>.*?</style>|<[^>]*>", " ", notebook_html(report.summary()))
        assert (part in text, "Inputs: float32" in text) == (True, True)
        assert re.findall(r"\b(?:nan|inf|None)\b|(?:NaN|∞|unknown) to", text) == []
