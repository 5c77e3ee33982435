// Tighten the page's Content Security Policy, once everything is loaded and before any image can be selected.

/**
 * Make the browser block every further request of this page, except those to the `servers`.
 *
 * The policy in index.html must allow the page's own origin, to load the model. A browser enforces every policy that
 * it has received, and none can be revoked.
 */
export function restrictConnections(servers) {
  // A policy cannot express every host, such as an IPv6 address, so the page's own origin is written as 'self'.
  const origins = servers.map(({ origin }) => (origin === location.origin ? "'self'" : origin));
  const meta = document.createElement("meta");
  meta.httpEquiv = "Content-Security-Policy";
  meta.content = `default-src 'none'; img-src data: blob:; connect-src ${origins.join(" ") || "'none'"}`;
  document.head.append(meta);
}
