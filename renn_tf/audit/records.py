"""The typed records that the audit's stages exchange. `Audit` is the schema of `audit.json`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from renn_tf.facts import Encoding, Guarantee, protects

FORMAT_VERSION = 2

Level = Literal["at chance", "undecided", "partly hidden", "exposed"]
Group = Literal["paper", "stronger", "repeated", "keyed"]
Role = Literal["server", "other path", "control"]
SourceKind = Literal["keras", "bundle", "encoder"]
type Summary = dict[str, int | float | None]

TOPICS = {"picture": "The picture", "person": "The person", "label": "The answer"}


class Figure(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An estimate of one metric: its mean over the test images, with a confidence interval.

    Attributes:
        value: The sample mean.
        low: The lower bound of the 95% confidence interval.
        high: The upper bound.
        std: The standard deviation of the per-image scores.
        baseline: The score of an attacker who never sees the request.
        count: The number of test images.
        p_value: The one-sided p-value, under the null hypothesis that the attacker has no information.
        validation: The mean over the validation images, which selects the strongest attack.
        attack: The attack's name, if this estimate was selected as the strongest.
        attribute: The private attribute's name, if this estimate is for the most exposed attribute.
    """

    value: float
    low: float
    high: float
    std: float
    baseline: float
    count: Annotated[int, Meta(ge=2)]
    p_value: float | None = None
    validation: float | None = None
    attack: str | None = None
    attribute: str | None = None


type Figures = dict[str, Figure]
"""Figures by the name of their metric, or of their private attribute."""


