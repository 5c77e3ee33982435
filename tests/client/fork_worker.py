"""Use one client from several forked processes, as gunicorn's workers do. It imports no TensorFlow.

Arguments: the bundle, the client's state at the fork ("unused", "idle" or "busy"), and the servers' URLs.
It prints each child's scores, or its error, as JSON.
"""

import json
import multiprocessing
import sys
import threading

import numpy as np

from renn_tf.client import Client
from renn_tf.errors import RennError

CHILD_COUNT, IMAGE_COUNT = 3, 8


def make_child_images(child_index, shape):
    return np.random.default_rng(child_index).integers(0, 256, (IMAGE_COUNT, 1, *shape), np.uint8)


def run_child(client, child_index, results):
    try:
        scores = [
            client.predict(image)[0].tolist()
            for image in make_child_images(child_index, client.manifest.image_shape)
        ]
    except RennError as error:
        scores = str(error)
    client.close()
    results.put((child_index, scores))


def main(bundle, state, *urls):
    client = Client(
        bundle, urls, retries=0, timeout=120
    )  # with no retry, a reply to another process is an error
    context, stop, has_prediction = multiprocessing.get_context("fork"), threading.Event(), threading.Event()
    image = make_child_images(0, client.manifest.image_shape)[0]
    failures = []
    threading.excepthook = failures.append

    def predict_until_stopped():
        while not stop.is_set():
            client.predict(image)
            has_prediction.set()

    busy_thread = threading.Thread(target=predict_until_stopped)
    if state == "idle":
        client.predict(image)
    if state == "busy":
        busy_thread.start()
        has_prediction.wait(120)
    results = context.Queue()
    for child_index in range(CHILD_COUNT):
        context.Process(target=run_child, args=(client, child_index, results), daemon=True).start()
    scores_by_child = dict(results.get(timeout=120) for _ in range(CHILD_COUNT))
    stop.set()
    if state == "busy":
        busy_thread.join()
    assert not failures, failures
    client.predict(image)  # the children have closed only their own connections
    print(json.dumps([scores_by_child[child_index] for child_index in range(CHILD_COUNT)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
