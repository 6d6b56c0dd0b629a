"""A lesson's Markdown. HTML in it stays text, and it loads no pictures."""

from markdown_it import MarkdownIt

from workbench.views.text import Element

_PARSER = MarkdownIt("commonmark", {"html": False}).enable("table").disable("image")


def markdown(text: str) -> Element:
    # In the same tab, a link would end the learner's experiment.
    return Element(_PARSER.render(text).replace("<a ", '<a target="_blank" rel="noopener" '))


def plain(text: str) -> str:
    """For a control, which shows no formatting."""
    parts = _PARSER.parseInline(text)[0].children or []
    return "".join(part.content for part in parts)
