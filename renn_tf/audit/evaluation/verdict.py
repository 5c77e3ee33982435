"""Build the verdict: each topic's leakage level, whether to ship, what is proven, and the next step.

The sentences are for non-specialists. They quote a value only if it is a significant leak, and describe any
other result as guessing or as undecided.
"""

from typing import NamedTuple

from renn_tf._utils.formatting import round_up_bits
from renn_tf.audit.evaluation.controls import (
    estimate_required_test_images,
    find_private_label_problem,
    find_problems,
)
from renn_tf.audit.evaluation.levels import (
    AT_CHANCE,
    EXPOSED,
    LEVELS,
    MIN_EXPOSED_ADVANTAGE,
    UNDECIDED,
    compute_normalized_advantage,
    estimate_topic_sample_size,
    get_level,
    get_packed_figure,
    get_topic_figures,
    get_worst_level,
)
from renn_tf.audit.evaluation.metrics import ATTRIBUTE_METRIC, format_percentage
from renn_tf.audit.evaluation.statistics import is_leak, is_marginal
from renn_tf.audit.records import TOPICS, Figure, Level, Measurements, ModelResult, Topic, Verdict

_MIN_CLOSE_COPY_ADVANTAGE = 0.75
_ON_DEVICE_SENTENCES = {
    "picture": "The image stays on the device.",
    "person": "No server receives anything by which to recognize an image or a person.",
    "label": "The answer is computed on the device, and stays there.",
}
_TASKS = {
    "picture": "reconstruct the image",
    "person": "recognize an image that they already had",
    "label": "infer the model's answer",
}
ON_DEVICE_COMMAND = "renn train YOUR_NETWORK --data YOUR_IMAGES --method on_device --out run"
_MAX_NEGLIGIBLE_GAIN = 0.03


class _Recommendation(NamedTuple):
    """The ship decision and the next step, with its command if there is one."""

    decision: str
    next_step: str
    command: str | None = None


def build_verdict(audit: Measurements) -> Verdict:
    """Return the verdict for `audit`."""
    topics = {name: _build_topic(audit, name) for name in TOPICS}
    recommendation = _choose_recommendation(audit, topics)
    decision = recommendation.decision
    if not decision.startswith("Do not") and _has_repeat_leak(audit):
        decision += " The server learns more from an image that is sent again: never send an image twice."
    guarantee = audit.model.limit
    return Verdict(
        decision=decision,
        proof=_describe_proof(audit.model),
        conditions=list(guarantee["conditions"]) if guarantee else [],
        picture=topics["picture"],
        person=topics["person"],
        label=topics["label"],
        server=_describe_server_gain(audit.model),
        next_step=recommendation.next_step,
        command=recommendation.command,
        pictures_needed=estimate_required_test_images(audit),
    )


def format_bits(bits: float) -> str:
    """Format a bound, rounded up to two decimals so that it is never understated."""
    return f"{round_up_bits(bits):,g}"


def _build_topic(audit: Measurements, name: str) -> Topic:
    """Return the level and the sentence for the topic `name`, a key of `TOPICS`."""
    if audit.model.sends_nothing:
        return Topic(level=AT_CHANCE, sentence=_ON_DEVICE_SENTENCES[name])
    level = _get_topic_level(audit, name)
    describe_leaks = {
        "picture": _describe_image_leaks,
        "person": _describe_person_leaks,
        "label": _describe_label_leaks,
    }[name]
    sentences = describe_leaks(audit)
    sample_size = estimate_topic_sample_size(audit, name)
    if sample_size:
        remainder = " the rest" if sentences else ""
        sentences.append(
            f"{audit.samples.test:,} test images are too few to decide{remainder}. "
            f"About {sample_size:,} are needed."
        )
    elif not sentences:
        sentences.append(_describe_no_leak(audit, name, level))
    if name == "person" and "private_label_accuracy" not in audit.strongest:
        sentences.append("The data does not say who is in the images, so that was not tested.")
    return Topic(level=level, sentence=" ".join(sentences))


def format_level(model: ModelResult, level: Level) -> str:
    """Return the display text of `level`. "hidden" requires a proven bound of 0 bits."""
    if level != AT_CHANCE:
        return level
    if model.sends_nothing:
        return "not sent"
    if model.limit and model.limit["bits"] == 0:
        return "hidden"
    return "nothing found"


