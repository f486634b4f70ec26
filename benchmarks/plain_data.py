"""Images as the authors of IDM load them: torchvision's transforms, in DataLoader workers."""

import torch
from PIL import Image
from torchvision import transforms

LEVELS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
WORKERS = min(4, torch.get_num_threads())


def transform(size, augment):
    resize = transforms.Resize(size, transforms.InterpolationMode.BICUBIC)
    normalize = [transforms.ToTensor(), transforms.Normalize(**LEVELS)]
    if not augment:
        return transforms.Compose([resize, *normalize])
    move = [transforms.RandomHorizontalFlip(), transforms.Pad(10), transforms.RandomCrop(size)]
    erase = transforms.RandomErasing(scale=(0.02, 0.4), value=LEVELS["mean"])
    return transforms.Compose([resize, *move, *normalize, erase])


class Files(torch.utils.data.Dataset):
    def __init__(self, files, size, augment=False):
        self.files, self.transform = files, transform(size, augment)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, row):
        return self.transform(Image.open(self.files[row]).convert("RGB"))


def loader(files, device, **batching):
    return torch.utils.data.DataLoader(
        files, num_workers=WORKERS, pin_memory=device == "cuda", **batching
    )


@torch.no_grad()
def extract(network, files, size, device):
    batches = loader(Files(files, size), device, batch_size=64)
    return torch.cat([network.eval()(images.to(device)).cpu() for images in batches])
