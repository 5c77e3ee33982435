// Classify images with a bundle. This module does not touch the DOM.

import { checkServers } from "./servers.js";
import { Device } from "./device.js";
import { Exchange } from "./exchange.js";
import { Failure, createLoadFailure } from "./failure.js";
import { readManifest } from "./manifest.js";
import { readImage } from "./image.js";

const MAX_TIMEOUT_MS = 86_400_000;

export class Client {
  #options;
  #device;
  #pendingExchanges = new Set();

  /**
   * Call `load` next.
   *
   * @param manifestJson The parsed manifest.json.
   * @param addresses The servers' URLs.
   * @param timeoutMs The total timeout for one image, including all rounds, attempts and backoff delays.
   * @param retries The maximum number of retries after a transient error. Each retry sends the same bytes.
   */
  constructor(manifestJson, serverUrls, { timeoutMs = 60_000, retries = 3 } = {}) {
    if (!(timeoutMs > 0 && timeoutMs <= MAX_TIMEOUT_MS && Number.isInteger(retries) && retries >= 0)) {
      throw new Failure("bad_setting", "This page is set up wrongly: its time limit or count of tries is not valid.");
    }
    this.manifest = readManifest(manifestJson);
    this.servers = checkServers(serverUrls, this.manifest);
    this.#options = { timeoutMs, retries };
  }

  /** Download and verify the device files, from the directory at `baseUrl`. */
  async load(baseUrl) {
    try {
      this.#device = await Device.load(this.manifest, baseUrl);
    } catch (error) {
      if (error instanceof Failure) throw error;
      console.error(error);
      throw createLoadFailure();
    }
  }

  /**
   * Return the `Exchange` for an image file, to pass to `finish`.
   *
   * An image without a prediction resumes its exchange, because a new encoding would give the server a second view.
   */
  async getExchange(file) {
    const image = await readImage(file, this.manifest.shapes.image.slice(1), this.manifest.image_fit);
    for (const pending of this.#pendingExchanges) {
      if (pending.matchesImage(image)) return pending;
    }
    const exchange = new Exchange(this.#device, this.servers, image, this.#options);
    this.#pendingExchanges.add(exchange);
    return exchange;
  }

  /** Return the `Answer`, or throw a `Failure`. Call it again after a failure to resume. */
  async finish(exchange, cancelSignal, onRound) {
    const answer = await exchange.finish(cancelSignal, onRound);
    this.#pendingExchanges.delete(exchange);
    return answer;
  }
}
