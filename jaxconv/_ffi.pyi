from collections.abc import Callable
from typing import Any

# Each takes the function that turns a call's `plan` attribute into a `Loaded`, and returns the registration of the
# handlers' state type and the capsule of each stage.
def handlers(load: Callable[[str], Any], /) -> tuple[Any, dict[str, Any], dict[str, Any]]: ...
def streamless_handlers(load: Callable[[str], Any], /) -> tuple[Any, dict[str, Any], dict[str, Any]]: ...
