// The deadline of one call, which expires on timeout or when the user cancels.

import { createCanceledFailure, Failure } from "./failure.js";

export class Deadline {
  #abortController = new AbortController();
  #abort = () => this.#abortController.abort();
  #cancelSignal;
  #endMs;
  #timer;

  /** Call `release` when the call is over. */
  constructor(timeoutMs, cancelSignal) {
    this.#cancelSignal = cancelSignal;
    this.#endMs = performance.now() + timeoutMs;
    this.#timer = setTimeout(this.#abort, timeoutMs);
    cancelSignal.addEventListener("abort", this.#abort);
  }

  /** A signal for `fetch`, which also aborts a response that is still streaming. */
  get signal() {
    return this.#abortController.signal;
  }

  get remainingMs() {
    return this.#endMs - performance.now();
  }

  /** Throw a `Failure` if the call must end. `server` is the server being awaited. */
  check(server) {
    if (this.#cancelSignal.aborted) throw createCanceledFailure();
    if (this.signal.aborted) throw new Failure("timeout", `${server.name} gave no answer in time.`);
  }

  /** Sleep for `milliseconds`, or until the deadline expires. */
  sleep(milliseconds) {
    return new Promise((resolve) => {
      if (this.signal.aborted) resolve();
      this.signal.addEventListener("abort", resolve);
      setTimeout(resolve, milliseconds);
    });
  }

  release() {
    clearTimeout(this.#timer);
    this.#cancelSignal.removeEventListener("abort", this.#abort);
  }
}
