"""Python and a backend exchange tuples, so the names of their fields are compared first."""

import pytest

import fusedopt
from fusedopt._engine import Scheme, backend, rules


@pytest.mark.parametrize(
    "numbers",
    [
        dict(reversed(rules.LION.numbers.items())),
        {**rules.LION.numbers, "momentum": 0.0},
    ],
    ids=["reordered", "added"],
)
def test_a_backend_with_other_fields_is_refused(monkeypatch, numbers):
    monkeypatch.setattr(rules, "ALL", [rules.LION._replace(numbers=numbers)])
    with pytest.raises(fusedopt.BackendError, match=r"other sources .* for Lion"):
        backend._checked_backend.__wrapped__(())


def test_a_misspelt_number_is_refused():
    with pytest.raises(TypeError, match="Lion has no beta3"):
        rules.LION.settings(Scheme(rules.LION.keys), beta3=0.5)
