import torch

from tasksuite.agents.reference import nearest


def test_distances_do_not_depend_on_the_chunk_size(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    queries = torch.randn(2, 3, 4, generator=generator)
    support = torch.randn(2, 7, 4, generator=generator)
    monkeypatch.setattr(nearest, "_MAX_CHUNK_VALUES", 12)
    expected = (queries[:, :, None] - support[:, None]).norm(dim=-1)
    torch.testing.assert_close(nearest.compute_distances(queries, support), expected)
