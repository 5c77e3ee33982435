// The receipt: an integrity trailer that binds a reply to its request, its round and the server's weights.
// renn_tf.client.receipts defines the format.

import { Failure } from "./failure.js";

export const RECEIPT_BYTES = 28;

// The byte offset of each field in the receipt.
const ROUND_OFFSET = 0;
const FINGERPRINT_OFFSET = 4;
const REQUEST_CHECKSUM_OFFSET = 12;
const REPLY_CHECKSUM_OFFSET = 20;

/** Throw a `Failure` unless the row `reply` is intact, responds to `request`, and comes from the expected weights. */
export function checkReceipt(server, reply, request, round, fingerprint) {
  const replyBody = reply.subarray(0, -RECEIPT_BYTES);
  const bytes = reply.slice(-RECEIPT_BYTES);
  const receipt = new DataView(bytes.buffer);

  const isIntact = matchesChecksum(receipt, REPLY_CHECKSUM_OFFSET, replyBody);
  const matchesRequest =
    receipt.getUint32(ROUND_OFFSET, true) === round && matchesChecksum(receipt, REQUEST_CHECKSUM_OFFSET, request);
  if (!isIntact || !matchesRequest) {
    const message = `${server.name} sent a reply that was damaged on the way, or was meant for another request.`;
    throw new Failure("mismatch", message, { transient: true });
  }
  if (toHexString(bytes.subarray(FINGERPRINT_OFFSET, REQUEST_CHECKSUM_OFFSET)) !== fingerprint) {
    const message = `${server.name} runs a damaged or different model. Tell the owner of this page.`;
    throw new Failure("other_weights", message);
  }
}

// The checksum is the sum of the 16-bit words, then the sum of each times its position, both modulo 2^32.
function matchesChecksum(receipt, checksumOffset, bytes) {
  let sum = 0;
  let weightedSum = 0;
  for (let index = 0; index < bytes.length; index += 2) {
    const high = index + 1 < bytes.length ? bytes[index + 1] : 0;
    const word = bytes[index] | (high << 8);
    sum = (sum + word) | 0;
    weightedSum = (weightedSum + Math.imul(word, index / 2 + 1)) | 0;
  }
  return receipt.getInt32(checksumOffset, true) === sum && receipt.getInt32(checksumOffset + 4, true) === weightedSum;
}

function toHexString(bytes) {
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
