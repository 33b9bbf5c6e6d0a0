"""What the verifier raises."""

from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Plan, Step


class VerificationError(AssertionError):
    """A fault of the compiler, never of the function that it was given."""


def fault(plan: Plan, step: Step | None, problem: str, view: View | None = None) -> Exception:
    """An error that shows the plan. A step of None is its end, and `view` fills `problem`'s {}."""
    names = plan.names()
    listing = "\n".join(plan.lines(names))
    where = "The plan's caller" if step is None else f"`{next(step.lines(names))}`"
    what = problem.format(names.view(view)) if view else problem
    return VerificationError(f"{where} {what}.\n{listing}")
