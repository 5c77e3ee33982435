// The text that the page displays, in plain language for end users. All of it is derived from the manifest and from the
// known state of each request.

import { hasPrivacyBound } from "./manifest.js";

const MAX_LISTED_CLASSES = 12;
const NEAR_TIE_MARGIN = 0.2; // the difference between two probabilities
const TRUST_NOTICE = "You are also trusting whoever runs this page.";

export function isClassListTruncated(manifest) {
  return manifest.class_names.length > MAX_LISTED_CLASSES;
}

export function describePurpose(manifest) {
  const classNames = manifest.class_names;
  let names = classNames;
  if (isClassListTruncated(manifest)) {
    const shown = classNames.slice(0, MAX_LISTED_CLASSES - 2);
    names = [...shown, `${classNames.length - shown.length} more`];
  }
  const rejectionNotice = "It tries to turn away photos of anything else, and can be wrong either way.";

  if (manifest.output_kind === "values") {
    const quantity = classNames.length === 1 ? "a number" : "numbers";
    const noDetectorNotice = "It gives an estimate for any photo, even of something that it was not made for.";
    const summary = `This page estimates ${quantity} from a photo: ${formatConjunction(names)}.`;
    return `${summary} ${manifest.familiarity ? rejectionNotice : noDetectorNotice}`;
  }
  if (manifest.multi_label) {
    const noDetectorNotice =
      "It knows nothing else, and cannot tell when a photo is of something that it was not made for.";
    const summary = `This page says which of these it sees in a photo: ${formatConjunction(names)}.`;
    return `${summary} ${manifest.familiarity ? rejectionNotice : noDetectorNotice}`;
  }
  const detectorNotice =
    "For a photo of anything else it tries to answer “none of these”, and can be wrong either way.";
  const noDetectorNotice = "It knows nothing else: any other photo still gets one of these, and can get a high score.";
  const summary = `This page sorts a photo into one of ${classNames.length} kinds: ${formatDisjunction(names)}.`;
  return `${summary} ${manifest.familiarity ? detectorNotice : noDetectorNotice}`;
}

export function describeProtection(manifest, servers) {
  if (manifest.servers === 0) {
    return "Nothing is sent: your photo and the answer stay on this device. You are trusting whoever runs this page.";
  }
  const proof = hasPrivacyBound(manifest) ? manifest.guarantee.proof : null;
  if (proof === "secret_sharing") {
    const hosts = formatConjunction(servers.map(({ host }) => host));
    const singleServerNotice = "each get only random numbers, and alone learn nothing about your photo or the answer";
    const collusionNotice = "If they shared what they get, they could rebuild the photo.";
    return `Two servers, ${hosts}, ${singleServerNotice}. ${collusionNotice} ${TRUST_NOTICE}`;
  }
  if (proof === "noisy_channel") {
    const questions = formatCount(Math.ceil(Number(manifest.guarantee.bits.toFixed(4))), "yes-or-no question");
    const boundNotice = `the server learns no more about it, on average, than the answers to ${questions}`;
    return `Each time you send a photo, ${boundNotice}. That can be enough to tell what it shows. ${TRUST_NOTICE}`;
  }
  const riskNotice = "It gets numbers made from the photo, and whoever runs it may rebuild the picture from them.";
  return `Assume that the server can see your photo. ${riskNotice}`;
}

export function wasAnyAttempted(transports) {
  return transports.some(({ sent }) => sent.delivered > 0 || sent.uncertain > 0);
}

/** Describe what is known about each server's requests for one image, and nothing more. */
export function describeSentRequests(transports) {
  return wasAnyAttempted(transports) ? transports.map(describeServerRequests).join("\n") : "Nothing was sent.";
}

function describeServerRequests({ server, sent: { delivered, bytes, uncertain } }) {
  const uncertaintyNotice = `so this page cannot tell whether ${uncertain === 1 ? "it" : "they"} got there`;
  if (delivered === 0 && uncertain === 0) return `${server.name} was sent nothing.`;
  if (delivered === 0) {
    return `${server.name} did not reply to ${formatCount(uncertain, "request")}, ${uncertaintyNotice}.`;
  }
  const volume = `${formatCount(delivered, "request")} (${formatBytes(bytes)})`;
  const received = `${server.name} received ${volume}, not counting repeats.`;
  return uncertain === 0 ? received : `${received} It did not reply to ${uncertain} more, ${uncertaintyNotice}.`;
}

/** Return true if two runs can differ. Masks cancel exactly, but noise and random counterparts do not. */
export function canVary(manifest) {
  if (manifest.rounds === 0 || manifest.encoding === "shares") return false;
  const [noiseStart, noiseStop] = manifest.entropy_layout?.noise ?? [0, 0];
  return manifest.d > 1 || noiseStop > noiseStart;
}

/** Return a warning about an `Answer`, or "" if it needs none. */
export function getPredictionWarning(manifest, { known, labels }) {
  if (known === false) return "This photo is unlike those that the page has learned from.";
  if (manifest.output_kind === "values") return "";
  if (manifest.multi_label) {
    const nearTies = labels.filter(({ value }) => Math.abs(value - (1 - value)) < NEAR_TIE_MARGIN);
    const names = nearTies.slice(0, MAX_LISTED_CLASSES).map(({ name }) => name);
    return names.length > 0 ? `Near tie between yes and no for ${formatConjunction(names)}.` : "";
  }
  const [first, second] = labels;
  if (second && first.value - second.value < NEAR_TIE_MARGIN) {
    return `Near tie: it could be ${first.name} or ${second.name}.`;
  }
  return first.value < 0.5 ? "Unsure: even the first answer is more likely wrong than right." : "";
}

function formatBytes(bytes) {
  if (bytes < 1000) return `${bytes} bytes`;
  if (bytes < 1_000_000) return `${(bytes / 1000).toFixed(1)} kB`;
  return `${(bytes / 1_000_000).toFixed(1)} MB`;
}

function formatCount(count, noun) {
  return count === 1 ? `1 ${noun}` : `${count} ${noun}s`;
}

function formatConjunction(names) {
  return new Intl.ListFormat("en", { type: "conjunction" }).format(names);
}

function formatDisjunction(names) {
  return new Intl.ListFormat("en", { type: "disjunction" }).format(names);
}
