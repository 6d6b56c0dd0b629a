"""A lesson's Markdown. HTML in it stays text, and it loads no pictures."""

from workbench.lessons.text import MARKDOWN
from workbench.reporting.html import Element


def markdown(text: str) -> Element:
    # In the same tab, a link would end the learner's experiment.
    return Element(MARKDOWN.render(text).replace("<a ", '<a target="_blank" rel="noopener" '))
