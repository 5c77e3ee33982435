"""Deployment files for a bundle's servers: TF Serving behind nginx, under Compose or Kubernetes."""

from renn_tf.export.deploy.writer import SERVING_IMAGE, make_serving_flags, write_configs, write_deployment

__all__ = ["SERVING_IMAGE", "make_serving_flags", "write_configs", "write_deployment"]
