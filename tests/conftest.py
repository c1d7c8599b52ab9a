import hypothesis
import jax
import matplotlib
from hypothesis.internal.conjecture import providers

jax.config.update("jax_num_cpu_devices", 4)
# The tests spend their time compiling, not running.
jax.config.update("jax_disable_most_optimizations", True)
matplotlib.use("agg")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")
# Hypothesis also draws the constants of whatever modules are loaded, and has no setting against it.
# The examples would change with the order of the tests, and with any number in the source.
providers._get_local_constants = lambda: providers._local_constants
