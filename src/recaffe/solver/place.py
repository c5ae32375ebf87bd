"""A process's rank among those that train one net together."""

from dataclasses import dataclass


@dataclass
class Place:
    rank: int = 0
    size: int = 1


# Where this process stands. New solvers shard their data by it, and Python layers can ask for it.
PLACE = Place()
