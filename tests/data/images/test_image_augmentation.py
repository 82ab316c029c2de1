from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kanzoo.data.images.augmentation import Augmentation, draw_random_values


def test_draw_random_values_depends_only_on_the_seed_and_the_position():
    all_values = draw_random_values(range(10), seed=1)
    assert np.array_equal(draw_random_values(range(3, 7), seed=1), all_values[3:7])
    assert len(np.unique([all_values, draw_random_values(range(10), seed=2)])) == 2 * all_values.size


def test_affine_transform_flips_and_shifts_equal_crops_of_the_padded_image():
    image = torch.randn(1, 2, 8, 8)
    transformed = Augmentation(flip=True, shift=1).apply_affine_transform(
        image.expand(300, -1, -1, -1), draw_random_values(range(300), 0)
    )
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1), "replicate")
    crops = [padded[..., top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    distances = (transformed[:, None] - torch.cat([*crops, *(crop.flip(-1) for crop in crops)])).abs().amax((2, 3, 4))
    assert distances.amin(1).max() < 1e-5 and len(distances.argmin(1).unique()) == 18


@pytest.mark.parametrize("size", [(1, 1), (300, 20), (40, 50)])
def test_sample_crop_box_stays_inside_the_image(size):
    boxes = np.array([Augmentation(crop=0.2).sample_crop_box(row, *size) for row in draw_random_values(range(200), 0)])
    assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] <= size).all() and (boxes[:, 2:] > boxes[:, :2]).all()


def test_mixup_uses_the_same_weight_for_images_and_labels():
    model_inputs = []

    def record_inputs(images):
        model_inputs.append(images)
        return SimpleNamespace(logits=logits)

    logits, labels = torch.randn(4, 4), torch.arange(4)
    loss = Augmentation(mixup=2, label_smoothing=0.2).compute_loss(record_inputs, torch.eye(4), labels)
    assert 0 < model_inputs[0][0, 0] < 1
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits, model_inputs[0], label_smoothing=0.2))
