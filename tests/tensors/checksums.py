"""Arrays to take checksums of, and the answer in plain Python."""

import itertools

import numpy as np

from tensortap.tensors.checksums.reference import regions

MASK = 2**64 - 1


def _splitmix(index):
    x = (index + 1) * 0x9E3779B97F4A7C15 & MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def by_definition(array):
    data = array.tobytes()
    words = np.frombuffer(data + bytes(-len(data) % 4), "<u4").tolist()
    lanes = [_splitmix(lane) >> 32 | 1 for lane in range(1024)]
    blocks = [_splitmix(block) | 1 for block in range(len(words) // 1024 + 1)]
    return sum(word * lanes[i % 1024] * blocks[i // 1024] for i, word in enumerate(words)) & MASK


def checksum_of(array, kernel, parts=1, *, on_host=True):
    total = 0
    form = array.ctypes.data, array.shape, array.strides, array.itemsize
    for region in regions(*form, on_host=on_host):
        cuts = sorted({region.units * part // parts for part in range(parts + 1)})
        total += sum(kernel(region, start, stop) for start, stop in itertools.pairwise(cuts))
    return total & MASK


def random_array(itemsize):
    data = np.random.default_rng(itemsize).integers(0, 256, 81 * 127 * itemsize, np.uint8)
    return data.view(f"u{itemsize}" if itemsize < 16 else "c16").reshape(81, 127)


def views(array):
    flat = array.reshape(-1)
    many = flat[:729].reshape((3,) * 6).transpose(5, 3, 1, 4, 2, 0)[:2, :2]
    expanded = np.broadcast_to(array[0], (3, 127))
    return [array, array.T, array[::2, 3:50], flat[1:], flat[:0], array[5, 5, ...], many, expanded]
