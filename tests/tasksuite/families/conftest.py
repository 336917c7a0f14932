import pytest

from tasksuite.families import cifar, imagenet, meta_dataset, mnist


@pytest.fixture
def clear_pool_caches():
    """Clear the in-memory caches of the published data sets, which simulates a new process."""

    def clear_caches():
        for module in (cifar, imagenet, meta_dataset, mnist):
            for attribute in vars(module).values():
                if hasattr(attribute, "cache_clear"):
                    attribute.cache_clear()

    return clear_caches


@pytest.fixture
def data_root(tmp_path, monkeypatch, clear_pool_caches):
    """An empty `$TASKSUITE_DATA`, with an empty cache. A download fails the test."""

    def reject_download(*args, **kwargs):
        pytest.fail("The test attempted a download.")

    (tmp_path / "data").mkdir()
    monkeypatch.setenv("TASKSUITE_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("TASKSUITE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("pooch.retrieve", reject_download)
    monkeypatch.setattr("urllib.request.urlopen", reject_download)
    clear_pool_caches()
    yield tmp_path / "data"
    clear_pool_caches()
