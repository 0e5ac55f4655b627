"""Train torchvision's ResNet-50 on several ranks.

torchrun --nproc-per-node 2 examples/resnet50.py [--data FOLDER_OF_CLASS_FOLDERS]
"""

import argparse
import itertools

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, models, transforms

import fusedcomm as fc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="an ImageFolder; without it, random images")
parser.add_argument("--model", default="resnet50", help="or another classifier of torchvision")
parser.add_argument("--classes", type=int, default=1000)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--shard", default="none", choices=["none", "optimizer", "parameters"])
options = parser.parse_args()

device = fc.init()
prepare = transforms.Compose([transforms.RandomResizedCrop(options.size), transforms.ToTensor()])
if options.data:
    images = datasets.ImageFolder(options.data, prepare)
else:
    images = datasets.FakeData(100_000, num_classes=min(options.classes, 10), transform=prepare)
sampler = DistributedSampler(images) if dist.is_initialized() else None
loader = DataLoader(images, options.batch, sampler=sampler, shuffle=sampler is None)

model = models.get_model(options.model, num_classes=options.classes)
model.to(device, memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
model, optimizer = fc.parallelize(model, optimizer, options.shard, overlap_forward=True)

for step, (batch, labels) in enumerate(itertools.islice(loader, options.steps)):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(batch.to(device)), labels.to(device))
    loss.backward()
    optimizer.step()
    fc.print_once(f"step {step}: loss {loss.item():.3f}")

fc.print_once(repr(fc.plan_of(model)))
