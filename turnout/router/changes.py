"""Tells the rest of the daemon that the rules, or the routes of DNS answers, have changed.

The rules can be replaced during any `await`. Code that judges a flow, waits and then acts on the
verdict takes a `Checkpoint` before the wait and asks it afterwards. So does a cache of verdicts.
Whatever must follow a change at once subscribes here. Everything runs on the event loop.
"""

from collections.abc import Callable

Listener = Callable[[], None]


class Changes:
    def __init__(self) -> None:
        # A count, since a change that is rolled back brings the same snapshot back.
        self.generation = 0
        self._rule_listeners: list[Listener] = []
        self._answer_listeners: list[Listener] = []

    def checkpoint(self) -> "Checkpoint":
        return Checkpoint(self)

    def on_new_rules(self, listener: Listener) -> None:
        """`listener` is also called when what a fast path may decide changes for another reason."""
        self._rule_listeners.append(listener)

    def on_stale_answers(self, listener: Listener) -> None:
        """`listener` is called whenever a DNS reply must not simply be sent again."""
        self._answer_listeners.append(listener)

    def rules_applied(self, are_new: bool) -> None:
        self.generation += are_new
        self.answers_went_stale()
        self.fast_path_limits_changed()

    def fast_path_limits_changed(self) -> None:
        for listener in self._rule_listeners:
            listener()

    def answers_went_stale(self) -> None:
        """An answer seen before could now take another route, or need to be learned again."""
        for listener in self._answer_listeners:
            listener()


class Checkpoint:
    """A moment in the history of the rules."""

    __slots__ = ("_changes", "_generation")

    def __init__(self, changes: Changes) -> None:
        self._changes, self._generation = changes, changes.generation

    @property
    def rules_changed(self) -> bool:
        return self._generation != self._changes.generation

    def advance(self) -> bool:
        """Moves to the present, and returns whether the rules had changed."""
        before, self._generation = self._generation, self._changes.generation
        return before != self._generation
