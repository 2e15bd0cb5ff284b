"""A timm classifier with BatchNorm, on a random split with augmentation."""

import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

IMAGES = torch.randn(60, 3, 16, 16, generator=torch.Generator().manual_seed(0))
FULL = TensorDataset(IMAGES, (IMAGES.mean((1, 2, 3)) > 0).long())


class Augmented(Dataset):
    def __init__(self, subset):
        self.subset = subset

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        image, label = self.subset[index]
        image = image.flip(-1) if torch.rand(()) < 0.5 else image
        return image + 0.1 * torch.randn_like(image), label


def make_splits():
    train_set, val_set, test_set = random_split(FULL, [40, 8, 12])
    return {"train": Augmented(train_set), "val": val_set, "test": test_set}


def build():
    return timm.create_model("resnet10t", num_classes=2, channels=(8, 8, 8, 8), stem_width=8)


def train(net, train_set, epochs=3):
    opt = torch.optim.AdamW(net.parameters(), 1e-3)
    for _ in range(epochs):
        for images, labels in DataLoader(train_set, 8, shuffle=True):
            F.cross_entropy(net(images), labels).backward()
            opt.step()
            opt.zero_grad()


@torch.no_grad()
def evaluate(weights, test_set):
    net = build().eval()
    net.load_state_dict(weights)
    total = sum(F.cross_entropy(net(x), y, reduction="sum").item() for x, y in DataLoader(test_set, 5))
    return total / len(test_set)


# Added for task=own.
model = build


def data(split):
    return make_splits()[split]


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")
