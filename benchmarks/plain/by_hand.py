"""The paper's classification transform as a user would write it, with none of loaderbench's code."""

import io

import torch
from PIL import Image
from torchvision import transforms

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_steps = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize(MEAN, STD, inplace=True)])


def transform(encoded: bytes) -> torch.Tensor:
    image: torch.Tensor = _steps(Image.open(io.BytesIO(encoded)).convert("RGB"))
    top, left = (int(torch.randint(side - 7, ())) for side in image.shape[1:])
    image[:, top : top + 8, left : left + 8] = 0
    return image
