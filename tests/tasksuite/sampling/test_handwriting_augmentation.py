import torch

import tasksuite as ts


def test_elastic_deformation_keeps_the_items_of_a_class_similar():
    identical_images = ts.family("glyphs").pool("val").take(torch.zeros(8, 4, dtype=torch.int64))
    deformed_images = ts.family("omniglot-hard").augment_items(identical_images, ts.Stream.of("any", 0))
    vectors = deformed_images.flatten(0, 1).flatten(1)
    class_distances = torch.cdist(vectors, vectors).view(8, 4, 8, 4)[:, 0, :, 1]
    assert 0 < class_distances.diag().mean() < class_distances.mean()
    assert 0.6 < deformed_images.sum() / identical_images.sum() < 1.6
