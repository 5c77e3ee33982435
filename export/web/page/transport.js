// TF Serving's REST predict call to one server, for one image. It follows no redirects, and never fails over.

import { createBadReplyFailure, Failure, createVersionFailure } from "./failure.js";

const INITIAL_BACKOFF_MS = 100;
const NOT_FOUND_DELAY_MS = 1000; // a server also returns 404 while a version is loading
const MAX_BACKOFF_MS = 5000;
const TRANSIENT_STATUSES = [408, 429, 502, 503, 504];

export class Transport {
  #url;
  #retries;

  // A request with any response was delivered. Without a response, the browser does not report whether the request was
  // never sent, was lost, or had its response lost. The browser may also resend a request by itself, so the page knows
  // which requests were delivered, but not how many times.
  #attempted = new Set();
  #delivered = new Set();

  constructor(manifest, server, retries) {
    this.server = server;
    this.#url = `${server.url}/v1/models/${manifest.name}/versions/${manifest.version}:predict`;
    this.#retries = retries;
  }

  /** The number of distinct requests `delivered`, their `bytes`, and the number whose delivery is `uncertain`. */
  get sent() {
    let bytes = 0;
    for (const request of this.#delivered) bytes += request.body.length;
    return { delivered: this.#delivered.size, bytes, uncertain: this.#attempted.size - this.#delivered.size };
  }

  /** Return the validated reply values for `request`. After a transient error, resend the same bytes. */
  async send(request, deadline) {
    for (let attemptCount = 1; ; attemptCount++) {
      try {
        return request.readReply(this.server, await this.#post(request, deadline));
      } catch (failure) {
        if (!failure.transient || attemptCount > this.#retries) throw failure;
        const delayMs = computeBackoffMs(attemptCount, failure);
        if (delayMs >= deadline.remainingMs) throw failure;
        await deadline.sleep(delayMs);
      }
    }
  }

  async #post(request, deadline) {
    deadline.check(this.server);
    try {
      this.#attempted.add(request);
      const response = await fetch(this.#url, {
        method: "POST",
        headers: { "Content-Type": "application/json" },
        body: request.body,
        redirect: "manual",
        signal: deadline.signal,
      });
      this.#delivered.add(request);
      // Enough for the values as float32 in base64, plus any envelope.
      const text = await readLimited(response, 6 * request.replySize + 65536);
      if (response.status !== 200) throw this.#createStatusFailure(response);
      if (text === null) throw createBadReplyFailure(this.server);
      return text;
    } catch (error) {
      if (error instanceof Failure) throw error;
      deadline.check(this.server);
      const message = `${this.server.name} could not be reached, or the connection broke. Check your connection.`;
      throw new Failure("unreachable", message, { transient: true });
    }
  }

  #createStatusFailure({ type, status, headers }) {
    if (status === 404) return createVersionFailure(this.server, { transient: true, delayMs: NOT_FOUND_DELAY_MS });
    let explanation = "turned the request down. If that goes on, tell the owner of this page.";
    if (type === "opaqueredirect") {
      explanation = "asked for the request to go elsewhere, which this page never allows.";
    }
    if (status === 429) explanation = "is busy. Wait a moment, then try again.";
    if (status === 408 || status >= 500) explanation = "is not working at the moment. Try again in a little while.";
    const retryAfter = headers.get("Retry-After") ?? "";
    return new Failure("refused", `${this.server.name} ${explanation}`, {
      transient: TRANSIENT_STATUSES.includes(status),
      delayMs: /^\d+$/.test(retryAfter) ? 1000 * Number(retryAfter) : 0,
    });
  }
}

// Return the text of a reply, or null if it is longer than `maxBytes`.
async function readLimited(response, maxBytes) {
  if (!response.body) return "";
  const reader = response.body.getReader();
  const decoder = new TextDecoder();
  let text = "";
  for (let bytes = 0; bytes <= maxBytes; ) {
    const { done, value } = await reader.read();
    if (done) return text;
    text += decoder.decode(value, { stream: true });
    bytes += value.length;
  }
  await reader.cancel();
  return null;
}

// Exponential backoff. The jitter keeps many clients from retrying at the same time.
function computeBackoffMs(attemptCount, failure) {
  const backoffMs = INITIAL_BACKOFF_MS * 2 ** (attemptCount - 1) * (0.5 + Math.random() / 2);
  return Math.min(Math.max(backoffMs, failure.delayMs), MAX_BACKOFF_MS);
}
