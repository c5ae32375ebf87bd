"""A small PyTorch net of each family that importing covers, with the shape of its input.

The classifiers and DeepLab's head are torchvision's own classes, with fewer and narrower blocks.
"""

import torch
from torch import nn
from torch.nn import functional as F
from torchvision import models
from torchvision.models.segmentation.deeplabv3 import DeepLabHead


def unit(channels, outputs, size=1, stride=1, activation=nn.SiLU, **settings):
    pad = (size - 1) // 2 * settings.get("dilation", 1)
    conv = nn.Conv2d(channels, outputs, size, stride, pad, bias=False, **settings)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class Neck(nn.Module):
    """YOLO's body in miniature: a split block, a pooling pyramid, and two scales."""

    def __init__(self, stem):
        super().__init__()
        self.stem, self.down = stem, unit(8, 16, 3, 2)
        self.inner = nn.Sequential(unit(8, 8, 3), unit(8, 8, 3))
        self.join, self.deep = unit(24, 16), unit(16, 16, 3, 2)
        self.pool, self.mix = nn.MaxPool2d(5, 1, 2), unit(48, 16)
        self.up, self.merge = nn.Upsample(scale_factor=2, mode="nearest"), unit(32, 16)

    def forward(self, x):
        a, b = self.down(self.stem(x)).chunk(2, 1)
        fine = self.join(torch.cat([a, b, b + self.inner(b)], 1))
        coarse = self.deep(fine)
        pooled = self.pool(coarse)
        coarse = self.mix(torch.cat([coarse, pooled, self.pool(pooled)], 1))
        return self.merge(torch.cat([self.up(coarse), fine], 1)), coarse


class Focus(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = unit(12, 8, 3)

    def forward(self, x):
        return self.conv(torch.cat([x[..., i::2, j::2] for j in (0, 1) for i in (0, 1)], 1))


def cells(x):
    """The column and row of each cell of a map: (height, width, 2)."""
    rows, columns = (torch.arange(size, dtype=x.dtype) for size in x.shape[2:])
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], 2)


class Yolo5(nn.Module):
    def __init__(self):
        super().__init__()
        self.neck = Neck(Focus())
        self.heads = nn.ModuleList(nn.Conv2d(16, 3 * 7, 1) for _ in range(2))
        self.register_buffer("anchors", torch.rand(2, 1, 3, 1, 1, 2) * 9)

    def forward(self, x):
        rows = []
        for level, (head, y) in enumerate(zip(self.heads, self.neck(x), strict=True)):
            n, _, h, w = y.shape
            raw = head(y).view(n, 3, 7, h, w).permute(0, 1, 3, 4, 2).contiguous()
            centre, size, scores = raw.sigmoid().split((2, 2, 3), 4)
            centre = (centre * 2 + cells(y).expand(1, 3, h, w, 2) - 0.5) * (4 << level)
            size = (size * 2) ** 2 * self.anchors[level]
            rows.append(torch.cat([centre, size, scores], 4).view(n, -1, 7))
        return torch.cat(rows, 1)


class Yolo8(nn.Module):
    def __init__(self):
        super().__init__()
        self.neck = Neck(unit(3, 8, 3, 2))
        self.heads = nn.ModuleList(nn.Conv2d(16, 4 * 8 + 3, 1) for _ in range(2))
        self.expectation = nn.Conv2d(8, 1, 1, bias=False)

    def forward(self, x):
        n, maps = x.shape[0], self.neck(x)
        flat = [head(y).view(n, 35, -1) for head, y in zip(self.heads, maps, strict=True)]
        bins, scores = torch.cat(flat, 2).split((32, 3), 1)
        points = [cells(y).view(-1, 2) + 0.5 for y in maps]
        strides = torch.cat([torch.ones_like(p[:, :1]) * (4 << i) for i, p in enumerate(points)])
        sides = self.expectation(bins.view(n, 4, 8, -1).transpose(2, 1).softmax(1)).view(n, 4, -1)
        (before, after), centres = sides.chunk(2, 1), torch.cat(points).t().unsqueeze(0)
        low, high = centres - before, centres + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * strides.t()
        return torch.cat([boxes, scores.sigmoid()], 1)


