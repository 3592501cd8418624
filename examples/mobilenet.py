"""MobileNetV2 in Flax: it classifies a photograph, and takes a training step.

Downloads the weights of timm/mobilenetv2_100.ra_in1k (14 MB) and ImageNet's class names from
Hugging Face. The photograph is scikit-image's cat. Needs the extra `examples`.
"""

import json
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from compare import OPTIONS, compare
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from skimage import data

# Each stage's channels, blocks and first stride.
STAGES = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class MobileNetV2(nn.Module):
    """Its layers have timm's names."""

    training: bool = False

    def unit(
        self, x: jax.Array, names: str, features: int, size: int = 1, stride: int = 1
    ) -> jax.Array:
        conv, norm = names.split()
        groups = features if conv.endswith("dw") else 1
        options = {"feature_group_count": groups, "use_bias": False, "name": conv}
        x = nn.Conv(features, (size, size), stride, size // 2, **options)(x)
        return nn.BatchNorm(not self.training, momentum=0.9, name=norm)(x)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu6(self.unit(x, "conv_stem bn1", 32, 3, 2))
        x = nn.relu6(self.unit(x, "blocks.0.0.conv_dw blocks.0.0.bn1", 32, 3))
        x = self.unit(x, "blocks.0.0.conv_pw blocks.0.0.bn2", 16)
        for stage, (features, blocks, stride) in enumerate(STAGES, 1):
            for block in range(blocks):
                at, wide, step = f"blocks.{stage}.{block}", 6 * x.shape[-1], 1 if block else stride
                y = nn.relu6(self.unit(x, f"{at}.conv_pw {at}.bn1", wide))
                y = nn.relu6(self.unit(y, f"{at}.conv_dw {at}.bn2", wide, 3, step))
                y = self.unit(y, f"{at}.conv_pwl {at}.bn3", features)
                x = x + y if block else y
        x = nn.relu6(self.unit(x, "conv_head bn2", 1280))
        return nn.Dense(1000, name="classifier")(x.mean((1, 2)))


def load_variables() -> dict[str, Any]:
    variables = {}
    path = hf_hub_download("timm/mobilenetv2_100.ra_in1k", "model.safetensors")
    for key, value in load_file(path).items():
        layer, name = key.rsplit(".", 1)
        if name.startswith("running_"):
            variables["batch_stats", layer, name.removeprefix("running_")] = value
        elif name == "weight" and value.ndim > 1:
            variables["params", layer, "kernel"] = np.moveaxis(value, (0, 1), (-1, -2))
        elif name in ("weight", "bias"):
            variables["params", layer, "scale" if name == "weight" else name] = value
    return unflatten_dict(variables)


def classify(variables: Any, images: jax.Array) -> jax.Array:
    return jax.nn.softmax(MobileNetV2().apply(variables, images))


def train(variables: Any, images: jax.Array, labels: jax.Array) -> Any:
    """Returns what a step of gradient descent adds to the parameters, and the new statistics."""

    def loss(parameters: Any) -> tuple[jax.Array, Any]:
        logits, statistics = MobileNetV2(training=True).apply(
            {**variables, "params": parameters}, images, mutable="batch_stats"
        )
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)
        return -chosen.mean(), statistics

    gradients, statistics = jax.grad(loss, has_aux=True)(variables["params"])
    return jax.tree.map(lambda gradient: -0.01 * gradient, gradients), statistics


def main() -> None:
    # A GPU's default, TensorFloat-32, lets rounding alone move the gradients by a tenth.
    jax.config.update("jax_default_matmul_precision", "highest")
    config = Path(hf_hub_download("microsoft/resnet-50", "config.json"))
    names = json.loads(config.read_text())["id2label"]
    variables, photograph = load_variables(), (data.chelsea() / np.float32(255) - MEAN) / DEVIATION
    image = jax.image.resize(photograph[:, 75:375], (224, 224, 3), "cubic")
    (chances,) = compare("classify a photograph", classify, variables, image[None], tolerance=5e-3)
    for label in np.argsort(-chances)[:3]:
        print(f"  {chances[label]:.0%} {names[str(label)]}")

    count, side = (2, 64) if OPTIONS.small else (8, 224)
    crops = np.stack([photograph[9 * i :, 28 * i :][:side, :side] for i in range(count)])
    labels = np.full(count, chances.argmax())
    # In float32, stock JAX's own gradients of this network are over half a percent off.
    compare(f"train on {count} crops", train, variables, crops, labels, tolerance=3e-2)


if __name__ == "__main__":
    main()