def _get_topic_level(audit: Measurements, name: str) -> Level:
    """Return the worst level among the topic's metrics. An invalid audit is at best undecided."""
    levels = [get_level(metric, estimate) for metric, estimate in get_topic_figures(audit, name)]
    if find_problems(audit):
        levels.append(UNDECIDED)
    # A large gallery alone misses small leaks, and release 0.1 had no membership test.
    if name == "person" and (find_private_label_problem(audit) or "membership_auc" not in audit.strongest):
        levels.append(UNDECIDED)
    return get_worst_level(levels)


def _describe_no_leak(audit: Measurements, name: str, level: Level) -> str:
    task = _TASKS[name]
    if name == "person" and "private_label_accuracy" in audit.strongest:
        task += " and to read the private details"
    attackers = "Playing either server, our attackers" if audit.model.sends_shares else "Our attackers"
    is_any_marginal = any(
        is_marginal(metric, estimate) for metric, estimate in get_topic_figures(audit, name)
    )
    result = (
        "no better than guessing, allowing for sampling error"
        if is_any_marginal
        else "no better than guessing"
    )
    sentence = f"{attackers} tried to {task}, and did {result}."
    if level == UNDECIDED:
        sentence += " But this audit cannot be relied on: see its warnings."
    return sentence


def _format_server(audit: Measurements) -> str:
    return "One server alone" if audit.model.sends_shares else "The server"


def _format_rate(estimate: Figure) -> str:
    baseline = format_percentage(estimate.baseline)
    return f"{format_percentage(estimate.value)} of the time, where guessing gets {baseline}"


def _get_leaking_estimate(audit: Measurements, metric: str) -> Figure | None:
    estimate = audit.strongest.get(metric)
    return estimate if estimate and is_leak(metric, estimate) else None


def _find_worst_metric(audit: Measurements, metrics: list[str]) -> str | None:
    """Return the first of `metrics` with the most severe leak, or None if none leaks."""
    leaks = [metric for metric in metrics if _get_leaking_estimate(audit, metric)]
    return max(
        leaks, key=lambda metric: LEVELS.index(get_level(metric, audit.strongest[metric])), default=None
    )


def _describe_image_leaks(audit: Measurements) -> list[str]:
    metric = _find_worst_metric(audit, ["reconstruction_rmse", "best_candidate_rmse"])
    if metric is None:
        return []
    estimate = audit.strongest[metric]
    advantage = compute_normalized_advantage(metric, estimate, estimate.value)
    if advantage >= _MIN_CLOSE_COPY_ADVANTAGE:
        result = "a close copy"
    elif advantage >= MIN_EXPOSED_ADVANTAGE:
        result = "a clear likeness"
    elif get_level(metric, estimate) == EXPOSED:  # only the interval's upper bound reaches it
        result = "a likeness"
    else:
        result = "a rough likeness"
    if metric == "best_candidate_rmse" and audit.model.is_rotated:
        return [
            f"{_format_server(audit)} can reconstruct {audit.model.d} images from what it receives, and "
            f"one of them is {result} of the user's."
        ]
    return [f"{_format_server(audit)} can reconstruct {result} of the user's image from what it receives."]


def _describe_person_leaks(audit: Measurements) -> list[str]:
    sentences = [_describe_recognition(audit), _describe_private_labels(audit)]
    return [sentence for sentence in sentences if sentence]


def _describe_recognition(audit: Measurements) -> str | None:
    metric = _find_worst_metric(audit, ["gallery_100_hit_rate", "membership_auc", "gallery_hit_rate"])
    if metric is None:
        return None
    rate = _format_rate(audit.strongest[metric])
    if metric == "membership_auc":
        return f"{_format_server(audit)} can tell the user's image from another that it knows {rate}."
    if metric == "gallery_100_hit_rate":
        return f"{_format_server(audit)} picks the user's image out of 100 that it knows {rate}."
    gallery_size = audit.summary["gallery_size"]
    top_k = audit.samples.gallery_places
    if top_k > 1:
        return (
            f"{_format_server(audit)} narrows {gallery_size:,} known images to {top_k} that include the "
            f"user's {rate}."
        )
    return f"{_format_server(audit)} picks the user's image out of {gallery_size:,} that it knows {rate}."


