// Preprocess an image file as renn_tf.images does: upright, composited on white, cropped and resized according to the
// manifest's `image_fit`, and converted to grayscale for 1 channel.

import { Failure } from "./failure.js";
import { readImageSize } from "./image_size.js";
import { extractOrientation } from "./orientation.js";
import { resize } from "./resize.js";

// A browser decodes an image at its full size, with 4 bytes for each pixel.
const MAX_PIXELS = 8192 * 8192;
const MAX_JPEG_PIXELS = 120_000_000;
const JPEG_SIGNATURE = 0xffd8;
const MAX_DIMENSION = 65_535;
const MAX_CANVAS_DIMENSION = 2048; // phones limit a canvas's area, so the browser downscales a larger image first

/** Return the pixels, in 0..255, for an input of `[height, width, channels]`. */
export async function readImage(file, [height, width, channels], { crop, interpolation }) {
  const { bitmap, transform } = await decodeImage(file);
  let pixels;
  try {
    const uprightSize = getUprightSize(bitmap, transform);
    pixels = drawCrop(bitmap, transform, uprightSize, computeCropBox(uprightSize, { width, height }, crop));
  } finally {
    bitmap.close();
  }
  return toInput(resize(pixels, width, height, interpolation), channels);
}

async function decodeImage(file) {
  try {
    await checkImageSize(file);
    const { blob, transform } = await extractOrientation(file);
    return { bitmap: await createImageBitmap(blob, { imageOrientation: "from-image" }), transform };
  } catch (error) {
    if (error instanceof Failure) throw error;
    throw new Failure("bad_picture", `This browser cannot read ${file.name} as a picture. Try a JPEG or a PNG.`);
  }
}

async function checkImageSize(file) {
  const { width, height } = await readImageSize(file);
  const isJpeg = new DataView(await file.slice(0, 2).arrayBuffer()).getUint16(0) === JPEG_SIGNATURE;
  if (width * height > (isJpeg ? MAX_JPEG_PIXELS : MAX_PIXELS) || Math.max(width, height) > MAX_DIMENSION) {
    throw new Failure("bad_picture", `${file.name} is too large. Scale it down first.`);
  }
}

function getUprightSize({ width, height }, transform) {
  const isSideways = transform[0] === 0;
  return isSideways ? { width: height, height: width } : { width, height };
}

// The same arithmetic, in the same order, as renn_tf.images.compute_crop_box.
function computeCropBox(source, input, crop) {
  if (crop === null) return { left: 0, top: 0, ...source };
  const scale = crop * Math.min(source.width / input.width, source.height / input.height);
  const width = Math.max(1, Math.floor(input.width * scale + 0.5));
  const height = Math.max(1, Math.floor(input.height * scale + 0.5));
  const left = Math.floor((source.width - width) / 2);
  const top = Math.floor((source.height - height) / 2);
  return { left, top, width, height };
}

// Return the `ImageData` of one box of the upright image.
function drawCrop(bitmap, transform, uprightSize, box) {
  const canvas = document.createElement("canvas");
  canvas.width = Math.min(box.width, MAX_CANVAS_DIMENSION);
  canvas.height = Math.min(box.height, MAX_CANVAS_DIMENSION);
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  // Smoothing would blur even an unscaled image, because of rounding errors in the transforms below.
  context.imageSmoothingEnabled = canvas.width < box.width || canvas.height < box.height;
  context.imageSmoothingQuality = "high";

  // The transforms apply bottom-up: draw into the unit square, orient it, scale it, and fit the box to the canvas.
  context.scale(canvas.width / box.width, canvas.height / box.height);
  context.translate(-box.left, -box.top);
  context.scale(uprightSize.width, uprightSize.height);
  context.transform(...transform);
  context.drawImage(bitmap, 0, 0, 1, 1);
  return context.getImageData(0, 0, canvas.width, canvas.height);
}

function toInput({ data, width, height }, channels) {
  const image = new Float32Array(height * width * channels);
  for (let pixel = 0; pixel < height * width; pixel++) {
    const rgb = data.subarray(4 * pixel, 4 * pixel + 3);
    if (channels === 1) image[pixel] = toGrayscale(...rgb);
    else image.set(rgb, 3 * pixel);
  }
  return image;
}

// 0.299 R + 0.587 G + 0.114 B, in Pillow's fixed-point arithmetic.
function toGrayscale(red, green, blue) {
  return (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16;
}
