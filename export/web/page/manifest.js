// Parse and validate a bundle's manifest.json.

import { Failure } from "./failure.js";
import { migrateManifest } from "./migration.js";

const FORMAT_VERSIONS = [1, 2, 3];
const MAX_PIXELS = 4096 * 4096;
const MAX_TENSOR_SIZE = 2 ** 27;
const MAX_USEFUL_BITS = 64; // a longer code can uniquely identify every image ever taken

export function getTensorSize(shape) {
  return shape.reduce((product, dimension) => product * dimension, 1);
}

/** Return the parsed JSON as a manifest of format 3. */
export function readManifest(json) {
  try {
    assertValid(FORMAT_VERSIONS.includes(json.format_version));
    if (json.format_version >= 3) checkRequiredFields(json);
    const manifest = migrateManifest(json);
    checkModel(manifest);
    checkRounds(manifest);
    checkOptionalFields(manifest);
    return manifest;
  } catch (error) {
    console.error(error);
    throw createManifestFailure();
  }
}

export function createManifestFailure() {
  const message = "The description of this page's model is damaged. Reload the page, or tell its owner.";
  return new Failure("bad_bundle", message, { reload: true });
}

/** Return true if the model has a proven privacy bound that is low enough to be meaningful. */
export function hasPrivacyBound({ guarantee }) {
  // The bits are computed from stored constants, so a bound of exactly 64 can be slightly higher after rounding.
  return Boolean(guarantee) && Number(guarantee.bits.toFixed(4)) <= MAX_USEFUL_BITS;
}

/** Return each device file's `path`, `signature`, and the shapes of its `inputs` and `outputs`, in order. */
export function getStages(manifest) {
  const stages = [];
  let inputs = { image: manifest.shapes.image };
  for (const [round, { entropy, features, key, processed }] of manifest.round_shapes.entries()) {
    stages.push({
      path: round === 0 ? "device/encoder.tflite" : `device/step_${round}.tflite`,
      signature: round === 0 ? "encode" : "step",
      inputs: { ...inputs, entropy },
      outputs: { features, key },
    });
    inputs = { features: processed, key };
  }
  stages.push({
    path: manifest.rounds === 0 ? "device/model.tflite" : "device/decoder.tflite",
    signature: manifest.rounds === 0 ? "classify" : "decode",
    inputs,
    outputs: { scores: manifest.shapes.scores },
  });
  for (const stage of stages) {
    if (stage.path === manifest.familiarity?.file) stage.outputs.familiarity = [1, 1];
  }
  return stages;
}

// A default for one of these fields would change the predictions, or disable a check.
function checkRequiredFields({ known_answer, familiarity, multi_label }) {
  assertValid(known_answer && familiarity !== undefined && typeof multi_label === "boolean");
}

function checkModel({ name, version, shapes, class_names, output_kind, image_fit }) {
  assertValid(typeof name === "string" && /^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$/.test(name));
  assertValid(isPositiveInteger(version));
  assertValid(isShape(shapes.image, 4) && isShape(shapes.scores, 2));
  const [, height, width, channels] = shapes.image;
  assertValid(height * width <= MAX_PIXELS && (channels === 1 || channels === 3));
  assertValid(class_names.length === shapes.scores[1] && class_names.every((label) => typeof label === "string"));
  assertValid(["probabilities", "logits", "values"].includes(output_kind));
  assertValid(["bilinear", "bicubic"].includes(image_fit.interpolation));
  assertValid(image_fit.crop === null || (image_fit.crop > 0 && image_fit.crop <= 1));
}

function checkRounds({ rounds, servers, encoding, d, round_shapes, counterparts }) {
  // Such a model hides an image only in a pack of d, and this client sends one image at a time.
  assertValid(counterparts !== "images");
  assertValid(round_shapes.length === rounds);
  assertValid([0, 1, 2].includes(servers) && (servers === 0) === (rounds === 0));
  assertValid(["numbers", "shares"].includes(encoding));
  // A server that received both shares could reconstruct the image.
  if (encoding === "shares") assertValid(servers === 2 && d === 2);
  for (const { entropy, features, key, processed } of round_shapes) {
    assertValid(isShape(entropy, 2) && isShape(features, 3) && isShape(processed, 3) && isShape(key, key.length));
    assertValid(features[1] === d && processed[1] === d && d % servers === 0);
  }
}

function checkOptionalFields(manifest) {
  const { guarantee, fingerprints, familiarity, rounds } = manifest;
  if (guarantee) assertValid(Number.isFinite(guarantee.bits) && guarantee.bits >= 0);
  if (fingerprints !== null) {
    assertValid(fingerprints.length === rounds);
    assertValid(fingerprints.every((fingerprint) => /^[0-9a-f]{16}$/.test(fingerprint)));
  }
  for (const entry of Object.values(manifest.known_answer ?? {}).flatMap(Object.values)) {
    assertValid(entry === null || Number.isFinite(entry.tolerance));
  }
  if (familiarity) {
    assertValid(Number.isFinite(familiarity.limit));
    assertValid(getStages(manifest).some(({ path }) => path === familiarity.file));
  }
}

function isPositiveInteger(value) {
  return Number.isSafeInteger(value) && value > 0;
}

function isShape(shape, rank) {
  return shape.length === rank && shape.every(isPositiveInteger) && getTensorSize(shape) <= MAX_TENSOR_SIZE;
}

function assertValid(condition) {
  if (!condition) throw new Error("manifest.json is not valid.");
}
