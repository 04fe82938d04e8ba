import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", ["README.md", "docs/usage.md"])
def test_the_code_in_a_page_runs(name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    assert names["y"].shape == (8, 16, 16, 128)
