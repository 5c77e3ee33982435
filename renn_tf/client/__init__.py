"""Classify images with a bundle. TensorFlow is imported only if the processor must run locally."""

from renn_tf.client.client import Client
from renn_tf.client.errors import ServerError
from renn_tf.client.prediction import Answer

__all__ = ["Answer", "Client", "ServerError"]
