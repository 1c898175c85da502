"""A pretrained model of timm, with its optimizers and its average of weights."""

import pytest
import torch
from support import assert_like_cpu


@pytest.mark.parametrize("name", ["adamw", "lamb", "lion"])
def test_fine_tuning(name):
    import timm.loss
    import timm.optim
    import timm.utils

    def program(device):
        model = (
            timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=4).to(device).eval()
        )
        optimizer = timm.optim.create_optimizer_v2(model.fc, name, 1e-3)
        average = timm.utils.ModelEmaV3(model.fc)
        losses = []
        for _ in range(3):
            optimizer.zero_grad()
            logits = model(torch.rand(2, 3, 64, 64).to(device))
            losses.append(
                timm.loss.LabelSmoothingCrossEntropy()(logits, torch.arange(2).to(device))
            )
            losses[-1].backward()
            optimizer.step()
            average.update(model.fc)
        return losses, average.module.bias

    assert_like_cpu(program, rtol=1e-4, atol=1e-5)
