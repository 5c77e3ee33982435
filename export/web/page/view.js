// Update the DOM. Class names are set as text, never as markup.

import { MULTI_LABEL_THRESHOLD } from "./answer.js";
import {
  canVary,
  describeProtection,
  describePurpose,
  describeSentRequests,
  getPredictionWarning,
  isClassListTruncated,
  wasAnyAttempted,
} from "./messages.js";

const MAX_SHOWN_SCORES = 5;
const PANEL_IDS = ["cancel", "error", "retry", "retry-notice", "reload", "result", "sent"];

export function getElement(id) {
  return document.getElementById(id);
}

export function showIntroduction(manifest, servers) {
  if (manifest.output_kind === "values") {
    document.title = "Estimate from a photo";
    getElement("heading").textContent = document.title;
  }
  getElement("purpose").textContent = describePurpose(manifest);
  getElement("classes").textContent = manifest.class_names.join(", ");
  getElement("class-list").hidden = !isClassListTruncated(manifest);
  getElement("protection").textContent = describeProtection(manifest, servers);
}

export function showProgress(roundIndex = 0, roundCount = 1) {
  const isStarting = getElement("cancel").hidden;
  setVisiblePanels({ cancel: true });
  getElement("status").textContent =
    roundCount > 1 ? `Working: step ${roundIndex + 1} of ${roundCount}…` : "Working…";
  getElement("pickers").disabled = true;
  // The control that had the focus has just been hidden or disabled.
  if (isStarting) getElement("cancel").focus();
}

/** `exchange` is undefined if the image could not be read. */
export function showFailure(failure, exchange) {
  const transports = exchange?.transports ?? [];
  // A retry after a non-finite result would change nothing, and would reveal the failure to the servers.
  const retry = exchange !== undefined && failure.reason !== "no_answer";

  getElement("error").textContent = failure.message;
  getElement("sent").textContent = describeSentRequests(transports);
  showOutcome({ error: true, retry, "retry-notice": retry && wasAnyAttempted(transports), reload: failure.reload });
  getElement("sent").scrollIntoView({ block: "nearest" });
  if (retry) getElement("retry").focus();
  else if (failure.reload) getElement("reload").focus();
  else getElement("photo").focus();
}

export function showAnswer(manifest, { image, transports }, answer) {
  const isUnknown = answer.known === false;
  getElement("scores").replaceChildren(...createScoreItems(manifest, answer));
  getElement("warning").textContent = getPredictionWarning(manifest, answer);
  getElement("variance-notice").hidden = isUnknown || !canVary(manifest);
  getElement("sent").textContent = describeSentRequests(transports);
  drawImage(getElement("input"), image, manifest.shapes.image);
  showOutcome({ result: true });
  getElement("sent").scrollIntoView({ block: "nearest" });
  getElement("result").focus();
}

function showOutcome(visibility) {
  setVisiblePanels({ ...visibility, sent: true });
  getElement("status").textContent = "";
  getElement("pickers").disabled = false;
}

function setVisiblePanels(visibility) {
  for (const id of PANEL_IDS) getElement(id).hidden = !visibility[id];
}

function createScoreItems(manifest, { known, labels }) {
  if (known === false) return [createItem(manifest.output_kind === "values" ? "No estimate" : "None of these", "")];
  if (manifest.output_kind === "values") return labels.map(createValueItem);
  // A multi-label model shows every label above the threshold, however many there are.
  const present = manifest.multi_label ? labels.filter(({ value }) => value > MULTI_LABEL_THRESHOLD) : [];
  return labels.slice(0, Math.max(MAX_SHOWN_SCORES, present.length)).map(createProbabilityItem);
}

function createValueItem({ name, value }) {
  return createItem(name, value.toLocaleString("en", { maximumSignificantDigits: 4 }));
}

function createProbabilityItem({ name, value }) {
  const listItem = createItem(name, `${(100 * value).toFixed(1)}%`);
  listItem.append(createElement("progress", { value, ariaHidden: "true" }));
  return listItem;
}

function createItem(name, valueText) {
  const listItem = createElement("li");
  listItem.append(createElement("span", { textContent: name }), createElement("span", { textContent: valueText }));
  return listItem;
}

function createElement(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function drawImage(canvas, image, [, height, width, channels]) {
  const imageData = new ImageData(width, height);
  for (let pixel = 0; pixel < width * height; pixel++) {
    for (let channel = 0; channel < 3; channel++) {
      imageData.data[4 * pixel + channel] = channels === 1 ? image[pixel] : image[3 * pixel + channel];
    }
    imageData.data[4 * pixel + 3] = 255;
  }
  canvas.width = width;
  canvas.height = height;
  canvas.getContext("2d").putImageData(imageData, 0, 0);
}
