"""What the watcher has understood of a script's algorithm: the report's `data.learning`."""

from typing import Any, Literal, get_args

from workbench.core.checks import Part

Topic = Literal[
    "algorithm", "rows", "acting", "memory", "target", "advantages", "direction", "sampling"
]


class Understanding:
    """For each topic: a sentence or two under `words`, and the figures behind them.

    The figures are plain JSON values. Those for a picture are under `plot`, and are few, since the
    report is written every two seconds.
    """

    def __init__(self) -> None:
        self._topics: dict[Topic, dict[str, Any]] = {}
        self.parts: set[Part] = set()
        """What the script was seen to have. A check of such a part is missed if it cannot judge."""

    def say(self, topic: Topic, words: str, **figures: Any) -> None:
        """Replaces what was said on the topic before."""
        self._topics[topic] = {"words": words, **figures}

    def get(self, topic: Topic) -> dict[str, Any]:
        return self._topics.get(topic, {})

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {topic: self._topics[topic] for topic in get_args(Topic) if topic in self._topics}
