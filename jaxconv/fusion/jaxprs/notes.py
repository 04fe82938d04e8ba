"""Notes on equations that say why XLA runs them, which `explain` prints. A note rides on the name stack."""

from jax.extend.core import JaxprEqn

MARK = "jaxconv: "


def noted(equation: JaxprEqn, note: str) -> JaxprEqn:
    if not note or note == note_of(equation):
        return equation
    source = equation.source_info
    return equation.replace(source_info=source.replace(name_stack=source.name_stack.extend(MARK + note)))


def note_of(equation: JaxprEqn) -> str:
    """The latest, or else nothing."""
    names = (each.name for each in reversed(equation.source_info.name_stack.stack))
    return next((name.removeprefix(MARK) for name in names if name.startswith(MARK)), "")
