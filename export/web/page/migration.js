// Migrate a manifest from format 1 or 2 to format 3, as renn_tf.migrations.manifests does.

export function migrateManifest(manifest) {
  if (manifest.format_version === 3) return manifest;
  // In those formats, a second server always meant shares.
  const servers = manifest.servers ?? 1;
  const usesShares = servers > 1;
  const proof = usesShares ? "secret_sharing" : "noisy_channel";
  return {
    ...manifest,
    servers,
    rounds: manifest.rounds ?? 1,
    round_shapes: manifest.round_shapes ?? [manifest.shapes],
    encoding: usesShares ? "shares" : "numbers",
    guarantee: manifest.guarantee ? { ...manifest.guarantee, proof } : null,
    output_kind: manifest.output_kind ?? "probabilities",
    image_fit: { crop: null, interpolation: "bilinear" },
    familiarity: null,
    fingerprints: null,
  };
}
