// Pillow's antialiased resizing, bit for bit. Canvas scaling differs between browsers, and from training.

const WEIGHT_BITS = 22; // weights are fixed-point numbers, so that sums round as they do in training

const FILTERS = {
  bilinear: { support: 1, evaluate: (distance) => Math.max(1 - distance, 0) },
  bicubic: { support: 2, evaluate: evaluateCubic },
};

/** Return `{ data, width, height }`, with RGBA bytes, at another size. The alpha channel is left empty. */
export function resize(image, width, height, interpolation) {
  const filter = FILTERS[interpolation];
  const resizedRows = resizeRowsAndTranspose(image, width, filter);
  return resizeRowsAndTranspose(resizedRows, height, filter);
}

// Each row becomes a column of `length` pixels, so two calls resize both axes.
function resizeRowsAndTranspose({ data, width, height }, length, filter) {
  const result = new Uint8ClampedArray(4 * length * height);
  for (let outputIndex = 0; outputIndex < length; outputIndex++) {
    const { first, weights } = computeTaps(outputIndex, width, length, filter);
    for (let row = 0; row < height; row++) {
      for (let channel = 0; channel < 3; channel++) {
        const start = 4 * (row * width + first) + channel;
        let sum = 1 << (WEIGHT_BITS - 1);
        for (let tap = 0; tap < weights.length; tap++) sum += weights[tap] * data[start + 4 * tap];
        result[4 * (outputIndex * height + row) + channel] = sum >> WEIGHT_BITS;
      }
    }
  }
  return { data: result, width: height, height: length };
}

// Return the index of the `first` input pixel that contributes to `outputIndex`, and the `weights` from there on.
function computeTaps(outputIndex, inputLength, outputLength, { support, evaluate }) {
  const scale = inputLength / outputLength;
  const filterScale = Math.max(scale, 1);
  const center = (outputIndex + 0.5) * scale;
  const first = Math.max(Math.trunc(center - support * filterScale + 0.5), 0);
  const end = Math.min(Math.trunc(center + support * filterScale + 0.5), inputLength);

  const coefficients = [];
  for (let inputIndex = first; inputIndex < end; inputIndex++) {
    coefficients.push(evaluate(Math.abs(inputIndex + 0.5 - center) / filterScale));
  }
  const total = coefficients.reduce((sum, coefficient) => sum + coefficient);
  const weights = coefficients.map((coefficient) => roundAwayFromZero((coefficient / total) * 2 ** WEIGHT_BITS));
  return { first, weights };
}

// Keys's cubic, with a = -0.5.
function evaluateCubic(distance) {
  if (distance < 1) return (1.5 * distance - 2.5) * distance * distance + 1;
  if (distance < 2) return -0.5 * (((distance - 5) * distance + 8) * distance - 4);
  return 0;
}

function roundAwayFromZero(value) {
  return Math.trunc(value < 0 ? value - 0.5 : value + 0.5);
}