def _describe_private_labels(audit: Measurements) -> str | None:
    attributes = {
        name: estimate for name, estimate in audit.attributes.items() if is_leak(ATTRIBUTE_METRIC, estimate)
    }
    if attributes:
        name = max(attributes, key=lambda name: attributes[name].value)
        return f'{_format_server(audit)} reads the private detail "{name}" {_format_rate(attributes[name])}.'
    estimates = [audit.strongest.get("private_label_accuracy"), get_packed_figure(audit, "person")]
    leaks = [estimate for estimate in estimates if estimate and is_leak("private_label_accuracy", estimate)]
    if not leaks:
        return None
    strongest_estimate = max(leaks, key=lambda estimate: estimate.value)
    if audit.attributes:
        return f"{_format_server(audit)} reads a private detail {_format_rate(strongest_estimate)}."
    return (
        f"{_format_server(audit)} names the person, or whatever else the data marks as private, "
        f"{_format_rate(strongest_estimate)}."
    )


def _describe_label_leaks(audit: Measurements) -> list[str]:
    sentences = []
    label_text = "each of the model's yes-or-no answers" if audit.model.multi_label else "the correct answer"
    single_estimate = _get_leaking_estimate(audit, "label_accuracy")
    if single_estimate:
        sentences.append(f"{_format_server(audit)} infers {label_text} {_format_rate(single_estimate)}.")
    packed_estimate = get_packed_figure(audit, "label")
    if packed_estimate and is_leak("label_accuracy", packed_estimate):
        sentences.append(
            f"When {audit.model.d} images are sent together, the server infers {label_text} for each "
            f"{format_percentage(packed_estimate.value)} of the time."
        )
    return sentences


def _describe_proof(model: ModelResult) -> str:
    if model.limit_broken:
        return "Nothing. The model states a limit on what a server learns, and does not keep it."
    if model.guarantee is None:
        return "Nothing. Assume that the server learns at least what our attackers did."
    bits = format_bits(model.guarantee["bits"])
    if model.limit is None:
        return (
            f"Nothing of use. The model limits the server to the answers to {bits} yes-or-no questions about "
            "each image, and that is enough to single out any image ever taken."
        )
    if model.limit["proof"] == "nothing_sent":
        return "No server learns anything, as long as the app sends neither the image nor the answer itself."
    if model.limit["proof"] == "secret_sharing":
        return (
            "Each server receives only random numbers, whatever the image is. No attack can change that. "
            "It holds as long as nobody sees what both servers receive, and the device picks new random "
            "numbers every time."
        )
    return (
        f"On average, the server learns no more about an image than the answers to {bits} yes-or-no "
        "questions would tell it. No attack can change that. It holds as long as the device picks new random "
        "numbers every time. An unusual image can give away more, and so does one that is sent again."
    )


def _choose_recommendation(audit: Measurements, topics: dict[str, Topic]) -> _Recommendation:
    model = audit.model
    if model.sends_nothing:
        return _Recommendation(
            "Nothing is sent: the whole model runs on the device.",
            "Check that the rest of your app does not upload the image or the answer.",
        )
    if model.limit_broken:
        return _Recommendation(
            "Do not ship: this model does not give the protection that it states.",
            "Build and export the model again from an unchanged renn-tf, and audit the new files.",
        )
    alternatives = _describe_alternatives(audit)
    if topics["picture"].level == EXPOSED:
        decision = "Do not ship this model if the server must not see users' images."
        return _Recommendation(decision, alternatives, ON_DEVICE_COMMAND)
    if topics["person"].level == EXPOSED:
        decision = "Do not ship this model if the server must not recognize users' images or people."
        return _Recommendation(decision, alternatives, ON_DEVICE_COMMAND)
    levels = [topic.level for topic in topics.values()]
    # A "partly hidden" topic can still have an undecided metric, which the last check detects.
    if find_problems(audit) or UNDECIDED in levels or estimate_required_test_images(audit):
        return _Recommendation(
            "Do not base a release on this audit: it cannot decide.", _describe_rerun(audit)
        )
    if get_worst_level(levels) != AT_CHANCE:
        decision = "Ship this model only if the server may learn what is listed here."
        return _Recommendation(decision, f"If it may not: {alternatives}", ON_DEVICE_COMMAND)
    if model.limit and model.limit["proof"] == "secret_sharing":
        return _choose_two_server_recommendation(audit)
    if model.limit:
        decision = "Ship this model only if the server may learn as much as the proven limit allows."
    else:
        decision = "No attack here succeeded. That does not show that the model is safe."
    return _Recommendation(
        decision, f"A better attacker may learn more. To send less: {alternatives}", ON_DEVICE_COMMAND
    )


