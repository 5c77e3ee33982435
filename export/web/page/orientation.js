// All browsers apply the EXIF orientation of a JPEG or a PNG, but only some apply that of a WebP.

// A WebP file is a 12-byte header, then chunks. Each chunk starts with a FourCC and its size.
const FORMAT_OFFSET = 8;
const FIRST_CHUNK_OFFSET = 12;
const CHUNK_HEADER_BYTES = 8;
const FLAGS_OFFSET = 20; // in the VP8X chunk, which comes first in any file that has EXIF data
const HAS_EXIF = 0x08;
const JPEG_PREFIX_BYTES = 6; // "Exif" and two zeros, which some writers keep

// EXIF data is a TIFF directory: a count, then entries that each hold a tag and a value.
const LITTLE_ENDIAN = 0x4949; // "II"
const DIRECTORY_POINTER_OFFSET = 4;
const ENTRY_BYTES = 12;
const VALUE_OFFSET = 8;
const ORIENTATION_TAG = 0x0112;

// For each orientation, the canvas transform that maps the stored unit square to the upright one.
const TRANSFORMS = {
  1: [1, 0, 0, 1, 0, 0],
  2: [-1, 0, 0, 1, 1, 0],
  3: [-1, 0, 0, -1, 1, 1],
  4: [1, 0, 0, -1, 0, 1],
  5: [0, 1, 1, 0, 0, 0],
  6: [0, 1, -1, 0, 1, 0],
  7: [0, -1, -1, 0, 1, 1],
  8: [0, -1, 1, 0, 0, 1],
};
const IDENTITY = TRANSFORMS[1];

/**
 * Return the `blob` to decode, and the orientation `transform` that remains to be applied.
 *
 * A WebP's EXIF data is hidden from the browser, so that the image is never rotated twice.
 */
export async function extractOrientation(file) {
  const header = new Uint8Array(await file.slice(0, FLAGS_OFFSET).arrayBuffer());
  if (readFourCc(header, FORMAT_OFFSET) !== "WEBP" || readFourCc(header, FIRST_CHUNK_OFFSET) !== "VP8X") {
    return { blob: file, transform: IDENTITY };
  }
  const bytes = new Uint8Array(await file.arrayBuffer());
  const view = new DataView(bytes.buffer);
  let orientation;
  let chunkOffset = FIRST_CHUNK_OFFSET;
  while (chunkOffset + CHUNK_HEADER_BYTES <= bytes.length) {
    const size = view.getUint32(chunkOffset + 4, true);
    const payloadOffset = chunkOffset + CHUNK_HEADER_BYTES;
    if (readFourCc(bytes, chunkOffset) === "EXIF") {
      orientation = readOrientation(bytes.slice(payloadOffset, payloadOffset + size));
      bytes.set(new TextEncoder().encode("JUNK"), chunkOffset);
      bytes[FLAGS_OFFSET] &= ~HAS_EXIF;
    }
    chunkOffset = payloadOffset + size + (size % 2); // chunks are padded to an even size
  }
  return { blob: new Blob([bytes]), transform: TRANSFORMS[orientation] ?? IDENTITY };
}

function readOrientation(exif) {
  try {
    const tiff = new DataView(exif.buffer, readFourCc(exif, 0) === "Exif" ? JPEG_PREFIX_BYTES : 0);
    const isLittleEndian = tiff.getUint16(0) === LITTLE_ENDIAN;
    const directoryOffset = tiff.getUint32(DIRECTORY_POINTER_OFFSET, isLittleEndian);
    const entryCount = tiff.getUint16(directoryOffset, isLittleEndian);
    for (let index = 0; index < entryCount; index++) {
      const entryOffset = directoryOffset + 2 + ENTRY_BYTES * index;
      if (tiff.getUint16(entryOffset, isLittleEndian) === ORIENTATION_TAG) {
        return tiff.getUint16(entryOffset + VALUE_OFFSET, isLittleEndian);
      }
    }
  } catch {
    // The EXIF data is truncated. The pixels are still valid.
  }
  return undefined;
}

function readFourCc(bytes, offset) {
  return String.fromCharCode(...bytes.subarray(offset, offset + 4));
}
