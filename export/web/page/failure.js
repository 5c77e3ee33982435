// An error with a message for the end user, in plain language. No other error's message is ever displayed.

export class Failure extends Error {
  name = "Failure";

  /**
   * @param reason The failure reason, under the name that all clients use, such as "timeout".
   * @param reload Whether the site may have a newer page that would work.
   * @param transient Whether a retry of the same request may succeed.
   * @param delayMs The minimum delay before the next attempt.
   */
  constructor(reason, message, { reload = false, transient = false, delayMs = 0 } = {}) {
    super(message);
    this.reason = reason;
    this.reload = reload;
    this.transient = transient;
    this.delayMs = delayMs;
  }
}

export function createCanceledFailure() {
  return new Failure("canceled", "Cancelled.");
}

export function createLoadFailure() {
  const message = "Part of this page could not be loaded. Check your connection, then reload the page.";
  return new Failure("bad_bundle", message, { reload: true });
}

export function createVersionFailure(server, options = {}) {
  const advice = "If it has only just started, try again. Otherwise, reload the page to get the current one.";
  const message = `${server.name} does not have the version that this page uses. ${advice}`;
  return new Failure("other_version", message, { ...options, reload: true });
}

export function createBadReplyFailure(server) {
  return new Failure("bad_reply", `${server.name} sent back something that this page cannot use.`);
}
