"""Workloads of the dense and depthwise convolution families. Shapes are written channels-first."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from tempfile import NamedTemporaryFile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import numr_jax as nx
from benchmarks.workload import ON_GPU, SCALE_BITS, Workload, describe, draw, to_torch


@dataclass(frozen=True)
class Conv:
    """A convolution with a bias and "same" or causal padding, in each library."""

    x: tuple[int, ...]
    w: tuple[int, ...]
    dtype: str = "float32"
    stride: int = 1
    dilation: int = 1
    causal: bool = False
    channels_last: bool = False
    gradients: bool = False  # the forward pass and all three gradients
    library: Any = nx  # or nx.webgpu

    @property
    def rank(self) -> int:
        return len(self.x) - 2

    @property
    def groups(self) -> int:
        return self.x[1] // self.w[1]

    @property
    def padding(self) -> list[tuple[int, int]]:
        reaches = [(taps - 1) * self.dilation for taps in self.w[2:]]
        return [(reach, 0) if self.causal else (reach // 2, reach // 2) for reach in reaches]

    def workload(self, label: str = "conv") -> Workload:
        flags = {
            f"s={self.stride}": self.stride > 1,
            f"d={self.dilation}": self.dilation > 1,
            "causal": self.causal,
            "NHWC": self.channels_last,
            "+grads": self.gradients,
        }
        details = " ".join([f"w={'x'.join(map(str, self.w))}", *filter(flags.get, flags)])
        peers = {
            "PyTorch": partial(self._torch, False),
            "PyTorch, channels last": partial(self._torch, True),
        }
        if self.dtype == "float32" and not self.gradients and not ON_GPU:
            peers |= {"ONNX Runtime": self._onnx_runtime, "ncnn": self._ncnn}
        modules = {"PyTorch": "torch", "ONNX Runtime": "onnxruntime", "ncnn": "ncnn"}
        return Workload(
            "depthwise conv" if self.w[1] == 1 and self.x != (1, 1, *self.x[2:]) else "dense conv",
            describe(label, self.x, self.dtype, details),
            self._inputs,
            ours=self._with_gradients(self._ours),
            stock=self._with_gradients(self._stock),
            prepared={
                name: make for name, make in peers.items() if find_spec(modules[name.split(",")[0]])
            },
            tolerance=max(20 * float(jnp.finfo(self.dtype).eps), 1e-5),
        )

    def _arrays(self) -> list[np.ndarray]:
        """x, w, the bias and perhaps the output's cotangent, channels first."""
        sizes = zip(self.x[2:], self.w[2:], self.padding, strict=True)
        lengths = [
            (n + sum(pad) - (k - 1) * self.dilation - 1) // self.stride + 1 for n, k, pad in sizes
        ]
        shapes = [self.x, self.w, self.w[:1]] + [(self.x[0], self.w[0], *lengths)] * self.gradients
        return [draw(shape, self.dtype, seed=i) for i, shape in enumerate(shapes)]

    def _inputs(self) -> tuple[np.ndarray, ...]:
        x, w, bias, *dy = self._arrays()
        if self.channels_last:
            x, *dy = (np.moveaxis(image, 1, -1) for image in (x, *dy))
            w = np.moveaxis(w, (0, 1), (-1, -2))
        return x, w, bias, *dy

    def _with_gradients(self, conv: Callable[..., jax.Array]) -> Callable[..., Any]:
        def passes(x: jax.Array, w: jax.Array, bias: jax.Array, dy: jax.Array) -> Any:
            y, pull_back = jax.vjp(conv, x, w, bias)
            return y, pull_back(dy)

        return passes if self.gradients else conv

    def _ours(self, *arrays: jax.Array) -> jax.Array:
        conv = self.library.conv1d if self.rank == 1 else self.library.conv2d
        options = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return conv(*arrays, **options, groups=self.groups, channels_last=self.channels_last)

    def _stock(self, x: jax.Array, w: jax.Array, bias: jax.Array) -> jax.Array:
        space = "HW"[: self.rank]
        numbers = (f"N{space}C", f"{space}IO", f"N{space}C") if self.channels_last else None
        strides, dilations = [self.stride] * self.rank, [self.dilation] * self.rank
        y = jax.lax.conv_general_dilated(
            x, w, strides, self.padding, None, dilations, numbers, self.groups
        )
        return y + (bias if self.channels_last else bias.reshape(-1, *[1] * self.rank))

    def _planar(self) -> tuple[list[np.ndarray], list[tuple[int, int]]]:
        """The same in 2-D, which is what the peers' fast paths take."""
        arrays = [a[:, :, None] if a.ndim == 3 else a for a in self._arrays()]
        return arrays, [(0, 0), *self.padding][-2:]

    def _torch(self, channels_last: bool) -> Callable[[], Any]:
        import torch

        torch.backends.cudnn.benchmark = True
        arrays, padding = self._planar()
        layout = torch.channels_last if channels_last else torch.contiguous_format
        x, w, bias, *dy = (
            t.contiguous(memory_format=layout) if t.ndim == 4 else t for t in map(to_torch, arrays)
        )
        inputs = [t.requires_grad_(self.gradients) for t in (x, w, bias)]

        def call() -> Any:
            # For causal padding it pads both ends, and the caller would take a view.
            y = torch.conv2d(
                *inputs, self.stride, [low for low, _ in padding], self.dilation, self.groups
            )
            return torch.autograd.grad(y[..., : dy[0].shape[-1]], inputs, dy[0]) if dy else y

        return call

    def _onnx_runtime(self) -> Callable[[], Any]:
        import onnxruntime
        from onnx import TensorProto, helper, numpy_helper

        (x, w, bias), padding = self._planar()
        pads = [pair[side] for side in (0, 1) for pair in padding]
        options = {"strides": [self.stride] * 2, "dilations": [self.dilation] * 2, "pads": pads}
        graph = helper.make_graph(
            [helper.make_node("Conv", ["x", "w", "b"], ["y"], group=self.groups, **options)],
            "conv",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
            [numpy_helper.from_array(w, "w"), numpy_helper.from_array(bias, "b")],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        settings = onnxruntime.SessionOptions()
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
        return partial(session.run, None, {"x": x})

    def _ncnn(self) -> Callable[[], Any]:
        import ncnn

        (x, w, bias), ((top, bottom), (left, right)) = self._planar()
        kind = "ConvolutionDepthWise" if self.groups > 1 else "Convolution"
        fields = {0: len(w), 1: w.shape[3], 11: w.shape[2], 2: self.dilation, 3: self.stride}
        fields |= {4: left, 15: right, 14: top, 16: bottom, 5: 1, 6: w.size, 7: self.groups}
        layer = " ".join(f"{key}={value}" for key, value in fields.items())
        net = ncnn.Net()
        net.opt.use_bf16_storage = net.opt.use_fp16_storage = False
        net.load_param_mem(f"7767517\n2 2\nInput in 0 1 x\n{kind} conv 1 1 x y {layer}\n")
        with NamedTemporaryFile() as weights:
            weights.write(bytes(4) + w.tobytes() + bias.tobytes())  # a zero tag means float32
            weights.flush()
            net.load_model(weights.name)
        images = [ncnn.Mat(image).clone() for image in x]

        def call() -> None:
            for image in images:  # it has no batch axis
                extractor = net.create_extractor()
                extractor.input("x", image)
                extractor.extract("y", 1)  # 1 leaves the result in ncnn's own packed layout

        return call


WORKLOADS = [
    Conv((8, 64, 56, 56), (64, 64, 3, 3)).workload("resnet"),
    Conv((8, 64, 56, 56), (64, 64, 3, 3), channels_last=True).workload("resnet"),
    Conv((8, 128, 28, 28), (128, 128, 3, 3), channels_last=True, gradients=True).workload("resnet"),
    Conv((8, 3, 224, 224), (64, 3, 7, 7), stride=2).workload("stem"),
    Conv((8, 256, 28, 28), (128, 256, 1, 1)).workload("pointwise"),
    Conv((8, 256, 28, 28), (256, 8, 3, 3)).workload("resnext"),
    Conv((1, 80, 3000), (384, 80, 3)).workload("whisper"),
    Conv((4, 64, 4096), (64, 64, 3), dilation=16).workload("wavenet"),
    Conv((1, 1, 1024, 1024), (1, 1, 3, 3), "float64").workload("stencil"),
    Conv((64, 16, 14, 14), (32, 16, 3, 3), "float64", gradients=True).workload("small cnn"),
    Conv((8, 144, 56, 56), (144, 1, 3, 3)).workload("mobilenet"),
    Conv((8, 96, 112, 112), (96, 1, 3, 3), stride=2, channels_last=True).workload("mobilenet"),
    Conv((8, 96, 56, 56), (96, 1, 7, 7), channels_last=True).workload("convnext"),
    Conv((4, 192, 28, 28), (192, 1, 7, 7), channels_last=True, gradients=True).workload("convnext"),
    Conv((4, 1536, 1024), (1536, 1, 4), causal=True).workload("mamba"),
    Conv((16, 1, 48000), (1, 1, 129)).workload("fir"),
]


GPU_WORKLOADS = [
    Conv((128, 64, 56, 56), (64, 64, 3, 3), "bfloat16", channels_last=True).workload("resnet"),
    Conv((64, 256, 28, 28), (256, 8, 3, 3)).workload("resnext"),
    Conv((1, 1, 8192, 8192), (1, 1, 3, 3), "float64").workload("stencil"),
    Conv((128, 144, 56, 56), (144, 1, 3, 3)).workload("mobilenet"),
    Conv((128, 96, 56, 56), (96, 1, 7, 7), "bfloat16", channels_last=True).workload("convnext"),
    Conv((128, 192, 28, 28), (192, 1, 7, 7), channels_last=True, gradients=True).workload(
        "convnext"
    ),
    Conv((32, 128, 56, 56), (128, 1, 31, 31)).workload("replknet"),
    Conv((8, 4096, 4096), (4096, 1, 4), "bfloat16", causal=True).workload("mamba"),
    Conv(
        (8, 4096, 2048), (4096, 1, 4), "bfloat16", causal=True, channels_last=True, gradients=True
    ).workload("mamba"),
]


def _random(rng: np.random.Generator, depthwise: bool) -> Workload:
    def some(least: float, most: float) -> int:
        return int(np.exp(rng.uniform(np.log(least), np.log(most))))

    rank = 2 if rng.random() < 0.75 else 1
    groups = some(8, 768) if depthwise else 1 if rng.random() < 0.8 else some(2, 33)
    channels, filters = (
        (1, 1) if depthwise else (max(some(3, 400) // groups, 2), max(some(8, 400) // groups, 2))
    )
    taps = int(rng.choice([3, 3, 5, 7, 9] if depthwise else [1, 3, 3, 3, 5]))
    pixels = min(
        2e6 / (groups * max(channels, filters)), 5e8 / (groups * channels * filters * taps**rank)
    )
    pixels *= 2**SCALE_BITS
    batch = some(1, 17 << SCALE_BITS // 2)
    length = max(int((pixels * rng.uniform(0.1, 1) / batch) ** (1 / rank)), 7)
    return Conv(
        (batch, groups * channels, *[length] * rank),
        (groups * filters, channels, *[taps] * rank),
        str(rng.choice(["float32"] * 6 + ["float64", "bfloat16"])),
        stride=2 if rng.random() < 0.2 else 1,
        dilation=2 if rng.random() < 0.1 else 1,
        channels_last=rng.random() < 0.5,
        gradients=rng.random() < 0.3,
    ).workload()


RANDOM = [partial(_random, depthwise=False), partial(_random, depthwise=True)]
