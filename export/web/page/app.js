// The page's controller: load the model, classify each selected image, and show the result or the failure.

import { Client } from "./client.js";
import { fetchJson } from "./download.js";
import { createCanceledFailure, Failure } from "./failure.js";
import { restrictConnections } from "./security_policy.js";
import { debounceClicks } from "./debounce.js";
import { getElement, showAnswer, showIntroduction, showFailure, showProgress } from "./view.js";

let client;
let exchange; // for the latest image, if it could be read
let abortController; // defined only while an attempt runs

export async function start() {
  const [manifest, serverUrls] = await Promise.all([fetchJson("manifest.json"), fetchJson("servers.json")]);
  client = new Client(manifest, serverUrls);
  showIntroduction(client.manifest, client.servers);
  await client.load(document.baseURI);
  restrictConnections(client.servers);

  debounceClicks();
  for (const input of [getElement("camera"), getElement("photo")]) {
    input.addEventListener("change", async () => {
      const [file] = input.files;
      if (file) await runAttempt(file);
      input.value = ""; // so that choosing the same file again counts as a change
    });
  }
  getElement("retry").addEventListener("click", () => runAttempt());
  getElement("cancel").addEventListener("click", () => abortController?.abort());
  getElement("pickers").disabled = false;
}

// Classify `file`, or without one resume the latest exchange.
async function runAttempt(file) {
  if (abortController) return;
  abortController = new AbortController();
  const { signal } = abortController;
  showProgress();
  try {
    if (file) {
      exchange = undefined;
      exchange = await client.getExchange(file);
    }
    if (signal.aborted) throw createCanceledFailure();
    const answer = await client.finish(exchange, signal, showProgress);
    showAnswer(client.manifest, exchange, answer);
  } catch (error) {
    showFailure(toFailure(error), exchange);
  } finally {
    abortController = undefined;
  }
}

function toFailure(error) {
  if (error instanceof Failure) return error;
  console.error(error);
  return new Failure("no_answer", "Something went wrong on this device.", { reload: true });
}
