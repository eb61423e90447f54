"""The script that a user of timm would write for the paper's baseline. The benchmark times it.

python -m experiments.plain FOLDER EPOCHS BATCH_SIZE IMAGE_SIZE DEVICE PRECISION [compile]
"""

import sys
import time

import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision import transforms as T


def main(root: str, epochs: int, batch: int, size: int, device: str, precision: str) -> None:
    scaling = [T.ToTensor(), T.Normalize(0.5, 0.5)]
    random_crop = T.Compose([T.RandomResizedCrop(size), T.RandomHorizontalFlip(), *scaling])
    central_crop = T.Compose([T.Resize(round(size / 0.875)), T.CenterCrop(size), *scaling])
    train = datasets.ImageFolder(f"{root}/train", random_crop)
    test = datasets.ImageFolder(f"{root}/test", central_crop)
    train_loader = DataLoader(train, batch, shuffle=True, num_workers=8, pin_memory=True)
    test_loader = DataLoader(test, batch, num_workers=8, pin_memory=True)

    model = timm.create_model("vit_base_patch16_224", num_classes=len(train.classes), img_size=size)
    forward = torch.compile(model.to(device)) if "compile" in sys.argv else model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    kind = torch.device(device).type
    scaler = torch.amp.GradScaler(kind, enabled=precision == "float16")
    autocast = torch.autocast(kind, getattr(torch, precision), enabled=precision != "float32")

    for epoch in range(1, epochs + 1):
        model.train()
        began, total = time.monotonic(), 0.0
        for images, labels in train_loader:
            with autocast:
                logits = forward(images.to(device, non_blocking=True))
                loss = F.cross_entropy(logits, labels.to(device, non_blocking=True))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            total += loss.item() / len(train_loader)
        schedule.step()
        pace = len(train) / (time.monotonic() - began)

        model.eval()
        with torch.no_grad(), autocast:
            right = sum((forward(x.to(device)).argmax(1).cpu() == y).sum() for x, y in test_loader)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, f"{root}/plain.pt")
        print(f"epoch {epoch}: loss {total:.4f}, {right / len(test):.2%} ({pace:.2f} images/s)")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), *sys.argv[5:7])
