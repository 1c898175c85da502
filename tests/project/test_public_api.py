"""Nothing that was released has gone. data/public_api.json is public_api.py's output for it."""

import json

import pytest
from public_api import accepts
from support import ROOT, script_result


def test_every_released_name_takes_what_it_took():
    released = json.loads((ROOT / "tests" / "data" / "public_api.json").read_text())
    now = script_result("import public_api; print(json.dumps(public_api.listing()))")
    assert set(released) - set(now) == set()
    assert {name: now[name] for name in released if not accepts(now[name], released[name])} == {}


@pytest.mark.parametrize(
    ("now", "accepted"),
    [
        ("x dim=0 keep=False *out=None", True),
        ("x *out=None", False),
        ("x dim=1 *out=None", False),
        ("x axis=0 *out=None", False),
        ("x keep=False dim=0 *out=None", False),
        ("x dim=0", False),
        ("x dim=0 *out=None *needed", False),
    ],
)
def test_what_counts_as_a_break(now, accepted):
    assert accepts(now.split(), ["x", "dim=0", "*out=None"]) == accepted
