"""What the loop does with replicated gradients between backward and step, from step to step."""

HABIT_STEPS = 2  # A norm that is asked for this often in a row is a habit.


class GradUsage:
    """Tells whether the loop clips, in which norms, and whether it needs more than those."""

    def __init__(self) -> None:
        self.ever_clipped = False  # Whether it has been seen to make the calls of `calls`.
        self.clipped_this_step = False
        self.read_grad_elements = False  # In this step.
        self.passes = 1  # Backward passes in the last step.
        self.steps_without_norms = 0
        self._asked: set[float] = set()  # The orders of the norms in this step.
        self._begun = 0
        self._streaks: dict[float, int] = {}

    def note_call(self, *orders: float) -> None:
        """The loop scales, clamps or measures gradients, and needs those norms for it."""
        self.ever_clipped = self.clipped_this_step = True
        self._asked.update(orders)

    def note_read(self) -> None:
        self.read_grad_elements = True

    def begin_backward(self) -> None:
        self._begun += 1

    def end_backward(self) -> None:
        """A backward has sent gradients. That closes the account of what followed the last."""
        asked = set() if self.read_grad_elements else self._asked
        self._streaks = {order: self._streaks.get(order, 0) + 1 for order in asked}
        self.steps_without_norms = 0 if asked else self.steps_without_norms + 1
        self._asked, self.clipped_this_step, self.read_grad_elements = set(), False, False
        self.passes, self._begun = max(self._begun, 1), 0

    def orders(self, steps: int = HABIT_STEPS) -> list[float]:
        """Of the norms that it has asked for in each of that many last steps."""
        return sorted(order for order, streak in self._streaks.items() if streak >= steps)
