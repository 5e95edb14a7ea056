import numpy as np
import pytest

from models.segmenter.tiles import split_into_tiles


@pytest.mark.parametrize("seed", range(20))
def test_tile_cores_partition_the_image_away_from_tile_borders(seed):
    width, height, tile = np.random.default_rng(seed).integers([1, 1, 32], [700, 700, 300]).tolist()
    counts = np.zeros((height, width), int)
    for box, kept in split_into_tiles((width, height), tile):
        counts[kept.slices] += 1
        assert (box[2] - box[0], box[3] - box[1]) == (min(tile, width), min(tile, height))
        margins = np.subtract(kept, box) * [1, 1, -1, -1]
        assert all(m >= tile // 16 or x == end for m, x, end in zip(margins, box, (0, 0, width, height)))
    assert (counts == 1).all()
