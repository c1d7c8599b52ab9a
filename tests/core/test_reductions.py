"""The fused reductions agree with NumPy's, and spare the step its scratch memory."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmlr
from nmlr._reductions import any_element, total
from nmlr._trees import tabulate

SHAPES = st.sampled_from([(), (0,), (7,), (3, 0), (2, 3, 5), (300, 300), (100_000,)])


@given(SHAPES, st.integers(0, 99))
def test_total(shape, seed):
    terms = np.random.default_rng(seed).normal(1, 2, shape).astype(np.float32)
    assert total(jnp.asarray(terms)) == pytest.approx(terms.sum(dtype=float), 1e-4, 1e-5)


@given(st.lists(st.tuples(SHAPES, st.integers(0, 200)), max_size=4))
def test_any_element(cases):
    masks = [np.arange(np.prod(shape)).reshape(shape) == index**3 for shape, index in cases]
    assert any_element([*map(jnp.asarray, masks)]) == any(mask.any() for mask in masks)


@given(st.lists(st.sampled_from([(), (0,), (7,), (2, 3), (70, 70)]), min_size=1, max_size=8))
def test_each_line_of_a_table_is_that_of_its_own_leaves(shapes):
    rows = [(np.full(shape, i + 1, "float32"), np.float32(-i)) for i, shape in enumerate(shapes)]

    def measure(leaf, label):
        return [leaf.sum(), label]

    np.testing.assert_array_equal(tabulate(measure, rows), [measure(*row) for row in rows])


def test_more_tiny_leaves_of_one_shape_add_no_reduction_to_a_step():
    tx = nmlr.auto(optax.sgd(0.1), total_steps=100, heldout_fn=lambda params: params[0][0])

    def reductions(leaves):
        params = [jnp.ones(8)] * leaves
        step = jax.jit(tx.update).lower(params, jax.eval_shape(tx.init, params), params)
        return len(re.findall(r" reduce\(", step.compile().as_text()))

    assert 0 < reductions(9) <= reductions(3)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It is about how a CPU fuses.")
def test_a_step_stores_no_mask_of_the_params():
    w = jnp.ones((512, 512))
    tx = nmlr.nonmonotone(optax.sgd(0.1), every=10, heldout_fn=lambda w: w[0, 0])

    def step(w, state, grads):
        updates, state = tx.update(grads, state, w)
        return w + updates, state

    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(w, tx.init(w), w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.size / 4
