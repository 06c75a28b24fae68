"""The shapes that the cost model is fitted to bear on every one of its constants."""

import fit
import offline
import pytest
import time_plans
import torch

from torch_tilegemm._measure.compound import workload_of
from torch_tilegemm._tools.bench import shapes

CPU = torch.device("cpu")


def plans_to_time(campaign):
    for shape in shapes.resolve(campaign.shapes, {}):
        workload = workload_of(shape, CPU, precision=campaign.precision)
        arguments = workload.gemm_arguments(workload.blank_inputs())
        if plans := time_plans.every_plan(arguments, campaign.families, CPU):
            yield (
                shape,
                campaign.precision,
                [it.plan for it in time_plans.sample(plans, 70, campaign.slack)],
            )


@pytest.mark.release
@pytest.mark.spawns
def test_the_fit_can_move_every_constant(offline_planner, tmp_path):
    torch.use_deterministic_algorithms(False)  # So no large tensor is ever touched.
    with offline.planning_for("H100", offline_planner):
        campaigns = time_plans.CAMPAIGNS.values()
        timings = [fit.Timed(*it, None) for each in campaigns for it in plans_to_time(each)]
    probe = fit.build_probe(tmp_path)
    with offline.planning_for("H100", probe):
        assert fit.untested(fit.predictor(probe, timings)) == []
