// Fetch the web client's static files.

import { createLoadFailure } from "./failure.js";

export async function fetchJson(url) {
  try {
    const response = await fetchRevalidated(url);
    return await response.json();
  } catch (error) {
    console.error(error);
    throw createLoadFailure();
  }
}

/** The hash prevents pairing a cached encoder of one version with the processor of another. */
export async function fetchVerified(url, sha256) {
  const digest = sha256.match(/../g).map((pair) => parseInt(pair, 16));
  const response = await fetchRevalidated(url, `sha256-${btoa(String.fromCharCode(...digest))}`);
  return new Uint8Array(await response.arrayBuffer());
}

async function fetchRevalidated(url, integrity = "") {
  const response = await fetch(url, { cache: "no-cache", integrity });
  if (!response.ok) throw new Error(`${url}: HTTP ${response.status}`);
  return response;
}
