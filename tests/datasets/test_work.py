import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torchvision import transforms

import tiny
from loaderbench.datasets.image.geometry import Size
from loaderbench.datasets.image.work import MEAN, STD, ImageWork


@pytest.mark.parametrize("decoder", ["pil", "torchcodec"])
@pytest.mark.parametrize(("mode", "format"), [("RGB", "jpeg"), ("L", "jpeg"), ("RGB", "png"), ("L", "png")])
def test_without_randomness_it_is_torchvision_s_recipe(decoder, mode, format):
    encoded = tiny.encode(tiny.picture(1, 96, 64).convert(mode), format)
    steps = [transforms.CenterCrop(64), transforms.Resize(32), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    expected = transforms.Compose(steps)(Image.open(io.BytesIO(encoded)).convert("RGB"))
    image = tiny.sample(ImageWork("classification", Size(32, 32), decoder=decoder, augment=False), 0, encoded, 3)[
        "image"
    ]
    torch.testing.assert_close(image, expected, atol=1e-5 if decoder == "pil" else 0.04, rtol=0)
    assert image.is_contiguous()


def test_the_paper_s_transform_flips_half_and_cuts_out_one_square():
    encoded, flips = tiny.encode(tiny.picture(1)), 0
    plain = tiny.sample(ImageWork("classification", Size(32, 32), augment=False), 0, encoded, 0)["image"]
    torch.manual_seed(0)
    for _ in range(200):
        image = tiny.sample(ImageWork("classification", Size(32, 32)), 0, encoded, 0)["image"]
        kept = image != 0
        assert (~kept).sum() == 3 * 8 * 8
        flips += not torch.equal(image[kept], plain[kept])
        assert torch.equal(image[kept], plain[kept]) or torch.equal(image[kept], plain.flip(-1)[kept])
    assert 70 < flips < 130


def test_boxes_follow_their_objects_through_crop_and_flip():
    picture = Image.new("RGB", (200, 120))
    ImageDraw.Draw(picture).rectangle((30, 40, 89, 99), fill="white")
    boxes = np.array([[30, 40, 90, 100]], np.float32)
    torch.manual_seed(0)
    for _ in range(50):
        sample = tiny.sample(
            ImageWork("detection", Size(64, 64)), 0, tiny.encode(picture, "png"), -1, boxes, np.array([2])
        )
        rows, columns = torch.nonzero(sample["image"][0] > 0.07, as_tuple=True)
        lit = torch.tensor([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]).float()
        torch.testing.assert_close(sample["boxes"], lit, atol=1, rtol=0)


def test_rect_pads_a_batch_only_to_its_largest_image():
    work = ImageWork("classification", Size(40, 40), augment=False, rect=True)
    batch = work.collate([tiny.sample(work, 0, tiny.encode(tiny.picture(0, 80, height)), 0) for height in (20, 40)])
    assert batch["image"].shape == (2, 3, 20, 40)
    assert batch["size"].tolist() == [[10, 40], [20, 40]]
    assert not batch["image"][0, :, 10:].any()


@pytest.mark.parametrize("decoder", ["pil", "torchcodec"])
def test_a_custom_transform_gets_a_pillow_image_from_every_decoder(decoder, tmp_path):
    file = tmp_path / f"for_{decoder}.py"
    file.write_text("from torchvision.transforms import ToTensor\nmake = lambda work: ToTensor()\n")
    work = ImageWork("classification", Size(32, 32), "custom", decoder, factory=f"{file}:make")
    image = tiny.sample(work, 0, tiny.encode(tiny.picture(1, 96, 64), "png"))["image"]
    assert torch.equal(image, transforms.ToTensor()(tiny.picture(1, 96, 64)))