class AttackResult(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The metrics of one attack on one view, with `requests` requests per image."""

    title: str
    view: str
    description: str
    group: Group
    requests: int
    attributes: Figures = {}
    figures: Figures


class Skipped(Struct, frozen=True, kw_only=True):
    """An attack that does not apply to this model, and the reason."""

    title: str
    reason: str


class ViewResult(Struct, frozen=True, kw_only=True):
    """The strongest attack's estimate of each metric on one party's view."""

    name: str
    title: str
    role: Role
    strongest: Figures


class Repeat(Struct, frozen=True, kw_only=True):
    """The strongest estimates and the proven bound when one image is sent `requests` times."""

    requests: int
    bits: float | None
    figures: Figures


class MaskCheck(Struct, frozen=True, kw_only=True):
    """The reuse and uniformity checks of one server's shares: `requests` shares of `numbers` elements."""

    numbers: int
    requests: int
    numbers_with_reused_mask: int
    requests_with_reused_mask: int
    uniform: bool

    @property
    def is_flawed(self) -> bool:
        """Whether any mask is reused, or the shares fail the uniformity test."""
        return self.numbers_with_reused_mask > 0 or self.requests_with_reused_mask > 0 or not self.uniform


class Costs(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The costs per image, as in `renn_tf.costs`. None means unknown.

    `device_bytes` and `whole_bytes` are estimates for int8. `device_file_bytes` is the actual size of a
    bundle's device files.
    """

    parameters: int | None = None
    device_macs: int | None = None
    server_macs: int | None = None
    request_bytes: int | None = None
    device_share: float | None = None
    device_parameters: int | None = None
    reply_bytes: int | None = None
    device_bytes: int | None = None
    whole_bytes: int | None = None
    device_file_bytes: int | None = None


class ModelResult(Struct, frozen=True, kw_only=True):
    """The audited model's declared properties, and the measurements of the model itself.

    Attributes:
        accuracy: The full model's accuracy. None for a standalone encoder.
        device_only_accuracy: The accuracy of a small head on the device's features.
        server_gain: The paired difference `accuracy - device_only_accuracy`.
        measured_bits: For a noisy code, the channel capacity at the measured signal and noise power.
        masks: For secret shares, each server's mask check, by view name.
        limit_broken: Whether the model violates its declared guarantee.
    """

    name: str
    version: int | None
    sha256: str | None
    source: SourceKind
    method: str
    d: int
    rounds: int
    servers: int
    encoding: Encoding
    counterparts: str | None
    guarantee: Guarantee | None
    protection: str
    multi_label: bool
    costs: Costs
    image_shape: list[int]
    feature_shape: list[int]
    pixel_range: list[float] | None
    accuracy: Figure | None = None
    device_only_accuracy: Figure | None = None
    server_gain: Figure | None = None
    measured_bits: float | None = None
    masks: dict[str, MaskCheck] = {}
    limit_broken: bool = False

    @property
    def limit(self) -> Guarantee | None:
        """The guarantee, if its bound is low enough to be protective and the audit did not refute it."""
        if protects(self.guarantee) and not self.limit_broken:
            return self.guarantee
        return None

    @property
    def sends_nothing(self) -> bool:
        """Whether the whole model runs on the device."""
        return self.rounds == 0

    @property
    def sends_shares(self) -> bool:
        """Whether each server receives one random share of the features."""
        return self.encoding == "shares"

    @property
    def is_rotated(self) -> bool:
        """Whether a secret rotation mixes the feature with counterparts."""
        return self.encoding == "numbers" and self.d > 1


class Samples(Struct, frozen=True, kw_only=True):
    """The numbers of images and requests that an audit used.

    Attributes:
        train_images: The distinct images in the attackers' `train` training requests.
        labelled_images: The images whose pooled features the attackers also trained on.
        validation: The requests used to tune the attackers' hyperparameters.
        choosing: The validation images used to select the strongest attack.
        test: The images on which the attacks were scored.
        test_available: The size of the test split, if it was recorded.
        resent: The test images that were sent more than once.
        gallery_places: The k of the gallery's top-k hit rate.
    """

    train_images: int = 0
    labelled_images: int = 0
    train: int = 0
    validation: int = 0
    choosing: int = 0
    test: int = 0
    test_available: int | None = None
    resent: int = 0
    gallery_places: int = 1


class Recogniser(Struct, frozen=True, kw_only=True):
    """The label type that the evaluation classifier predicts, and its error rate on the original images."""

    label: str
    originals: Figure


class Measurements(Struct, frozen=True, kw_only=True):
    """All measurements of an audit. The verdict is a function of this record alone.

    Attributes:
        data: The dataset's name. A model that sends nothing can be audited without data.
        summary: The value of each key that a release can be gated on.
        strongest: Each metric's strongest keyless attack on one request, over all paths and servers.
        keyed: The same, for an attacker who may have the key, or both servers' shares.
        attributes: The strongest estimate for each private attribute.
    """

    format_version: int
    renn_tf: str
    date: str | None
    effort: str
    seed: int
    data: str | None
    samples: Samples
    model: ModelResult
    summary: Summary
    recogniser: Recogniser | None = None
    strongest: Figures = {}
    keyed: Figures = {}
    repeats: list[Repeat] = []
    attributes: Figures = {}
    views: dict[str, ViewResult] = {}
    attacks: dict[str, AttackResult] = {}
    skipped: dict[str, Skipped] = {}


class Topic(Struct, frozen=True, kw_only=True):
    """The leakage level of one category (image, person or label), and a sentence that describes it."""

    level: Level
    sentence: str


class Verdict(Struct, frozen=True, kw_only=True):
    """The audit's conclusion, written for non-specialists.

    Attributes:
        decision: Whether to ship.
        proof: What is proven about the model, or that nothing is.
        conditions: The proof's assumptions, as the model declares them.
        server: Whether the server adds accuracy.
        command: The command that trains an on-device model, if `next_step` recommends that.
        pictures_needed: The number of test images required for a decision, if there were too few.
    """

    decision: str
    proof: str = ""
    conditions: list[str] = []
    picture: Topic
    person: Topic
    label: Topic
    server: str
    next_step: str
    command: str | None = None
    pictures_needed: int | None = None

    @property
    def topics(self) -> dict[str, Topic]:
        """The three topics, under the keys of `TOPICS`."""
        return {"picture": self.picture, "person": self.person, "label": self.label}


class Audit(Measurements, frozen=True, kw_only=True):
    """The measurements and their interpretation.

    Attributes:
        problems: The reasons why a release cannot rely on this audit. Empty for a valid audit.
        findings: The strongest attacks' results, as sentences.
        cautions: `problems`, and every other reason why the audit may understate the leakage.
    """

    problems: list[str]
    verdict: Verdict
    findings: list[str]
    cautions: list[str]
