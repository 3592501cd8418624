"""Many Kalman filters under vmap and scan, with the gradient of their likelihood.

Each tracks a point's position and velocity in three dimensions from noisy positions.
"""

import jax
import jax.numpy as jnp
import numpy as np
from compare import OPTIONS, compare
from jax.scipy.linalg import cho_solve

FILTERS, STEPS = (50, 3) if OPTIONS.small else (10_000, 20)
MOTION = np.eye(6, dtype="f4") + np.eye(6, k=3, dtype="f4")


def log_likelihood(log_noise: dict[str, jax.Array], positions: jax.Array) -> jax.Array:
    process, sensor = (jnp.diag(jnp.exp(log_noise[name])) for name in ("process", "sensor"))

    def step(state: tuple[jax.Array, jax.Array], position: jax.Array) -> tuple[tuple, jax.Array]:
        mean, covariance = MOTION @ state[0], MOTION @ state[1] @ MOTION.T + process
        surprise, cross = position - mean[:3], covariance[:3]
        root = jnp.linalg.cholesky(cross[:, :3] + sensor)
        gain, weighted = cho_solve((root, True), cross).T, cho_solve((root, True), surprise)
        fit = -surprise @ weighted / 2 - jnp.log(jnp.diag(root)).sum()
        return (mean + gain @ surprise, covariance - gain @ cross), fit

    # Each filter starts with a covariance of its own, so that none of their algebra is shared.
    start = jnp.zeros(6), jnp.eye(6) * (1 + positions[0] @ positions[0])
    return jax.lax.scan(step, start, positions)[1].sum()


def mean_log_likelihood(log_noise: dict[str, jax.Array], tracks: jax.Array) -> jax.Array:
    return jax.vmap(log_likelihood, (None, 0))(log_noise, tracks).mean()


def main() -> None:
    pushes, errors = np.random.default_rng(0).standard_normal((2, FILTERS, STEPS, 3), np.float32)
    tracks = 0.3 * pushes.cumsum(1).cumsum(1) + errors
    log_noise = {"process": jnp.full(6, -2.0), "sensor": jnp.zeros(3)}
    name, program = f"{FILTERS} filters, {STEPS} steps", jax.value_and_grad(mean_log_likelihood)
    value, gradient = compare(name, program, log_noise, tracks, tolerance=1e-3)
    print(f"  log likelihood {value:.2f}; gradient in the sensor's noise {gradient['sensor']}")


if __name__ == "__main__":
    main()