class UNet(nn.Module):
    """With both usual ways up, and the padding that an odd size needs."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(unit(c, 8, 3, 1, nn.ReLU) for c in (3, 8, 8))
        self.grow = nn.ConvTranspose2d(8, 8, 3, 2, 1, output_padding=1)
        self.middle, self.last = unit(16, 8, 3, 1, nn.ReLU), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        top = self.down[0](x)
        middle = self.down[1](F.max_pool2d(top, 2))
        y = self.grow(self.down[2](F.max_pool2d(middle, 2)))
        y = self.middle(self.joined(middle, y))
        y = F.interpolate(y, scale_factor=2, mode="bilinear", align_corners=True)
        return self.last(self.joined(top, y))

    def joined(self, skip, y):
        return torch.cat(
            [skip, F.pad(y, [0, skip.size(3) - y.size(3), 0, skip.size(2) - y.size(2)])], 1
        )


class DeepLab(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            unit(3, 8, 7, 2, nn.ReLU), nn.MaxPool2d(3, 2, 1), unit(8, 8, 3, 1, nn.ReLU, dilation=2)
        )
        self.classifier = DeepLabHead(8, 4, (2, 4, 6))

    def forward(self, x):
        return F.interpolate(self.classifier(self.backbone(x)), x.shape[-2:], mode="bilinear")


class SuperResolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.PixelUnshuffle(2),
            nn.Conv2d(12, 16, 3, padding=1, padding_mode="reflect"),
            nn.LeakyReLU(0.2),
            nn.PixelShuffle(2),
            nn.Conv2d(4, 27, 3, padding=1),
            nn.PixelShuffle(3),
        )

    def forward(self, x):
        return (self.body(x) * 0.2 + F.interpolate(x, scale_factor=3, mode="bilinear")).clamp(-1, 1)


class ArcFace(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = unit(3, 8, 3, 1, lambda: nn.PReLU(8))
        self.block = nn.Sequential(
            nn.BatchNorm2d(8), unit(8, 8, 3, 1, lambda: nn.PReLU(8)), unit(8, 16, 3, 2, nn.Identity)
        )
        self.shortcut = unit(8, 16, 1, 2, nn.Identity)
        self.embed = nn.Sequential(
            nn.BatchNorm2d(16),
            nn.Flatten(),
            nn.Dropout(),
            nn.Linear(16 * 49, 32),
            nn.BatchNorm1d(32),
        )

    def forward(self, x):
        x = self.stem(x)
        return F.normalize(self.embed(self.block(x) + self.shortcut(x)))


class Volumes(nn.Module):
    """A 3-D U-Net's steps, and a video classifier's."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv3d(2, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ReLU())
        self.deep = nn.Sequential(
            nn.MaxPool3d(3, 2, 1), nn.Conv3d(4, 8, (1, 3, 3), padding=(0, 1, 1)),
            nn.InstanceNorm3d(8, affine=True), nn.LeakyReLU(),
        )  # fmt: skip
        self.grow, self.last = nn.ConvTranspose3d(8, 4, 2, 2), nn.Conv3d(16, 2, 1)
        self.classify = nn.Sequential(
            nn.AvgPool3d((1, 2, 2)), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(8, 5)
        )

    def forward(self, x):
        x = self.stem(x)
        y = self.deep(x)
        smooth = F.interpolate(y, scale_factor=2, mode="trilinear")
        return self.last(torch.cat([x, self.grow(y), smooth], 1)), self.classify(y)


def regnet():
    blocks = models.regnet.BlockParams.from_init_params(3, 8, 8.0, 2.0, 8, se_ratio=0.25)
    return models.RegNet(blocks, 10, 8)


def mobilenet_v3():
    block = models.mobilenetv3.InvertedResidualConfig
    rows = (16, 3, 16, 16, True, "RE", 2, 1, 1), (16, 5, 48, 16, True, "HS", 1, 1, 1)
    return models.MobileNetV3([block(*row) for row in rows], 32, 10)


def efficientnet():
    block = models.efficientnet.MBConvConfig
    return models.EfficientNet([block(1, 3, 1, 8, 8, 1), block(4, 5, 2, 8, 16, 2)], 0.2, 0.2, 10)


def convnext():
    block = models.convnext.CNBlockConfig
    return models.ConvNeXt([block(8, 16, 1), block(16, None, 1)], layer_scale=0.5, num_classes=10)


IMAGE = (1, 3, 32, 32)
FAMILIES = {
    "ResNet": (lambda: models.ResNet(models.resnet.BasicBlock, [1] * 4, 10), (1, 3, 64, 64)),
    "RegNet": (regnet, IMAGE),
    "DenseNet": (lambda: models.DenseNet(4, (2, 2), 8, num_classes=10), (1, 3, 36, 36)),
    "MobileNet-v2": (lambda: models.MobileNetV2(10, 0.5, [[1, 16, 1, 1], [6, 24, 2, 2]]), IMAGE),
    "MobileNet-v3": (mobilenet_v3, IMAGE),
    "EfficientNet": (efficientnet, IMAGE),
    "ShuffleNet": (lambda: models.ShuffleNetV2([2, 1, 1], [8, 16, 24, 32, 32], 10), (1, 3, 64, 64)),
    "ConvNeXt": (convnext, IMAGE),
    "YOLOv5": (Yolo5, (1, 3, 32, 48)),
    "YOLOv8": (Yolo8, (1, 3, 32, 48)),
    "U-Net": (UNet, (1, 3, 22, 19)),
    "DeepLab": (DeepLab, (1, 3, 33, 40)),
    "Super-resolution": (SuperResolution, (1, 3, 12, 16)),
    "ArcFace": (ArcFace, (1, 3, 14, 14)),
    "3-D": (Volumes, (1, 2, 4, 8, 12)),
}


def build(name):
    """The net with lively weights and true statistics, so that every layer shows in its output."""
    torch.manual_seed(0)
    make, shape = FAMILIES[name]
    net = make()
    with torch.no_grad():
        for weight in net.parameters():
            if weight.ndim > 1 and weight[0].numel() > 1:
                nn.init.kaiming_normal_(weight)
            else:
                weight += torch.randn_like(weight) * 0.2
        for part in net.modules():
            part.momentum = 1.0
        net(torch.randn(8, *shape[1:]))
    return net.eval(), torch.randn(shape)
