import itertools

import pytest

from benchmarks import faults
from tests.support import cases_by_rule

USUAL = {
    "nonmonotone": {*itertools.product(("sgd", "momentum", "adamw"), faults.DTYPES)},
    "auto": {("sgd", "bfloat16"), ("momentum", "float16"), ("adamw", "float32")},
}


@pytest.mark.parametrize(
    ("guard", "setting"),
    cases_by_rule(USUAL, [*itertools.product(faults.OPTIMIZERS, faults.DTYPES)]),
    ids=str,
)
def test_every_fault_is_survived(guard, setting):
    outcomes = dict(faults.outcomes(faults.GUARDS[guard], *setting))
    assert len(outcomes) >= 6
    assert {name: outcome for name, outcome in outcomes.items() if not outcome.survived} == {}


def test_the_faults_do_harm_without_nmlr():
    outcomes = dict(faults.outcomes(faults.GUARDS["bare optax"], "momentum", "float32"))
    assert not any(outcomes[name].survived for name in ("NaN gradient", "rate 1000x too high"))
    assert outcomes["NaN baseline"].survived
