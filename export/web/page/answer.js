// The prediction for one image, derived from the model's scores.

export const NONE_OF_THESE = "none of these";
export const MULTI_LABEL_THRESHOLD = 0.5;

export class Answer {
  constructor(manifest, scores, familiarity) {
    /** The model's raw output, in the order of the manifest's class names. */
    this.scores = Array.from(scores);

    /** False for an out-of-distribution image. Null if the model has no familiarity (OOD) score. */
    this.known = null;
    if (manifest.familiarity) this.known = familiarity >= Math.fround(manifest.familiarity.limit);

    const isRejected = this.known === false;
    const isRegression = manifest.output_kind === "values";
    const values = toProbabilities(manifest, this.scores);
    const labels = values.map((value, index) => ({ name: manifest.class_names[index], value }));
    if (!isRegression) labels.sort((a, b) => b.value - a.value);

    /** The class with the highest score, even if `known` is false. It is for diagnostics. Null for a regression. */
    this.nearestLabel = isRegression ? null : labels[0].name;

    /**
     * The class with the highest score. Null if `known` is false, for a regression, and for a multi-label model with
     * no label over 50%.
     */
    const isBelowThreshold = manifest.multi_label && labels[0].value <= MULTI_LABEL_THRESHOLD;
    this.label = isRejected || isBelowThreshold ? null : this.nearestLabel;

    /**
     * Each class's `name` and probability as `value`, in descending order. A regression keeps its output order.
     *
     * If `known` is false, this is the only label `NONE_OF_THESE` with the value 1, and a regression's values are NaN.
     */
    this.labels = labels;
    if (isRejected && isRegression) this.labels = labels.map(({ name }) => ({ name, value: NaN }));
    else if (isRejected) this.labels = [{ name: NONE_OF_THESE, value: 1 }];
  }
}

// Convert logits to probabilities. Any other output is returned unchanged.
function toProbabilities(manifest, scores) {
  if (manifest.output_kind !== "logits") return scores;
  if (manifest.multi_label) return scores.map((score) => 1 / (1 + Math.exp(-score)));
  const maxScore = scores.reduce((a, b) => Math.max(a, b));
  const exponentials = scores.map((score) => Math.exp(score - maxScore));
  const total = exponentials.reduce((a, b) => a + b);
  return exponentials.map((exponential) => exponential / total);
}
