// Run the device files with LiteRT.js, on the CPU, because a GPU may compute in 16 bits.

import { fetchVerified } from "./download.js";
import { Failure } from "./failure.js";
import { passesKnownAnswerTest } from "./known_answer.js";
import { loadAndCompile, loadLiteRt, Tensor } from "./litert/core.js";
import { getTensorSize, getStages } from "./manifest.js";
import { isValidFloat } from "./floats.js";

const WORDS_PER_DRAW = 16384; // getRandomValues returns at most 65,536 bytes at once

let runtimeLoaded; // LiteRT.js can be loaded only once in a page

export class Device {
  #models;

  /** Download the files from the directory at `baseUrl`, verify their hashes, and run the known-answer test. */
  static async load(manifest, baseUrl) {
    const stages = getStages(manifest);
    const device = new Device(manifest, stages, await compileStages(manifest, stages, baseUrl));
    if (!(await passesKnownAnswerTest(manifest, stages, (index, inputs) => device.#run(index, inputs)))) {
      const message = "This browser does not calculate exactly enough to use this page. Try another one.";
      throw new Failure("bad_bundle", message);
    }
    return device;
  }

  constructor(manifest, stages, models) {
    this.manifest = manifest;
    this.stages = stages;
    this.#models = models;
  }

  /** Return a stage's outputs. A stage that makes a request gets fresh entropy. */
  async runStage(index, inputs) {
    const entropyShape = this.stages[index].inputs.entropy;
    if (!entropyShape) return this.#run(index, inputs);
    const outputs = await this.#run(index, { ...inputs, entropy: drawEntropy(getTensorSize(entropyShape)) });
    if (outputs.features.every(isValidFloat)) return outputs;
    // The entropy is not uniform in [0, 1), the arithmetic is 16-bit, or the pixels are far out of range.
    throw new Failure("no_answer", "This device could not prepare a request, and did not send it.", { reload: true });
  }

  async #run(index, values) {
    const stage = this.stages[index];
    const inputs = {};
    let tensors = {};
    try {
      for (const [name, shape] of Object.entries(stage.inputs)) inputs[name] = new Tensor(values[name], shape);
      tensors = await this.#models[index].run(stage.signature, inputs);
      const outputs = {};
      for (const [name, shape] of Object.entries(stage.outputs)) {
        outputs[name] = tensors[name].toTypedArray().slice();
        if (outputs[name].length !== getTensorSize(shape)) {
          throw new Error(`${stage.path} does not match the manifest.`);
        }
      }
      return outputs;
    } finally {
      for (const tensor of [...Object.values(inputs), ...Object.values(tensors)]) tensor.delete();
    }
  }
}

async function compileStages(manifest, stages, baseUrl) {
  runtimeLoaded ??= loadLiteRt(new URL("litert/", import.meta.url).href);
  const downloads = stages.map(({ path }) => fetchVerified(new URL(path, baseUrl), manifest.files[path]));
  const [files] = await Promise.all([Promise.all(downloads), runtimeLoaded]);
  const models = [];
  for (const file of files) models.push(await loadAndCompile(file, { accelerator: "wasm" }));
  return models;
}

// Return uniform values in [0, 1) with 24 random bits each.
function drawEntropy(size) {
  const words = new Uint32Array(size);
  for (let start = 0; start < size; start += WORDS_PER_DRAW) {
    crypto.getRandomValues(words.subarray(start, start + WORDS_PER_DRAW));
  }
  return Float32Array.from(words, (word) => (word >>> 8) / 2 ** 24);
}
