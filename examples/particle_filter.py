"""A bootstrap particle filter for stochastic volatility, with running quantiles, inside scan."""

import jax
import jax.numpy as jnp
import numpy as np
from compare import OPTIONS, compare

PERSISTENCE, NOISE = 0.95, 0.3  # of the log variance
PARTICLES, STEPS = (500, 5) if OPTIONS.small else (100_000, 50)


def advance(key: jax.Array, log_variance: jax.Array) -> jax.Array:
    return PERSISTENCE * log_variance + NOISE * jax.random.normal(key, log_variance.shape)


def resample(key: jax.Array, particles: jax.Array, weights: jax.Array) -> jax.Array:
    """Systematic resampling. A float cumsum can dip by rounding, so this one is in integers."""
    totals = jnp.cumsum((weights * 2**30).astype(jnp.int32))
    points = (jnp.arange(PARTICLES) + jax.random.uniform(key)) / PARTICLES * totals[-1]
    return particles.at[jnp.searchsorted(totals, points.astype(jnp.int32))].get(mode="clip")


def track(key: jax.Array, returns: jax.Array) -> jax.Array:
    """Returns the 5%, 50% and 95% quantiles of the volatility after each return."""

    def step(particles: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        (moving, choosing), observed = inputs
        particles = advance(moving, particles)
        weights = jax.nn.softmax(-(particles + observed**2 * jnp.exp(-particles)) / 2)
        particles = resample(choosing, particles, weights)
        return particles, jnp.exp(jnp.quantile(particles, jnp.array([0.05, 0.5, 0.95])) / 2)

    keys = jax.random.split(key, (len(returns), 2))
    return jax.lax.scan(step, jnp.zeros(PARTICLES), (keys, returns))[1]


def main() -> None:
    rng = np.random.default_rng(0)
    volatility = np.exp(np.sin(np.arange(STEPS) / 8))
    returns = np.float32(volatility * rng.standard_normal(STEPS))
    name = f"{PARTICLES} particles, {STEPS} steps"
    bands = compare(name, track, jax.random.key(0), returns, tolerance=1e-2)
    inside = (bands[:, 0] < volatility) & (volatility < bands[:, 2])
    print(f"  the true volatility is inside the 90% band at {inside.mean():.0%} of the steps")


if __name__ == "__main__":
    main()
