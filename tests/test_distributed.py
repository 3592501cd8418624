"""Two jax.distributed processes on this machine, with two CPU devices each."""

import socket
from concurrent.futures import ThreadPoolExecutor

from tests.processes import run_script

SCRIPT = """
    import os
    jax.config.update("jax_num_cpu_devices", 2)
    rank = int(os.environ["RANK"])
    address = os.environ["ADDRESS"]
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)

    def loss(w, images, matrices):
        y = jax.lax.conv_general_dilated(images, w, (1, 1), "SAME", feature_group_count=4)
        ranked = jnp.sort(y.reshape(8, -1))[:, :6, None]
        return jnp.sin(jnp.linalg.solve(matrices, ranked)).sum()

    rng = np.random.default_rng(0)
    w, images, matrices = (rng.random(s, "f4") for s in [(4, 1, 3, 3), (8, 4, 9, 9), (8, 6, 6)])
    inputs = w, images, matrices + 3 * np.eye(6, dtype="f4")
    expected = jax.jit(jax.value_and_grad(loss))(*inputs)

    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    sharded = [
        jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)
        for x, spec in zip(inputs, [jax.P(), jax.P("x"), jax.P("x")])
    ]
    compiled = jax.jit(jax.value_and_grad(nx.accelerate(loss))).lower(*sharded).compile()
    text = compiled.as_text()
    assert "all-gather" not in text
    assert all(f"numr_{name}" in text for name in ("sort", "conv_weight_gradient", "lu_solve"))
    for actual, exact in zip(compiled(*sharded), expected):
        np.testing.assert_allclose(actual.addressable_data(0), exact, rtol=1e-4, atol=1e-5)
    print(jax.process_index(), "of", jax.process_count())
"""


def test_a_batch_sharded_over_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(lambda rank: run_script(SCRIPT, RANK=rank, ADDRESS=address), "01")
    assert [output.splitlines()[-1] for output in outputs] == ["0 of 2", "1 of 2"]
