import torch

import tasksuite as ts
from tasksuite.samplers import Even
from tasksuite.sampling.plan import SamplingPlan


def test_subpool_keeps_classes_and_groups_together():
    class_indices = torch.arange(12).repeat_interleave(6)
    names = [str(index) for index in range(12)]
    pool = ts.Pool(class_indices[:, None].float(), torch.full((12,), 6), names, torch.tensor([0, 1, 2] * 4))
    plan = SamplingPlan(pool, Even(4, 2, 1), None, None, allows_subpools=True)
    subpool = plan.sample_subpool(ts.Stream.of("test", 0), 6, augment=False)
    assert sorted(subpool.groups.unique(return_counts=True)[1].tolist()) == [2, 4]
    assert subpool.items[:, 0].tolist() == [int(name) for name in subpool.names for _ in range(3)]
