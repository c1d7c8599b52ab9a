import hypothesis
import jax
import matplotlib

jax.config.update("jax_num_cpu_devices", 4)
# The tests spend their time compiling, not running.
jax.config.update("jax_disable_most_optimizations", True)
matplotlib.use("agg")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")
