"""A tiny timm ResNet with random weights, a private Hugging Face cache, and a NumPy reference."""

import json

import numpy as np
from huggingface_hub import constants
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file
from scipy.special import softmax

NAME = "hf://tests/resnet"
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def make_tensors(bottleneck=False):
    rng, tensors = np.random.default_rng(0), {}

    def add_conv_norm(conv, norm, inputs, filters, size):
        tensors[f"{conv}.weight"] = rng.normal(0, (inputs * size**2) ** -0.5, (filters, inputs, size, size))
        for suffix in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{suffix}"] = rng.uniform(0.5, 1.5, filters) - (
                suffix in ("bias", "running_mean")
            )
        tensors[f"{norm}.num_batches_tracked"] = np.zeros(1)

    add_conv_norm("conv1", "bn1", 3, 8, 7)
    for stage, (inputs, filters) in enumerate([(8, 8), (8, 16), (16, 16), (16, 32)], 1):
        key = f"layer{stage}.0"
        for index, size in enumerate((1, 3, 1) if bottleneck else (3, 3), 1):
            add_conv_norm(
                f"{key}.conv{index}", f"{key}.bn{index}", filters if index > 1 else inputs, filters, size
            )
        if stage > 1:
            add_conv_norm(f"{key}.downsample.0", f"{key}.downsample.1", inputs, filters, 1)
    tensors |= {"fc.weight": rng.normal(0, 0.3, (7, 32)), "fc.bias": rng.normal(size=7)}
    return {key: value.astype("float32") for key, value in tensors.items()}


def write_to_cache(directory, monkeypatch, weights, architecture="resnet10"):
    """Write the model to the cache, where `hf_hub_download` finds it offline."""
    repository, commit = directory / "models--tests--resnet", "0" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)
    pretrained_config = {"input_size": [3, 32, 32], "mean": MEAN.tolist(), "std": STD.tolist()}
    (snapshot / "config.json").write_text(
        json.dumps({"architecture": architecture, "pretrained_cfg": pretrained_config})
    )
    save_file(weights, snapshot / "model.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(directory))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def compute_reference_scores(weights, pixels):
    def extract_windows(x, size, stride):
        padded = np.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
        return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]

    def apply_conv_norm(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        x = np.einsum("bhwikl,oikl->bhwo", extract_windows(x, kernel.shape[-1], stride), kernel)
        x = (x - weights[f"{norm}.running_mean"]) / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        return x * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]

    x = extract_windows(apply_conv_norm((pixels / 255 - MEAN) / STD, "conv1", "bn1", 2).clip(0), 3, 2).max(
        (-2, -1)
    )
    for stage in range(1, 5):
        key, stride, y = f"layer{stage}.0", 1 + (stage > 1), x
        for index, conv_stride in enumerate(
            (1, stride, 1) if f"{key}.conv3.weight" in weights else (stride, 1), 1
        ):
            y = apply_conv_norm(
                y.clip(0) if index > 1 else y, f"{key}.conv{index}", f"{key}.bn{index}", conv_stride
            )
        x = (
            y + (apply_conv_norm(x, f"{key}.downsample.0", f"{key}.downsample.1", 2) if stage > 1 else x)
        ).clip(0)
    return softmax(x.mean((1, 2)) @ weights["fc.weight"].T + weights["fc.bias"], axis=1)
