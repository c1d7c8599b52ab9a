import pytest

from benchmarks import faults
from tests.support import thorough


@pytest.mark.parametrize("guard", ["nonmonotone", "auto"])
@pytest.mark.parametrize(
    "optimizer", [thorough(n) if n == "adam" else n for n in faults.OPTIMIZERS]
)
@pytest.mark.parametrize("dtype", faults.DTYPES)
def test_every_fault_is_survived(guard, optimizer, dtype):
    outcomes = dict(faults.outcomes(faults.GUARDS[guard], optimizer, dtype))
    assert len(outcomes) >= 6
    assert {name: outcome for name, outcome in outcomes.items() if not outcome.survived} == {}


def test_the_faults_do_harm_without_nmlr():
    outcomes = dict(faults.outcomes(faults.GUARDS["bare optax"], "momentum", "float32"))
    assert not any(outcomes[name].survived for name in ("NaN gradient", "rate 1000x too high"))
    assert outcomes["NaN baseline"].survived
