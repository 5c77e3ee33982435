"""Audit one small `masked` model under 20 seeds, and print each verdict and whether it passes the gate.

python -m benchmarks.audit_seeds

The attack budget and the test split are small, which makes false positives most likely.
"""

from collections import Counter
from dataclasses import replace

from renn_tf.cli.startup import load_keras

SEED_COUNT = 20
TEST_IMAGE_COUNT = 100


def main() -> None:
    """Train the model, and audit it."""
    load_keras()
    import keras

    from renn_tf import audit, convert, data
    from renn_tf.audit.evaluation.controls import get_controls
    from renn_tf.audit.evaluation.gate import Threshold, find_gate_failures
    from renn_tf.audit.simulation.budget import BUDGETS

    sample = data.load("sample")
    keras.utils.set_random_seed(0)
    network = keras.Sequential(
        [
            keras.Input(sample.image_shape),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Conv2D(8, kernel_size=4, strides=4, activation="relu", name="stem"),
            keras.layers.Conv2D(16, kernel_size=3, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(sample.num_classes, activation="softmax", name="last"),
        ]
    )
    network.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    images, labels, _ = sample.train.arrays()
    network.fit(images, labels, batch_size=64, verbose=0)
    model = convert(network, "stem", "last", method="masked")

    effort = replace(BUDGETS["tiny"], name="brief", test_count=TEST_IMAGE_COUNT, gallery_size=1000)
    outcomes: Counter[str] = Counter()
    for seed in range(SEED_COUNT):
        result = audit.run(model, sample, effort=effort, seed=seed).result
        gate = "fails" if find_gate_failures(result, [Threshold.parse("bits>0")]) else "passes"
        levels = ", ".join(topic.level for topic in result.verdict.topics.values())
        passed_count = sum(control.passed for control in get_controls(result))
        outcome = f"the gate {gate}; {passed_count} of 3 controls pass; {levels}"
        outcomes[outcome] += 1
        print(f"Seed {seed}: {outcome}", flush=True)
    for outcome, count in outcomes.most_common():
        print(f"{count} of {SEED_COUNT} seeds: {outcome}")


if __name__ == "__main__":
    main()
