"""Train an image classifier with Lightning. Needs fusedcomm[lightning] and torchvision.

python examples/lightning_classifier.py OUTPUT [--data FOLDER_OF_CLASS_FOLDERS] [--shard optimizer]

Lightning starts the other ranks itself.
"""

import argparse

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

from fusedcomm.integrations.lightning import FusedCommStrategy


class Classifier(pl.LightningModule):
    def __init__(self, model, classes):
        super().__init__()
        self.save_hyperparameters()
        self.net = models.get_model(model, num_classes=classes)

    def training_step(self, batch, _):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("--data", help="an ImageFolder; without it, random images")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--shard", default="none", choices=["none", "optimizer", "parameters"])
    options = parser.parse_args()

    crop = transforms.Compose([transforms.RandomResizedCrop(options.size), transforms.ToTensor()])
    if options.data:
        images = datasets.ImageFolder(options.data, crop)
    else:
        images = datasets.FakeData(transform=crop)
    trainer = pl.Trainer(
        strategy=FusedCommStrategy(shard=options.shard, overlap_forward=True),
        devices=options.devices,
        max_steps=options.steps,
        gradient_clip_val=1.0,
        default_root_dir=options.output,
    )
    classes = len(images.classes) if options.data else images.num_classes
    trainer.fit(Classifier(options.model, classes), DataLoader(images, 4, shuffle=True))
