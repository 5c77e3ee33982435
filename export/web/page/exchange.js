// The state of one image's inference across the device stages and the server rounds. After a failure it resumes at the
// failed round, with the same bytes.

import { Answer } from "./answer.js";
import { Deadline } from "./deadline.js";
import { Failure } from "./failure.js";
import { isValidFloat } from "./floats.js";
import { Transport } from "./transport.js";
import { Request } from "./wire.js";

export class Exchange {
  #device;
  #timeoutMs;
  #round; // its `index`, its `key`, and `calls`: each server's `request`, and its `reply` once validated
  #familiarity;

  constructor(device, servers, image, { timeoutMs, retries }) {
    this.#device = device;
    this.#timeoutMs = timeoutMs;
    this.image = image;
    this.transports = servers.map((server) => new Transport(device.manifest, server, retries));
  }

  matchesImage(image) {
    return image.every((value, index) => value === this.image[index]);
  }

  /** Return the `Answer`. `onRound(index, count)` is called as each round starts. */
  async finish(cancelSignal = new AbortController().signal, onRound = () => {}) {
    const deadline = new Deadline(this.#timeoutMs, cancelSignal);
    const { scores } = await this.#runAllStages(deadline, onRound).finally(() => deadline.release());
    if (scores.every(isValidFloat)) return new Answer(this.#device.manifest, scores, this.#familiarity);
    this.#discardReplies();
    throw new Failure("no_answer", "The calculation went wrong, so there is no answer for this photo.");
  }

  async #runAllStages(deadline, onRound) {
    const { rounds } = this.#device.manifest;
    if (rounds === 0) return this.#run(0, { image: this.image });
    if (!this.#round) this.#startRound(0, await this.#run(0, { image: this.image }));
    for (;;) {
      const { index, key } = this.#round;
      onRound(index, rounds);
      const features = await this.#fetchReplies(deadline);
      const outputs = await this.#run(index + 1, { features, key });
      if (index + 1 === rounds) return outputs;
      this.#startRound(index + 1, outputs);
    }
  }

  async #run(stage, inputs) {
    const outputs = await this.#device.runStage(stage, inputs);
    // The score only goes into the prediction. A server would notice a request that was skipped because of it.
    if (outputs.familiarity) this.#familiarity = outputs.familiarity[0];
    return outputs;
  }

  #startRound(index, { features, key }) {
    const size = features.length / this.transports.length;
    const calls = this.transports.map((transport, serverIndex) => {
      const serverFeatures = features.subarray(serverIndex * size, (serverIndex + 1) * size);
      return { transport, request: new Request(this.#device.manifest, index, serverFeatures), reply: undefined };
    });
    this.#round = { index, key, calls };
  }

  // Send request j to server j only, all concurrently. A server that has already replied is skipped.
  async #fetchReplies(deadline) {
    const { calls } = this.#round;
    const pendingCalls = calls.map(async (call) => {
      call.reply ??= await call.transport.send(call.request, deadline);
    });
    const outcomes = await Promise.allSettled(pendingCalls);
    const failed = outcomes.find(({ status }) => status === "rejected");
    if (failed) throw failed.reason;

    const size = calls[0].reply.length;
    const features = new Float32Array(size * calls.length);
    calls.forEach(({ reply }, index) => features.set(reply, index * size));
    return features;
  }

  // With shares, the arithmetic check may have failed in any round, and new masks reveal nothing, so start over.
  // Otherwise keep the request, because a new encoding would give the server a second view of the image.
  #discardReplies() {
    if (this.#device.manifest.encoding === "shares") this.#round = undefined;
    for (const call of this.#round?.calls ?? []) call.reply = undefined;
  }
}
