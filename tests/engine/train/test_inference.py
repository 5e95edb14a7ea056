import torch
import torch.nn.functional as F

from engine.train import inference
from models import Segmenter
from tests.helpers import perturb_parameters


@torch.no_grad()
def test_sliding_windows_and_flips_on_hand_computed_case(tiny_models):
    model = perturb_parameters(Segmenter("swin-t", "mlp", list("abc"), 64, device="cpu", precision="fp32"))
    image = torch.randn(1, 3, 50, 120)

    def logits(x, size=(50, 64)):
        return F.interpolate(model(x), size, mode="bilinear")[0]

    a, b, c = (logits(image[..., left : left + 64]) for left in (0, 42, 56))
    slid = inference.predict_sliding(model, [image])[0]
    torch.testing.assert_close(
        slid[..., [0, 60, 119]], torch.stack([a[..., 0], (a[..., 60] + b[..., 18] + c[..., 4]) / 3, c[..., 63]], -1)
    )
    images = [image, torch.randn(1, 3, 25, 60)]
    views = [logits(x, (50, 120)) for x in images] + [logits(x.flip(3), (50, 120)).flip(2) for x in images]
    torch.testing.assert_close(inference.predict_multiscale(model, images)[0], torch.stack(views).softmax(1).sum(0))
