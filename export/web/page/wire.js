// Serialize requests and parse replies. renn_tf.client.wire defines the format.

import { createBadReplyFailure, Failure, createVersionFailure } from "./failure.js";
import { getTensorSize } from "./manifest.js";
import { checkReceipt, RECEIPT_BYTES } from "./receipt.js";

const MAGIC = 0x5231; // "R1"
const BASE64_CHUNK_SIZE = 8192; // the number of arguments in a call is limited

// The byte offset of each header field.
const PAYLOAD_OFFSET = 2;
const STATUS_OFFSET = 3;
const SCALE_OFFSET = 4;
const VERSION_OFFSET = 8;
const HEADER_BYTES = 16;

// The serialization of one value, for each of the manifest's encodings.
const PAYLOADS = {
  numbers: {
    code: 0,
    bytes: 4,
    read: (view, offset) => view.getFloat32(offset, true),
    write: (view, offset, value) => view.setFloat32(offset, value, true),
  },
  shares: {
    code: 3,
    bytes: 3,
    read: (view, offset) => view.getUint16(offset, true) + (view.getInt8(offset + 2) << 16),
    write(view, offset, value) {
      view.setUint16(offset, value, true);
      view.setInt8(offset + 2, value >> 16);
    },
  },
};

/** The request to one server in one round. It is serialized once, so every attempt sends the same `body`. */
export class Request {
  #manifest;
  #round;
  #payload;
  #row;

  /** `values` are all the features for a single server, or else only that server's share. */
  constructor(manifest, round, values) {
    this.#manifest = manifest;
    this.#round = round;
    this.#payload = PAYLOADS[manifest.encoding];
    this.#row = this.#pack(values);
    this.body = JSON.stringify({
      signature_name: round === 0 ? "bytes" : `bytes_${round}`,
      instances: [{ b64: toBase64(this.#row) }],
    });
    this.replySize = getTensorSize(manifest.round_shapes[round].processed) / manifest.servers;
  }

  /** Validate a response body, and return its values. */
  readReply(server, text) {
    const { version, fingerprints } = this.#manifest;
    const { code, bytes, read } = this.#payload;
    const row = parseReplyRow(text);
    const view = new DataView(row.buffer);

    if (row.length < HEADER_BYTES || view.getUint16(0) !== MAGIC) throw createBadReplyFailure(server);
    if (view.getBigInt64(VERSION_OFFSET, true) !== BigInt(version)) throw createVersionFailure(server);
    if (row[STATUS_OFFSET] !== 0) {
      throw new Failure("refused", `${server.name} could not work with the request. Tell the owner of this page.`);
    }
    // The server of a bundle from before format 3 sends no receipt.
    const receiptBytes = fingerprints ? RECEIPT_BYTES : 0;
    if (row[PAYLOAD_OFFSET] !== code || row.length !== HEADER_BYTES + bytes * this.replySize + receiptBytes) {
      throw createBadReplyFailure(server);
    }
    if (fingerprints) checkReceipt(server, row, this.#row, this.#round, fingerprints[this.#round]);

    const values = new Float32Array(this.replySize).map((_, index) => read(view, HEADER_BYTES + bytes * index));
    if (view.getFloat32(SCALE_OFFSET, true) !== 1 || !values.every(Number.isFinite)) {
      throw createBadReplyFailure(server);
    }
    return values;
  }

  #pack(values) {
    const { code, bytes, write } = this.#payload;
    const view = new DataView(new ArrayBuffer(HEADER_BYTES + bytes * values.length));
    view.setUint16(0, MAGIC);
    view.setUint8(PAYLOAD_OFFSET, code);
    view.setFloat32(SCALE_OFFSET, 1, true);
    view.setBigInt64(VERSION_OFFSET, BigInt(this.#manifest.version), true);
    values.forEach((value, index) => write(view, HEADER_BYTES + bytes * index, value));
    return new Uint8Array(view.buffer);
  }
}

// Return a reply's single row, or an empty array if the text is anything else.
function parseReplyRow(text) {
  try {
    const { predictions } = JSON.parse(text);
    return predictions.length === 1 ? fromBase64(predictions[0].b64) : new Uint8Array();
  } catch {
    return new Uint8Array();
  }
}

function fromBase64(text) {
  // atob accepts whitespace and missing padding, which the other clients reject.
  if (text.length % 4 !== 0 || /\s/.test(text)) throw new Error("Invalid base64.");
  const binaryString = atob(text);
  return new Uint8Array(binaryString.length).map((_, index) => binaryString.charCodeAt(index));
}

function toBase64(bytes) {
  let binaryString = "";
  for (let start = 0; start < bytes.length; start += BASE64_CHUNK_SIZE) {
    binaryString += String.fromCharCode(...bytes.subarray(start, start + BASE64_CHUNK_SIZE));
  }
  return btoa(binaryString);
}
