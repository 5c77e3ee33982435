"""Serve a bundle locally, with the development server or with TF Serving."""

from renn_tf.export.serving.development import running
from renn_tf.export.serving.ports import Endpoints
from renn_tf.export.serving.tf_serving import run_tf_serving

__all__ = ["Endpoints", "run_tf_serving", "running"]
