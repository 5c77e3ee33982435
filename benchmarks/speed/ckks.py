"""A convolution and two dense layers, with squares between them, on an image encrypted with TenSEAL."""

from collections.abc import Sequence

import numpy as np
import tenseal

# The minimum degree whose 218 bits of modulus, at 128-bit security, hold this network's six multiplications.
DEGREE = 8192
SCALE_BITS = 26
PRIME_BITS = [31, *[SCALE_BITS] * 6, 31]


class EncryptedNetwork:
    """The client and the server of CKKS inference in one object, without a network transport.

    Args:
        weights: The kernel and bias of each of the three Keras layers.
        stride: The stride of the convolution, which has one input channel and no padding.
        threads: The thread count of TenSEAL's matrix products.
    """

    def __init__(self, weights: Sequence[np.ndarray], stride: int, threads: int) -> None:
        self.context = tenseal.context(
            tenseal.SCHEME_TYPE.CKKS, DEGREE, coeff_mod_bit_sizes=PRIME_BITS, n_threads=threads
        )
        self.context.global_scale = 2**SCALE_BITS
        self.context.generate_galois_keys()
        kernel, bias, hidden, hidden_bias, last, last_bias = weights
        self._window = (*kernel.shape[:2], stride)
        self._filters = [
            (kernel[:, :, 0, index].tolist(), float(offset)) for index, offset in enumerate(bias)
        ]
        # Keras flattens with the channels last, and TenSEAL packs one channel after another.
        channels = len(bias)
        units = hidden.shape[1]
        by_position = hidden.reshape(-1, channels, units)
        by_channel = by_position.transpose(1, 0, 2)
        hidden = by_channel.reshape(hidden.shape)
        self._dense = [
            (tenseal.plain_tensor(matrix.tolist()), tenseal.plain_tensor(offset.tolist()))
            for matrix, offset in ((hidden, hidden_bias), (last, last_bias))
        ]

    def predict(self, image: np.ndarray) -> np.ndarray:
        """Encrypt an image `(H, W, 1)` in 0..255, run the network, and decrypt its logits."""
        self.request, windows = tenseal.im2col_encoding(
            self.context, (image[:, :, 0] / 255).tolist(), *self._window
        )
        channels = [self.request.conv2d_im2col(kernel, windows) + offset for kernel, offset in self._filters]
        x = tenseal.CKKSVector.pack_vectors(channels)
        for matrix, offset in self._dense:
            x = x.square_().mm_(matrix).add_(offset)
        self.reply = x
        return np.array(x.decrypt())

    def get_message_sizes(self) -> dict[str, int]:
        """Return the bytes of the last request and reply, and of the keys that a server needs once."""
        return {
            "request_bytes": len(self.request.serialize()),
            "reply_bytes": len(self.reply.serialize()),
            "setup_bytes": len(self.context.serialize(save_public_key=False)),
        }
