import collections
import os

import numpy as np
import pytest
from torch.utils.data import DataLoader

import data
from data import VOC_CLASSES
from engine.checks import check_masks, check_no_overlap, compute_image_digests
from engine.samples import Dataset

NOVEL = [1, 2, 3, 4, 5]


Sample = collections.namedtuple("Sample", "id pixel_digest size", defaults=[(4, 3)])


def select_class(val):
    return Dataset("", VOC_CLASSES, [], list(val))


def build_pools(pixel_counts, classes, novel, shots):
    return data.build_support_pools(Dataset("", classes, [], list(pixel_counts)), pixel_counts, novel, shots)


def list_ids(samples):
    return [sample.id for sample in samples]


def test_copy_of_a_support_is_not_its_query():
    pixels = count_pixels([{1: 20_000}, {1: 5}, {1: 5}])
    pixels[Sample("copy", 0)] = pixels[Sample("1", 1)]
    [episode] = data.sample_episodes(select_class(pixels), build_pools(pixels, VOC_CLASSES, [1], 1), 1, None, 0, 0)
    assert list_ids(episode.queries) == ["1", "2"]


def count_pixels(images):
    """Each image is given as {label: pixels}."""
    return {Sample(str(i), i): np.bincount(list(image), list(image.values()), 256) for i, image in enumerate(images)}


def test_rare_class_uses_fallback_supports_by_rank():
    pixels = count_pixels([{1: 100}, {1: 16_383}, {1: 16_384, 9: 500}, {1: 50_000, 2: 1}, {9: 1}])
    pools = build_pools(pixels, VOC_CLASSES, [1, 2], 1)
    assert [support.rank for support in pools[0]] == [2, 1, 0, 1]
    for shots, expected in ((1, {"2"}), (3, {"1", "2", "3"})):
        [episode] = data.sample_episodes(select_class(pixels), pools[:1], shots, None, 0, 0)
        assert {support.sample.id for support in episode.supports} == expected
        assert set(list_ids(episode.queries)) == set("01234") - expected
    with pytest.raises(ValueError, match="bicycle is in 1 validation"):
        build_pools(pixels, VOC_CLASSES, [1, 2], 2)


def assert_every_query_is_scored_once(pools, val, shots, queries, run):
    episodes = data.sample_episodes(select_class(val), pools, shots, queries, 0, run)
    assert sorted(list_ids(query for episode in episodes for query in episode.queries)) == sorted(list_ids(val))
    for supports, served in episodes:
        assert 0 < len(served) <= queries
        assert len({(support.sample, support.label) for support in supports}) == shots * len(pools)
        assert not {support.sample for support in supports} & set(served)


@pytest.mark.parametrize("run", range(10))
@pytest.mark.parametrize(("shots", "queries"), [(1, 1), (1, 100), (5, 1), (5, 17)])
def test_every_query_is_scored_once_and_never_by_itself(shots, queries, run):
    rng = np.random.default_rng(run)
    pixels = count_pixels([{1 + i % 5: rng.choice([500, 3000, 3000, 20_000])} for i in range(60)])
    pools = build_pools(pixels, VOC_CLASSES, NOVEL, shots)
    assert_every_query_is_scored_once(pools, list(pixels), shots, queries, run)


@pytest.mark.skipif("SEGSHOT_VOC" not in os.environ, reason="SEGSHOT_VOC names no copy of PASCAL VOC")
def test_protocol_on_real_voc():
    dataset = data.read_dataset("voc", os.environ["SEGSHOT_VOC"])
    check_no_overlap(list_ids(dataset.train), compute_image_digests(dataset.train, dataset), dataset)
    val = [sample for sample in dataset.val if sample.id.startswith("2007_")]
    pixels = check_masks(val, dataset.classes).class_pixel_counts
    suitable = []
    for fold in "0123":
        pools = build_pools(pixels, dataset.classes, data.split_classes(dataset, fold)[1], 5)
        suitable += [sum(support.rank == 0 for support in pool) for pool in pools]
        assert_every_query_is_scored_once(pools, val, 5, 100, 0)
    counts = dict(zip(dataset.classes[1:], suitable))
    assert (len(val), counts["horse"], counts["boat"]) == (321, 2, 3)


def test_build_episodes_gives_the_supports_and_queries_of_gfss(run_train_base, run_gfss, voc):
    run_train_base("--no-matcher")
    expected_ids = run_gfss("--shots 2 --steps 1")["supports"][1]
    episodes = data.build_episodes("voc", voc, fold=0, shots=2, queries=8, run=1, size=56)
    assert [[x.samples[0].id for x in support_set.datasets] for support_set, _ in episodes] == expected_ids
    assert sum(len(query_set) for _, query_set in episodes) == 20
    support_set, query_set = episodes[0]
    images, labels = next(iter(DataLoader(support_set, batch_size=10, collate_fn=data.collate_padded)))
    assert images.shape == (10, 3, 56, 56) and query_set.classes[16:] == data.PASCAL_5I[0]
    assert [set(x.unique().tolist()) - {255} for x in labels] == [{0, 16 + i // 2} for i in range(10)]
    assert len(set(query_set[0][1].unique().tolist()) - {0, 255}) == 2  # a query keeps its base class too
