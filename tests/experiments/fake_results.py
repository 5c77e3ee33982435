"""Factories for run results with given metric values."""

import msgspec

from renn_tf.experiments.results import Audit, Result

MACHINE = {"hardware": "an abacus", "backend": "jax", "versions": {"keras": "3", "jax": "1"}}
RECIPE = {
    "batch_size": 8,
    "optimizer": "adam",
    "learning_rate": 0.1,
    "weight_decay": 0,
    "shift": 0,
    "flip": False,
}


def make_figure(value, baseline, margin=0.002):
    interval = {"low": value - margin, "high": value + margin}
    return {"value": value, **interval, "std": 0.1, "baseline": baseline, "count": 500}


def make_audit(effort="quick", candidate=0.1, inversion=0.24, gallery=0.5, label=0.3, summary=None):
    topic = {"level": "exposed", "sentence": "It shows."}
    default_summary = {
        "gallery_size": 5000,
        "reconstruction_rmse": 0.2,
        "best_candidate_rmse": candidate,
        "gallery_hit_rate": gallery,
        "label_accuracy": label,
        "keyed_rmse": 0.1,
    }
    fields = {
        "settings": {"effort": effort, "seed": 0},
        **MACHINE,
        "summary": default_summary | (summary or {}),
        "verdict": {
            "decision": "Do not ship.",
            "picture": topic,
            "person": topic,
            "label": topic,
            "server": "It adds nothing.",
            "next_step": "Run it on the device.",
        },
        "findings": ["It finds things."],
        "cautions": [],
        "samples": {},
        "paper": {"inversion_1": {"reconstruction_rmse": make_figure(inversion, 0.25)}},
        "strongest": {
            "reconstruction_rmse": make_figure(0.2, 0.25),
            "best_candidate_rmse": make_figure(candidate, 0.22),
            "gallery_hit_rate": make_figure(gallery, 0.0006),
            "label_accuracy": make_figure(label, 0.1),
        },
        "keyed_rmse": make_figure(0.1, 0.25),
    }
    return msgspec.convert(fields, Audit)


def make_result(accuracy=0.8, epochs=5, audited=True, width=1, name="made-up", **audit_options):
    costs = {
        "parameters": 1000,
        "device_macs": 2_000_000,
        "server_macs": 6_000_000,
        "device_share": 0.25,
        "request_bytes": 128,
    }
    fields = {
        "format_version": 1,
        "name": name,
        "settings": {
            "architecture": "lenet",
            "data": "cifar10",
            "method": "renn",
            "options": {"width": width},
            "recipe": {"epochs": epochs, **RECIPE},
            "seed": 0,
            "limit": None,
        },
        "model": {"d": 3, "options": {}, "guarantee": None, "costs": costs, "sha256": ""},
        "training": {
            "source": "file.npz",
            "images": 45000,
            "seconds": 1,
            "validation_accuracy": 1,
            **MACHINE,
        },
        "test": {"accuracy": accuracy, "images": 10000, "majority_accuracy": 0.1},
        "audit": make_audit(**audit_options) if audited else None,
    }
    return msgspec.convert(fields, Result)