def _choose_two_server_recommendation(audit: Measurements) -> _Recommendation:
    decision = (
        "It is proven that one server alone learns nothing about an image. Ship this model only with two "
        "server operators who do not share what they see."
    )
    next_step = (
        "Confirm that the two operators are independent, that no company or machine handles the traffic of "
        "both, and that both connections are encrypted."
    )
    if _is_server_gain_negligible(audit.model):
        return _Recommendation(
            decision, f"{next_step} Or better: {_describe_alternatives(audit)}", ON_DEVICE_COMMAND
        )
    return _Recommendation(decision, next_step)


def _describe_alternatives(audit: Measurements) -> str:
    """Describe the alternatives to this model, ending with the one that `ON_DEVICE_COMMAND` trains."""
    model = audit.model
    if _is_server_gain_negligible(model) and not find_problems(audit):
        return "Do not split the model. The server adds nothing, so run all of it on the device."
    sentences = ["Use the `masked` method, which needs two server operators who do not share what they see."]
    if model.limit:
        sentences.append("With one server, a lower `--bits` makes this leak smaller.")
    else:
        sentences.append("With one server, the `bounded` method puts a proven limit on what it learns.")
    sentences.append("Or run the whole model on the device, and send nothing.")
    return " ".join(sentences)


def _describe_rerun(audit: Measurements) -> str:
    sample_size = estimate_required_test_images(audit)
    available_count = audit.samples.test_available or audit.samples.test
    if audit.effort == "tiny" or not sample_size:
        return "Fix the causes of the warnings, and audit a trained model again at the quick or full effort."
    if available_count >= sample_size:
        return (
            "Audit again with `--effort full`, which takes more test images. "
            f"About {sample_size:,} are needed."
        )
    return (
        f"Audit again with more images. The data has {available_count:,} for testing, "
        f"and needs about {sample_size:,}."
    )


def _has_repeat_leak(audit: Measurements) -> bool:
    for repeat in audit.repeats:
        for metric, estimate in repeat.figures.items():
            single_request_level = get_level(metric, audit.strongest[metric])
            if is_leak(metric, estimate) and LEVELS.index(get_level(metric, estimate)) > LEVELS.index(
                single_request_level
            ):
                return True
    return False


def _is_server_gain_negligible(model: ModelResult) -> bool:
    """Return whether the server's accuracy gain is not significant, and is below `_MAX_NEGLIGIBLE_GAIN`."""
    gain = model.server_gain
    return gain is not None and gain.low <= 0 and gain.high < _MAX_NEGLIGIBLE_GAIN


def _describe_server_gain(model: ModelResult) -> str:
    if model.sends_nothing:
        accuracy_sentence = (
            f" It is correct {model.accuracy.value:.1%} of the time." if model.accuracy else ""
        )
        return f"The model has no server.{accuracy_sentence}"
    if model.device_only_accuracy is None:
        return "This audit did not measure that."
    device_only_text = (
        "With a small addition, the device's part alone is correct "
        f"{model.device_only_accuracy.value:.1%} of the time"
    )
    if model.accuracy is None or model.server_gain is None:
        return f"{device_only_text}. If your whole model does no better, you do not need the server."
    comparison = f"{device_only_text}, and the whole model {model.accuracy.value:.1%}."
    if _is_server_gain_negligible(model):
        return f"{comparison} The server adds nothing measurable."
    if model.server_gain.low <= 0:
        return f"{comparison} The test images are too few to tell whether the server adds anything."
    return f"{comparison} The server adds {100 * model.server_gain.value:.1f} percentage points."
