// The finiteness check for the outputs of a device file.

const FLOAT32_THRESHOLD = 3.4e38; // just below the maximum float32

/** False for NaN, infinity and the maximum float32, which some runtimes return instead of NaN. */
export function isValidFloat(value) {
  return Math.abs(value) < FLOAT32_THRESHOLD;
}
