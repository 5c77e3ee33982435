// Validate the servers that the web client may call.

import { Failure } from "./failure.js";
import { hasPrivacyBound } from "./manifest.js";

/**
 * Return each server's `url`, `origin` and `host`, and a `name` that can start a sentence.
 *
 * `serverUrls` is servers.json. If it is empty, the page calls its own origin, or no server for an on-device model.
 */
export function checkServers(serverUrls, manifest) {
  // Without TLS, a network attacker could modify the page and read the image.
  if (!isSecureContext) throw createSettingFailure("its own connection is not encrypted");
  const urls = serverUrls.map(parseServerUrl);
  if (urls.length === 0 && manifest.servers > 0) urls.push(parseServerUrl(location.origin));

  const operatorIds = new Set(urls.map(getOperatorId));
  if (urls.length !== manifest.servers || operatorIds.size !== manifest.servers) {
    const requirements = ["no server", "one server", "two separate servers"];
    throw createSettingFailure(`it needs ${requirements[manifest.servers]}`);
  }
  // Whoever serves the page can modify it to upload the image, which would void the privacy bound.
  if (hasPrivacyBound(manifest) && operatorIds.has(getOperatorId(new URL(location.href)))) {
    throw createSettingFailure("it comes from the very server that should not see the photo");
  }
  return urls.map((url) => ({
    url: url.origin + url.pathname.replace(/\/+$/, ""),
    origin: url.origin,
    host: url.host,
    name: urls.length === 1 ? "The server" : `The server at ${url.host}`,
  }));
}

function parseServerUrl(serverUrl) {
  let url;
  try {
    url = new URL(serverUrl);
  } catch {
    throw createSettingFailure("a server's address is not valid");
  }
  const isLocalHttp = url.protocol === "http:" && isLoopback(url);
  if (url.protocol !== "https:" && !isLocalHttp) throw createSettingFailure("a server's connection is not encrypted");
  const hasRoute = `${url.pathname}/`.includes("/v1/models/");
  if (url.username || url.password || url.search || url.hash || hasRoute) {
    throw createSettingFailure("a server's address is not valid");
  }
  return url;
}

// Must differ between two servers: the host, or on loopback, for development, the port.
function getOperatorId(url) {
  if (!isLoopback(url)) return getCanonicalHost(url);
  const defaultPort = url.protocol === "https:" ? 443 : 80;
  return `:${url.port || defaultPort}`;
}

function getCanonicalHost(url) {
  return url.hostname.replace(/\.$/, "");
}

function isLoopback(url) {
  return /^(localhost|127(\.\d+){3}|\[::1\])$/.test(getCanonicalHost(url));
}

function createSettingFailure(cause) {
  return new Failure("bad_setting", `This page is set up wrongly, so it sends nothing: ${cause}. Tell its owner.`);
}
