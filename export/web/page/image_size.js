// The size of an image file. An <img> parses the header when it loads, and decodes only when it is drawn.

/** Return `{ width, height }`, or throw if the browser cannot read the file as an image. */
export async function readImageSize(file) {
  const url = URL.createObjectURL(file);
  const image = new Image();
  try {
    await new Promise((resolve, reject) => {
      image.onload = resolve;
      image.onerror = reject;
      image.src = url;
    });
    return { width: image.naturalWidth, height: image.naturalHeight };
  } finally {
    URL.revokeObjectURL(url);
  }
}
