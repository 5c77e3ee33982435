// The known-answer test: run every device file on fixed inputs, and compare the outputs with the manifest.
// renn_tf.client.known_answer is the reference implementation.

import { createManifestFailure, getTensorSize } from "./manifest.js";
import { isValidFloat } from "./floats.js";

const SUM_COUNT = 8;
const MODULUS = 2 ** 24;
// A network's own layers may be undefined on the test's synthetic replies.
const OPTIONAL_OUTPUTS = ["difference", "state", "scores", "familiarity"];

/** `run(index, inputs)` returns the outputs of one of the `stages`. Throws if the manifest lacks an entry. */
export async function passesKnownAnswerTest(manifest, stages, run) {
  if (!manifest.known_answer) return true; // `readManifest` allows that only in formats 1 and 2
  const usesShares = manifest.encoding === "shares";
  let key;
  for (const [index, stage] of stages.entries()) {
    const outputs = await run(index, { ...makeSyntheticInputs(index, stage.inputs, usesShares), key });
    key = outputs.key;
    const compared = usesShares && outputs.features ? getComparableOutputs(outputs) : outputs;
    for (const [name, values] of Object.entries(compared)) {
      const expected = manifest.known_answer[stage.path]?.[name];
      if (expected) {
        if (!isClose(values, expected)) return false;
        continue;
      }
      // Export writes null for a non-finite output. It used to omit the entry.
      const isUndefined = expected === null || !values.every(isValidFloat);
      if (!(OPTIONAL_OUTPUTS.includes(name) && isUndefined)) throw createManifestFailure();
    }
  }
  return true;
}

function makeSyntheticInputs(index, shapes, usesShares) {
  const inputs = {};
  const stream = 2 * index + 1;
  if (shapes.image) {
    inputs.image = getUniform(stream, getTensorSize(shapes.image)).map((value) => Math.floor(256 * value));
  } else {
    const replies = getUniform(stream, getTensorSize(shapes.features)).map((value) => 2 * value - 1);
    inputs.features = usesShares ? replies.map((value) => Math.floor(2 ** 16 * value)) : replies;
  }
  if (shapes.entropy) inputs.entropy = getUniform(stream + 1, getTensorSize(shapes.entropy));
  return inputs;
}

// Split the shares into the mask and the difference. Rounding may change the difference, but never the mask.
function getComparableOutputs({ features, key, ...otherOutputs }) {
  const mask = features.subarray(0, features.length / 2);
  const masked = features.subarray(features.length / 2);
  const center = (value) => value - MODULUS * Math.round(value / MODULUS);
  const difference = mask.map((value, index) => center(masked[index] - value));
  return { mask, difference, state: key, ...otherOutputs };
}

function isClose(values, { sums, tolerance }) {
  const errors = computeSignedSums(values).map((sum, index) => sum - sums[index]);
  return Math.hypot(...errors) <= tolerance;
}

function computeSignedSums(values) {
  const signs = getUniform(0, values.length);
  const sums = new Float64Array(SUM_COUNT);
  for (let index = 0; index < values.length; index++) {
    sums[index % SUM_COUNT] += signs[index] < 0.5 ? values[index] : -values[index];
  }
  return sums;
}

// Return multiples of 2^-24 in [0, 1): MurmurHash3's finalizer applied to `stream` * 2^24 + index.
function getUniform(stream, size) {
  return new Float32Array(size).map((_, index) => {
    let word = index + (stream << 24);
    word = Math.imul(word ^ (word >>> 16), 0x85ebca6b);
    word = Math.imul(word ^ (word >>> 13), 0xc2b2ae35);
    return ((word ^ (word >>> 16)) >>> 8) / 2 ** 24;
  });
}
