"""What a kind of model must provide to be judged."""

from abc import ABC


class Task(ABC):
    """Picklable, and safe to use from several threads."""

    name: str  # as --task spells it
    class_names: tuple[str, ...] = ()
