import pytest
import torch
from PIL import Image

import tasksuite as ts


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """Photos and sketches of different sizes. Red encodes the domain, and green the class."""
    root = tmp_path_factory.mktemp("domains")
    for domain, red, class_numbers in (("photos", 0, range(0, 7)), ("sketches", 255, range(1, 9))):
        for class_number in class_numbers:
            directory = root / domain / "test" / f"class {class_number}"
            directory.mkdir(parents=True)
            for index in range(4 + class_number % 3):
                image = Image.new("RGB", (8 + red % 7, 8), (red, 20 * class_number, 10 * index))
                image.save(directory / f"{index}.png")
    return ts.family(str(root / "photos"), query_from=str(root / "sketches"), ways=4, shots=2, queries=2)


def decode_classes(x):
    return (x[:, :, 1, 0, 0] * 255 / 20).round()


@pytest.mark.slow
def test_support_and_queries_come_from_different_domains(family):
    support, query, _ = family.episodes("test", range(30))
    assert (support.x[:, :, 0] == 0).all()
    assert (query.x[:, :, 0] > 0.999).all()


def test_labels_match_across_domains(family):
    support, query, key = family.episodes("test", range(30))
    has_same_class = decode_classes(support.x)[:, None] == decode_classes(query.x)[..., None]
    assert torch.equal(support.y[:, None] == key.y[..., None], has_same_class)


def test_class_missing_from_the_query_domain_is_excluded(family):
    assert family.validate_split("test") == {"class 0": 0}


def test_too_few_shared_classes_names_the_query_family(family):
    with pytest.raises(ts.UsageError, match=r"in common with .*sketches"):
        family.with_size(ways=7).validate_split("test")
