import pytest
import torch
from torch import nn

from rsablate.errors import UserError
from rsablate.runs.variant import build_variant
from rsablate.training.parameter_groups import Role, group_parameters
from rsablate.training.schedule import build_schedule
from rsablate.training.step import Step


class PastedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer_scale = nn.Parameter(torch.ones(1, 8, 1, 1))
        self.position_table = nn.Parameter(torch.zeros(49, 8))
        self.gate_bias = nn.Parameter(torch.zeros(1, 8, 1, 1))
        self.temperature = nn.Parameter(torch.ones(()))
        self.kernel = nn.Parameter(torch.ones(8, 8, 3, 3))
        self.norm = nn.LayerNorm([8, 8])
        self.embedding = nn.Embedding(8, 8)
        self.attention = nn.MultiheadAttention(8, 2)
        self.depthwise = nn.Conv2d(8, 8, 3, groups=8)
        self.output = nn.Conv2d(8, 8, 1)
        self.position_mlp = nn.Sequential(nn.Linear(8, 8))
        self.position_mlp_2 = nn.Linear(8, 8)

    def get_weight_names(self):
        return {"kernel"}

    def no_weight_decay(self):
        return {"position_mlp"}


def test_role_follows_the_owning_module():
    block = PastedBlock()
    block.norm.bias.requires_grad_(requires_grad=False)
    groups = group_parameters(nn.Sequential(block), [block.output])
    actual = {role: set() for role in Role}
    for name, parameter in block.named_parameters():
        if name != "norm.bias":
            actual[groups.pop(parameter).role].add(name.removesuffix(".weight"))
    assert not groups
    assert actual[Role.MATRIX] == {
        "kernel",
        "attention.in_proj_weight",
        "attention.out_proj",
        "position_mlp_2",
    }
    assert actual[Role.OTHER_WEIGHT] == {"depthwise", "output"}
    assert actual[Role.SCALE] == {
        *("layer_scale", "position_table", "temperature", "norm", "embedding", "position_mlp.0")
    }
    assert {"gate_bias", "attention.in_proj_bias", "output.bias"} < actual[Role.BIAS]


def test_innermost_learning_rate_factor_decides_and_negative_is_rejected():
    root = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 4))
    root[0].learning_rate_factor, root[0][1].learning_rate_factor = 0.1, 2
    factors = [group.learning_rate_factor for group in group_parameters(root, []).values()]
    assert factors == [0.1, 0.1, 2, 2, 1, 1]
    root.learning_rate_factor = -1
    with pytest.raises(UserError, match="learning_rate_factor of Sequential must be a number"):
        group_parameters(root, [])


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_factor_scales_the_update_and_unused_parameters_stay_finite(make_module, make_settings, optimizer):
    settings = make_settings(f"recipe.optimizer={optimizer}", "recipe.warmup_steps=0")
    images, targets = next(iter(make_module().batches))
    rates = torch.from_numpy(build_schedule(settings.recipe, 2, 3, 4).rates[0])
    updates = []
    for factor in (1, 0.25):
        variant = build_variant(settings, list(map(str, range(20))))
        detector = variant.detector
        detector.backbone.learning_rate_factor = factor
        torch.manual_seed(0)
        detector.head.unused = PastedBlock()
        initial = {name: value.detach().clone() for name, value in detector.named_parameters()}
        step = Step(detector, variant.criterion, settings.recipe, 4, torch.float32)
        step.accumulate_gradient(images, *targets)
        step.update_weights(rates)
        updates.append({name: value.detach() - initial[name] for name, value in detector.named_parameters()})
    for name, update in updates[0].items():
        expected = update * (0.25 if name.startswith("backbone") else 1)
        torch.testing.assert_close(updates[1][name], expected, rtol=1e-4, atol=2e-7)
    assert all(update.any() for name, update in updates[1].items() if name.startswith("backbone"))
    assert not updates[0]["head.unused.layer_scale"].any()
